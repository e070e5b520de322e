//! fp32 products with many rows. Strips of the right matrix stream from the second-level cache, in long
//! passes, and the left one is read where it lies.

use std::ops::Range;

use super::packing::{ACROSS, DEPTH, Packing, pack_strip};
use super::tiles::{Strips, TALLEST, Terms, Tiles};
use super::upcoming::Upcoming;
use super::{Matrix, Product, piece};
use crate::memory::Block;
use crate::simd::{Lanes, Simd};
use crate::{Arithmetic, Format};

/// Columns whose strips are packed together.
pub const GROUP: usize = 64;
/// The most terms in a pass.
const LONGEST_PASS: usize = 768;

#[inline(always)]
pub fn multiply<L: Lanes>(
    l: L,
    simd: Simd,
    product: Product<'_>,
    packing: &mut Packing,
    out: &mut Block<'_>,
) {
    let (left, depth, strip) = (product.left, product.right.rows, ACROSS * L::N);
    let (bytes, row_stride) = (left.elements.bytes, left.row_stride);
    let plain = Terms { bytes, starts: None, row_stride, runs: &[0], run_len: depth };
    let terms = match product.gather {
        Some(gather) => {
            Terms { starts: Some(gather.starts()), runs: gather.runs(), run_len: gather.run_len(), ..plain }
        }
        None if left.is_plain() => plain,
        None => {
            let stretches = depth.div_ceil(DEPTH);
            packing.left.pack::<L, false>(l, product, |row, stretch| row * stretches + stretch);
            Terms {
                bytes: bytemuck::cast_slice(&packing.left.values),
                row_stride: stretches * DEPTH,
                ..plain
            }
        }
    };
    let reach = terms.runs.iter().max().expect("a row has a run") + terms.run_len;
    assert!(terms.runs.len() * terms.run_len == depth);
    assert!((0..left.rows).all(|row| 4 * (terms.start(row) + reach) <= terms.bytes.len()));

    let pass_len = depth.div_ceil(depth.div_ceil(LONGEST_PASS)).next_multiple_of(DEPTH);
    let (passes, tiles) = (depth.div_ceil(pass_len), left.rows.div_ceil(TALLEST));
    // Tiles of even height, as a short one would not keep the multipliers busy.
    let (height, taller) = (left.rows / tiles, left.rows % tiles);
    let columns = product.right.columns;
    // Packing pays only if the rows lie far apart, and several tiles read them.
    let reads_in_place = product.right.is_plain()
        && product.compressed.is_none()
        && columns.is_multiple_of(strip)
        && (tiles == 1 || product.right.row_stride <= 2 * GROUP);
    if !product.in_strips && !reads_in_place {
        Upcoming::new(product, 0..columns.min(GROUP), 1).fetch_now(l, pass_len.min(depth), depth);
    }
    for group in 0..columns.div_ceil(GROUP) {
        let own = piece(group, GROUP, columns);
        let strips = own.len().div_ceil(strip);
        let across = strips.div_ceil(L::TUNING.strips);
        let upcoming = Upcoming::new(
            product,
            own.end..(columns + product.following).min(own.end + GROUP),
            tiles * across,
        );
        for pass in 0..passes {
            let span = piece(pass, pass_len, depth);
            let strips_at = |first: usize, [strip_stride, term_stride]: [usize; 2]| Strips {
                bytes: &product.right.elements.bytes[4 * first..],
                strip_stride,
                term_stride,
            };
            let weights = match product.in_strips {
                true => strips_at(own.start * depth + span.start * strip, [depth * strip, strip]),
                false if reads_in_place => {
                    let row_stride = product.right.row_stride;
                    strips_at(span.start * row_stride + own.start, [strip, row_stride])
                }
                false => {
                    let packed = packing.strips.first(GROUP * pass_len);
                    pack_group(l, product, [span.clone(), own.clone()], packed);
                    Strips {
                        bytes: bytemuck::cast_slice(packed),
                        strip_stride: pass_len * strip,
                        term_stride: strip,
                    }
                }
            };
            let (is_last, mut next_row) = (pass + 1 == passes, 0);
            for index in 0..tiles {
                let rows = next_row..next_row + height + usize::from(index < taller);
                next_row = rows.end;
                product.epilogue.prefetch(l, out, rows.clone(), own.clone());
                let tiles = Tiles {
                    terms: &terms,
                    row: rows.start,
                    span: span.clone(),
                    weights,
                    column: own.start,
                    accumulate: product.accumulate || pass > 0,
                    upcoming: &upcoming,
                    sweep: index * across,
                };
                // SAFETY: the assertions above cover every run of every row.
                unsafe { tiles.run(l, rows.len(), strips, out) };
                if is_last {
                    product.epilogue.apply(simd, Arithmetic::Float, out, [rows, own.clone()]);
                }
            }
        }
    }
}

/// `packed` has room for the strips of a whole group.
#[inline(always)]
fn pack_group<L: Lanes>(l: L, product: Product<'_>, [terms, columns]: [Range<usize>; 2], packed: &mut [f32]) {
    let (strip, pass_len) = (ACROSS * L::N, packed.len() / GROUP);
    // Where a row's strips lie side by side, they are read while its page is at hand.
    let at_once = if product.right.column_stride == 1 { 16 } else { pass_len };
    for first in terms.clone().step_by(at_once) {
        for (column, out) in columns.clone().step_by(strip).zip(packed.chunks_exact_mut(pass_len * strip)) {
            let part = [first..terms.end.min(first + at_once), column..columns.end.min(column + strip)];
            let out = &mut out[(first - terms.start) * strip..];
            l.enter(
                #[inline(always)]
                || pack_strip::<L, false>(l, product, part, out),
            );
        }
    }
}

impl Matrix<'_> {
    /// Whether a tile can read it in place.
    #[inline(always)]
    pub(crate) fn is_plain(self) -> bool {
        self.elements.format == Format::F32 && (self.column_stride == 1 || self.columns == 1)
    }
}
