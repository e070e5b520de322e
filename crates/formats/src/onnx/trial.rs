//! Finds out whether the reader implements a node, before the shapes and values of its inputs are known.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anekit_base::{Error, ErrorKind, Result};
use anekit_ir::{Builder, Graph, Oracle, Tensor, Value};

use super::import::Importer;
use super::{Decoded, is_known, label, op_name, ports, proto, refuse};

/// For the inputs that leave them open: a rank and an extent.
const GUESSES: [(usize, usize); 6] = [(3, 1), (4, 16), (2, 1), (1, 1), (3, 16), (0, 1)];

/// Says that every value is 1.
#[derive(Default)]
struct Guesser {
    was_asked: AtomicBool,
}

impl Oracle for Guesser {
    fn value(&self, graph: &Graph, value: Value, _: &str) -> Result<Tensor> {
        self.was_asked.store(true, Ordering::Relaxed);
        let ty = graph.ty(value);
        Ok(Tensor::from_values(ty.clone(), std::iter::repeat_n(1.0, ty.count())))
    }

    fn asked(&self) -> Vec<Value> {
        Vec::new()
    }
}

/// `graph` has one node. An error that a wrong guess may have caused does not count against it.
pub fn try_out(graph: proto::Graph, opset: i64) -> Result<()> {
    let model = Decoded::new(Path::new("the model"), graph, Vec::new(), Some(opset))?;
    let (graph, node, mut refusal) = (&model.graph, &model.graph.node[0], None);
    if !is_known(node, &[]) {
        return Err(refuse(format_args!("the op {}", op_name(node))));
    }
    for guess in GUESSES {
        let guesser = Arc::new(Guesser::default());
        let Err(error) = attempt(&model, guess, guesser.clone()) else { return Ok(()) };
        let place = format!("{} `{}`: ", node.op_type, label(node));
        let error = Error::new(error.kind(), error.cause().trim_start_matches(&place), error.remedy());
        if graph.input.iter().all(ports::is_static) && !guesser.was_asked.load(Ordering::Relaxed) {
            return Err(error);
        }
        refusal = refusal.or((error.kind() == ErrorKind::Unsupported).then_some(error));
    }
    refusal.map_or(Ok(()), Err)
}

fn attempt(model: &Decoded, (rank, extent): (usize, usize), guesser: Arc<Guesser>) -> Result<()> {
    let guessed = |port: &proto::ValueInfo| {
        let shape = match &ports::tensor_type(port)?.shape {
            Some(shape) => {
                shape.dim.iter().map(|dimension| ports::fixed(dimension).unwrap_or(extent)).collect()
            }
            None => vec![extent; rank],
        };
        Ok((port.name.clone(), shape))
    };
    let shapes = model.graph.input.iter().map(guessed).collect::<Result<Vec<_>>>()?;
    let (mut b, mut inputs) = (Builder::consulting(Some(guesser)), Vec::new());
    b.folding(true);
    for (name, ty) in ports::input_types(&model.graph, &shapes)? {
        inputs.push((name, crate::Interface::default().input(&mut b, name, ty)?));
    }
    Importer::new(model, &mut b, &mut Default::default(), inputs).graph(&model.graph).map(drop)
}
