use std::process::Command;

use anekit_apple::{Failure, FailureKind, Route, SymbolStatus, stand_in};

use crate::fixture::{Bench, PATIENCE, Run};

const OBJECTIVE_C: [Route; 2] = [Route::Client, Route::InMemory];

#[track_caller]
fn assert_fails<T>(result: Result<T, Failure>, kind: FailureKind, words: &str) {
    let failure = result.err().expect("a failure");
    assert!(failure.kind == kind && failure.message.contains(words), "{failure:?}");
}

#[test]
fn faults_with_a_known_cure_end_in_the_right_answer() {
    let bench = Bench::new();
    for route in OBJECTIVE_C {
        for fault in ["row-alignment=256,plane-padding", "uniform-surfaces", "stale-cache", "swap-ports"] {
            stand_in::misbehave(fault);
            let program = bench.load(route, 2.0).unwrap();
            assert!(fault != "stale-cache" || !program.was_cached());
            let mut run = Run::with_room(route, &program, 100_000);
            (0..2).for_each(|seed| run.evaluate_and_verify(seed, 2.0));
            assert_eq!(run.request.can_enqueue(false), fault != "uniform-surfaces");
        }
    }
    stand_in::misbehave("flaky-load");
    Run::new(Route::InMemory, &bench.load(Route::InMemory, 7.0).unwrap()).evaluate_and_verify(0, 7.0);
    bench.assert_nothing_leaked();
}

#[test]
fn failed_loads_are_explained_and_leave_nothing() {
    let bench = Bench::new();
    let full = format!("program-cap={}", stand_in::count("programs") + 1);
    for route in Route::ALL {
        stand_in::misbehave("refuse=sub");
        assert_fails(bench.load(route, 30.0), FailureKind::Refused, "rejects the program");
        stand_in::misbehave("exception-compile");
        assert_fails(bench.load(route, 31.0), FailureKind::Failed, "raised an exception");
        stand_in::misbehave(&full);
        let first = bench.load(route, 2.0).unwrap();
        assert_fails(bench.load(route, 3.0), FailureKind::NoResources, "too many");
        drop(first);
        bench.load(route, 3.0).unwrap();
    }
    stand_in::misbehave("interleave");
    for route in OBJECTIVE_C {
        assert_fails(bench.load(route, 32.0), FailureKind::Refused, "Interleave 4");
    }
    bench.assert_nothing_leaked();
}

#[test]
fn e5rt_gives_its_reasons_and_may_not_use_the_cpu_instead() {
    let bench = Bench::new();
    stand_in::misbehave("refuse=sub");
    assert_fails(bench.load(Route::E5rt, 30.0), FailureKind::Refused, "CompilationFailure");
    stand_in::misbehave("on-cpu");
    assert_fails(bench.load(Route::E5rt, 2.0), FailureKind::Refused, "`main_bnns`");
    bench.assert_nothing_leaked();
}

#[test]
fn a_request_works_again_after_a_failed_evaluation() {
    let bench = Bench::new();
    for route in Route::ALL {
        let mut run = Run::new(route, &bench.load(route, 2.0).unwrap());
        for (fault, words) in [
            ("evaluate-error", "code 8"),
            ("no-without-error", "without an error"),
            ("exception-evaluate", "raised an exception"),
        ] {
            stand_in::misbehave(fault);
            assert_fails(
                run.request.evaluate(),
                FailureKind::Failed,
                if route == Route::E5rt { "" } else { words },
            );
            if route == Route::Client {
                let event = stand_in::event();
                let result = run.enqueue(None, Some((event.clone(), 5))).recv_timeout(PATIENCE).unwrap();
                assert_fails(result, FailureKind::Failed, words);
                assert_eq!(event.value().unwrap(), 5);
            }
            stand_in::misbehave("");
            run.evaluate_and_verify(4, 2.0);
        }
    }
    bench.assert_nothing_leaked();
}

#[test]
fn a_handler_that_fires_early_twice_or_after_no_settles_its_job() {
    let bench = Bench::new();
    for route in OBJECTIVE_C {
        let mut run = Run::new(route, &bench.load(route, 2.0).unwrap());
        for fault in ["handler-early", "handler-twice"] {
            stand_in::misbehave(fault);
            for seed in 0..50 {
                run.fill(seed);
                run.enqueue(None, None).recv_timeout(PATIENCE).unwrap().unwrap();
                run.verify(seed, 2.0);
            }
        }
        stand_in::misbehave("handler-after-no");
        assert_fails(
            run.enqueue(None, None).recv_timeout(PATIENCE).unwrap(),
            FailureKind::Failed,
            "evaluateWith",
        );
    }
    bench.assert_nothing_leaked();
}

#[test]
fn waiting_in_a_long_queue_is_not_a_timeout() {
    let bench = Bench::new();
    let run = Run::new(Route::Client, &bench.load(Route::Client, 2.0).unwrap());
    stand_in::misbehave(&format!("slow={}", bench.engine.timing().evaluate.as_millis() / 10));
    let results: Vec<_> = (0..15).map(|_| run.enqueue(None, None)).collect();
    results.iter().for_each(|result| result.recv_timeout(PATIENCE).unwrap().unwrap());
}

#[test]
fn a_stuck_evaluation_frees_nothing_and_blocks_nothing() {
    let bench = Bench::new();
    let stuck = Route::ALL.map(|route| (route, "hang-evaluate"));
    for (route, fault) in stuck.into_iter().chain([(Route::Client, "handler-never")]) {
        let run = Run::new(route, &bench.load(route, 40.0).unwrap());
        stand_in::misbehave(fault);
        let result = match fault {
            "handler-never" => run.enqueue(None, None).recv_timeout(PATIENCE).unwrap(),
            _ => run.request.evaluate(),
        };
        assert_fails(result, FailureKind::Timeout, "did not finish");
        stand_in::misbehave("");
        assert_fails(run.request.evaluate(), FailureKind::Failed, "may still write");
        let counts = || ["programs", "surfaces", "e5rt_handles"].map(stand_in::count);
        let before = counts();
        drop(run);
        assert_eq!(counts(), before);
        Run::new(route, &bench.load(route, 40.0).unwrap()).evaluate_and_verify(1, 40.0);
    }
}

#[test]
fn a_stuck_compile_times_out_and_the_next_one_works() {
    let bench = Bench::new();
    stand_in::misbehave("hang-compile");
    assert_fails(bench.load(Route::InMemory, 41.0), FailureKind::Timeout, "compiling");
    stand_in::misbehave("");
    Run::new(Route::InMemory, &bench.load(Route::InMemory, 41.0).unwrap()).evaluate_and_verify(1, 41.0);
}

/// These faults take effect only as the framework loads, so the test runs itself again with them.
#[test]
fn a_changed_or_missing_symbol_costs_only_its_own_route() {
    const FAULTS: &str = "wrong-encoding=loadWithQoS:options:error:,missing=e5rt_execution_stream_reset,\
        missing=requestWithInputs:inputIndices:outputs:outputIndices:weightsBuffer:perfStats:procedureIndex:\
        sharedEvents:transactionHandle:";
    let bench = Bench::new();
    if std::env::var("STAND_IN_FAULTS").as_deref() != Ok(FAULTS) {
        let name = "faults::a_changed_or_missing_symbol_costs_only_its_own_route";
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output = child.args(["--exact", name]).env("STAND_IN_FAULTS", FAULTS).output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.contains("1 passed"), "{text}");
        return;
    }
    assert_fails(bench.load(Route::InMemory, 2.0), FailureKind::Unavailable, "has the type encoding d");
    assert_fails(bench.load(Route::E5rt, 2.0), FailureKind::Unavailable, "e5rt_execution_stream_reset");
    let survey = bench.engine.survey();
    assert_eq!(survey.iter().filter(|symbol| symbol.status != SymbolStatus::Found).count(), 3);

    let mut run = Run::new(Route::Client, &bench.load(Route::Client, 2.0).unwrap());
    let event = stand_in::event();
    run.fill(2);
    run.enqueue(None, Some((event.clone(), 1))).recv_timeout(PATIENCE).unwrap().unwrap();
    assert!(event.wait(1, PATIENCE).unwrap());
    run.verify(2, 2.0);
}
