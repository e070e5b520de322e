//! The public graph API.

use anekit::graph::{Graph, Operand, Value};
use anekit::{Cache, DType, Model, Options, Result, Tensor};

use crate::support::{assert_close, tensor, values};

#[track_caller]
fn expect(graph: &Graph, inputs: &[(&str, Tensor)], expected: &[&[f64]]) -> Result<()> {
    let scratch = tempfile::tempdir().unwrap();
    for device in ["cpu", "sim"] {
        let options = Options::new().device(device.parse()?).threads(1).cache(Cache::at(scratch.path()));
        let outputs = Model::from_graph(graph, &options)?.run(inputs)?.tensors;
        assert_eq!(outputs.len(), expected.len());
        for ((name, found), expected) in outputs.iter().zip(expected) {
            assert_close(&format!("`{name}` on {device}"), &values(found), expected, 0.01);
        }
    }
    Ok(())
}

#[test]
fn gradients_have_gradients_and_are_zero_without_influence() -> Result<()> {
    let mut graph = Graph::new();
    let (x, idle) = (graph.input("x", DType::Fp32, &[3])?, graph.input("not used", DType::Fp32, &[2])?);
    let cubes = graph.mul(x, x).and_then(|squares| graph.mul(squares, x))?;
    let mut slopes = |of: Value| {
        let (total, one) = (graph.sum(of, &[], false)?, graph.scalar(1.0));
        graph.gradients(&[(total, one)], &[x, idle, of])
    };
    let first = slopes(cubes)?;
    let second = slopes(first[0])?;
    for (name, value) in [("x", first[0]), ("again", second[0]), ("idle", first[1]), ("ones", first[2])] {
        graph.output(name, value)?;
    }
    let inputs = [
        ("x", tensor(DType::Fp32, &[3], &[1.0, -2.0, 3.0])),
        ("not used", tensor(DType::Fp32, &[2], &[1.0])),
    ];
    expect(&graph, &inputs, &[&[3.0, 12.0, 27.0], &[6.0, -12.0, 18.0], &[0.0; 2], &[1.0; 3]])
}

#[test]
fn an_embedding_collects_the_gradients_of_repeated_tokens() -> Result<()> {
    let mut graph = Graph::new();
    let (table, ids) = (graph.input("table", DType::Fp16, &[3, 2])?, graph.input("ids", DType::Int32, &[3])?);
    let rows = graph.gather(table, ids, 0)?;
    let rows = graph.op("leaky_relu", &[("x", Operand::Value(rows)), ("alpha", Operand::Real(0.5))])?[0];
    let seed = graph.constant(&tensor(DType::Fp16, &[3, 2], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]));
    let gradient = graph.gradients(&[(rows, seed)], &[table])?[0];
    graph.output("gradient", gradient)?;
    let inputs = [
        ("table", tensor(DType::Fp16, &[3, 2], &[1.0, -1.0])),
        ("ids", tensor(DType::Int32, &[3], &[2.0, 0.0, 2.0])),
    ];
    expect(&graph, &inputs, &[&[3.0, 2.0, 0.0, 0.0, 6.0, 4.0]])
}

#[test]
fn mistakes_are_errors_that_name_their_cause() -> Result<()> {
    let (mut graph, mut other) = (Graph::new(), Graph::new());
    let (x, ids) = (graph.input("x", DType::Fp32, &[2, 3])?, graph.input("ids", DType::Int32, &[2])?);
    let (foreign, one, operand) =
        (other.input("x", DType::Fp32, &[2, 3])?, graph.scalar(1.0), Operand::Value(x));
    graph.label("head");
    let product = graph.op("reduce_prod", &[("x", operand)])?[0];
    for (error, cause) in [
        (graph.add(x, foreign).err(), "another graph"),
        (graph.linear(x, x, Some(foreign)).err(), "another graph"),
        (graph.shape(foreign).err(), "another graph"),
        (graph.output("y", foreign).err(), "another graph"),
        (graph.op("stack", &[("values", Operand::Values(&[x, foreign]))]).err(), "another graph"),
        (graph.gradients(&[(x, foreign)], &[x]).err(), "another graph"),
        (graph.input("x", DType::Fp32, &[1]).err(), "two ports are named `x`"),
        (graph.input("empty", DType::Fp32, &[0]).err(), "empty axis"),
        (graph.matmul(x, x).err(), "matmul `head`"),
        (graph.concat(&[], 0).err(), "one or more tensors"),
        (graph.max_pool(x, 2, 2).err(), "no spatial axis"),
        (graph.op("rellu", &[]).err(), "no op `rellu`"),
        (graph.op("relu", &[]).err(), "`x` is missing"),
        (graph.op("relu", &[("y", operand)]).err(), "no operand `y`"),
        (graph.op("relu", &[("x", operand), ("x", operand)]).err(), "`x` twice"),
        (graph.op("relu", &[("x", Operand::Int(1))]).err(), "must be one value"),
        (graph.op("softmax", &[("x", operand), ("axis", Operand::Text("last"))]).err(), "one int32"),
        (graph.gradients(&[(product, one)], &[x]).err(), "reduce_prod `head` has no gradient"),
        (graph.gradients(&[(x, one)], &[x]).err(), "the gradient given for"),
        (graph.gradients(&[(x, x)], &[one]).err(), "a constant has no gradient"),
        (graph.gradients(&[(x, x)], &[ids]).err(), "has no gradient"),
        (Model::from_graph(&graph, &Options::new()).err(), "no outputs"),
    ] {
        let error = error.unwrap_or_else(|| panic!("no error says {cause:?}"));
        assert!(error.cause().contains(cause), "{error} does not say {cause:?}");
    }
    Ok(())
}
