//! Checks a whole graph, so that a pass that breaks one is named at once.

use anekit_base::{Error, Result};

use crate::{Graph, Source};

/// Reports every value that is read before it is made or has another type than its op infers.
pub fn verify(graph: &Graph) -> Result<()> {
    let mut made: Vec<bool> =
        graph.values.iter().map(|(_, source)| !matches!(source, Source::Node(_))).collect();
    let mut faults = Vec::new();
    for node in graph.nodes() {
        let place = format_args!("{} `{}`", node.op, node.label);
        if !node.inputs().all(|input| made.get(input.index()) == Some(&true)) {
            faults.push(format!("{place} reads a value before it is made"));
        } else {
            match graph.call(node).infer() {
                Ok(types) if types.iter().eq(node.results.iter().map(|&result| graph.ty(result))) => {}
                Ok(types) => faults.push(format!("{place} gives {}, not its recorded type", types[0])),
                Err(error) => faults.push(format!("{place}: {}", error.cause())),
            }
        }
        node.results.iter().for_each(|result| made[result.index()] = true);
    }
    for port in graph.outputs().iter().filter(|port| !made[port.value.index()]) {
        faults.push(format!("the output `{}` is never made", port.name));
    }
    if faults.is_empty() { Ok(()) } else { Err(Error::internal(faults.join("; "))) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Builder, DType, Type};

    #[test]
    fn every_fault_is_reported_with_its_op() {
        let mut b = Builder::new();
        let x = b.input("x", Type::new(DType::Fp16, &[2])).unwrap();
        let first = b.label("first").relu(x).unwrap();
        let second = b.label("second").tanh(first).unwrap();
        b.output("y", second).unwrap();
        let mut graph = b.finish();
        verify(&graph).unwrap();

        graph.nodes.swap(0, 1);
        graph.values[first.index()].0.shape[0] = 3;
        let cause = verify(&graph).unwrap_err().cause().to_owned();
        assert!(cause.contains("tanh `second` reads") && cause.contains("relu `first` gives"), "{cause}");
    }
}
