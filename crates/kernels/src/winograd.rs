//! 3x3 convolution with a stride of 1 in fp32, by the minimal filtering algorithm F(2x2, 3x3) (Lavin and
//! Gray, 2016): 16 multiplications for four results in place of 36. Its factors are only 1 and 1/2, so it
//! is about as accurate as the plain sum.

use std::ops::Range;
use std::sync::LazyLock;

use crate::matmul::{Matrix, Product, piece};
use crate::memory::{Block, Shared};
use crate::pool::Scratch;
use crate::simd::{Lanes, MOST_LANES, Simd, Vector, with_lanes};
use crate::{Arithmetic, Epilogue, Pool, View};

/// Filters that are multiplied together.
const GROUP: usize = 64;
/// The most tiles that are transformed together.
const CHUNK: usize = 60;

/// A convolution of a dense `[batch, height, width, channels]` image.
#[derive(Clone, Copy, Debug)]
pub struct Winograd {
    pub image: [usize; 4],
    /// Zeros above the image and to its left.
    pub pads: [usize; 2],
    /// The result's height, width and channels.
    pub output: [usize; 3],
}

impl Winograd {
    /// Whether it beats the plain sum, although its filters are 16/9 of the size.
    pub fn pays(self) -> bool {
        let [down, across] = self.tiles();
        let channels = self.image[3];
        down * across >= 24
            && channels >= 32
            && channels.is_multiple_of(MOST_LANES)
            && self.output[2].is_multiple_of(GROUP)
    }

    /// Each gives 2x2 results.
    fn tiles(self) -> [usize; 2] {
        [self.output[0].div_ceil(2), self.output[1].div_ceil(2)]
    }

    pub fn filters_len(self) -> usize {
        16 * self.image[3] * self.output[2]
    }

    /// Transforms `[filters, channels, 3, 3]` into `[group, point, strip, channel, filter]`.
    pub fn transform_filters(self, pool: &Pool, filters: View<'_>, out: &mut [f32]) {
        let (channels, strip, layout) = (self.image[3], pool.strip_width(), filters.layout);
        let spread = |[a, b, c]: [f32; 3]| [a, (a + b + c) / 2.0, (a - b + c) / 2.0, c];
        for first in (0..self.output[2]).step_by(strip) {
            for (channel, filter) in
                (0..channels).flat_map(|channel| (first..first + strip).map(move |filter| (channel, filter)))
            {
                let start = layout.offset + filter * layout.strides[0] + channel * layout.strides[1];
                let tap = |y: usize, x: usize| {
                    filters.elements.get(start + y * layout.strides[2] + x * layout.strides[3])
                };
                let rows = [0, 1, 2].map(|y| spread([tap(y, 0), tap(y, 1), tap(y, 2)]));
                let place =
                    (first / GROUP * 16 * GROUP + first % GROUP) * channels + channel * strip + filter
                        - first;
                for x in 0..4 {
                    for (y, value) in spread([rows[0][x], rows[1][x], rows[2][x]]).into_iter().enumerate() {
                        out[place + (4 * y + x) * GROUP * channels] = value;
                    }
                }
            }
        }
    }

    /// One result by its definition. Pixels are numbered through the whole batch.
    fn plain_sum(self, image: &[f32], taps: View<'_>, pixel: usize, filter: usize) -> f32 {
        let ([_, height, width, channels], [rows, columns, _]) = (self.image, self.output);
        let of_tap = |tap: usize| {
            let y = (pixel / columns % rows + tap / 3).checked_sub(self.pads[0]).filter(|&y| y < height)?;
            let x = (pixel % columns + tap % 3).checked_sub(self.pads[1]).filter(|&x| x < width)?;
            let values = &image[((pixel / columns / rows * height + y) * width + x) * channels..][..channels];
            let products =
                values.iter().zip(filter * channels..).map(|(value, at)| value * taps.get(9 * at + tap));
            Some(products.sum::<f32>())
        };
        (0..9).filter_map(of_tap).sum()
    }

    /// `filters` are what [`Winograd::transform_filters`] made of `taps`, which are finite. The convolution
    /// [pays](Winograd::pays).
    pub fn convolve(
        self,
        pool: &mut Pool,
        [image, filters]: [&[f32]; 2],
        taps: View<'_>,
        epilogue: Epilogue<'_>,
        out: &mut [f32],
    ) {
        let ([height, width, depth], [down, across], batch) = (self.output, self.tiles(), self.image[0]);
        assert!(self.pays() && out.len() == batch * height * width * depth);
        // Threads share out tiles while each gets enough to be worth reading all filters for.
        let threads = pool.threads().div_ceil(batch);
        let bands = threads.min((down * across / 48).max(1));
        let (band, span) = (down.div_ceil(bands), (depth / GROUP).div_ceil(threads / bands) * GROUP);
        let (bands, spans, simd, out) =
            (down.div_ceil(band), depth.div_ceil(span), pool.simd, Shared::new(out));
        let has_huge_pixels = LazyLock::new(|| image.iter().any(|pixel| pixel.abs() > f32::MAX / 4.0));
        pool.run(batch * bands * spans, &|task, scratch| {
            let (index, rows, columns) = (
                task / spans / bands,
                piece(task / spans % bands, band, down),
                piece(task % spans, span, depth),
            );
            let pixels = (index * height + 2 * rows.start) * width
                ..(index * height + height.min(2 * rows.end)) * width;
            // SAFETY: each task has its own rectangle of pixels and filters.
            let mut out = unsafe { out.block(depth, pixels.clone(), columns.clone()) };
            let (whole, image) = (image, &image[index * self.image[1..].iter().product::<usize>()..]);
            let (count, filters) = (
                rows.len() * across,
                &filters[16 * self.image[3] * columns.start..16 * self.image[3] * columns.end],
            );
            let chunk = count.div_ceil(count.div_ceil(CHUNK));
            for tiles in (0..count.div_ceil(chunk)).map(|index| piece(index, chunk, count)) {
                Tiles { conv: self, top: rows.start, tiles }.convolve(
                    simd,
                    scratch,
                    [image, filters],
                    &mut out,
                );
            }
            for (row, pixel) in pixels.clone().enumerate() {
                // The transforms subtract pixels from each other, so an infinite one gives NaN.
                if out.row(row).iter().fold(false, |any, sum| any | sum.is_nan()) && *has_huge_pixels {
                    for (sum, filter) in out.row(row).iter_mut().zip(columns.clone()) {
                        *sum = self.plain_sum(whole, taps, pixel, filter);
                    }
                }
            }
            epilogue.apply(simd, Arithmetic::Float, &mut out, [0..pixels.len(), 0..columns.len()]);
        });
    }
}

/// Some tiles of a band, which starts at the tiles' row `top`.
struct Tiles {
    conv: Winograd,
    top: usize,
    tiles: Range<usize>,
}

impl Tiles {
    fn convolve(
        &self,
        simd: Simd,
        scratch: &mut Scratch,
        [image, filters]: [&[f32]; 2],
        out: &mut Block<'_>,
    ) {
        let (count, channels) = (self.tiles.len(), self.conv.image[3]);
        // An odd number of lines apart, so that a tile's 16 points do not compete for one set of the cache.
        let [points_apart, sums_apart] = [channels, GROUP].map(|width| (count * width) | MOST_LANES);
        let (points, sums) =
            scratch.values.first(16 * (points_apart + sums_apart)).split_at_mut(16 * points_apart);
        with_lanes!(simd, |l| self.transform_image(l, image, points));
        for first in (0..out.columns()).step_by(GROUP) {
            for (point, sums) in sums.chunks_exact_mut(sums_apart).enumerate() {
                let left = Matrix::dense(&points[point * points_apart..], count, channels);
                let right =
                    Matrix::dense(&filters[(16 * first + point * GROUP) * channels..], channels, GROUP);
                Product { in_strips: true, ..Product::new(Arithmetic::Float, left, right) }.compute(
                    simd,
                    &mut scratch.packing,
                    &mut Block::of(&mut sums[..count * GROUP], GROUP, 0..GROUP),
                );
            }
            with_lanes!(simd, |l| self.transform_sums(l, sums, first, out));
        }
    }

    /// The row within the band, and the column, of a tile's first result.
    #[inline(always)]
    fn corner(&self, tile: usize) -> [usize; 2] {
        let across = self.conv.tiles()[1];
        [2 * (tile / across), 2 * (tile % across)]
    }

    /// Fills `[point, tile, channel]`.
    #[inline(always)]
    fn transform_image<L: Lanes>(&self, l: L, image: &[f32], points: &mut [f32]) {
        let ([_, height, width, channels], pads, apart) =
            (self.conv.image, self.conv.pads, points.len() / 16);
        let zero = Vector::splat(l, 0.0);
        for (index, tile) in self.tiles.clone().enumerate() {
            let [top, left] = self.corner(tile);
            let mut pixels: [&[f32]; 16] = [&[]; 16];
            for (point, pixel) in pixels.iter_mut().enumerate() {
                let y = (2 * self.top + top + point / 4).wrapping_sub(pads[0]);
                let x = (left + point % 4).wrapping_sub(pads[1]);
                if y < height && x < width {
                    *pixel = &image[(y * width + x) * channels..][..channels];
                }
            }
            for channel in (0..channels).step_by(L::N) {
                let mut rows = [[zero; 4]; 4];
                for (row, pixels) in rows.iter_mut().zip(pixels.as_chunks::<4>().0) {
                    for (value, pixel) in row.iter_mut().zip(pixels) {
                        if let Some(lanes) = pixel.get(channel..channel + L::N) {
                            *value = Vector::load(l, lanes);
                        }
                    }
                    *row = differences(*row);
                }
                for x in 0..4 {
                    let column = differences([rows[0][x], rows[1][x], rows[2][x], rows[3][x]]);
                    for (y, value) in column.into_iter().enumerate() {
                        value.store(&mut points[(4 * y + x) * apart + index * channels + channel..][..L::N]);
                    }
                }
            }
        }
    }

    /// Turns `[point, tile, filter]` into results, from the column `first` on.
    #[inline(always)]
    fn transform_sums<L: Lanes>(&self, l: L, sums: &[f32], first: usize, out: &mut Block<'_>) {
        let ([height, width, _], apart, zero) = (self.conv.output, sums.len() / 16, Vector::splat(l, 0.0));
        for (index, tile) in self.tiles.clone().enumerate() {
            let [top, left] = self.corner(tile);
            for filter in (0..GROUP).step_by(L::N) {
                let mut rows = [[zero; 2]; 4];
                for (y, row) in rows.iter_mut().enumerate() {
                    let mut points = [zero; 4];
                    for (x, point) in points.iter_mut().enumerate() {
                        *point = Vector::load(l, &sums[(4 * y + x) * apart + index * GROUP + filter..]);
                    }
                    *row = totals(points);
                }
                let [[a, b], [c, d], [e, f], [g, h]] = rows;
                for (x, column) in [[a, c, e, g], [b, d, f, h]].into_iter().enumerate() {
                    for (y, value) in totals(column).into_iter().enumerate() {
                        if 2 * self.top + top + y < height && left + x < width {
                            value.store(&mut out.row((top + y) * width + left + x)[first + filter..][..L::N]);
                        }
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn differences<L: Lanes>([a, b, c, d]: [Vector<L>; 4]) -> [Vector<L>; 4] {
    [a - c, b + c, c - b, b - d]
}

#[inline(always)]
fn totals<L: Lanes>([a, b, c, d]: [Vector<L>; 4]) -> [Vector<L>; 2] {
    [a + b + c, b - c - d]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, pools};
    use crate::{Activation, Layout};

    #[test]
    fn it_gives_the_plain_sums_at_odd_sizes_and_with_any_padding() {
        let mut random = fastrand::Rng::with_seed(6);
        for (image, pads, output) in
            [([1, 9, 11, 32], [1, 1], [9, 11, 128]), ([2, 21, 20, 32], [0, 2], [19, 21, 64])]
        {
            let (conv, [batch, height, width, channels]) = (Winograd { image, pads, output }, image);
            let mut values = |count: usize| (0..count).map(|_| random.f32() - 0.5).collect::<Vec<_>>();
            let (pixels, taps, bias) =
                (values(image.iter().product()), values(output[2] * channels * 9), values(output[2]));
            let sum = |at: usize| {
                let (filter, pixel) = (at % output[2], at / output[2]);
                let (index, y, x) =
                    (pixel / output[1] / output[0], pixel / output[1] % output[0], pixel % output[1]);
                let term = |tap: usize| {
                    let (y, x) =
                        ((y + tap / 3 % 3).checked_sub(pads[0])?, (x + tap % 3).checked_sub(pads[1])?);
                    let pixel = (y < height && x < width)
                        .then(|| pixels[((index * height + y) * width + x) * channels + tap / 9])?;
                    Some(f64::from(pixel) * f64::from(taps[filter * channels * 9 + tap]))
                };
                ((0..channels * 9).filter_map(term).sum::<f64>() + f64::from(bias[filter])).clamp(-1.0, 2.0)
            };
            let expected: Vec<f64> = (0..batch * output.iter().product::<usize>()).map(sum).collect();
            let epilogue = Epilogue {
                bias: Some(&bias),
                activation: Some(Activation::Clamp([-1.0, 2.0])),
                ..Epilogue::default()
            };
            for pool in &mut pools() {
                let (mut filters, mut out) = (vec![0.0; conv.filters_len()], vec![f32::NAN; expected.len()]);
                let layout = Layout::dense(&[output[2], channels, 3, 3]);
                conv.transform_filters(pool, View::new(&taps[..], &layout), &mut filters);
                conv.convolve(pool, [&pixels, &filters], View::new(&taps[..], &layout), epilogue, &mut out);
                assert_close(&out, expected.iter().copied(), 3e-6);
            }
        }
    }
}
