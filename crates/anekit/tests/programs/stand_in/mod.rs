//! The `ane` device on the stand-in for Apple's frameworks. Faults and counters are global, so these
//! tests run one at a time.

mod endurance;
mod events;
mod faults;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use anekit::{Event, Model, Options, Tensor};
use anekit_apple::{Route, stand_in};
use anekit_ir::{Builder, Value};

use crate::support::{Program, fp16, noise, project};

/// Each test's own program and cache, with the notices given so far.
struct Rig {
    program: Program,
    notices: Arc<Mutex<Vec<String>>>,
}

fn input(seed: u64) -> [(&'static str, Tensor); 2] {
    [
        ("x", fp16(&[1, 2, 3, 5], &noise(seed, 30, 2.0))),
        ("bias", fp16(&[1, 1, 1, 7], &noise(seed + 1, 7, 1.0))),
    ]
}

impl Rig {
    /// Eight ops in forms that every route takes, one of them a `tanh`. Each has other weights, so that
    /// Apple's cache does not know it.
    fn new() -> Self {
        Self::ending_in(Builder::tanh)
    }

    fn ending_in(activation: fn(&mut Builder, Value) -> anekit::Result<Value>) -> Self {
        static SEED: AtomicU64 = AtomicU64::new(7);
        let seed = SEED.fetch_add(1, Ordering::Relaxed);
        Self::of(Program::build(&input(0), |b, inputs| {
            let mut y = project(b.label("first"), inputs[0], 7, &noise(seed, 35, 1.0))?;
            for layer in 0..3 {
                y = b.label(format!("layer{layer}")).add(y, inputs[1])?;
                y = project(b, y, 7, &noise(layer, 49, 0.5))?;
            }
            activation(b.label("squash"), y)
        }))
    }

    fn of(program: Program) -> Self {
        stand_in::misbehave("");
        Self { program, notices: Arc::default() }
    }

    fn options(&self, route: Option<Route>) -> Options {
        let notices = self.notices.clone();
        let mut options = self.program.options("ane").on_event(move |event| {
            if let Event::Notice(text) = event {
                notices.lock().unwrap().push(text.into());
            }
        });
        options.settings_mut().route = route;
        options
    }

    fn load(&self, route: Option<Route>, as_is: bool) -> anekit::Result<Model> {
        Model::load(&self.program.path, &self.options(route).as_is(as_is))
    }

    /// Lets every route pass its self-test, and only then starts to misbehave.
    fn after_self_tests(self, faults: &str) -> Self {
        for route in Route::ALL {
            self.options(Some(route)).settings_mut().open_devices(None).unwrap();
        }
        stand_in::misbehave(faults);
        self
    }

    #[track_caller]
    fn assert_right(&self, model: &mut Model, as_is: bool) {
        let mut simulated =
            Model::load(&self.program.path, &self.program.options("sim").as_is(as_is)).unwrap();
        for seed in [1, 5] {
            assert_eq!(
                model.run(&input(seed)).unwrap().tensors,
                simulated.run(&input(seed)).unwrap().tensors
            );
        }
    }

    fn noticed(&self, words: &str) -> usize {
        self.notices.lock().unwrap().iter().filter(|notice| notice.contains(words)).count()
    }
}

#[test]
fn every_route_gives_the_bits_of_the_simulator_with_any_strides() {
    for faults in ["", "row-alignment=128", "plane-padding", "uniform-surfaces", "flaky-load"] {
        for (route, as_is) in Route::ALL.into_iter().flat_map(|route| [(route, true), (route, false)]) {
            let rig = Rig::new();
            stand_in::misbehave(faults);
            let mut model = rig.load(Some(route), as_is).unwrap_or_else(|error| panic!("{faults}: {error}"));
            assert_eq!(model.device(), "ane:m4 (stand-in)");
            rig.assert_right(&mut model, as_is);
            assert_eq!(rig.noticed(""), 0, "{faults} on {route:?}: {:?}", rig.notices);
        }
    }
}

#[test]
fn a_buffer_passes_between_programs_on_every_route() {
    for faults in
        ["", "row-alignment=128", "plane-padding", "uniform-surfaces", "handler-early", "handler-twice"]
    {
        for (route, as_is) in Route::ALL.into_iter().flat_map(|route| [(route, true), (route, false)]) {
            stand_in::misbehave(faults);
            crate::requests::chain(|program| {
                let mut options = program.options("ane").as_is(as_is);
                options.settings_mut().route = Some(route);
                options
            });
        }
    }
}

#[test]
fn apples_cache_is_used_when_warm_and_purged_when_stale() {
    let rig = Rig::new().after_self_tests("");
    for (faults, compiles) in [("", 1), ("", 0), ("stale-cache", 1)] {
        stand_in::misbehave(faults);
        let before = stand_in::count("compiles");
        rig.assert_right(&mut rig.load(None, true).unwrap(), true);
        assert_eq!(stand_in::count("compiles") - before, compiles, "{faults}");
    }
}

#[test]
fn a_file_that_is_rewritten_in_place_does_not_bring_back_old_weights() {
    let rig = Rig::new();
    rig.assert_right(&mut rig.load(Some(Route::Client), true).unwrap(), true);
    let path = rig.program.scratch.path().join("weights/weight.bin");
    let mut weights = std::fs::read(&path).unwrap();
    weights[129] ^= 0x80;
    std::fs::write(path, weights).unwrap();
    let mut unchecked =
        Model::load(&rig.program.path, &rig.options(Some(Route::Client)).as_is(true).verify(false)).unwrap();
    rig.assert_right(&mut unchecked, true);
}
