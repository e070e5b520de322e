//! Lowers graphs to programs that a chip is known to take, and that keep clear of its number limits.
//!
//! [`canonicalize`] first; measure [`Ranges`] on its result; then [`lower`].

mod chip;
pub mod cost;
mod cut;
mod forms;
mod layout;
mod marks;
mod partition;
mod passes;
mod phases;
mod plan;
mod precision;
mod rules;
mod scaling;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anekit_base::Result;
use anekit_ir::{DType, Graph, Node, Value, verify};

pub use chip::Chip;
pub use cut::cut;
pub use forms::{Routes, attested_forms, attested_routes, form_of};
pub use marks::Probe;
pub use partition::{island_cost, islands};
use passes::Masking;
pub use passes::{Spelling, joined_in_stages, long_axes, softmax_weights, split_attention};
pub use phases::leading_to_phases;
pub use plan::{Function, Placement, PortSpec, Step};
pub use precision::Reason;
pub use rules::{Effect, Finding, Remark, Rule, findings, refusal, review};
pub use scaling::{Key as RangeKey, Ranges, WeightStatistics, accumulated_terms};

/// Layers above which a decoder's program failed to run (ANEForge, pull request 254).
pub const MOST_LAYERS_PER_PROGRAM: usize = 24;
/// A margin below the 1.5 GB that are known to compile (ANEForge, llm.py). One more dispatch costs a hundredth of
/// the time that streaming this much takes.
pub const MOST_WEIGHT_BYTES: usize = 1_000_000_000;
/// A decoder's program ran with 127 ports and about 3000 ops, and failed with 135 and 3200 (ANEForge, pull request 254).
/// Which of the two was at fault is not known.
const MOST_PORTS: usize = 127;
/// Before the ops that watch for overflow.
const MOST_OPS: usize = 2500;

/// A graph in few ops and fp32, with the port types that it was written with.
#[derive(Clone)]
pub struct Canonical {
    graph: Graph,
    input_dtypes: Vec<DType>,
    output_dtypes: Vec<DType>,
}

impl Canonical {
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The result of a pass that keeps the ports, and adds only ops that [`canonicalize`] could have given.
    pub fn rewritten(&self, pass: impl FnOnce(&Graph) -> Result<Graph>) -> Result<Self> {
        let (input_dtypes, output_dtypes) = (self.input_dtypes.clone(), self.output_dtypes.clone());
        Ok(Self { graph: pass(&self.graph)?, input_dtypes, output_dtypes })
    }
}

/// Rewrites a graph into the few ops that the later passes know. The result suits every chip.
pub fn canonicalize(source: &Graph) -> Result<Canonical> {
    for_fp16(source, &expanded(source)?)
}

/// [`canonicalize`], and the same with nothing changed for fp16's sake. The two share their weights.
pub fn canonicalize_with_literal(source: &Graph) -> Result<[Canonical; 2]> {
    let graph = expanded(source)?;
    Ok([for_fp16(source, &graph)?, simplified(source, &graph, Masking::AsWritten)?])
}

fn expanded(source: &Graph) -> Result<Graph> {
    let graph = checked("fold", passes::fold_constants(source)?)?;
    let graph = checked("widen", passes::retype(&graph, DType::Fp32)?)?;
    checked("expand", passes::fold_constants(&passes::expand(&graph)?)?)
}

fn for_fp16(source: &Graph, expanded: &Graph) -> Result<Canonical> {
    let graph = checked("fuse norms", passes::fuse_norms(expanded)?)?;
    let graph = checked("stabilize", passes::stabilize(&passes::recognise_activations(&graph)?)?)?;
    simplified(source, &graph, Masking::ForFp16)
}

fn simplified(source: &Graph, graph: &Graph, masking: Masking) -> Result<Canonical> {
    let graph = checked("simplify", passes::simplify(graph, masking)?)?;
    let dtypes =
        |ports: &[anekit_ir::GraphPort]| ports.iter().map(|port| source.ty(port.value).dtype).collect();
    Ok(Canonical { graph, input_dtypes: dtypes(source.inputs()), output_dtypes: dtypes(source.outputs()) })
}

/// Named functions that share weights.
#[derive(Clone)]
pub struct Module {
    pub functions: Vec<(String, Canonical)>,
    /// Groups of port names whose buffers pass between functions unread. Each group gets one scale.
    pub links: Vec<Vec<String>>,
}

impl Module {
    pub fn new(graphs: impl IntoIterator<Item = (String, Graph)>, links: Vec<Vec<String>>) -> Result<Self> {
        let canonical = |(name, graph)| Ok((name, canonicalize(&graph)?));
        Ok(Self { functions: graphs.into_iter().map(canonical).collect::<Result<_>>()?, links })
    }

    pub fn graphs(&self) -> Vec<(String, Graph)> {
        self.functions.iter().map(|(name, function)| (name.clone(), function.graph.clone())).collect()
    }

    /// For each linked port, the first name of its group.
    fn link_leaders(&self) -> HashMap<&str, &str> {
        self.links.iter().flat_map(|names| names.iter().map(|name| (&**name, &*names[0]))).collect()
    }
}

/// What may be chosen about a lowering, to keep its result right.
#[derive(Clone, Debug, Default)]
pub struct Choices {
    /// Whether the scales suit each value's smallest row, not its typical one.
    pub favours_small_rows: bool,
    pub spelling: Spelling,
    /// The ops to keep in fp32 on the host, by their first result, beside those that the graph shows to need it.
    pub in_fp32: HashSet<RangeKey>,
    pub keeps_all_in_fp32: bool,
    /// Whether a program's peak also reports numbers that an op has no right answer for.
    pub watches_domains: bool,
    /// Whether ops may run off the engine, where infinity times 0 is NaN, so that a product cannot stand for `select`.
    pub keeps_selects: bool,
    /// Whether a port may have a [`PortSpec::stored_shape`].
    pub folds_ports: bool,
    /// The outputs that the caller answers for, so that the peak leaves them out.
    pub unwatched_outputs: HashSet<String>,
}

/// An op that stays in fp32 for the sake of its precision.
#[derive(Clone, Debug)]
pub struct Kept {
    pub layer: Arc<str>,
    pub op: anekit_ir::Op,
    pub reason: Reason,
}

impl Kept {
    /// Its layer's, or its op's in a graph without labels.
    pub fn name(&self) -> &str {
        if self.layer.is_empty() { self.op.name() } else { &self.layer }
    }
}

/// A function's plan, and how it came from the canonical graph.
pub struct Lowered {
    pub function: Function<Graph>,
    pub kept: Vec<Kept>,
    /// For each step, the values of its program that stand for the canonical graph's.
    pub probes: Vec<HashMap<Value, Probe>>,
}

/// The graph as a plain conversion to fp16 leaves it: nothing is scaled or decomposed.
pub fn in_fp16(source: &Graph) -> Result<Graph> {
    passes::retype(&passes::fold_constants(source)?, DType::Fp16)
}

/// The graph with every float widened to fp32, and nothing else changed.
pub fn in_fp32(graph: &Graph) -> Result<Graph> {
    passes::retype(graph, DType::Fp32)
}

/// Plans each function for `chip`. Without `ranges` nothing is scaled. `weights` saves measuring the weights again for the next lowering.
pub fn lower(
    module: &Module,
    chip: Chip,
    ranges: Option<&Ranges>,
    choices: &Choices,
    weights: &mut WeightStatistics,
) -> Result<Vec<Lowered>> {
    let links = &module.link_leaders();
    let reasons: Vec<_> =
        module.functions.iter().map(|(_, source)| reasons(source, links, choices)).collect();
    let small_rows = ranges.filter(|_| choices.favours_small_rows).map(Ranges::of_smallest_rows);
    let scales = scaling::solve(module, chip, small_rows.as_ref().or(ranges), &reasons, weights);
    let lower_one = |((name, source), reasons): (&(String, Canonical), &Vec<Option<Reason>>)| {
        let scaled = scaling::apply(source, &scales, reasons, weights)?;
        verify(&scaled.graph).map_err(|error| error.within("after the scale pass"))?;
        let mut scaled = passes::respell(scaled, chip, choices)?;
        let exposed = passes::exposed_values(&scaled.graph, &scaled.marks, chip, weights);
        let mut decomposed = passes::fewer_axes(passes::decompose(&scaled, chip, &exposed, choices)?)?;
        if choices.folds_ports {
            decomposed =
                passes::fold_ports(decomposed, [&mut scaled.inputs, &mut scaled.outputs], links, chip)?;
        }
        let decomposed = passes::tile_long_axes(decomposed, chip)?;
        verify(&decomposed.graph).map_err(|error| error.within("after the decompose pass"))?;
        let unwatched = &choices.unwatched_outputs;
        let ports = partition::Ports { inputs: scaled.inputs, outputs: scaled.outputs, links, unwatched };
        let (function, probes) = partition::partition(name, &decomposed, chip, ports, weights)?;
        let kept = |node: &Node| {
            Some(Kept { layer: node.label.clone(), op: node.op, reason: reasons[node.result().index()]? })
        };
        Ok(Lowered { function, kept: source.graph.nodes().iter().filter_map(kept).collect(), probes })
    };
    module.functions.iter().zip(&reasons).map(lower_one).collect()
}

/// For each value, why it stays in fp32.
fn reasons(source: &Canonical, links: &HashMap<&str, &str>, choices: &Choices) -> Vec<Option<Reason>> {
    let (graph, keys) = (&source.graph, Ranges::keys(&source.graph));
    let inputs = graph.inputs().iter().zip(&source.input_dtypes);
    let is_fp16: Vec<bool> =
        inputs.map(|(port, &dtype)| dtype == DType::Fp16 || links.contains_key(&*port.name)).collect();
    precision::kept_in_fp32(graph, &is_fp16, |node| {
        choices.keeps_all_in_fp32
            || keys[node.result().index()].as_ref().is_some_and(|key| choices.in_fp32.contains(key))
    })
}

fn checked(pass: &str, graph: Graph) -> Result<Graph> {
    verify(&graph).map_err(|error| error.within(format_args!("after the {pass} pass")))?;
    Ok(graph)
}
