//! Makes a graph's scales inputs, and the sizes that they must suit outputs.
//!
//! ```text
//! seed      ->  seed * factor
//! x @ w     ->  ((x * factor) @ w) * inverse
//! ```
//!
//! A product that is an output, as a weight's gradient is, stays scaled: the host divides in fp32.
//!
//! A size is an L2 norm. That is one op, it bounds the peak, and it is infinite if any element is.

use std::collections::HashMap;

use anekit_base::Result;
use anekit_compiler::{accumulated_terms, joined_in_stages, long_axes};
use anekit_ir::{DType, Graph, Node, Op, Rewriter, Type, Value};

use super::port;

/// The input: the seeds' factor, then each product's factor and its inverse.
pub const FACTORS: &str = "factors";
/// The output: the norms of each product's scaled operand and sums, and of the gradients that those do not tell of.
pub const SIZES: &str = "sizes";

#[derive(Clone, Debug)]
pub struct Site {
    /// Whether it is linear in the seeds, so that it carries their scale.
    pub is_gradient: bool,
    /// How many products each sum has.
    pub terms: usize,
    /// How many sums there are.
    pub count: usize,
    /// The output that holds its sums as they are.
    pub output: Option<String>,
    /// Where [`SIZES`] has the norm of its sums.
    pub sums: usize,
    /// Where it has that of its operand, and the site by whose factor that was scaled.
    pub operand: (usize, usize),
}

#[derive(Default)]
pub struct Gauges {
    pub sites: Vec<Site>,
    /// Where [`SIZES`] has the norms of other gradients.
    pub gradients: Vec<usize>,
}

struct Instruments<'g> {
    rewriter: Rewriter<'g>,
    factors: Value,
    /// By old value, as in [`Site::operand`].
    operands: HashMap<Value, (usize, usize)>,
    sizes: Vec<Value>,
}

pub fn instrument(graph: &Graph) -> Result<(Graph, Gauges)> {
    let is_product = |node: &&Node| {
        accumulated_terms(graph.call(node)).is_some()
            && graph.ty(node.result()).dtype.is_float()
            && node.inputs().any(|input| graph.constant(input).is_none())
    };
    let mut rewriter = Rewriter::with_inputs(graph)?;
    let count = 1 + 2 * graph.nodes().iter().filter(is_product).count();
    let factors = rewriter.new.input(FACTORS, Type::new(DType::Fp32, &[1, count, 1, 1]))?;
    let mut this = Instruments { rewriter, factors, operands: HashMap::new(), sizes: Vec::new() };

    let mut is_gradient = vec![false; graph.value_count()];
    let seeds = graph.inputs().iter().filter(|input| input.name.starts_with(port::SEED));
    for seed in seeds.clone() {
        let given = this.rewriter.get(seed.value);
        this.rewriter.new.label(port::SEED);
        let scaled = this.times_factor(given, 0)?;
        this.rewriter.set(seed.value, scaled);
        is_gradient[seed.value.index()] = true;
    }
    let (outputs, mut sites) = (sole_outputs(graph), Vec::new());
    for node in graph.nodes() {
        let carrier = node.inputs().find(|input| is_gradient[input.index()]);
        node.results.iter().for_each(|result| is_gradient[result.index()] = carrier.is_some());
        if !is_product(&node) {
            this.rewriter.copy(node)?;
            continue;
        }
        let operand = carrier.or(node.inputs().find(|&input| graph.constant(input).is_none()));
        let output = outputs.get(&node.result()).filter(|_| carrier.is_some()).cloned();
        let operand = operand.expect("a product reads a variable");
        let (operand, sums) = this.product(node, operand, sites.len(), output.is_none())?;
        let (terms, count) =
            (accumulated_terms(graph.call(node)).unwrap_or(1), graph.ty(node.result()).count());
        sites.push(Site { is_gradient: carrier.is_some(), terms, count, output, sums, operand });
    }
    let is_told = |name: &String| sites.iter().any(|site| site.output.as_ref() == Some(name));
    let untold =
        graph.outputs().iter().filter(|port| is_gradient[port.value.index()] && !is_told(&port.name));
    let untold = Vec::from_iter(untold.chain(seeds).map(|port| this.rewriter.get(port.value)));
    let gradients = untold.into_iter().map(|value| this.measure(value)).collect::<Result<_>>()?;
    this.finish(Gauges { sites, gradients })
}

/// The outputs whose overflow [`SIZES`] shows. What a forward graph stores is among them: it flows on into
/// later products, in this graph and in the backward one.
pub fn is_covered(output: &str) -> bool {
    output == SIZES || output.starts_with(port::STORED) || output.starts_with(&port::gradient(""))
}

/// The values that serve only as a weight's gradient, perhaps in another shape.
fn sole_outputs(graph: &Graph) -> HashMap<Value, String> {
    let (uses, passed_on) = (graph.use_counts(), port::gradient(port::INPUT));
    let source = |mut value: Value| loop {
        match graph.producer(value) {
            _ if uses[value.index()] > 1 => return None,
            Some(node) if node.op == Op::Reshape => value = graph.call(node).value("x"),
            _ => return Some(value),
        }
    };
    let outputs = graph.outputs().iter().filter(|port| port.name != passed_on);
    outputs.filter_map(|port| Some((source(port.value)?, port.name.clone()))).collect()
}

impl Instruments<'_> {
    /// Gives [`Site::operand`] and [`Site::sums`].
    fn product(
        &mut self,
        node: &Node,
        operand: Value,
        site: usize,
        unscales: bool,
    ) -> Result<((usize, usize), usize)> {
        self.rewriter.new.label(node.label.clone());
        let mut inputs: Vec<Value> = node.inputs().map(|input| self.rewriter.get(input)).collect();
        let position = node.inputs().position(|input| input == operand).expect("it is an operand");
        inputs[position] = self.times_factor(inputs[position], 1 + 2 * site)?;
        self.rewriter.copy_reading(node, &inputs)?;
        let sums = self.rewriter.get(node.result());
        if unscales {
            let result = self.times_factor(sums, 2 + 2 * site)?;
            self.rewriter.set(node.result(), result);
        }
        // Unscaled, the norm of a sound operand could overflow.
        if !self.operands.contains_key(&operand) {
            let size = self.measure(inputs[position])?;
            self.operands.insert(operand, (size, site));
        }
        Ok((self.operands[&operand], self.measure(sums)?))
    }

    fn times_factor(&mut self, x: Value, index: usize) -> Result<Value> {
        let b = &mut self.rewriter.new;
        let (factor, rank) = (b.narrowed(self.factors, 1, index, 1)?, b.ty(x).rank());
        let factor = b.reshaped(factor, &vec![1; rank])?;
        b.mul(x, factor)
    }

    fn measure(&mut self, x: Value) -> Result<usize> {
        let b = self.rewriter.new.label(SIZES);
        let x = if b.ty(x).rank() == 0 { b.reshaped(x, &[1])? } else { x };
        let axes = match long_axes(b.shape(x)) {
            none if none.is_empty() => vec![0],
            axes => axes,
        };
        self.sizes.push(b.reduce_l2_norm(x, &axes, true)?);
        Ok(self.sizes.len() - 1)
    }

    /// Sizes are joined in the order of their ranks, so that each rank is reshaped once.
    fn finish(mut self, mut gauges: Gauges) -> Result<(Graph, Gauges)> {
        let b = self.rewriter.new.label(SIZES);
        let mut order = Vec::from_iter(self.sizes.iter().map(|&size| b.ty(size).rank()).zip(0..));
        order.sort_unstable();
        let mut parts = Vec::new();
        for alike in order.chunk_by(|one, other| one.0 == other.0) {
            let sizes = Vec::from_iter(alike.iter().map(|&(_, index)| self.sizes[index]));
            if alike[0].0 == 4 {
                parts.extend(sizes);
            } else {
                let joined = joined_in_stages(b, &sizes, -1)?;
                parts.push(b.reshaped(joined, &[1, sizes.len(), 1, 1])?);
            }
        }
        if !parts.is_empty() {
            joined_in_stages(b, &parts, 1).and_then(|sizes| b.output(SIZES, sizes))?;
        }
        let places = gauges.sites.iter_mut().flat_map(|site| [&mut site.sums, &mut site.operand.0]);
        for place in places.chain(&mut gauges.gradients) {
            *place = order.iter().position(|(_, index)| index == place).expect("it was measured");
        }
        Ok((self.rewriter.finish()?, gauges))
    }
}
