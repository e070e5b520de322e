//! Fits `weight = row scale * table[index] * column scale`, and chooses the indices.
//!
//! The table comes from k-means, in turns with a search for each row's scale. Given the inputs' moments,
//! columns are rounded one by one and each takes up the errors before it, as in GPTQ and QuIP.

use half::f16;

use super::moments::{Feedback, Moments, dot};
use crate::Vectors;
use crate::simd::{Lanes, Vector, with_lanes};

/// Rows that are worked on side by side.
const ABREAST: usize = 32;
/// The histogram of scaled weights has this many bins, and reaches this far on each side.
const BINS: usize = 2048;
const REACH: f32 = 16.0;
/// The factors by which a row's scale may change in one turn.
const TRIALS: [f32; 8] = [1.0, 0.76, 0.87, 0.94, 1.07, 1.15, 1.32, 1.6];
const TURNS: usize = 2;

type Table = [f32; 16];
/// One column of some rows.
type Stripe = [f32; ABREAST];

pub struct Palette {
    /// Two to a byte, low half first.
    pub indices: Vec<u8>,
    /// fp16 values.
    pub table: Table,
    pub row_scales: Vec<f32>,
    /// Only where the inputs' moments were known.
    pub column_scales: Option<Vec<f32>>,
}

/// `weights` has rows that are `depth` long. Gives `None` unless their squares are finite.
pub fn palette(
    vectors: Vectors,
    weights: &[f32],
    depth: usize,
    moments: Option<&Moments>,
) -> Option<Palette> {
    if !dot(weights, weights).is_finite() {
        return None;
    }
    let energies = moments.map_or_else(|| vec![1.0; depth], Moments::energies);
    let columns = if moments.is_some() { column_scales(weights, &energies) } else { vec![1.0; depth] };
    let importance: Vec<f32> =
        energies.iter().zip(&columns).map(|(energy, scale)| energy * scale * scale).collect();
    let (mut stripes, mut scales) = normalized(weights, &columns);
    let mut table = [0.0; 16];
    for _ in 0..TURNS {
        table = k_means(&histogram(&stripes, &scales, &importance));
        for (stripes, scales) in stripes.chunks_mut(depth).zip(&mut scales) {
            with_lanes!(vectors.0, |l| rescale(l, stripes, scales, &table, &importance));
        }
    }
    let feedback = moments.map(|moments| moments.feedback(&columns));
    let mut indices = vec![0; weights.len().div_ceil(2)];
    for (group, stripes) in stripes.chunks_mut(depth).enumerate() {
        with_lanes!(vectors.0, |l| choose(l, stripes, &table, feedback.as_deref()));
        for lane in 0..ABREAST.min(weights.len() / depth - group * ABREAST) {
            for (stripe, at) in stripes.iter().zip((group * ABREAST + lane) * depth..) {
                indices[at / 2] |= (stripe[lane] as u8) << (at % 2 * 4);
            }
        }
    }
    // The table takes the weights' size, so that sums keep theirs.
    let scales = &scales.as_flattened()[..weights.len() / depth];
    let size = (scales.iter().sum::<f32>() / scales.len() as f32).log2().round().clamp(-8.0, 8.0).exp2();
    Some(Palette {
        indices,
        table: table.map(|entry| f16::from_f32(entry * size).into()),
        row_scales: scales.iter().map(|scale| scale / size).collect(),
        column_scales: moments.map(|_| columns),
    })
}

/// Finer steps for columns with small weights or large inputs. The geometric mean is about 1.
fn column_scales(weights: &[f32], energies: &[f32]) -> Vec<f32> {
    let mut squares = vec![1e-6; energies.len()];
    for row in weights.chunks_exact(energies.len()) {
        let factor = dot(row, row).max(f32::MIN_POSITIVE).recip();
        squares.iter_mut().zip(row).for_each(|(square, weight)| *square += weight * weight * factor);
    }
    let logs: Vec<f32> =
        squares.iter().zip(energies).map(|(square, energy)| (square / energy).ln() / 4.0).collect();
    let mean = logs.iter().sum::<f32>() / logs.len() as f32;
    logs.iter().map(|log| (log - mean).exp().clamp(1.0 / 16.0, 16.0)).collect()
}

/// The weights divided by their column's scale and by their row's root mean square, and those.
fn normalized(weights: &[f32], columns: &[f32]) -> (Vec<Stripe>, Vec<Stripe>) {
    let (depth, groups) = (columns.len(), (weights.len() / columns.len()).div_ceil(ABREAST));
    let (mut stripes, mut scales) = (vec![[0.0; ABREAST]; groups * depth], vec![[0.0; ABREAST]; groups]);
    for (index, row) in weights.chunks_exact(depth).enumerate() {
        let row: Vec<f32> = row.iter().zip(columns).map(|(weight, scale)| weight / scale).collect();
        let scale = (dot(&row, &row) / depth as f32).sqrt();
        if scale.is_normal() {
            let (group, lane, inverse) = (index / ABREAST, index % ABREAST, scale.recip());
            scales[group][lane] = scale;
            stripes[group * depth..]
                .iter_mut()
                .zip(row)
                .for_each(|(stripe, weight)| stripe[lane] = weight * inverse);
        }
    }
    (stripes, scales)
}

/// What an error costs, summed over the weights in each bin.
fn histogram(stripes: &[Stripe], scales: &[Stripe], importance: &[f32]) -> Vec<f64> {
    let mut bins = vec![0.0; BINS];
    for (stripes, scales) in stripes.chunks(importance.len()).zip(scales) {
        for (stripe, importance) in stripes.iter().zip(importance) {
            for (weight, scale) in stripe.iter().zip(scales) {
                let bin = ((weight + REACH) * (BINS as f32 / 2.0 / REACH)) as u32 as usize;
                bins[bin.min(BINS - 1)] += f64::from(importance * scale * scale);
            }
        }
    }
    bins
}

/// Lloyd's algorithm, from the density that is best for fine steps: the cube root of the weights'.
fn k_means(bins: &[f64]) -> Table {
    let centre = |bin: usize| (bin as f64 + 0.5) * f64::from(2.0 * REACH) / BINS as f64 - f64::from(REACH);
    let running = |term: &dyn Fn(usize) -> f64| -> Vec<f64> {
        let sums = (0..BINS).scan(0.0, |sum, bin| Some(std::mem::replace(sum, *sum + term(bin)) + term(bin)));
        std::iter::once(0.0).chain(sums).collect()
    };
    let (mass, moment) = (running(&|bin| bins[bin]), running(&|bin| bins[bin] * centre(bin)));
    let density = running(&|bin| bins[bin].cbrt());
    let mut table: [f64; 16] = std::array::from_fn(|entry| {
        centre(
            density
                .partition_point(|&sum| sum < density[BINS] * (entry as f64 + 0.5) / 16.0)
                .saturating_sub(1),
        )
    });
    for _ in 0..100 {
        let edge = |entry: usize| match entry {
            0 => 0,
            16 => BINS,
            _ => (((table[entry - 1] + table[entry]) / 2.0 / f64::from(REACH) + 1.0) * (BINS / 2) as f64)
                .round() as usize,
        };
        table = std::array::from_fn(|entry| {
            let (start, end) = (edge(entry).min(BINS), edge(entry + 1).min(BINS));
            let own = mass[end] - mass[start];
            if own > mass[BINS] * 1e-12 { (moment[end] - moment[start]) / own } else { table[entry] }
        });
    }
    table.map(|entry| f16::from_f64(entry).into())
}

/// For each lane, the one of `choices` that belongs to the nearest entry of the ascending `table`.
#[inline(always)]
fn nearest<L: Lanes>(weight: Vector<L>, table: &Table, choices: &Table) -> Vector<L> {
    let mut chosen = weight.all(choices[0]);
    for entry in 1..16 {
        let is_above = weight.at_least(weight.all((table[entry - 1] + table[entry]) / 2.0));
        chosen = is_above.select(weight.all(choices[entry]), chosen);
    }
    chosen
}

/// Gives each row the scale with which the table suits it best.
#[inline(always)]
fn rescale<L: Lanes>(l: L, stripes: &mut [Stripe], scales: &mut Stripe, table: &Table, importance: &[f32]) {
    for lane in (0..ABREAST).step_by(L::N) {
        let (mut best, mut least) = (Vector::splat(l, 1.0), Vector::splat(l, f32::INFINITY));
        for trial in TRIALS {
            let (stretched, mut cost) = (table.map(|entry| entry * trial), best.all(0.0));
            for (stripe, &importance) in stripes.iter().zip(importance) {
                let weight = Vector::load(l, &stripe[lane..]);
                let error = weight - nearest(weight, &stretched, &stretched);
                cost = cost.add_product(error * error, error.all(importance));
            }
            let is_worse = cost.at_least(least);
            (best, least) = (is_worse.select(best, best.all(trial)), is_worse.select(least, cost));
        }
        (Vector::load(l, &scales[lane..]) * best).store(&mut scales[lane..]);
        for stripe in stripes.iter_mut() {
            (Vector::load(l, &stripe[lane..]) / best).store(&mut stripe[lane..]);
        }
    }
}

/// Replaces each weight with its index.
#[inline(always)]
fn choose<L: Lanes>(l: L, stripes: &mut [Stripe], table: &Table, feedback: Option<&[Feedback]>) {
    let numbers: Table = std::array::from_fn(|entry| entry as f32);
    let Some(blocks) = feedback else {
        for weights in stripes.as_flattened_mut().chunks_exact_mut(L::N) {
            nearest(Vector::load(l, weights), table, &numbers).store(weights);
        }
        return;
    };
    for Feedback { order, shares } in blocks {
        let mut errors = vec![[0.0; ABREAST]; order.len()];
        for (position, &column) in order.iter().enumerate().rev() {
            let mut owed = [Vector::splat(l, 0.0); ABREAST / 4];
            for (errors, &share) in errors.iter().zip(&shares[position * order.len()..]).skip(position + 1) {
                for (vector, owed) in owed[..ABREAST / L::N].iter_mut().enumerate() {
                    *owed = owed.add_product(Vector::load(l, &errors[vector * L::N..]), owed.all(share));
                }
            }
            for (vector, &owed) in owed[..ABREAST / L::N].iter().enumerate() {
                let own = &mut stripes[column][vector * L::N..];
                let weight = Vector::load(l, own);
                (weight - nearest(weight + owed, table, table)).store(&mut errors[position][vector * L::N..]);
                nearest(weight + owed, table, &numbers).store(own);
            }
        }
    }
}
