//! Each op's reference against PyTorch and numpy.

use std::collections::{HashMap, HashSet};

use anekit_ir::{Builder, DType, Op, Presence, Slot, Tensor, Type};
use serde::Deserialize;

use crate::{evaluate, fixture, print_and_read, read_text};

#[derive(Deserialize)]
struct Case {
    name: String,
    mil: String,
    inputs: HashMap<String, Recorded>,
    outputs: HashMap<String, Recorded>,
}

#[derive(Deserialize)]
struct Recorded {
    dtype: DType,
    shape: Vec<usize>,
    values: Vec<f64>,
}

impl Recorded {
    fn tensor(&self) -> Tensor {
        Tensor::from_values(Type::new(self.dtype, &self.shape), self.values.iter().copied())
    }
}

#[test]
fn every_op_matches_pytorch_as_written_and_as_printed() {
    let cases: Vec<Case> = anekit_base::files::read_json(&fixture("ops.json")).unwrap();
    let mut covered = HashSet::new();
    for Case { name, mil, inputs, outputs } in cases {
        let written = read_text(&mil).unwrap_or_else(|error| panic!("{name}: {error}"));
        covered.extend(name.split(' ').next().and_then(Op::from_name));
        for graph in [print_and_read(&written).1, written] {
            let results = evaluate(&graph, |port| inputs[port].tensor());
            assert_eq!(results.len(), outputs.len(), "{name}");
            for (port, result) in graph.outputs().iter().zip(results) {
                let expected = &outputs[&port.name];
                assert_eq!(*result.shape, *expected.shape, "{name}");
                let close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-6 * (1.0 + b.abs());
                assert!(result.data.iter().zip(&expected.values).all(close), "{name}: {result:?}");
            }
        }
    }
    let missing: Vec<_> = Op::ALL.iter().filter(|op| !op.is_composite() && !covered.contains(op)).collect();
    assert!(missing.is_empty(), "tools/fixtures/ops.py has no case for {missing:?}");
}

const PREFACE: &str = "# Ops

These are the MIL ops that anekit reads and runs. Any other op, and any attribute value that is not
implemented, is refused by name. [`check`](check.md) says which of a model's ops go to the engine.
Optional operands are in italics, with their default if they have one. A tick marks the ops that
[gradients](graphs.md) pass through.

<!-- Made from crates/ir/src/ops by `ANEKIT_UPDATE=1 cargo test --test formats the_op_table`. -->

| Op | Operands | Result | Gradient |
|---|---|---|---|
";

fn describe(slot: &Slot) -> String {
    let default = match slot.presence {
        Presence::Required => return slot.name.into(),
        Presence::Optional => return format!("*{}*", slot.name),
        Presence::Int(int) => int.to_string(),
        Presence::Flag(flag) => flag.to_string(),
        Presence::Real(real) => format!("{real:?}"),
        Presence::Text(text) => text.into(),
    };
    format!("*{}*={default}", slot.name)
}

#[test]
fn the_op_table_in_the_docs_is_current() {
    let mut ops: Vec<_> = Op::ALL.iter().filter(|op| !op.is_composite()).collect();
    ops.sort_by_key(|op| op.name());
    let mut page = String::from(PREFACE);
    for op in ops {
        let (schema, tick) = (op.schema(), if op.has_gradient() { "✓" } else { "" });
        let operands = schema.slots.iter().map(describe).collect::<Vec<_>>().join(", ");
        page += &format!("| `{op}` | {operands} | {} | {tick} |\n", schema.doc.trim().replace('|', "\\|"));
    }
    let path = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/ops.md");
    if std::env::var_os("ANEKIT_UPDATE").is_some() {
        std::fs::write(&path, &page).unwrap();
    }
    let is_current = anekit_base::files::read_text(&path).unwrap().lines().eq(page.lines());
    assert!(is_current, "docs/ops.md is stale: run this test with ANEKIT_UPDATE=1");
}

#[test]
fn what_is_not_implemented_or_does_not_fit_is_refused_by_name() {
    let cases: Vec<Case> = anekit_base::files::read_json(&fixture("ops.json")).unwrap();
    for (name, from, to, cause) in [
        ("pad reflect", "reflect", "circular", "`mode` is \"circular\""),
        ("pad reflect", "[0, 2, 3, 1]", "[0, 3, 3, 1]", "cannot be reflected by 3"),
        ("lstm forward", "x = x", "x = x, clip = fp32(1)", "`clip` is not implemented"),
        ("lstm forward", "x = x", "x = x, activation = string(\"hard_sigmoid\")", "hard_sigmoid"),
        ("lstm forward", "forward", "bidirectional", "`initial_h` must be given with the shape [2, 6]"),
        ("gru", "x = x", "x = x, reset_after = bool(true)", "`reset_after` is not implemented"),
        ("einsum chw,whr->chr", "->chr", "->crh", "`equation`"),
        ("resize nearest", "([6, 4])", "([5, 4])", "only for whole factors"),
        ("topk -1", "k = int32(2)", "k = int32(5)", "`k` is 5"),
        ("pixel_shuffle", "int32(2)", "int32(3)", "does not divide"),
        ("constexpr_lut_to_dense packed", "([3, 5])", "([3, 6])", "not the bytes of"),
    ] {
        let mil = &cases.iter().find(|case| case.name == name).unwrap().mil;
        let error = read_text(&mil.replace(from, to)).unwrap_err();
        assert!(error.cause().contains(cause), "{name}: {error}");
    }
}

#[test]
fn a_folding_builder_computes_shape_arithmetic_and_keeps_large_results_as_ops() -> anekit_base::Result<()> {
    let mut b = Builder::new();
    let x = b.folding(true).input("x", Type::new(DType::Fp16, &[6, 7]))?;
    let shape = b.shape_of(x)?;
    let two = b.scalar_like(shape, 2.0);
    let halves = b.floor_div(shape, two)?;
    assert!(b.constant(halves).unwrap().to_tensor().values().eq([3.0, 3.0]) && b.nodes().is_empty());
    let large = b.fill(&[1 << 10, 1 << 10], Some(two))?;
    assert_eq!(b.producer(large).map(|node| node.op), Some(Op::Fill));
    Ok(())
}
