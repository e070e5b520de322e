//! Many programs and many runs.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anekit::{Model, Request};
use anekit_apple::{Route, stand_in};

use super::{Rig, input};
use crate::support::{Program, entries, fp16, path_from_environment, values};

/// What the stand-in holds, and what is in its temporary folder, which GNUstep puts below `TEMP`.
fn holdings() -> ([i64; 4], Vec<PathBuf>) {
    let folders = entries(&path_from_environment("TEMP"));
    let counts = ["objects", "surfaces", "programs", "e5rt_handles"].map(stand_in::count);
    (counts, folders.iter().flat_map(|folder| entries(folder)).collect())
}

/// `y = x + step`
fn adding(step: f64) -> Program {
    Program::build(&[("x", fp16(&[1, 1, 2, 3], &[0.0]))], |b, x| {
        let step = b.scalar_like(x[0], step);
        b.add(x[0], step)
    })
}

#[test]
fn a_thousand_cycles_leak_nothing() {
    let rig = Rig::new().after_self_tests("");
    let cycle = |step: usize| {
        let (program, options) = (adding(step as f64), rig.options(Some(Route::ALL[step % 3])).as_is(true));
        let outputs =
            Model::load(&program.path, &options).unwrap().run(&[("x", fp16(&[1, 1, 2, 3], &[1.0]))]).unwrap();
        assert_eq!(values(&outputs.tensors[0].1), [step as f64 + 1.0; 6]);
    };
    (0..3).for_each(cycle);
    let (before, compiles) = (holdings(), stand_in::count("compiles"));
    (3..1003).for_each(cycle);
    assert_eq!(stand_in::count("compiles") - compiles, 1000);
    // The last releases happen on the engine's own threads.
    let deadline = Instant::now() + Duration::from_secs(10);
    while holdings() != before && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(holdings(), before);
}

#[test]
fn at_most_64_programs_are_loaded_and_evicted_ones_come_back() {
    for (faults, most) in [("", 64), ("program-cap=30", 30)] {
        let rig = Rig::new().after_self_tests(faults);
        let idle = stand_in::count("programs");
        let programs: Vec<Program> = (0..110).map(|step| adding(step.into())).collect();
        let load = |(step, program): (usize, &Program)| {
            Model::load(&program.path, &rig.options(Some(Route::ALL[step % 3])).as_is(true)).unwrap()
        };
        let mut models: Vec<Model> = programs.iter().enumerate().map(load).collect();
        for x in [1.0, 2.0] {
            for (step, model) in (0..).zip(&mut models) {
                let outputs = model.run(&[("x", fp16(&[1, 1, 2, 3], &[x]))]).unwrap();
                assert_eq!(values(&outputs.tensors[0].1), [x + f64::from(step); 6]);
                assert!(stand_in::count("programs") - idle <= most);
            }
        }
        assert!(stand_in::count("programs") >= most);
    }
}

#[test]
fn ten_thousand_queued_runs_from_four_threads_are_right() {
    for route in Route::ALL {
        let rig = Rig::of(adding(0.5));
        let mut model = rig.load(Some(route), true).unwrap();
        let mut fifty = || (0..50).map(|_| model.request(&[]).unwrap()).collect::<Vec<Request>>();
        let per_thread = [fifty(), fifty(), fifty(), fifty()];
        std::thread::scope(|scope| {
            for (thread, requests) in (0..).zip(&per_thread) {
                scope.spawn(move || {
                    for round in 0..50 {
                        let x = |slot: i32| [f64::from(slot), f64::from(round), f64::from(thread)];
                        let submit = |(slot, request): (i32, &Request)| {
                            request.buffer("x").unwrap().write(&fp16(&[1, 1, 2, 3], &x(slot))).unwrap();
                            request.submit()
                        };
                        let tickets: Vec<_> = (0..).zip(requests).map(submit).collect();
                        for ((slot, request), ticket) in (0..).zip(requests).zip(tickets) {
                            ticket.wait().unwrap();
                            assert_eq!(
                                values(&request.buffer("y").unwrap().read().unwrap()),
                                x(slot).map(|x| x + 0.5).repeat(2)
                            );
                        }
                    }
                });
            }
        });
    }
}

#[test]
fn the_engines_queue_fills_to_127_and_no_further() {
    let rig = Rig::new();
    let mut model = rig.load(Some(Route::Client), true).unwrap();
    model.run(&input(1)).unwrap();
    let request = model.request(&[]).unwrap();
    stand_in::misbehave("slow=5");
    let tickets: Vec<_> = (0..300).map(|_| request.submit()).collect();
    tickets.into_iter().for_each(|ticket| ticket.wait().unwrap());
    assert!((100..=127).contains(&stand_in::count("most_in_flight")));
}
