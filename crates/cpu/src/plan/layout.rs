//! Plans the ops that only move data; most need no step at all.

use anekit_base::Result;
use anekit_ir::ops::{gathered_position, permutation};
use anekit_ir::{Call, Node, Op, Window};
use anekit_kernels::{self as kernels, Layout};

use super::Planner;
use crate::step::Place;

impl Planner<'_> {
    pub(super) fn reshaped(&mut self, x: Place, shape: &[usize]) -> Result<Place> {
        match x.layout.reshaped(shape) {
            Some(layout) => Ok(x.with(layout)),
            None => Ok(self.copied(x)?.with(Layout::dense(shape))),
        }
    }

    /// Copies each part to its layout within a new tensor, which is zeroed first if `has_gaps`.
    pub(super) fn assemble(
        &mut self,
        parts: Vec<(Place, Layout)>,
        shape: &[usize],
        has_gaps: bool,
    ) -> Result<Place> {
        let (parts, targets): (Vec<Place>, Vec<Layout>) = parts.into_iter().unzip();
        let arithmetic = self.mode.arithmetic();
        self.compute(parts, shape, move |pool, views, out| {
            if has_gaps {
                out.fill(0.0);
            }
            views
                .iter()
                .zip(&targets)
                .for_each(|(&part, target)| kernels::copy(pool, arithmetic, part, target, out));
        })
    }

    pub(super) fn windows(&mut self, node: &Node, windows: &[Window]) -> Result<Vec<Place>> {
        let x = self.raw(self.graph.call(node).value("x"))?;
        let place = |(result, window): (usize, &Window)| {
            if window.step.iter().any(|&step| step < 0) {
                return self.by_reference(node, result);
            }
            let slice = |layout: Layout, axis: usize| {
                layout.sliced(axis, window.begin[axis], window.step[axis] as usize, window.size[axis])
            };
            let mut part = x.with((0..window.size.len()).fold(x.layout.clone(), slice));
            if self.mode.quirks().slice_overflows && window.begin.last().is_some_and(|&begin| begin > 0) {
                part = self.through_narrow_path(part)?;
            }
            self.reshaped(part, &window.shape)
        };
        windows.iter().enumerate().map(place).collect()
    }

    pub(super) fn transpose(&mut self, call: Call<'_>) -> Result<Place> {
        let x = self.raw(call.value("x"))?;
        Ok(x.with(x.layout.permuted(&permutation(call)?)))
    }

    pub(super) fn join(&mut self, call: Call<'_>, shape: &[usize]) -> Result<Place> {
        let (axis, values) = (call.axis(shape.len())?, call.values("values"));
        let interleaves = call.op == Op::Concat && call.flag("interleave");
        let (mut parts, mut begin) = (Vec::new(), 0);
        for &value in values {
            let size = if call.op == Op::Stack { 1 } else { self.graph.shape(value)[axis] };
            let target =
                Layout::dense(shape).sliced(axis, begin, if interleaves { values.len() } else { 1 }, size);
            let part = self.raw(value)?;
            parts.push((self.reshaped(part, &target.shape)?, target));
            begin += if interleaves { 1 } else { size };
        }
        self.assemble(parts, shape, false)
    }

    pub(super) fn tile(&mut self, call: Call<'_>, shape: &[usize]) -> Result<Place> {
        let x = self.raw(call.value("x"))?;
        let repeated = Layout {
            offset: x.layout.offset,
            shape: x
                .shape()
                .iter()
                .zip(shape)
                .flat_map(|(&extent, tiled)| [tiled / extent, extent])
                .collect(),
            strides: x.layout.strides.iter().flat_map(|&stride| [0, stride]).collect(),
        };
        Ok(self.copied(x.with(repeated))?.with(Layout::dense(shape)))
    }

    /// Goes row by row, where a copy for each index would touch every row again.
    fn gather_columns(&mut self, x: Place, indices: Place, shape: &[usize]) -> Result<Place> {
        self.emit([x, indices], shape, |_, views, out| {
            let (x, indices) = (views[0], views[1]);
            let column =
                |at| Ok(gathered_position(indices.get(at).into(), x.layout.shape[1])? * x.layout.strides[1]);
            let columns: Vec<usize> = (0..indices.layout.count()).map(column).collect::<Result<_>>()?;
            for (row, out) in out.chunks_exact_mut(columns.len()).enumerate() {
                let start = x.layout.offset + row * x.layout.strides[0];
                out.iter_mut().zip(&columns).for_each(|(out, column)| *out = x.elements.get(start + column));
            }
            Ok(())
        })
    }

    pub(super) fn gather(&mut self, call: Call<'_>, shape: &[usize]) -> Result<Place> {
        let source = call.shape("x");
        let axis = call.axis(source.len())?;
        let (outer, extent, inner) =
            (source[..axis].iter().product(), source[axis], source[axis + 1..].iter().product());
        let (x, indices) = (self.raw(call.value("x"))?, self.clean_operand(call, "indices")?);
        if inner == 1 && outer > 1 {
            let x = self.clean_operand(call, "x").and_then(|x| self.reshaped(x, &[outer, extent]))?;
            return self.gather_columns(x, indices, shape);
        }
        let x = self.reshaped(x, &[outer, extent, inner])?;
        let (target, arithmetic) =
            (Layout::dense(&[outer, call.ty("indices").count(), inner]), self.mode.arithmetic());
        self.emit([x, indices], shape, move |pool, views, out| {
            for index in 0..target.shape[1] {
                let position = gathered_position(views[1].get(index).into(), extent)?;
                let from = views[0].layout.clone().sliced(1, position, 1, 1);
                let to = target.clone().sliced(1, index, 1, 1);
                kernels::copy(pool, arithmetic, kernels::View::new(views[0].elements, &from), &to, out);
            }
            Ok(())
        })
    }
}
