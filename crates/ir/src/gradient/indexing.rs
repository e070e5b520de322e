//! Lookups.

use anekit_base::{Error, Result};

use super::Step;
use crate::ops::gathered_position;
use crate::{Builder, Call, Op, Tensor, Value};

/// Fixed indices become a matrix of at most this many entries.
const LARGEST_SELECTION: usize = 1 << 20;

pub fn gather(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let (call, indices) = (step.call, step.call.value("indices"));
    if call.op != Op::GatherAlongAxis && call.int("batch_dims") != 0 {
        return Err(Error::unsupported(
            format!("{} has no gradient with `batch_dims`", call.op),
            "use gather_along_axis",
        ));
    }
    if let Some(gradient) = by_selection(b, call, g)? {
        return step.give("x", || Ok(gradient));
    }
    let zeros = b.zeros(call.ty("x").clone())?;
    step.give("x", || match call.op {
        Op::Gather => b.scatter(zeros, indices, g, call.int("axis"), "add", false),
        Op::GatherAlongAxis => b.scatter_along_axis(zeros, indices, g, call.int("axis"), "add", false),
        _ => b.scatter_nd(zeros, indices, g, "add", false),
    })
}

/// For the fixed indices of padding and resizing: a product with zeros and ones, which the engine can do.
fn by_selection(b: &mut Builder, call: Call<'_>, g: Value) -> Result<Option<Value>> {
    let Some(indices) = call.constant("indices").filter(|_| call.op == Op::Gather) else { return Ok(None) };
    let (shape, axis) = (call.shape("x"), call.axis(call.ty("x").rank())?);
    let (count, extent) = (indices.ty().count(), shape[axis]);
    if count.saturating_mul(extent) > LARGEST_SELECTION {
        return Ok(None);
    }
    let mut selection = vec![0.0; count * extent];
    for (row, index) in indices.to_tensor().values().enumerate() {
        selection[row * extent + gathered_position(index, extent)?] = 1.0;
    }
    let selection = b.add_constant(Tensor::from_values(b.ty(g).with_shape(&[count, extent]), selection));
    let sums = match shape[axis + 1..].iter().product() {
        1 => b
            .reshaped(g, &[&shape[..axis], &[count]].concat())
            .and_then(|g| b.matmul(g, selection, false, false)),
        inner => {
            let columns = b.reshaped(g, &[shape[..axis].iter().product(), count, inner])?;
            b.matmul(selection, columns, true, false)
        }
    }?;
    b.reshaped(sums, shape).map(Some)
}
