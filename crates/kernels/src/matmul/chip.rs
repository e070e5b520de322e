//! Products with many rows in the chip's arithmetic. A panel of weights stays in the first-level cache while
//! the rows pass by. Each row's terms are sorted by the form that they need, and its zeros cost nothing.

use super::packing::{ACROSS, DEPTH, Packing, pack_strip};
use super::{Matrix, Product, piece};
use crate::mac::{self, Factor, SINGLE_BOUND};
use crate::memory::Block;
use crate::simd::{Ints, Lanes, MOST_LANES, Vector};

/// The columns of a panel. Half a panel serves for a few last columns.
const WIDTH: usize = 64;
/// Panels whose sums are kept at once, so that each stretch of the left matrix serves several.
const GROUP: usize = 2;

type Stretch = [f32; DEPTH];

/// The weights of one pass, in strips, and what their magnitudes mean for a row.
struct Panel<'a> {
    weights: &'a [f32; DEPTH * WIDTH],
    /// For each term, the smallest magnitude but zero.
    least: Stretch,
    /// The largest magnitude, and the length of the longest column. NaN if any weight is.
    peak: f32,
    norm: f32,
}

/// The rows of the left matrix in one pass, and their results so far.
struct Rows<'a> {
    values: &'a [Stretch],
    thresholds: &'a [Stretch],
    norms: &'a [f32],
    /// The bits of steps of the chip's accumulator.
    sums: &'a mut [[f32; WIDTH]],
    /// No column's magnitudes add up to more than this.
    bounds: &'a mut [f32],
}

#[inline(always)]
pub fn multiply<L: Lanes>(l: L, product: Product<'_>, packing: &mut Packing, out: &mut Block<'_>) {
    let (rows, right, strip) = (product.left.rows, product.right, ACROSS * L::N);
    let (passes, first_bound) = (right.rows.div_ceil(DEPTH), product.first_bound());
    packing.left.pack::<L, true>(l, product, |row, pass| pass * rows + row);
    let (left, weights) = (&packing.left, &mut packing.strips.first(DEPTH * WIDTH).as_chunks_mut().0[0]);

    for group in 0..right.columns.div_ceil(GROUP * WIDTH) {
        let columns = piece(group, GROUP * WIDTH, right.columns);
        let panels = columns.len().div_ceil(WIDTH);
        let sums = packing.sums.first(panels * rows * WIDTH).as_chunks_mut::<WIDTH>().0;
        let bounds = packing.bounds.first(panels * rows);
        sums.fill([0.0; WIDTH]);
        bounds.fill(first_bound);
        if product.epilogue.start.is_some() {
            for (panel, sums) in sums.chunks_exact_mut(rows).enumerate() {
                for (first, out) in
                    (columns.start + panel * WIDTH..).step_by(L::N).zip(sums[0].chunks_mut(L::N))
                {
                    product.first_steps(l, first..first + L::N).as_floats().store(out);
                }
                sums.fill(sums[0]);
            }
        }
        let part = |pass: usize, panel: usize| {
            [piece(pass, DEPTH, right.rows), piece(group * GROUP + panel, WIDTH, right.columns)]
        };
        for pass in 0..passes {
            let norms = &left.norms[pass * rows..][..rows];
            if norms.iter().all(|&norm| norm == 0.0) {
                continue;
            }
            for index in 0..panels {
                let ([terms, own], next) = (part(pass, index), pass * panels + index + 1);
                let width = own.len().next_multiple_of(WIDTH / 2);
                for (at, out) in weights[..DEPTH * width].chunks_exact_mut(DEPTH * strip).enumerate() {
                    let columns = piece(own.start / strip + at, strip, right.columns);
                    let filled = if columns.is_empty() { 0 } else { terms.len() * strip };
                    if filled > 0 {
                        l.enter(
                            #[inline(always)]
                            || pack_strip::<L, true>(l, product, [terms.clone(), columns], out),
                        );
                    }
                    out[filled..].fill(0.0);
                }
                let rows = Rows {
                    values: &left.values.as_chunks().0[pass * rows..][..rows],
                    thresholds: &left.thresholds.as_chunks().0[pass * rows..][..rows],
                    norms,
                    sums: &mut sums[index * rows..][..rows],
                    bounds: &mut bounds[index * rows..][..rows],
                };
                let upcoming = (next < passes * panels && product.compressed.is_none()).then(|| {
                    let [rows, columns] = part(next / panels, next % panels);
                    right.with_rows(rows).with_columns(columns)
                });
                match width {
                    WIDTH => l.enter(
                        #[inline(always)]
                        || rows.add::<L, WIDTH>(l, weights, upcoming),
                    ),
                    _ => l.enter(
                        #[inline(always)]
                        || rows.add::<L, { WIDTH / 2 }>(l, weights, upcoming),
                    ),
                }
            }
        }
        for row in 0..rows {
            product.epilogue.prefetch(l, out, row + 4..row + 5, columns.clone());
            for (index, out) in out.row(row)[columns.clone()].chunks_mut(WIDTH).enumerate() {
                let at = index * rows + row;
                for (sums, out) in sums[at].chunks_exact(L::N).zip(out.chunks_mut(L::N)) {
                    mac::finish(Vector::load(l, sums).bits()).store(out);
                }
                if mac::may_have_overflowed(bounds[at], bounds[at]) {
                    for (out, column) in out.iter_mut().zip(columns.start + index * WIDTH..) {
                        if mac::may_have_overflowed(bounds[at], *out) {
                            *out = product.by_definition(row, column);
                        }
                    }
                }
            }
        }
    }
}

impl<'a> Panel<'a> {
    #[inline(always)]
    fn new<L: Lanes, const COLUMNS: usize>(l: L, weights: &'a [f32; DEPTH * WIDTH]) -> Self {
        let (zero, one, highest) = (Vector::splat(l, 0.0), Ints::splat(l, 1), Ints::splat(l, i32::MAX));
        let mut panel = Self { weights, least: [0.0; DEPTH], peak: 0.0, norm: 0.0 };
        let (mut peak, mut squares) = (zero, [zero; MOST_LANES]);
        for first in (0..DEPTH).step_by(L::N) {
            // Less one, the bits of the magnitudes keep their order, and zero comes last.
            let mut square = [zero.1; MOST_LANES];
            for (term, lanes) in (first..).zip(&mut square[..L::N]) {
                let (mut least, mut most) = (highest, zero);
                for (vector, squares) in squares[..COLUMNS / L::N].iter_mut().enumerate() {
                    let w = panel.weight(l, term, vector);
                    (least, most) = (least.min((w.bits() - one) & highest), most.max_magnitude(w));
                    *squares = squares.add_product(w, w);
                }
                (*lanes, peak) = (least.as_floats().1, peak.max_magnitude(most));
            }
            l.transpose(&mut square);
            let mut least = Vector::splat(l, f32::MAX).bits();
            for &lanes in &square[..L::N] {
                least = least.min(Vector(l, lanes).bits());
            }
            (least + one).as_floats().store(&mut panel.least[first..]);
        }
        let mut longest = zero;
        for &squares in &squares[..COLUMNS / L::N] {
            longest = longest.max_magnitude(squares);
        }
        Self { peak: peak.largest_magnitude(), norm: longest.largest_magnitude().sqrt(), ..panel }
    }

    #[inline(always)]
    fn weight<L: Lanes>(&self, l: L, term: usize, vector: usize) -> Vector<L> {
        let strip = ACROSS * L::N;
        Vector::load(
            l,
            &self.weights[(vector / ACROSS * DEPTH + term % DEPTH) * strip + vector % ACROSS * L::N..],
        )
    }

    /// Adds the products of a row's `terms`, which has a bit for each.
    #[inline(always)]
    fn add<L: Lanes>(
        &self,
        l: L,
        (mut terms, [values, thresholds]): (u64, [&Stretch; 2]),
        sums: &mut [Ints<L>],
        add: impl Fn(Factor<L>, Ints<L>, Vector<L>) -> Ints<L>,
    ) {
        while terms != 0 {
            let term = terms.trailing_zeros() as usize;
            let x = Factor {
                nudged: Vector::splat(l, values[term]),
                threshold: Vector::splat(l, thresholds[term]),
            };
            for (vector, sum) in sums.iter_mut().enumerate() {
                *sum = add(x, *sum, self.weight(l, term, vector));
            }
            terms &= terms - 1;
        }
    }
}

impl Rows<'_> {
    /// Adds the products with the first `COLUMNS` of a panel, and meanwhile fetches the one that comes next.
    #[inline(always)]
    fn add<L: Lanes, const COLUMNS: usize>(
        self,
        l: L,
        weights: &[f32; DEPTH * WIDTH],
        upcoming: Option<Matrix<'_>>,
    ) {
        let panel = Panel::new::<L, COLUMNS>(l, weights);
        if panel.peak == 0.0 {
            return;
        }
        let (mut lines, too_large) = (Lines::new(upcoming, self.sums.len()), SINGLE_BOUND / panel.peak);
        for (row, stored) in self.sums.iter_mut().enumerate() {
            lines.fetch_share(l);
            if self.norms[row] == 0.0 {
                continue;
            }
            // The Cauchy-Schwarz inequality.
            self.bounds[row] += self.norms[row] * panel.norm;
            let factors @ [values, thresholds] = [&self.values[row], &self.thresholds[row]];
            let (mut zeros, mut large, mut whole) = (0, 0, 0);
            for first in (0..DEPTH).step_by(L::N) {
                let (x, least) = (Vector::load(l, &values[first..]), Vector::load(l, &panel.least[first..]));
                zeros |= x.equals(x.all(0.0)).bits() << first;
                whole |= least.at_least(Vector::load(l, &thresholds[first..])).bits() << first;
            }
            if self.norms[row] >= too_large {
                for first in (0..DEPTH).step_by(L::N) {
                    let x = Vector::load(l, &values[first..]);
                    large |= x.abs().at_least(x.all(too_large)).bits() << first;
                }
            }
            let small = !zeros & !large;
            let mut sums = [mac::single_zero(l, small.count_ones()); MOST_LANES];
            let sums = &mut sums[..COLUMNS / L::N];
            panel.add(
                l,
                (small & whole, factors),
                sums,
                #[inline(always)]
                |x, sum, w| mac::add_single(sum, x.nudged, w),
            );
            panel.add(
                l,
                (small & !whole, factors),
                sums,
                #[inline(always)]
                |x, sum, w| x.add_single(sum, w),
            );
            panel.add(
                l,
                (large, factors),
                sums,
                #[inline(always)]
                |x, sum, w| x.add_wide(sum, w),
            );
            for (&sum, stored) in sums.iter().zip(stored.chunks_exact_mut(L::N)) {
                (sum + Vector::load(l, stored).bits()).as_floats().store(stored);
            }
        }
    }
}

/// The cache lines of a part of the right matrix, to be fetched a few runs at a time.
struct Lines {
    next: *const u8,
    runs_left: usize,
    runs_per_share: usize,
    run_bytes: usize,
    step: usize,
}

impl Lines {
    #[inline(always)]
    fn new(part: Option<Matrix<'_>>, shares: usize) -> Self {
        let Some(part) = part.map(|part| if part.row_stride == 1 { part.transposed() } else { part }) else {
            return Self { next: std::ptr::null(), runs_left: 0, runs_per_share: 0, run_bytes: 0, step: 0 };
        };
        let size = part.elements.format.size();
        Self {
            next: part.elements.bytes.as_ptr(),
            runs_left: part.rows,
            runs_per_share: part.rows.div_ceil(shares),
            run_bytes: part.columns * size,
            step: part.row_stride * size,
        }
    }

    #[inline(always)]
    fn fetch_share<L: Lanes>(&mut self, l: L) {
        for _ in 0..self.runs_per_share.min(self.runs_left) {
            // From the last byte, so that a run that straddles lines is covered as the passes go on.
            for offset in (0..self.run_bytes).step_by(64) {
                l.prefetch(self.next.wrapping_add(self.run_bytes - 1 - offset));
            }
            self.next = self.next.wrapping_add(self.step);
            self.runs_left -= 1;
        }
    }
}
