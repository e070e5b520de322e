use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anekit_apple::{FailureKind, Route, stand_in};

use crate::fixture::{Bench, PATIENCE, Run};

#[test]
fn ten_thousand_evaluations_from_four_threads() {
    let bench = Bench::new();
    thread::scope(|scope| {
        for route in [Route::Client, Route::InMemory].repeat(2) {
            let program = bench.load(route, 2.0).unwrap();
            scope.spawn(move || {
                let mut runs: Vec<Run> = (0..25).map(|_| Run::new(route, &program)).collect();
                for round in 0..100 {
                    runs.iter_mut().enumerate().for_each(|(at, run)| run.fill(round + at));
                    let results: Vec<_> = runs.iter().map(|run| run.enqueue(None, None)).collect();
                    for (at, (run, result)) in runs.iter().zip(results).enumerate() {
                        result.recv_timeout(PATIENCE).unwrap().unwrap();
                        run.verify(round + at, 2.0);
                    }
                }
            });
        }
    });
    bench.assert_nothing_leaked();
}

#[test]
fn a_request_waits_for_its_event_and_signals_afterwards() {
    let bench = Bench::new();
    {
        let (start, end) = (stand_in::event(), stand_in::event());
        let mut run = Run::new(Route::Client, &bench.load(Route::Client, 2.0).unwrap());
        run.fill(7);
        let result = run.enqueue(Some((start.clone(), 3)), Some((end.clone(), 9)));
        start.signal(2).unwrap();
        assert!(!end.wait(9, Duration::from_millis(50)).unwrap());
        assert!(result.try_recv().is_err());
        thread::scope(|scope| {
            let waiter = scope.spawn(|| end.wait(9, PATIENCE).unwrap());
            thread::sleep(Duration::from_millis(20));
            start.signal(3).unwrap();
            assert!(waiter.join().unwrap());
        });
        result.recv_timeout(PATIENCE).unwrap().unwrap();
        run.verify(7, 2.0);
        end.signal(1).unwrap();
        assert_eq!(end.value().unwrap(), 9);
    }
    bench.assert_nothing_leaked();
}

#[test]
fn what_a_route_cannot_queue_fails_and_still_signals() {
    let bench = Bench::new();
    for route in [Route::InMemory, Route::E5rt] {
        let run = Run::new(route, &bench.load(route, 2.0).unwrap());
        assert_eq!(
            [false, true].map(|events| run.request.can_enqueue(events)),
            [route == Route::InMemory, false]
        );
        let event = stand_in::event();
        let result = run.enqueue(None, Some((event.clone(), 4))).recv_timeout(PATIENCE).unwrap();
        assert_eq!((result.unwrap_err().kind, event.value().unwrap()), (FailureKind::Unavailable, 4));
    }
    bench.assert_nothing_leaked();
}

#[test]
fn work_in_flight_keeps_its_program_and_done_may_drop_one() {
    let bench = Bench::new();
    {
        let (start, (sender, result)) = (stand_in::event(), mpsc::channel());
        let other = bench.load(Route::InMemory, 3.0).unwrap();
        let mut run = Run::new(Route::Client, &bench.load(Route::Client, 2.0).unwrap());
        run.ports[0].write(&[4.0; 15]);
        let done = move |result| {
            drop(other);
            sender.send(result).unwrap();
        };
        run.request.enqueue(Some((start.clone(), 1)), None, Box::new(done));
        drop(run.request);
        start.signal(1).unwrap();
        result.recv_timeout(PATIENCE).unwrap().unwrap();
        assert_eq!(run.ports[2].read(), [8.0; 15]);
    }
    bench.assert_nothing_leaked();
}

#[test]
fn a_late_evaluation_times_out_and_holds_its_outputs_until_it_ends() {
    let bench = Bench::new();
    {
        let (start, end) = (stand_in::event(), stand_in::event());
        let mut run = Run::new(Route::Client, &bench.load(Route::Client, 2.0).unwrap());
        let result = run.enqueue(Some((start.clone(), 1)), Some((end.clone(), 1)));
        assert_eq!(result.recv_timeout(PATIENCE).unwrap().unwrap_err().kind, FailureKind::Timeout);
        assert_eq!(end.value().unwrap(), 1);
        assert!(run.request.evaluate().unwrap_err().message.contains("may still write"));
        start.signal(1).unwrap();
        assert!(crate::fixture::eventually(|| run.request.evaluate().is_ok()));
        run.evaluate_and_verify(1, 2.0);
    }
    bench.assert_nothing_leaked();
}
