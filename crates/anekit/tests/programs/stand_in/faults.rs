//! Faults that begin after the self-test. Each ends in the right answer or a clear error.

use anekit::{ErrorKind, Model};
use anekit_apple::{Route, stand_in};

use super::{Rig, input};
use crate::support::{distance, first};

#[test]
fn a_route_that_fails_a_program_gives_way_to_the_next() {
    for fault in [
        "refuse=tanh",
        "exception-compile",
        "hang-compile",
        "interleave",
        "wrong-over=4",
        "evaluate-error",
        "no-without-error",
        "exception-evaluate",
    ] {
        let rig = Rig::new().after_self_tests(&format!("{fault}@client"));
        rig.assert_right(&mut rig.load(None, true).unwrap(), true);
        assert_eq!((rig.noticed("the client route"), rig.noticed("")), (1, 1), "{fault}: {:?}", rig.notices);
    }
}

#[test]
fn an_op_that_every_route_refuses_is_named_and_runs_on_the_host() {
    let rig = Rig::ending_in(anekit_ir::Builder::softsign).after_self_tests("refuse=softsign");
    rig.assert_right(&mut rig.load(None, false).unwrap(), false);
    assert_eq!((rig.noticed("softsign `squash` runs on the host"), rig.noticed("runs on the host")), (1, 1));

    // The refusal is remembered: no compile is tried in vain again.
    rig.notices.lock().unwrap().clear();
    rig.assert_right(&mut rig.load(None, false).unwrap(), false);
    assert_eq!((rig.noticed("softsign `squash` runs on the host"), rig.noticed("gave up")), (1, 0));

    let error = rig.load(None, true).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Refused);
    assert!(error.cause().contains("com.apple.appleneuralengine.compiler"), "{error}");
}

#[test]
fn a_program_that_is_too_large_or_comes_out_wrong_is_split() {
    for fault in ["refuse-over=4", "wrong-over=4"] {
        let rig = Rig::new().after_self_tests(fault);
        rig.assert_right(&mut rig.load(None, false).unwrap(), false);
        assert!(rig.noticed("gave up") >= 3 && rig.noticed("on the host") == 0, "{:?}", rig.notices);
        let error = rig.load(None, true).and_then(|mut model| model.run(&input(1))).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
    }
}

#[test]
fn pieces_keep_an_input_that_is_also_the_output() {
    let rig = Rig::of(crate::support::Program::build(&input(0)[..1], |b, x| {
        let doubled = b.add(x[0], x[0])?;
        let squashed = b.tanh(doubled)?;
        b.sub(squashed, x[0])
    }));
    let rig = rig.after_self_tests("wrong-over=3");
    let [found, expected] = [rig.options(None), rig.program.options("sim")].map(|options| {
        let mut model = Model::load(&rig.program.path, &options).unwrap();
        let state = model.request(&[]).unwrap().buffer("x").unwrap();
        let request = model.request(&[("x", &state), ("y", &state)]).unwrap();
        state.write(&input(1)[0].1).and_then(|()| request.run()).and_then(|()| request.run()).unwrap();
        state.read().unwrap()
    });
    assert!(found == expected && rig.noticed("differs from the simulator") >= 3);
}

#[test]
fn the_comparison_leaves_room_for_tables_and_can_be_turned_off() {
    let rig = Rig::new().after_self_tests("approximate");
    let expected = first(&rig.program.run_as_is("sim", &input(1)).unwrap());
    let off = distance(&first(&rig.load(None, true).unwrap().run(&input(1)).unwrap()), &expected);
    assert!(off > 0.0 && off < 0.01 && rig.noticed("") == 0);

    let rig = Rig::new().after_self_tests("wrong-over=4");
    let mut unchecked = Model::load(&rig.program.path, &rig.options(None).as_is(true).verify(false)).unwrap();
    assert!(distance(&first(&unchecked.run(&input(1)).unwrap()), &expected) > 0.1);
}

#[test]
fn a_trusted_program_that_fails_gives_apples_error_and_then_works_again() {
    for (fault, kind, words) in [
        ("evaluate-error", ErrorKind::Device, "status=0x16"),
        ("no-without-error", ErrorKind::Device, "without an error"),
        ("exception-evaluate", ErrorKind::Device, "xception"),
        ("hang-evaluate", ErrorKind::Timeout, "stand-in"),
    ] {
        let rig = Rig::new();
        let mut model = rig.load(None, true).unwrap();
        rig.assert_right(&mut model, true);
        stand_in::misbehave(&format!("{fault}*1"));
        let error = model.run(&input(1)).unwrap_err();
        assert!(error.kind() == kind && error.cause().contains(words), "{fault}: {error}");
        if kind == ErrorKind::Timeout {
            model = rig.load(None, true).unwrap();
        }
        rig.assert_right(&mut model, true);
    }
}

#[test]
fn a_handler_that_fails_or_never_fires_ends_its_ticket() {
    for route in [Route::Client, Route::InMemory] {
        for (fault, kind) in [
            ("handler-never", ErrorKind::Timeout),
            ("handler-after-no", ErrorKind::Device),
            ("evaluate-error", ErrorKind::Device),
            ("no-without-error", ErrorKind::Device),
        ] {
            let rig = Rig::new();
            let mut model = rig.load(Some(route), true).unwrap();
            rig.assert_right(&mut model, true);
            let request = model.request(&[]).unwrap();
            stand_in::misbehave(&format!("{fault}*1"));
            assert_eq!(request.submit().wait().unwrap_err().kind(), kind, "{fault}");
            model.request(&[]).unwrap().submit().wait().unwrap();
        }
    }
}

#[test]
fn a_marker_that_a_crash_left_makes_the_library_skip_the_route() {
    const CACHE: &str = "CRASHING_CACHE";
    let rig = Rig::new();
    let cache = std::env::var_os(CACHE).map_or(rig.program.scratch.path().join("cache"), Into::into);
    let load = |route| {
        Model::load(&rig.program.path, &rig.options(route).as_is(true).cache(anekit::Cache::at(&cache)))
    };
    // This test is its own child process.
    if std::env::var_os(CACHE).is_some() {
        stand_in::misbehave("crash-load@client");
        drop(load(None));
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    assert_eq!(
        child.arg("a_marker_that_a_crash_left").env(CACHE, &cache).output().unwrap().status.code(),
        None
    );

    stand_in::misbehave("crash-load@client");
    rig.assert_right(&mut load(None).unwrap(), true);
    assert!(load(Some(Route::Client)).err().unwrap().cause().contains("may crash"));
}
