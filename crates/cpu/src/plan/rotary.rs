//! Finds rotary position embeddings, which graphs spell out in seven ops, and plans each as one step.

use anekit_base::Result;
use anekit_ir::{Graph, Node, Op, Semantics, Value};
use anekit_kernels as kernels;

use super::Planner;
use crate::step::Place;

/// The `x`, `cos` and `sin` of `x * cos + concat(upper half * -1, lower half) * sin`.
fn rotation(graph: &Graph, sum: &Node) -> Option<[Value; 3]> {
    let operands = |value: Value, op: Op| {
        let call = graph.call(graph.producer(value).filter(|node| node.op == op)?);
        Some([call.value("x"), call.value("y")])
    };
    let [straight, across] = operands(sum.result(), Op::Add)?;
    let ([x, cos], [turned, sin]) = (operands(straight, Op::Mul)?, operands(across, Op::Mul)?);
    let (join, shape) =
        (graph.call(graph.producer(turned).filter(|node| node.op == Op::Concat)?), graph.shape(x));
    let (&[negated, lower], last) = (join.values("values"), shape.len().checked_sub(1)?) else { return None };
    let [upper, factor] = operands(negated, Op::Mul)?;
    let is_half = |value: Value, begin: usize| {
        let node = graph.producer(value)?;
        let (Semantics::Windows(windows), call) = (node.op.schema().semantics, graph.call(node)) else {
            return None;
        };
        let window =
            windows(call).ok()?.swap_remove(node.results.iter().position(|&result| result == value)?);
        let is_plain = window.step.iter().all(|&step| step == 1) && window.shape == window.size;
        (call.value("x") == x
            && is_plain
            && window.begin[last] == begin
            && 2 * window.size[last] == shape[last])
            .then_some(())
    };
    is_half(lower, 0).and(is_half(upper, shape[last] / 2))?;
    let is_minus_one =
        graph.constant(factor).is_some_and(|one| one.ty().count() == 1 && one.to_tensor().to_f32() == [-1.0]);
    let is_whole = [turned, sum.result()].iter().all(|&value| graph.ty(value) == graph.ty(x));
    let is_plain = graph.ty(x).dtype.is_float() && !join.flag("interleave");
    (is_minus_one && is_whole && is_plain).then_some([x, cos, sin])
}

impl Planner<'_> {
    /// The result of `node`, if it ends a rotation. The steps of the other ops are dropped if nothing reads them.
    pub(super) fn rotated(&mut self, node: &Node) -> Result<Option<Place>> {
        let quirks = self.mode.quirks();
        let may_meet_a_fault = |&[x, cos, sin]: &[Value; 3]| {
            quirks.slice_overflows || [x, cos, sin].iter().any(|&value| self.drops_scale(value))
        };
        let Some(values) = rotation(self.graph, node).filter(|values| !may_meet_a_fault(values)) else {
            return Ok(None);
        };
        let (shape, arithmetic, mut reads) =
            (self.graph.shape(values[0]), self.mode.arithmetic(), Vec::new());
        for value in values {
            reads.push(self.clean(value).map(|place| place.with(place.layout.broadcast(shape)))?);
        }
        let rotate = move |pool: &mut kernels::Pool, views: &[kernels::View<'_>], out: &mut [f32]| {
            kernels::rotate(pool, arithmetic, [views[0], views[1], views[2]], out);
        };
        self.compute(reads, shape, rotate).map(Some)
    }
}
