//! Grows a graph and its inputs from a seed.

use std::ops::RangeInclusive;

use anekit::{DType, Result};
use anekit_ir::{Array, Builder, Graph, Rewriter, Shape, Type, Value};
use fastrand::Rng;

use super::reference::{Arrays, evaluate};
use crate::support::{data, peak};

const EXTENTS: [usize; 12] = [1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 17, 33];
const MOST_ELEMENTS: usize = 400;

/// A graph, and the values of its inputs.
pub struct Case {
    pub graph: Graph,
    pub inputs: Vec<Array>,
}

pub struct Draft {
    pub b: Builder,
    pub random: Rng,
    pub dtype: DType,
    /// The powers of two that inputs and weights have as their size.
    sizes: RangeInclusive<i32>,
    exact: Arrays,
    /// The floats that the next op may read, the latest last.
    pool: Vec<Value>,
}

impl Case {
    /// In most graphs the inputs and weights differ widely in size: in fp32 from 1e-9 to 1e6.
    pub fn new(seed: u64) -> Result<Self> {
        let mut random = Rng::with_seed(seed);
        let dtype = if random.u8(..4) == 0 { DType::Fp16 } else { DType::Fp32 };
        let sizes = match random.u8(..3) {
            0 => -2..=2,
            1 if dtype == DType::Fp32 => -30..=20,
            _ => -12..=10,
        };
        let mut draft =
            Draft { b: Builder::new(), random, dtype, sizes, exact: Arrays::new(), pool: Vec::new() };
        let shape = draft.shape();
        let (first, len) = (draft.input(&shape)?, draft.random.usize(3..=9));
        draft.pool.push(first);
        while draft.pool.len() < len {
            draft.grow();
        }
        draft.finish()
    }

    /// The same graph, with each input of floats smaller or larger. Some leave an op's domain.
    pub fn with_other_inputs(&self, seed: u64) -> Self {
        let (mut random, mut inputs) = (Rng::with_seed(seed), self.inputs.clone());
        for (port, input) in self.graph.inputs().iter().zip(&mut inputs) {
            let dtype = self.graph.ty(port.value).dtype;
            let factor = if dtype == DType::Fp16 {
                0.3f64.powi(random.i32(0..4))
            } else {
                10f64.powi(random.i32(-5..=3))
            };
            if dtype.is_float() {
                input.data.iter_mut().for_each(|value| *value = dtype.round(*value * factor));
            }
        }
        Self { graph: self.graph.clone(), inputs }
    }
}

impl Draft {
    /// Tries a random op. One that does not fit its operands, or leaves its domain, stays unread.
    fn grow(&mut self) {
        let x = if self.random.u8(..4) > 0 { self.pool[self.pool.len() - 1] } else { self.any() };
        let made = self.b.nodes().len();
        let Ok(result) = self.random_op(x) else { return };
        let nodes = &self.b.nodes()[made..];
        let results = || nodes.iter().flat_map(|node| node.results.iter().copied());
        if results().any(|value| self.b.ty(value).count() > 4 * MOST_ELEMENTS) {
            return;
        }
        nodes.iter().for_each(|node| evaluate(&self.b, node, &mut self.exact, &mut |element, _| element));
        let most = if self.dtype == DType::Fp16 { 3e4 } else { 1e15 };
        // The definitions in f64 do not wrap.
        let limit = |value: Value| if self.b.ty(value).dtype == DType::Int32 { 2e9 } else { most };
        let is_tame =
            |value: Value| self.exact[&value].data.iter().all(|element| element.abs() < limit(value));
        if results().all(is_tame) && peak(&self.exact[&result].data) > 1.0 / most {
            self.pool.push(result);
        }
    }

    /// Names the outputs, and keeps only what they need.
    fn finish(mut self) -> Result<Case> {
        self.b.output("y", self.pool[self.pool.len() - 1])?;
        for name in ["x_more", "a_more"] {
            if self.random.u8(..3) == 0 {
                // It may be an input, or another output.
                let value = self.any();
                let is_port = self.b.inputs().iter().chain(self.b.outputs()).any(|port| port.value == value);
                let value = if is_port { self.b.identity(value)? } else { value };
                self.b.output(name, value)?;
            }
        }
        if self.random.u8(..40) == 0 {
            self.b.output("in0", self.pool[0])?;
        }
        let whole = self.b.finish().pruned();
        let (uses, mut rewriter, mut inputs) = (whole.use_counts(), Rewriter::bare(&whole), Vec::new());
        for port in whole.inputs().iter().filter(|port| uses[port.value.index()] > 0) {
            let input = rewriter.new.input(&port.name, whole.ty(port.value).clone())?;
            rewriter.set(port.value, input);
            inputs.push(self.exact[&port.value].clone());
        }
        whole.nodes().iter().try_for_each(|node| rewriter.copy(node))?;
        Ok(Case { graph: rewriter.finish()?, inputs })
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    pub fn any(&mut self) -> Value {
        self.pool[self.random.usize(..self.pool.len())]
    }

    pub fn extent(&mut self) -> usize {
        self.pick(&EXTENTS)
    }

    fn shape(&mut self) -> Shape {
        let rank = self.pick(&[1, 2, 2, 3, 3, 4, 4, 4, 5]);
        loop {
            let shape: Shape = (0..rank).map(|_| self.extent()).collect();
            if shape.iter().product::<usize>() <= MOST_ELEMENTS {
                return shape;
            }
        }
    }

    /// The elements of `x` in a random shape of this rank.
    pub fn with_rank(&mut self, x: Value, rank: usize) -> Result<Value> {
        if self.b.ty(x).rank() == rank {
            return Ok(x);
        }
        let (mut rest, mut shape) = (self.b.ty(x).count(), vec![1; rank]);
        while let Some(factor) = (2..=rest).find(|factor| rest % factor == 0) {
            shape[self.random.usize(..rank).max(self.random.usize(..rank))] *= factor;
            rest /= factor;
        }
        self.b.reshape(x, &shape)
    }

    fn noise(&mut self, shape: &[usize]) -> Vec<f64> {
        let size = 2f64.powi(self.random.i32(self.sizes.clone()));
        (0..shape.iter().product())
            .map(|_| self.dtype.round(size * (2.0 * self.random.f64() - 1.0)))
            .collect()
    }

    pub fn input(&mut self, shape: &[usize]) -> Result<Value> {
        let data = self.noise(shape);
        self.input_of(self.dtype, shape, data)
    }

    pub fn input_of(&mut self, dtype: DType, shape: &[usize], data: Vec<f64>) -> Result<Value> {
        let value = self.b.input(&format!("in{}", self.b.inputs().len()), Type::new(dtype, shape))?;
        self.exact.insert(value, Array { shape: shape.into(), data });
        Ok(value)
    }

    pub fn weight(&mut self, shape: &[usize]) -> Value {
        let values = self.noise(shape);
        self.b.add_constant(data(self.dtype, shape, &values))
    }

    pub fn maybe_weight(&mut self, shape: &[usize]) -> Option<Value> {
        self.random.bool().then(|| self.weight(shape))
    }

    /// An earlier value, a new input or a constant.
    pub fn operand(&mut self, shape: &[usize]) -> Result<Value> {
        let fitting: Vec<Value> =
            self.pool.iter().copied().filter(|&value| self.b.shape(value) == shape).collect();
        match self.random.u8(..4) {
            0 | 1 if !fitting.is_empty() => Ok(self.pick(&fitting)),
            2 if !shape.is_empty() => self.input(shape),
            _ => Ok(self.weight(shape)),
        }
    }

    /// A shape that broadcasts with `shape`, and may stretch it.
    pub fn broadcast(&mut self, shape: &[usize]) -> Shape {
        if self.random.bool() {
            return shape.into();
        }
        let kept = &shape[self.random.usize(..=shape.len())..];
        kept.iter()
            .map(|&extent| if extent == 1 { self.pick(&[1, 1, 3]) } else { self.pick(&[1, extent]) })
            .collect()
    }
}
