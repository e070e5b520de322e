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
    Gelu,
    GeluTanh,
    Silu,
}

/// The steps, in their order. Each rounds as the op that it stands for would.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    /// One for each column.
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
        self.bias.is_none() && self.residual.is_none() && self.activation.is_none() && self.gate.is_none()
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
            Some(Activation::Gelu) => with!(|x| gelu(x)),
            Some(Activation::GeluTanh) => with!(|x| x.apply(&ApproxGelu {})),
            Some(Activation::Silu) => with!(|x| x.apply(&Silu {})),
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
        let bias = self.bias.map(|bias| &bias[first..][..len]);
        for row in rows {
            let start = out.place(row, columns.start);
            let residual = self.residual.map(|all| &all[start..][..len]);
            let gate = self.gate.map(|all| &all[start..][..len]);
            let sums = &mut out.row(row)[columns.clone()];
            let mut finish = inlined(
                #[inline(always)]
                |lanes: Range<usize>| {
                    let mut x = Vector::load_some(l, &sums[lanes.clone()]);
                    if let Some(bias) = bias {
                        x = (x + Vector::load_some(l, &bias[lanes.clone()])).finish(arithmetic);
                    }
                    if let Some(residual) = residual {
                        x = (x + Vector::load_some(l, &residual[lanes.clone()])).finish(arithmetic);
                    }
                    x = activate(x).finish(arithmetic);
                    if let Some(gate) = gate {
                        x = (x * Vector::load_some(l, &gate[lanes.clone()])).finish(arithmetic);
                    }
                    x.store(&mut sums[lanes]);
                },
            );
            for index in 0..len / L::N {
                finish(index * L::N..(index + 1) * L::N);
            }
            if !len.is_multiple_of(L::N) {
                finish(len / L::N * L::N..len);
            }
        }
    }
}

/// A closure can have an attribute only as an argument.
#[inline(always)]
fn inlined<F>(closure: F) -> F {
    closure
}
