//! The elementwise ops that follow a product, done while its sums are still in the cache.

use std::ops::Range;

use rten_vecmath::{ApproxGelu, Silu};

use crate::Arithmetic;
use crate::gelu::gelu;
use crate::memory::Block;
use crate::simd::{Lanes, Simd, Vector, with_lanes};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Clamp([f32; 2]),
    /// This and the following are for [`Arithmetic::Float`]: the chip has tables for them.
    Gelu,
    GeluTanh,
    Silu,
}

/// The steps, in their order. Each rounds as the op that it stands for would.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    /// For [`Arithmetic::Chip`]: each column's first value in the accumulator. The product itself adds it.
    pub start: Option<&'a [f32]>,
    /// One for each column, and multiplied.
    pub scale: Option<&'a [f32]>,
    /// One for each column, and added.
    pub bias: Option<&'a [f32]>,
    /// Laid out like the result, and added.
    pub residual: Option<&'a [f32]>,
    pub activation: Option<Activation>,
    /// Laid out like the result, and multiplied.
    pub gate: Option<&'a [f32]>,
}

impl Epilogue<'_> {
    #[inline(always)]
    fn is_empty(&self) -> bool {
        self.scale.or(self.bias).or(self.residual).or(self.gate).is_none() && self.activation.is_none()
    }

    /// Asks for the lines of a part of `out`, and for those that [`Epilogue::apply`] will read.
    #[inline(always)]
    pub(crate) fn prefetch<L: Lanes>(
        &self,
        l: L,
        out: &Block<'_>,
        rows: Range<usize>,
        columns: Range<usize>,
    ) {
        let other = self.residual.or(self.gate).map(<[f32]>::as_ptr);
        for row in rows {
            let start = out.place(row, columns.start);
            for line in (0..columns.len()).step_by(16) {
                l.prefetch(out.origin().wrapping_add(start + line).cast());
                if let Some(other) = other {
                    l.prefetch(other.wrapping_add(start + line).cast());
                }
            }
        }
    }

    /// Finishes a part of `out`.
    #[inline(always)]
    pub(crate) fn apply(
        &self,
        simd: Simd,
        arithmetic: Arithmetic,
        out: &mut Block<'_>,
        part: [Range<usize>; 2],
    ) {
        if !self.is_empty() {
            self.dispatch(simd, arithmetic, out, part);
        }
    }

    #[inline(never)]
    fn dispatch(&self, simd: Simd, arithmetic: Arithmetic, out: &mut Block<'_>, part: [Range<usize>; 2]) {
        macro_rules! with {
            (|$x:ident| $result:expr) => {
                match arithmetic {
                    Arithmetic::Float => with!(Float | $x | $result),
                    Arithmetic::Chip => with!(Chip | $x | $result),
                }
            };
            ($arithmetic:ident |$x:ident| $result:expr) => {
                with_lanes!(simd, |l| self.rows(
                    l,
                    Arithmetic::$arithmetic,
                    out,
                    part,
                    #[inline(always)]
                    |$x| $result
                ))
            };
        }
        match self.activation {
            None => with!(|x| x),
            Some(Activation::Clamp([low, high])) => with!(|x| x.clamped(x.all(low), x.all(high))),
            Some(Activation::Gelu) => with!(Float | x | gelu(x)),
            Some(Activation::GeluTanh) => with!(Float | x | x.apply(&ApproxGelu {})),
            Some(Activation::Silu) => with!(Float | x | x.apply(&Silu {})),
        }
    }

    #[inline(always)]
    fn rows<L: Lanes>(
        &self,
        l: L,
        arithmetic: Arithmetic,
        out: &mut Block<'_>,
        [rows, columns]: [Range<usize>; 2],
        activate: impl Fn(Vector<L>) -> Vector<L>,
    ) {
        let (len, first) = (columns.len(), out.first_column() + columns.start);
        let [scale, bias] = [self.scale, self.bias].map(|all| all.map(|all| &all[first..][..len]));
        for row in rows {
            let start = out.place(row, columns.start);
            let residual = self.residual.map(|all| &all[start..][..len]);
            let gate = self.gate.map(|all| &all[start..][..len]);
            let sums = &mut out.row(row)[columns.clone()];
            let operands = Operands { scale, bias, residual, gate };
            // Several vectors at a time share the decisions, and hide each other's latency.
            let (whole, wide) = (len / (4 * L::N) * (4 * L::N), 4 * L::N);
            for start in (0..whole).step_by(wide) {
                operands.finish::<L, 4>(l, arithmetic, sums, start..start + wide, &activate);
            }
            for start in (whole..len).step_by(L::N) {
                operands.finish::<L, 1>(l, arithmetic, sums, start..len.min(start + L::N), &activate);
            }
        }
    }
}

/// What an [`Epilogue`] has for a part of one row.
struct Operands<'a> {
    scale: Option<&'a [f32]>,
    bias: Option<&'a [f32]>,
    residual: Option<&'a [f32]>,
    gate: Option<&'a [f32]>,
}

impl Operands<'_> {
    /// Only the last of the `VECTORS` may reach past the end of `lanes`.
    #[inline(always)]
    fn finish<L: Lanes, const VECTORS: usize>(
        &self,
        l: L,
        arithmetic: Arithmetic,
        sums: &mut [f32],
        lanes: Range<usize>,
        activate: &impl Fn(Vector<L>) -> Vector<L>,
    ) {
        let (sums, mut xs) = (&mut sums[lanes.clone()], [Vector::splat(l, 0.0); VECTORS]);
        for (index, x) in xs.iter_mut().enumerate() {
            *x = Vector::load_some(l, &sums[index * L::N..]);
        }
        if let Some(scale) = self.scale {
            combine(
                &mut xs,
                &scale[lanes.clone()],
                #[inline(always)]
                |x, scale| (x * scale).finish(arithmetic),
            );
        }
        if let Some(bias) = self.bias {
            combine(
                &mut xs,
                &bias[lanes.clone()],
                #[inline(always)]
                |x, bias| (x + bias).finish(arithmetic),
            );
        }
        if let Some(residual) = self.residual {
            combine(
                &mut xs,
                &residual[lanes.clone()],
                #[inline(always)]
                |x, residual| (x + residual).finish(arithmetic),
            );
        }
        for x in &mut xs {
            *x = activate(*x).finish(arithmetic);
        }
        if let Some(gate) = self.gate {
            combine(
                &mut xs,
                &gate[lanes],
                #[inline(always)]
                |x, gate| (x * gate).finish(arithmetic),
            );
        }
        for (index, x) in xs.into_iter().enumerate() {
            x.store(&mut sums[index * L::N..]);
        }
    }
}

#[inline(always)]
fn combine<L: Lanes>(xs: &mut [Vector<L>], others: &[f32], op: impl Fn(Vector<L>, Vector<L>) -> Vector<L>) {
    for (index, x) in xs.iter_mut().enumerate() {
        *x = op(*x, Vector::load_some(x.0, &others[index * L::N..]));
    }
}
