//! Where each value lies, and the steps that put it there.

use anekit_base::Result;
use anekit_ir::{Call, Constant, DType, Value};
use anekit_kernels::{self as kernels, Floats, Format, Layout, Pool, View};
use bytes::Bytes;

use super::{Planner, format_of};
use crate::Mode;
use crate::executable::{no_room, view};
use crate::step::{Action, Home, Kernel, Place, Step};

impl Planner<'_> {
    /// A value as it lies: perhaps in 16 bits, and on the chip perhaps with NaN in it.
    pub(super) fn raw(&mut self, value: Value) -> Result<Place> {
        if self.places[value.index()].is_none() {
            let constant = self.weights(value).expect("a verified graph makes values before reading them");
            self.places[value.index()] = Some(self.constant(&constant)?);
        }
        Ok(self.places[value.index()].clone().expect("it was just set"))
    }

    /// A value as every kernel but the products needs it.
    pub(super) fn clean(&mut self, value: Value) -> Result<Place> {
        let place = self.raw(value)?;
        let needs_copy = match place.home {
            Home::Slot(_) => false,
            Home::Input(..) => self.mode != Mode::Float,
            Home::Constant(index) => self.constants[index].0 != Format::F32,
        };
        if !needs_copy {
            return Ok(place);
        }
        let copy = self.copied(place)?;
        self.places[value.index()] = Some(copy.clone());
        Ok(copy)
    }

    pub(super) fn clean_operand(&mut self, call: Call<'_>, name: &str) -> Result<Place> {
        self.clean(call.value(name))
    }

    pub(super) fn constant(&mut self, constant: &Constant) -> Result<Place> {
        let stored = match self.mode {
            Mode::Chip(_) if constant.ty().dtype.is_float() => constant.with_dtype(DType::Fp16).to_tensor(),
            _ if constant.is_exact() => constant.stored().clone(),
            _ => constant.to_tensor(),
        };
        let contents = match format_of(stored.dtype()) {
            Some(format) => (format, stored.bytes().clone()),
            None => (Format::F32, Bytes::copy_from_slice(bytemuck::cast_slice(&stored.to_f32()))),
        };
        Ok(self.add_constant(contents, stored.shape()))
    }

    pub(super) fn add_constant(&mut self, contents: (Format, Bytes), shape: &[usize]) -> Place {
        self.constants.push(contents);
        Place { home: Home::Constant(self.constants.len() - 1), layout: Layout::dense(shape) }
    }

    pub(super) fn scalar(&mut self, value: f32) -> Place {
        self.add_constant((Format::F32, Bytes::copy_from_slice(&value.to_le_bytes())), &[])
    }

    /// Adds a step with a dense result, or runs it now if it reads only constants.
    pub(super) fn emit(
        &mut self,
        reads: impl IntoIterator<Item = Place>,
        shape: &[usize],
        kernel: impl Fn(&mut Pool, &[View<'_>], &mut [f32]) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Place> {
        let reads: Vec<Place> = reads.into_iter().collect();
        if !reads.iter().all(|place| matches!(place.home, Home::Constant(_))) {
            return Ok(self.push(reads, shape, Box::new(kernel)));
        }
        let (mut out, len) = (Floats::default(), element_count(shape));
        out.try_grow(len).map_err(|_| no_room(len))?;
        let views: Vec<View<'_>> = reads.iter().map(|place| view(place, &[], &self.constants, &[])).collect();
        kernel(&mut self.pool, &views, &mut out[..len])?;
        Ok(self.add_constant((Format::F32, Bytes::from_owner(out)), shape))
    }

    /// [`Planner::emit`] for a kernel that cannot fail.
    pub(super) fn compute(
        &mut self,
        reads: impl IntoIterator<Item = Place>,
        shape: &[usize],
        kernel: impl Fn(&mut Pool, &[View<'_>], &mut [f32]) + Send + Sync + 'static,
    ) -> Result<Place> {
        self.emit(reads, shape, move |pool, views, out| {
            kernel(pool, views, out);
            Ok(())
        })
    }

    pub(super) fn push(&mut self, reads: Vec<Place>, shape: &[usize], kernel: Box<Kernel>) -> Place {
        let action = Action::Compute { kernel, slot: self.slots, len: element_count(shape) };
        self.steps.push(Step { reads: reads.into(), action });
        self.slots += 1;
        Place { home: Home::Slot(self.slots - 1), layout: Layout::dense(shape) }
    }

    /// A dense fp32 copy.
    pub(super) fn copied(&mut self, place: Place) -> Result<Place> {
        let target = Layout::dense(place.shape());
        // A shuffle ends in a short axis from far apart. A copy pays for each row, so it is split off.
        let parts = match (place.shape(), place.layout.strides.as_slice()) {
            (&[.., long, short @ 2..=4], [.., 1, _]) if long > short => {
                let column = |all: &Layout, at| all.clone().sliced(all.shape.len() - 1, at, 1, 1);
                (0..short).map(|at| (place.with(column(&place.layout, at)), column(&target, at))).collect()
            }
            _ => vec![(place, target.clone())],
        };
        self.assemble(parts, &target.shape, false)
    }

    /// Dense, aligned fp32, as [`super::dense_floats`] needs.
    pub(super) fn dense(&mut self, place: Place) -> Result<Place> {
        match place.home {
            Home::Constant(_) => self.copied(place),
            _ => Ok(self.in_slot(place)),
        }
    }

    /// Dense values in working memory, even if they are constant.
    pub(super) fn in_slot(&mut self, place: Place) -> Place {
        if matches!(place.home, Home::Slot(_)) && place.layout.is_dense() {
            return place;
        }
        let (target, arithmetic) = (Layout::dense(place.shape()), self.mode.arithmetic());
        let shape = target.shape.clone();
        let copy = move |pool: &mut Pool, views: &[View<'_>], out: &mut [f32]| {
            kernels::copy(pool, arithmetic, views[0], &target, out);
            Ok(())
        };
        self.push(vec![place], &shape, Box::new(copy))
    }
}

fn element_count(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &extent| count.saturating_mul(extent))
}
