//! Short spellings that the rules share.

use anekit_base::Result;

use crate::{Builder, Shape, Tensor, Type, Value};

pub fn signed(axes: &[usize]) -> Vec<isize> {
    axes.iter().map(|&axis| axis as isize).collect()
}

/// `shape` with leading ones, up to `rank` axes.
pub fn with_rank(shape: &[usize], rank: usize) -> Shape {
    std::iter::repeat_n(1, rank - shape.len()).chain(shape.iter().copied()).collect()
}

impl Builder {
    pub(super) fn zeros(&mut self, ty: Type) -> Result<Value> {
        let bytes = vec![0; ty.byte_len()];
        Ok(self.add_constant(Tensor::new(ty, bytes.into())?))
    }

    /// `x * factor`.
    pub(super) fn times(&mut self, x: Value, factor: f64) -> Result<Value> {
        if factor == 1.0 {
            return Ok(x);
        }
        let factor = self.scalar_like(x, factor);
        self.mul(x, factor)
    }

    /// `x + term`.
    pub(super) fn plus(&mut self, x: Value, term: f64) -> Result<Value> {
        if term == 0.0 {
            return Ok(x);
        }
        let term = self.scalar_like(x, term);
        self.add(x, term)
    }

    /// `total - x`.
    pub(super) fn rest_of(&mut self, total: f64, x: Value) -> Result<Value> {
        let total = self.scalar_like(x, total);
        self.sub(total, x)
    }

    /// Multiplies from left to right.
    pub(super) fn product(&mut self, first: Value, factors: &[Value]) -> Result<Value> {
        factors.iter().try_fold(first, |product, &factor| self.mul(product, factor))
    }

    /// 1 where `x` is above 0, and 0 elsewhere.
    pub(super) fn is_positive(&mut self, x: Value) -> Result<Value> {
        self.relu(x).and_then(|positive| self.sign(positive))
    }

    /// 1 where `x` equals `y`, and 0 elsewhere.
    pub(super) fn is_same(&mut self, x: Value, y: Value) -> Result<Value> {
        let distance = self.sub(x, y).and_then(|difference| self.abs(difference))?;
        self.sign(distance).and_then(|differs| self.rest_of(1.0, differs))
    }

    /// Repeats `x` along its axes of extent 1 until it has `shape`.
    pub(super) fn spread(&mut self, x: Value, shape: &[usize]) -> Result<Value> {
        if self.shape(x) == shape {
            return Ok(x);
        }
        let reps: Shape = shape.iter().zip(self.shape(x)).map(|(all, own)| all / own).collect();
        self.tile(x, &reps)
    }

    /// Undoes a broadcast from `own` to `full`. Neither `gradient` nor the result need be spread.
    pub(super) fn summed_to(&mut self, gradient: Value, full: &[usize], own: &[usize]) -> Result<Value> {
        let (padded, given) = (with_rank(own, full.len()), Shape::from(self.shape(gradient)));
        let repeated = (0..full.len()).filter(|&axis| padded[axis] < full[axis]);
        let (summed, alike): (Vec<usize>, Vec<usize>) = repeated.partition(|&axis| given[axis] > 1);
        let sums =
            if summed.is_empty() { gradient } else { self.reduce_sum(gradient, &signed(&summed), true)? };
        let sums = self.times(sums, alike.iter().map(|&axis| full[axis] as f64).product())?;
        let shape = Shape::from(&self.shape(sums)[full.len() - own.len()..]);
        self.reshaped(sums, &shape)
    }
}
