//! Softmax and the norms.

use anekit_base::Result;

use super::elementwise::max;
use crate::call::mistake;
use crate::{Array, Call, Semantics, Shape, Type};

pub fn sum_of_squares(xs: &[f64]) -> f64 {
    xs.iter().map(|x| x * x).sum()
}

pub fn mean(xs: &[f64]) -> f64 {
    xs.iter().sum::<f64>() / xs.len() as f64
}

pub fn largest(xs: &[f64]) -> f64 {
    xs.iter().copied().fold(f64::NEG_INFINITY, max)
}

pub fn softmax(x: &Array, axis: usize) -> Array {
    let shifted = |x: f64, top: f64| if x == top { 1.0 } else { (x - top).exp() };
    let shares = x.zip(&x.reduce(&[axis], largest), shifted);
    shares.zip(&shares.reduce(&[axis], |xs| xs.iter().sum()), |share, total| share / total)
}

pub const SOFTMAX: Semantics = Semantics::General {
    infer: |call| call.axis(call.ty("x").rank()).and_then(|_| call.numeric("x").cloned()),
    reference: |call, inputs, shape| Ok(softmax(&inputs[0], call.axis(shape.len())?)),
};

impl Call<'_> {
    /// The shape in which a norm's `gamma` and `beta` broadcast against `x`.
    pub fn norm_weight_shape(self) -> Result<Shape> {
        let axes = self.axes()?;
        let extent = |(axis, &extent)| if axes.contains(&axis) { extent } else { 1 };
        Ok(self.shape("x").iter().enumerate().map(extent).collect())
    }
}

fn infer(call: Call<'_>, weights: &[&str]) -> Result<Type> {
    let x = call.numeric("x")?;
    let expected: Shape = call.axes()?.iter().map(|&axis| x.shape[axis]).collect();
    for (name, weight) in weights.iter().filter_map(|name| Some((name, call.optional(name)?))) {
        call.expect_alike("x", weight)?;
        let found = call.graph.shape(weight);
        if found != expected.as_slice() {
            return Err(mistake(format!("`{name}` has the shape {found:?}, but must have {expected:?}")));
        }
    }
    Ok(x.clone())
}

/// Divides by the root mean square, then applies the norm's `gamma` and `beta`.
fn normalise(call: Call<'_>, x: &Array, mut weights: &[Array]) -> Result<Array> {
    let (epsilon, shape) = (call.real("epsilon"), call.norm_weight_shape()?);
    let root = x.reduce(&call.axes()?, |xs| (sum_of_squares(xs) / xs.len() as f64 + epsilon).sqrt());
    let mut result = x.zip(&root, |x, root| x / root);
    let spread = |weight: &Array| Array { shape: shape.clone(), data: weight.data.clone() };
    if call.optional("gamma").is_some() {
        result = result.zip(&spread(&weights[0]), |x, gamma| x * gamma);
        weights = &weights[1..];
    }
    Ok(weights.iter().fold(result, |result, beta| result.zip(&spread(beta), |x, beta| x + beta)))
}

pub const LAYER_NORM: Semantics = Semantics::General {
    infer: |call| infer(call, &["gamma", "beta"]),
    reference: |call, inputs, _| {
        let centred = inputs[0].zip(&inputs[0].reduce(&call.axes()?, mean), |x, mean| x - mean);
        normalise(call, &centred, &inputs[1..])
    },
};

pub const RMS_NORM: Semantics = Semantics::General {
    infer: |call| infer(call, &["gamma"]),
    reference: |call, inputs, _| normalise(call, &inputs[0], &inputs[1..]),
};

/// Not a [`Semantics::Reduce`]: passes take those to scale with their operand.
pub const PRODUCT: Semantics = Semantics::General {
    infer: |call| call.reduced_type(),
    reference: |call, inputs, _| Ok(inputs[0].reduce(&call.axes()?, |xs| xs.iter().product())),
};
