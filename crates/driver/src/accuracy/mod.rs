//! How far results are from fp32's.

mod jitter;

use anekit_base::Result;
use anekit_ir::Tensor;
use anekit_runtime::tolerance::AIM;

pub use self::jitter::{jittered, noise};
use crate::inputs::MASKED;

/// The KL divergence of the distribution with the logits `found` from that with `expected`, in nats.
pub fn divergence(expected: &[f32], found: &[f32]) -> f64 {
    let log_total = |logits: &[f32]| {
        let top = logits.iter().copied().fold(f32::MIN, f32::max);
        f64::from(top) + logits.iter().map(|logit| f64::from((logit - top).exp())).sum::<f64>().ln()
    };
    let (theirs, ours) = (log_total(expected), log_total(found));
    let term = |(&expected, &found): (&f32, &f32)| {
        let expected = f64::from(expected) - theirs;
        expected.exp() * (expected - (f64::from(found) - ours))
    };
    expected.iter().zip(found).map(term).sum()
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Distance {
    /// Of the worst output as a whole.
    pub whole: f64,
    /// Of the worst row, against its own size.
    pub rows: f64,
    pub has_wrong_integers: bool,
}

impl Distance {
    pub const UNBOUNDED: Self = Self { whole: f64::INFINITY, rows: 0.0, has_wrong_integers: false };

    /// `jittered` gives the results of a graph that is [`jittered`]. It is called only if a row is off.
    pub fn between(
        found: &[Tensor],
        expected: &[Tensor],
        jittered: impl FnOnce() -> Result<Vec<Tensor>>,
    ) -> Self {
        let (mut distance, mut suspects) = (Self::default(), Vec::new());
        for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
            if !expected.dtype().is_float() {
                let wrong = found.integers().zip(expected.integers()).filter(|(a, b)| a != b).count();
                distance.whole = distance.whole.max(wrong as f64 / expected.ty().count() as f64);
                distance.has_wrong_integers |= wrong > 0;
                continue;
            }
            let pair = [found.to_f32(), expected.to_f32()];
            distance.whole = distance.whole.max(relative_error(&pair[0], &pair[1]));
            match worst_row(&pair[0], &pair[1], expected.ty().width(), None) {
                rows if rows > AIM => suspects.push((index, pair)),
                rows => distance.rows = distance.rows.max(rows),
            }
        }
        // A jitter may push an index out of range. Then nothing is excused.
        let moved = (!suspects.is_empty()).then(jittered).and_then(Result::ok);
        for (index, [found, exact]) in suspects {
            let moved = moved.as_ref().map(|moved| moved[index].to_f32());
            let rows = worst_row(&found, &exact, expected[index].ty().width(), moved.as_deref());
            distance.rows = distance.rows.max(rows);
        }
        distance
    }

    /// What is reported as `output_error`.
    pub fn error(self) -> f64 {
        self.whole.max(self.rows)
    }
}

/// The differences' and the expected values' sums of squares and peaks.
#[derive(Clone, Copy, Default)]
struct Sums {
    squares: [f64; 2],
    peaks: [f64; 2],
    /// Of the elements that are not finite, or are a mask's: they are judged one by one.
    apart: f64,
}

impl Sums {
    fn of(found: &[f32], expected: &[f32]) -> Self {
        let mut sums = Self::default();
        for (&found, &expected) in found.iter().zip(expected) {
            let pair = [(f64::from(found) - f64::from(expected)).abs(), f64::from(expected).abs()];
            if found.is_finite() && expected.is_finite() && expected > MASKED {
                sums.squares = [0, 1].map(|at| sums.squares[at] + pair[at] * pair[at]);
                sums.peaks = [0, 1].map(|at| sums.peaks[at].max(pair[at]));
            } else if found != expected && !(found.is_nan() && expected.is_nan()) {
                // `min` takes NaN for the larger.
                sums.apart = sums.apart.max((pair[0] / pair[1]).min(f64::INFINITY));
            }
        }
        sums
    }

    fn error(self) -> f64 {
        let plain = match self.peaks {
            [0.0, _] => 0.0,
            [_, 0.0] => 1.0,
            [difference, size] => (difference / size).max((self.squares[0] / self.squares[1]).sqrt()),
        };
        plain.max(self.apart)
    }
}

/// The larger of the errors in the Euclidean and in the maximum norm. Infinite if just one side is not finite.
pub fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    Sums::of(found, expected).error()
}

/// A row that is small because large terms cancel, as before a ReLU, cannot be precise in 16 bits. Such a row
/// is passed over if it is not much further off than `jittered` is.
pub fn worst_row(found: &[f32], expected: &[f32], width: usize, jittered: Option<&[f32]>) -> f64 {
    /// In squares. A few elements say little of their own noise, so they may borrow that of the others.
    const EXCUSED: f64 = 16.0;
    const BORROWED: f64 = 4096.0;
    let rows = (expected.len() / width) as f64;
    let usual = jittered
        .map_or(0.0, |moved| Sums::of(moved, expected).squares[0] * width as f64 / moved.len() as f64);
    let of_row = |(row, (found, expected)): (usize, (&[f32], &[f32]))| {
        let sums = Sums::of(found, expected);
        let mut noise =
            jittered.map_or(0.0, |moved| Sums::of(&moved[row * width..][..width], expected).squares[0]);
        let count = expected.iter().filter(|&&value| value != 0.0).count();
        if count < width.clamp(3, 8) {
            // Among many rows, the jitter leaves some almost unmoved by chance.
            let luckiest = rows.powf(2.0 / count.max(1) as f64);
            noise = noise.max(usual.min(BORROWED.max(luckiest) * noise));
        }
        if sums.peaks[1] == 0.0 || sums.squares[0] <= EXCUSED * noise { 0.0 } else { sums.error() }
    };
    found.chunks(width).zip(expected.chunks(width)).enumerate().map(of_row).fold(0.0, f64::max)
}

/// A language model has a few tokens at which it hangs between two states, so that any rounding can tip it. Puts the
/// expected values into the one row in a hundred that the jitter moves most, if that alone misses the aim.
pub fn without_unstable_rows(found: &Tensor, expected: &Tensor, jittered: &Tensor) -> Tensor {
    let (width, [mut found, exact, moved]) =
        (expected.ty().width(), [found, expected, jittered].map(Tensor::to_f32));
    let errors =
        moved.chunks(width).zip(exact.chunks(width)).map(|(moved, exact)| relative_error(moved, exact));
    let mut errors = Vec::from_iter(errors.enumerate());
    errors.sort_by(|a, b| b.1.total_cmp(&a.1));
    for (row, _) in errors[..errors.len() / 100].iter().filter(|(_, error)| *error > AIM) {
        let own = row * width..(row + 1) * width;
        if found[own.clone()].iter().all(|value| value.is_finite()) {
            found[own.clone()].copy_from_slice(&exact[own]);
        }
    }
    Tensor::from_f32(expected.shape(), &found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn distance(found: &[f32], expected: &[f32], jittered: &[f32]) -> Distance {
        let rows = |values: &[f32]| vec![Tensor::from_f32(&[values.len() / 4, 4], values)];
        Distance::between(&rows(found), &rows(expected), || Ok(rows(jittered)))
    }

    #[test]
    fn only_the_row_that_the_jitter_singles_out_is_passed_over() {
        let with = |changes: &[(usize, f32)]| {
            let mut rows = [1.0; 128];
            changes.iter().for_each(|&(row, value)| rows[row] = value);
            Tensor::from_f32(&[128, 1], &rows)
        };
        let left = |found, moved| without_unstable_rows(&with(found), &with(&[]), &with(moved)).to_f32();
        assert_eq!(left(&[(3, 2.0), (9, 2.0)], &[(3, 1.1), (9, 1.2)]), with(&[(3, 2.0)]).to_f32());
        assert_eq!(left(&[(9, 2.0)], &[(9, 1.01)])[9], 2.0);
        assert_eq!(left(&[(9, f32::INFINITY)], &[(9, 1.2)])[9], f32::INFINITY);
    }

    #[test]
    fn a_large_row_hides_no_small_one_unless_that_is_lost_in_any_16_bits() {
        let [expected, found, noisy] = [1e-4, 2e-4, 1.5e-4].map(|small| [[1e3; 4], [small; 4]].concat());
        let strict = distance(&found, &expected, &expected);
        assert!(strict.whole < 1e-6 && (strict.error() - 1.0).abs() < 1e-6, "{strict:?}");
        assert!(distance(&found, &expected, &noisy).error() < 1e-6);
    }

    #[test]
    fn numbers_that_are_not_finite_must_be_the_same_and_masks_hide_nothing() {
        let (nan, inf) = (f32::NAN, f32::INFINITY);
        assert_eq!(relative_error(&[nan, -inf, 1.0], &[nan, -inf, 1.0]), 0.0);
        for (found, expected) in [(0.0, nan), (inf, 1.0), (nan, 1.0), (-45440.0, -inf), (inf, -inf)] {
            assert_eq!(relative_error(&[found], &[expected]), f64::INFINITY, "{found} for {expected}");
        }
        assert_eq!(relative_error(&[f32::MIN, 3.0], &[f32::MIN, 2.0]), 0.5);
    }
}
