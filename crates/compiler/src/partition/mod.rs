//! Divides a lowered graph into engine programs and host steps.

mod islands;
mod peak;
mod placement;
mod program;

use std::collections::{HashMap, HashSet};

use anekit_base::Result;
use anekit_ir::{DType, Graph, Names, Op, Rewriter, Value};

pub use self::islands::{island_cost, islands};
use self::placement::Stage;
use crate::marks::Marks;
use crate::passes::Decomposed;
use crate::scaling::WeightStatistics;
use crate::{Chip, Function, Placement, PortSpec, Probe};

/// A function's ports in the graph's order, still to be given buffers.
pub struct Ports<'a> {
    pub inputs: Vec<PortSpec>,
    pub outputs: Vec<PortSpec>,
    pub links: &'a HashMap<&'a str, &'a str>,
    pub unwatched: &'a HashSet<String>,
}

/// The buffer through which a value passes between steps.
struct Crossing {
    name: String,
    dtype: DType,
    /// Whether its readers only raise it to a floor.
    is_mask: bool,
}

/// For each step, see [`crate::Lowered::probes`].
type Probes = Vec<HashMap<Value, Probe>>;

pub fn partition(
    name: &str,
    decomposed: &Decomposed,
    chip: Chip,
    mut ports: Ports<'_>,
    weights: &mut WeightStatistics,
) -> Result<(Function<Graph>, Probes)> {
    let (Decomposed { graph, marks, watched }, on_engine) = &with_copies(decomposed, chip, weights)?;
    let stages = placement::stages(graph, on_engine);

    let mut made_in = vec![None; graph.value_count()];
    let (mut crosses, mut touches_engine) =
        (vec![false; graph.value_count()], vec![false; graph.value_count()]);
    for (index, Stage { placement, nodes }) in stages.iter().enumerate() {
        for node in nodes {
            node.inputs().for_each(|input| crosses[input.index()] |= made_in[input.index()] != Some(index));
            node.results.iter().for_each(|result| made_in[result.index()] = Some(index));
            for value in node.inputs().chain(node.results.iter().copied()) {
                touches_engine[value.index()] |= *placement == Placement::Engine;
            }
        }
    }
    let stored = |value: Value, is_linked: bool| match graph.ty(value).dtype {
        dtype if dtype.is_float() && (touches_engine[value.index()] || is_linked) => DType::Fp16,
        dtype => dtype,
    };

    let (mut names, mut crossings) = (Names::default(), HashMap::new());
    let masks = only_raised(graph);
    let specs = ports.inputs.iter_mut().chain(&mut ports.outputs);
    for (port, spec) in graph.inputs().iter().chain(graph.outputs()).zip(specs) {
        let is_linked = ports.links.contains_key(port.name.as_str());
        (spec.port, spec.stored) = (names.fresh(&port.name), stored(port.value, is_linked));
        spec.is_mask = masks[port.value.index()] == Some(true);
        crossings
            .insert(port.value, Crossing { name: spec.port.clone(), dtype: spec.stored, is_mask: false });
    }
    for node in graph.nodes() {
        for &result in node.results.iter().filter(|result| crosses[result.index()]) {
            crossings.entry(result).or_insert_with(|| Crossing {
                name: names.fresh(&format!("{}_out", node.label)),
                dtype: stored(result, false),
                is_mask: masks[result.index()] == Some(true),
            });
        }
    }

    let outputs = graph.outputs().iter().filter(|port| !ports.unwatched.contains(&port.name));
    let between_steps = crossings.keys().copied().filter(|value| crosses[value.index()]);
    let watched =
        outputs.map(|port| port.value).chain(between_steps).chain(watched.iter().copied()).collect();

    let mut rewriter = Rewriter::bare(graph);
    let step =
        |stage| program::build(&mut rewriter, stage, &crossings, (&watched, marks), &names.fresh("peak"));
    let (steps, probes) = stages.iter().map(step).collect::<Result<_>>()?;
    Ok((Function { name: name.into(), inputs: ports.inputs, outputs: ports.outputs, steps }, probes))
}

/// Adds copies where one buffer cannot serve, and says which nodes of the result the engine runs. An output gets
/// one if it is an input, a constant or another output, and the engine gets one of what others need in fp32.
fn with_copies(
    old: &Decomposed,
    chip: Chip,
    weights: &mut WeightStatistics,
) -> Result<(Decomposed, Vec<bool>)> {
    let (graph, placed) = (&old.graph, placement::on_engine(&old.graph, &old.marks, chip, weights)?);
    let on_host = graph.nodes().iter().zip(&placed).filter(|(_, on_engine)| !**on_engine);
    let ports = graph.inputs().iter().chain(graph.outputs()).map(|port| port.value);
    let mut precise: HashSet<Value> = on_host.flat_map(|(node, _)| node.inputs()).chain(ports).collect();
    precise.retain(|&value| old.marks.is_in_fp32(value) && graph.constant(value).is_none());

    let (mut rewriter, mut marks) = (Rewriter::with_inputs(graph)?, Marks::default());
    marks.carry_inputs(&old.marks, &mut rewriter);
    let (mut copies, mut on_engine) = (HashMap::new(), Vec::new());
    for (node, &is_on_engine) in graph.nodes().iter().zip(&placed) {
        let mut inputs = Vec::new();
        for input in node.inputs() {
            let value = rewriter.get(input);
            if is_on_engine && precise.contains(&input) && !copies.contains_key(&input) {
                copies.insert(input, rewriter.new.label(format!("{}_input", node.label)).identity(value)?);
                on_engine.push(false);
            }
            inputs.push(copies.get(&input).copied().filter(|_| is_on_engine).unwrap_or(value));
        }
        rewriter.copy_reading(node, &inputs)?;
        on_engine.push(is_on_engine);
        marks.carry(&old.marks, &mut rewriter, node);
    }
    let mut taken = HashSet::new();
    for port in graph.outputs() {
        let mut value = rewriter.get(port.value);
        if graph.producer(port.value).is_none() || !taken.insert(value) {
            value = rewriter.new.label(port.name.as_str()).identity(value)?;
            on_engine.push(false);
        }
        rewriter.new.output(&port.name, value)?;
    }
    let live: Vec<Value> = old.watched.iter().copied().filter(|&value| rewriter.has(value)).collect();
    let watched = rewriter.get_all(&live);
    Ok((Decomposed { graph: rewriter.new.finish(), marks, watched }, on_engine))
}

/// For each value that an op reads, whether that is only to raise it to a constant floor, as masks are.
fn only_raised(graph: &Graph) -> Vec<Option<bool>> {
    let mut raised = vec![None; graph.value_count()];
    for node in graph.nodes().iter().rev() {
        let raises = match node.op {
            Op::Maximum => graph.call(node).constant("y").is_some(),
            Op::Reshape | Op::SliceBySize => raised[node.result().index()] == Some(true),
            _ => false,
        };
        node.inputs().for_each(|input| *raised[input.index()].get_or_insert(true) &= raises);
    }
    raised
}
