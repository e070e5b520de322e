//! Computes ops on constants once, compressed weights among them. Those in a form that the chip
//! reads become constants that are still compressed.

use anekit_base::Result;
use anekit_ir::{Constant, Graph, Semantics, rewrite};

use super::one;

/// Results above this many elements are not made from smaller operands, as a `tile` would do.
const MOST_GROWTH: usize = 1 << 20;

pub fn fold_constants(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |rewriter, node| {
        if let Some(weights) = graph.call(node).compressed() {
            return Ok(one(rewriter.new.add_constant(weights)));
        }
        let inputs: Vec<_> = node.inputs().map(|input| rewriter.get(input)).collect();
        let constants: Option<Vec<Constant>> =
            inputs.iter().map(|&input| rewriter.new.constant(input).cloned()).collect();
        let (Some(constants), result) = (constants, graph.ty(node.result())) else { return Ok(None) };
        if matches!(node.op.schema().semantics, Semantics::Reshape(_)) {
            return Ok(one(rewriter.new.reshaped(inputs[0], &result.shape)?));
        }
        let given: usize = constants.iter().map(|constant| constant.ty().count()).sum();
        if !node.op.is_constexpr() && result.count() > given.max(MOST_GROWTH) {
            return Ok(None);
        }
        let results =
            graph.call(node).folded(&constants.iter().map(Constant::to_tensor).collect::<Vec<_>>())?;
        Ok(Some(results.into_iter().map(|tensor| rewriter.new.add_constant(tensor)).collect()))
    })
}
