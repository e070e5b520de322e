//! Graph-to-graph passes, in the order in which they run.

mod attention;
mod decompose;
mod expand;
mod fold;
mod fuse_norms;
mod masked_scores;
mod masked_sums;
mod masks;
mod retype;
mod simplify;
mod tiling;
mod watch;
mod workarounds;

pub use attention::{softmax_weights, split_attention};
pub use decompose::decompose;
pub use expand::expand;
pub use fold::fold_constants;
pub use fuse_norms::fuse_norms;
pub use masked_scores::PLAIN_SCORES;
pub use retype::{retype, retyped_operands};
pub use simplify::simplify;
pub use watch::{exposed_values, peak};

use anekit_ir::Value;

/// Axes as a builder method takes them.
fn signed(axes: &[usize]) -> Vec<isize> {
    axes.iter().map(|&axis| axis as isize).collect()
}

/// What a pass gives back for a node with one result.
fn one(result: Value) -> Option<Vec<Value>> {
    Some(vec![result])
}
