//! Buffers and queued runs through the public API.

use anekit::{ErrorKind, Model, Options};

use crate::support::{Program, fp16, values};

/// `y = 3 * x + 1`
fn affine() -> Program {
    Program::build(&[("x", fp16(&[1, 2, 3, 5], &[0.0]))], |b, x| {
        let (three, one) = (b.scalar_like(x[0], 3.0), b.scalar_like(x[0], 1.0));
        let tripled = b.label("triple").mul(x[0], three)?;
        b.add(tripled, one)
    })
}

/// One request's output is the next one's input, and a third updates its buffer in place.
pub fn chain(options: impl Fn(&Program) -> Options) {
    let program = affine();
    let mut model = Model::load(&program.path, &options(&program)).unwrap();
    let first = model.request(&[]).unwrap();
    let second = model.request(&[("x", &first.buffer("y").unwrap())]).unwrap();
    let state = second.buffer("y").unwrap();
    let third = model.request(&[("x", &state), ("y", &state)]).unwrap();
    for start in [1.0, 2.0] {
        first.buffer("x").unwrap().write(&fp16(&[1, 2, 3, 5], &[start, 0.0])).unwrap();
        let tickets = [&first, &second, &third, &third].map(|request| request.submit());
        assert_eq!(values(&state.read().unwrap()), [81.0 * start + 40.0, 40.0].repeat(15));
        tickets.into_iter().for_each(|ticket| ticket.wait().unwrap());
    }
}

#[test]
fn requests_share_buffers_and_run_in_order() {
    for (device, as_is) in [("cpu", false), ("sim", false), ("sim", true)] {
        chain(|program| program.options(device).as_is(as_is));
    }
}

#[test]
fn a_queued_overflow_reaches_its_own_ticket() {
    let program = affine();
    let request = Model::load(&program.path, &program.options("sim")).unwrap().request(&[]).unwrap();
    let tickets = [30000.0, 1.0].map(|x| {
        request.buffer("x").unwrap().write(&fp16(&[1, 2, 3, 5], &[x])).unwrap();
        request.submit()
    });
    let [overflowed, fine] = tickets.map(|ticket| ticket.wait());
    assert_eq!((overflowed.unwrap_err().kind(), fine.is_ok()), (ErrorKind::Overflow, true));
}

#[test]
fn a_wrong_port_shape_or_buffer_is_named() {
    let (program, other) = (affine(), Program::build(&[("x", fp16(&[4], &[0.0]))], |b, x| b.relu(x[0])));
    let mut model = Model::load(&program.path, &program.options("sim")).unwrap();
    let narrow =
        Model::load(&other.path, &other.options("sim")).unwrap().request(&[]).unwrap().buffer("y").unwrap();
    assert!(model.request(&[("z", &narrow)]).err().unwrap().cause().contains("no port `z`"));
    assert!(model.request(&[("x", &narrow)]).err().unwrap().cause().contains("[4]"));
    assert!(narrow.write(&fp16(&[5], &[0.0])).unwrap_err().cause().contains("[5]"));
}
