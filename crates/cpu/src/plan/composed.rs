//! Plans the ops that simpler ops define, and those whose results are known when planning.

use std::mem::{replace, take};

use anekit_base::Result;
use anekit_ir::{Call, Constant, Node, Op};
use anekit_kernels::Pool;

use super::Planner;
use crate::Mode;
use crate::step::Place;

impl Planner<'_> {
    /// Plans the op's parts in fp32, with one rounding at the end. A product keeps the chip's sums.
    pub(super) fn composed(&mut self, node: &Node) -> Result<Place> {
        let graph = self.graph.call(node).composition()?;
        let mut places = vec![None; graph.value_count()];
        for (port, input) in graph.inputs().iter().zip(node.inputs()) {
            places[port.value.index()] = Some(self.clean(input)?);
        }
        let mut inner = Planner {
            graph: &graph,
            mode: if node.op == Op::Einsum { self.mode } else { Mode::Float },
            places,
            limbs: Default::default(),
            steps: take(&mut self.steps),
            constants: take(&mut self.constants),
            slots: self.slots,
            pool: replace(&mut self.pool, Pool::new(1)),
        };
        for part in graph.nodes() {
            for (&value, place) in part.results.iter().zip(inner.node(part)?) {
                inner.define(value, place, false);
            }
        }
        let result = inner.clean(graph.outputs()[0].value)?;
        Planner { steps: self.steps, constants: self.constants, slots: self.slots, pool: self.pool, .. } =
            inner;
        self.rounded(result, self.graph.ty(node.result()).dtype)
    }

    /// The results of an op that reads no values: compressed weights, `shape` or `range_1d`.
    pub(super) fn known(&mut self, call: Call<'_>) -> Result<Vec<Place>> {
        call.folded(&[])?.into_iter().map(|tensor| self.constant(&Constant::from(tensor))).collect()
    }

    pub(super) fn fill(&mut self, call: Call<'_>, shape: &[usize]) -> Result<Place> {
        let value = match call.optional("value") {
            Some(value) => self.clean(value).and_then(|value| self.reshaped(value, &[]))?,
            None => self.scalar(0.0),
        };
        self.copied(value.with(value.layout.broadcast(shape)))
    }
}
