//! Plans the ops on integers.
//!
//! Working memory is fp32, which is exact below 2^24. So an integer that may be larger also has limbs:
//! tensors of its shape with 16 bits each. Steps for limbs that nothing reads are dropped like any others.

use anekit_base::{Error, Result};
use anekit_ir::integers::{Integers, LIMBS, limb, of_limb};
use anekit_ir::{Builder, DType, Node, Op, Semantics, Tensor, Value};
use anekit_kernels::{Format, Layout, View};
use bytes::Bytes;

use super::{Planner, dense_floats};
use crate::PortLayout;
use crate::step::{Home, Place};

const EXACT_IN_FP32: usize = 1 << 24;

/// Writes a plane of the values themselves, and then one for each limb that `out` has room for.
fn split(values: &[i128], out: &mut [f32]) {
    let (nearest, limbs) = out.split_at_mut(values.len());
    nearest.iter_mut().zip(values).for_each(|(out, &value)| {
        *out = i64::try_from(value).map_or(value as u64 as f32, |value| value as f32);
    });
    for (index, plane) in limbs.chunks_exact_mut(values.len()).enumerate() {
        plane.iter_mut().zip(values).for_each(|(out, &value)| *out = limb(value, index) as f32);
    }
}

/// The element at a position of dense planes: of limbs, or one of the values themselves.
pub fn joined<'a>(dtype: DType, planes: impl Iterator<Item = &'a [f32]>, at: usize) -> i128 {
    let (value, count) =
        planes.fold((0, 0), |(sum, index), plane| (sum + of_limb(plane[at].into(), index), index + 1));
    // A cast saturates at the type's end, which fp32 has rounded up.
    if count == 1 && dtype.wrap(value) != value { value - 1 } else { value }
}

/// Positions travel in fp32 too.
pub fn check_positions(op: Op, shape: &[usize]) -> Result<()> {
    let has_positions = matches!(op, Op::ReduceArgmax | Op::ReduceArgmin | Op::Argsort | Op::Topk)
        || op.schema().slots.iter().any(|slot| slot.name == "indices");
    match shape.iter().find(|&&extent| has_positions && extent > EXACT_IN_FP32) {
        Some(extent) => Err(Error::unsupported(
            format!("it has an axis of {extent}, and positions above 2^24 are not implemented"),
            "split that axis in two",
        )),
        None => Ok(()),
    }
}

fn plane_count(dtype: DType) -> usize {
    if dtype.bits() > 16 { 1 + LIMBS } else { 1 }
}

impl Planner<'_> {
    /// Takes what [`split`] wrote for `value`, and gives the plane of the values themselves.
    fn take_planes(&mut self, value: Value, all: &Place) -> Place {
        let ty = self.graph.ty(value);
        let plane =
            |index: usize| all.with(Layout { offset: index * ty.count(), ..Layout::dense(&ty.shape) });
        if plane_count(ty.dtype) > 1 {
            self.limbs.insert(value, (1..=LIMBS).map(plane).collect());
        }
        plane(0)
    }

    pub(super) fn integer_input(&mut self, index: usize, port: PortLayout, value: Value) -> Result<Place> {
        let bytes = Place { home: Home::Input(index, Format::F32), layout: Layout::dense(&[]) };
        let all = self.compute(
            [bytes],
            &[plane_count(port.dtype), port.rows * port.width],
            move |_, views, out| {
                let row = |row| {
                    views[0].elements.bytes[port.span(row, 0, port.width)].chunks_exact(port.element_bytes())
                };
                split(
                    &(0..port.rows)
                        .flat_map(row)
                        .map(|bytes| port.dtype.read_integer(bytes))
                        .collect::<Vec<_>>(),
                    out,
                );
            },
        )?;
        Ok(self.take_planes(value, &all))
    }

    /// `None` for a value that fp32 holds exactly.
    pub(super) fn limbs_of(&mut self, value: Value) -> Option<Vec<Place>> {
        let ty = self.graph.ty(value);
        if ty.dtype.is_integer() && plane_count(ty.dtype) > 1 && !self.limbs.contains_key(&value) {
            let values: Vec<i128> =
                self.graph.constant(value).map(|it| it.to_tensor()).as_ref().map(Tensor::integers)?.collect();
            values.iter().find(|value| value.unsigned_abs() >= EXACT_IN_FP32 as u128)?;
            let mut planes = vec![0.0; (1 + LIMBS) * values.len()];
            split(&values, &mut planes);
            let all = self.add_constant(
                (Format::F32, Bytes::copy_from_slice(bytemuck::cast_slice(&planes))),
                &[planes.len()],
            );
            self.take_planes(value, &all);
        }
        self.limbs.get(&value).cloned()
    }

    /// The results of an op on integers, unless the plan for floats gives them exactly.
    pub(super) fn on_integers(&mut self, node: &Node) -> Result<Option<Vec<Place>>> {
        let call = self.graph.call(node);
        if !call.is_on_integers(self.graph.ty(node.result())) {
            return Ok(None);
        }
        let inputs: Vec<(Value, bool)> = node.inputs().zip(call.data_inputs()).collect();
        let data: Vec<Value> =
            inputs.iter().filter(|(_, is_data)| *is_data).map(|(value, _)| *value).collect();
        let has_limbs = data.iter().any(|&value| self.limbs_of(value).is_some());
        let is_composed = matches!(node.op.schema().semantics, Semantics::Composed(_));
        if !has_limbs && (is_composed || call.only_moves()) {
            return Ok(None);
        }
        if !call.only_moves() || inputs.iter().any(|(value, is_data)| !is_data && data.contains(value)) {
            return (0..node.results.len())
                .map(|result| self.exactly(node, result))
                .collect::<Result<_>>()
                .map(Some);
        }
        self.move_limbs(node, &data)?;
        Ok(None)
    }

    /// Plans an op that only moves elements once for each limb.
    fn move_limbs(&mut self, node: &Node, data: &[Value]) -> Result<()> {
        let nearest: Vec<Place> = data.iter().map(|&value| self.clean(value)).collect::<Result<_>>()?;
        for index in 0..LIMBS {
            for (&value, own) in data.iter().zip(&nearest) {
                let dtype = self.graph.ty(value).dtype;
                self.places[value.index()] = Some(match self.limbs_of(value) {
                    Some(limbs) => limbs[index].clone(),
                    None => self.map(own.clone(), DType::Int32, move |x| {
                        limb(joined(dtype, [&[x as f32][..]].into_iter(), 0), index).into()
                    })?,
                });
            }
            for (&result, place) in node.results.iter().zip(self.in_floats(node)?) {
                self.limbs.entry(result).or_default().push(place);
            }
        }
        data.iter().zip(nearest).for_each(|(value, own)| self.places[value.index()] = Some(own));
        Ok(())
    }

    fn exactly(&mut self, node: &Node, result: usize) -> Result<Place> {
        let (mut single, mut operands, mut reads, mut counts) =
            (Builder::new(), Vec::new(), Vec::new(), Vec::new());
        let is_pairwise = matches!(node.op.schema().semantics, Semantics::Binary(_) | Semantics::Compare(_));
        for (index, input) in node.inputs().enumerate() {
            let (own, full) = (self.graph.ty(input), self.graph.shape(node.result()));
            let ty = if is_pairwise && own.count() > 1 { own.with_shape(full) } else { own.clone() };
            let planes =
                self.limbs_of(input).map_or_else(|| self.clean(input).map(|place| vec![place]), Ok)?;
            counts.push(planes.len());
            for plane in planes {
                reads.push(self.dense(plane.with(plane.layout.broadcast(&ty.shape)))?);
            }
            operands.push(single.input(&index.to_string(), ty)?);
        }
        single.apply(node.op, node.operands_reading(&operands))?;
        let (single, ty) = (single.finish(), self.graph.ty(node.results[result]));
        let all =
            self.emit(reads, &[plane_count(ty.dtype), ty.count()], move |_, mut views: &[View<'_>], out| {
                let operand = |(&value, &count): (&Value, &usize)| {
                    let planes: Vec<&[f32]> =
                        views.split_off(..count).into_iter().flatten().map(dense_floats).collect();
                    let ty = single.ty(value);
                    let data =
                        (0..ty.count()).map(|at| joined(ty.dtype, planes.iter().copied(), at)).collect();
                    Integers { shape: ty.shape.clone(), data }
                };
                let inputs: Vec<Integers> = operands.iter().zip(&counts).map(operand).collect();
                split(&single.call(&single.nodes()[0]).on_integers(&inputs)?[result].data, out);
                Ok(())
            })?;
        Ok(self.take_planes(node.results[result], &all))
    }

    /// An output in a slot: its dense values, and after them its limbs if it has any.
    pub(super) fn output(&mut self, value: Value) -> Result<Place> {
        let mut place = self.clean(value)?;
        if let Some(limbs) = self.limbs_of(value) {
            let (shape, count) = (self.graph.shape(value), self.graph.ty(value).count());
            let target = |index: usize| Layout { offset: index * count, ..Layout::dense(shape) };
            let parts = [place].into_iter().chain(limbs).zip((0..).map(target)).collect();
            place = self.assemble(parts, &[1 + LIMBS, count], false)?;
        }
        Ok(self.in_slot(place))
    }
}
