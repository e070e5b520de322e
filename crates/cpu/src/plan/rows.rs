//! Plans reductions, softmax and norms. The kernels work along the last axis, so other axes are
//! moved there as views.

use anekit_base::{Error, Result};
use anekit_ir::{Call, Op, Shape};
use anekit_kernels::{self as kernels, Layout, Norm, Reduction};

use super::{Planner, dense_floats};
use crate::step::Place;

/// The other axes in order, then `axes`.
fn order_ending_in(axes: &[usize], rank: usize) -> Shape {
    (0..rank).filter(|axis| !axes.contains(axis)).chain(axes.iter().copied()).collect()
}

impl Planner<'_> {
    /// `x` with `axes` merged into one last axis.
    fn merge_last(&mut self, x: &Place, axes: &[usize]) -> Result<Place> {
        let moved = x.with(x.layout.permuted(&order_ending_in(axes, x.shape().len())));
        let (kept, merged) = moved.shape().split_at(x.shape().len() - axes.len());
        let shape: Shape = kept.iter().copied().chain([merged.iter().product()]).collect();
        self.reshaped(moved, &shape)
    }

    /// The reverse of [`Planner::merge_last`], for a dense result.
    fn restore_axes(rows: &Place, axes: &[usize], shape: &[usize]) -> Place {
        let order = order_ending_in(axes, shape.len());
        let moved: Shape = order.iter().map(|&axis| shape[axis]).collect();
        let mut inverse: Shape = (0..shape.len()).collect();
        inverse.sort_by_key(|&position| order[position]);
        rows.with(Layout::dense(&moved).permuted(&inverse))
    }

    pub(super) fn reduce_op(&mut self, call: Call<'_>, shape: &[usize]) -> Result<Place> {
        let (mut x, dtype) = (call.value("x"), call.ty("x").dtype);
        let reduction = match (call.op, self.graph.producer(x)) {
            (Op::ReduceMax | Op::ReduceMean, Some(magnitude)) if magnitude.op == Op::Abs => {
                x = self.graph.call(magnitude).value("x");
                if call.op == Op::ReduceMax { Reduction::Peak } else { Reduction::MeanMagnitude }
            }
            (Op::ReduceMax, _) => Reduction::Max,
            (Op::ReduceMin, _) => Reduction::Min,
            (Op::ReduceSum, _) if self.mode.quirks().sum_ties_to_even && dtype.is_float() => {
                Reduction::SumTiesToEven
            }
            (Op::ReduceSum, _) => Reduction::Sum,
            (Op::ReduceMean, _) => Reduction::Mean,
            (Op::ReduceL1Norm, _) => Reduction::L1Norm,
            (Op::ReduceL2Norm, _) => Reduction::L2Norm,
            (Op::ReduceSumSquare, _) => Reduction::SumOfSquares,
            (op, _) => return Err(Error::internal(format!("{op} has no kernel"))),
        };
        let (x, mut axes) = (self.clean(x)?, call.axes()?);
        // Where the order does not matter, that of memory saves a copy.
        if matches!(reduction, Reduction::Max | Reduction::Min | Reduction::Peak) {
            axes.sort_by_key(|&axis| std::cmp::Reverse(x.layout.strides[axis]));
        }
        let rows = self.merge_last(&x, &axes)?;
        let arithmetic = self.arithmetic_for(dtype);
        let reduced = self.compute([rows], shape, move |pool, views, out| {
            kernels::reduce(pool, arithmetic, reduction, views[0], out)
        })?;
        if dtype.is_float() { Ok(reduced) } else { self.rounded(reduced, dtype) }
    }

    pub(super) fn softmax(&mut self, call: Call<'_>) -> Result<Place> {
        let (x, arithmetic) = (self.clean_operand(call, "x")?, self.mode.arithmetic());
        let axes = [call.axis(x.shape().len())?];
        let rows = self.merge_last(&x, &axes)?;
        let shares = self.compute([rows.clone()], rows.shape(), move |pool, views, out| {
            kernels::softmax(pool, arithmetic, views[0], out);
        })?;
        Ok(Self::restore_axes(&shares, &axes, x.shape()))
    }

    /// `layer_norm` or `rms_norm`, in fp32 with one rounding at the end.
    pub(super) fn norm(&mut self, call: Call<'_>) -> Result<Place> {
        let (x, axes, epsilon) = (self.clean_operand(call, "x")?, call.axes()?, call.real("epsilon") as f32);
        let (rows, centres) = (self.merge_last(&x, &axes)?, call.op == Op::LayerNorm);
        let (gain, bias) = (call.optional("gamma"), centres.then(|| call.optional("beta")).flatten());
        let mut reads = vec![rows.clone()];
        for value in gain.into_iter().chain(bias) {
            reads.push(self.clean(value).and_then(|place| self.dense(place))?);
        }
        let arithmetic = self.mode.arithmetic();
        let normed = self.compute(reads, rows.shape(), move |pool, views, out| {
            let gain = gain.map(|_| dense_floats(&views[1]));
            let bias = bias.map(|_| dense_floats(&views[views.len() - 1]));
            kernels::norm(pool, arithmetic, Norm { centres, epsilon, gain, bias }, views[0], out);
        })?;
        Ok(Self::restore_axes(&normed, &axes, x.shape()))
    }
}
