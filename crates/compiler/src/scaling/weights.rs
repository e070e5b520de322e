//! Sizes of weights, measured once however many functions use them.

use std::collections::HashMap;

use anekit_ir::{Constant, Graph, Node, Op};

/// Stored bytes by address and length.
type Identity = ([usize; 2], usize);
/// A weight, the gain of the norm before it, and their width.
type GainedWeight = (Identity, Option<Identity>, usize);

#[derive(Clone, Copy)]
pub struct Size {
    /// The largest finite magnitude.
    pub peak: f32,
    /// The root mean square of the finite elements that are not zero.
    pub typical: f32,
}

#[derive(Default)]
pub struct WeightStatistics {
    /// Each entry holds on to its tensors, so that no other can take their addresses.
    sizes: HashMap<Identity, (Constant, Size)>,
    longest_rows: HashMap<GainedWeight, (Constant, Option<Constant>, f32)>,
}

fn identity(constant: &Constant) -> Identity {
    (constant.addresses(), constant.stored().bytes().len())
}

/// Visits the stored values, without the constant's factor.
fn for_each_run(constant: &Constant, length: usize, visit: impl FnMut(&[f32])) {
    constant.unscaled().for_each_run(length, visit);
}

impl WeightStatistics {
    pub fn size(&mut self, constant: &Constant) -> Size {
        let (_, size) = self.sizes.entry(identity(constant)).or_insert_with(|| {
            let (mut peaks, mut total, mut count) = ([0f32; 16], 0f64, 0usize);
            for_each_run(constant, 4096, |run| {
                let (mut squares, mut counts) = ([0f32; 16], [0u32; 16]);
                for lanes in run.chunks(16) {
                    for (((peak, square), count), value) in
                        peaks.iter_mut().zip(&mut squares).zip(&mut counts).zip(lanes)
                    {
                        let magnitude = if value.abs() < f32::INFINITY { value.abs() } else { 0.0 };
                        *peak = if magnitude > *peak { magnitude } else { *peak };
                        *square += magnitude * magnitude;
                        *count += u32::from(magnitude > 0.0);
                    }
                }
                total += squares.iter().copied().map(f64::from).sum::<f64>();
                count += counts.iter().sum::<u32>() as usize;
            });
            let peak = peaks.into_iter().fold(0.0, f32::max);
            (
                constant.clone(),
                Size { peak, typical: ((total / count.max(1) as f64).sqrt() as f32).min(peak) },
            )
        });
        Size { peak: size.peak * constant.factor().abs(), typical: size.typical * constant.factor().abs() }
    }

    /// For a matmul of a norm's result with transposed weights, a bound on every partial sum that
    /// holds for any input: the normed row's length is at most the root of its width.
    pub fn bound_after_norm(&mut self, graph: &Graph, node: &Node) -> Option<f32> {
        /// Covers the rounding of the norm and of the weights.
        const MARGIN: f32 = 1.01;
        let call = graph.call(node);
        let plain = node.op == Op::Matmul && !call.flag("transpose_x") && call.flag("transpose_y");
        let weight = plain.then(|| call.constant("y")).flatten()?;
        let norm = graph.call(graph.producer(call.value("x")).filter(|norm| norm.op == Op::RmsNorm)?);
        let (gain, width) = (norm.constant("gamma"), weight.ty().width());
        if *norm.axes().ok()? != [norm.ty("x").rank() - 1]
            || gain.is_none() && norm.optional("gamma").is_some()
        {
            return None;
        }
        let key = (identity(weight), gain.map(identity), width);
        let (.., longest) = self.longest_rows.entry(key).or_insert_with(|| {
            let gains = gain.map_or_else(|| vec![1.0; width], |gain| gain.unscaled().to_tensor().to_f32());
            let mut longest = 0f32;
            for_each_run(weight, width, |row| {
                let mut squares = [0f32; 16];
                for (weights, gains) in row.chunks(16).zip(gains.chunks(16)) {
                    for ((square, weight), gain) in squares.iter_mut().zip(weights).zip(gains) {
                        *square += (weight * gain) * (weight * gain);
                    }
                }
                let length = squares.iter().sum::<f32>().sqrt();
                longest = if length.is_nan() { f32::INFINITY } else { longest.max(length) };
            });
            (weight.clone(), gain.cloned(), longest)
        });
        let factor = weight.factor() * gain.map_or(1.0, Constant::factor);
        Some(*longest * factor.abs() * (width as f32).sqrt() * MARGIN)
    }
}
