//! Compiles a model's source ahead of time.

use std::path::Path;

use anekit_base::{Error, Result};
use anekit_compiler::{Chip, Placement};
use anekit_formats::{Interface, ModelFile, ReadOptions, Signature};
use anekit_ir::{Graph, Tensor};
use anekit_runtime::Settings;
use anekit_runtime::folder::{Artifacts, CompiledFolder, publish};

use crate::guard::{ACCURACY, Assurance, sharing_weights};
use crate::source_model::{Plan, Ports, Samples, SourceModel};
use crate::trace::{Reading, Values};
use crate::verify::Effort;

/// What rounding the weights to fp16 is taken to cost: twice the error of one.
const ROUNDED_WEIGHTS: f64 = 1.0 / 1024.0;

const INTERFACE: &str = "interface";

pub(crate) fn interface_of(folder: &CompiledFolder) -> Result<Interface> {
    let interface: Interface = folder.section(INTERFACE)?.unwrap_or_default();
    interface
        .empty_inputs
        .iter()
        .chain(&interface.empty_outputs)
        .try_for_each(|port| port.tensor().map(drop))?;
    Ok(interface)
}

/// What to compile, and for which chip.
pub struct Compilation<'a> {
    pub path: &'a Path,
    pub options: &'a ReadOptions,
    /// The inputs of runs to scale for and to verify on. The first also fixes flexible shapes.
    pub samples: &'a [Vec<(String, Tensor)>],
    pub chip: Chip,
    pub settings: &'a Settings,
}

/// How a model came out.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub output_error: Option<f64>,
    pub host_steps: usize,
    pub kept_in_fp32: Vec<String>,
}

impl Summary {
    pub fn new(steps: impl Iterator<Item = Placement>, assurance: &Assurance) -> Self {
        let host_steps = steps.filter(|placement| *placement == Placement::Host).count();
        Self {
            output_error: assurance.output_error,
            host_steps,
            kept_in_fp32: assurance.kept_in_fp32.clone(),
        }
    }

    pub fn of(folder: &CompiledFolder) -> Result<Self> {
        let steps = folder.plan.functions.iter().flat_map(|function| &function.steps);
        Ok(Self::new(steps.map(|step| step.runs_on), &Assurance::of(folder)?))
    }
}

impl Compilation<'_> {
    /// A model that depends on values is specialized for the first sample's.
    pub(crate) fn read(&self) -> Result<(Signature, Graph)> {
        let (file, example) =
            (ModelFile::open(self.path)?, self.samples.first().map_or(&[][..], Vec::as_slice));
        let mut reading = Reading::new(&file, self.options, example, self.settings)?;
        let (signature, graph) = match reading.graph.take() {
            Some(graph) => (reading.signature, graph),
            None if self.samples.is_empty() => {
                let cause =
                    format!("the shapes or branches of {} depend on its inputs' values", self.path.display());
                return Err(Error::invalid(cause, "give a sample in the option `input`"));
            }
            None => {
                let feed = reading.surface.feed(
                    &reading.signature.arrange(example),
                    false,
                    [self.settings.seed, 0],
                )?;
                let trace = reading.trace(&file, &feed, Values::new(), self.settings)?;
                let mut layers =
                    Vec::from_iter(trace.decisions.iter().map(|decision| format!("`{}`", decision.layer)));
                layers.dedup();
                let graph = trace.specialized()?;
                let notice = format!(
                    "it is compiled for the shape or branch that the first sample gives {}",
                    layers.join(", ")
                );
                self.settings.reporter.notice(&notice);
                (trace.signature, graph)
            }
        };
        if graph.outputs().is_empty() {
            return Err(Error::invalid(
                "every output is empty, so there is nothing to compile",
                "give the inputs other shapes",
            ));
        }
        Ok((signature, graph))
    }

    /// Each sample's inputs, in the graph's order.
    pub(crate) fn runs(&self, signature: &Signature, graph: &Graph) -> Result<Vec<Vec<Tensor>>> {
        let ports = Ports::of_graph(graph);
        let surface = ports.surface(&signature.interface);
        // A package leaves out the inputs that only decide.
        let is_left_out = |name: &String| {
            signature.inputs.contains(name) && surface.inputs.iter().all(|port| port.name != *name)
        };
        let run = |(call, sample): (u64, &Vec<_>)| {
            let given =
                Vec::from_iter(signature.arrange(sample).into_iter().filter(|(name, _)| !is_left_out(name)));
            Ok(surface.feed(&given, false, [self.settings.seed, call])?.tensors(&ports.inputs))
        };
        (0..).zip(self.samples).map(run).collect()
    }

    /// Fails if the plan is past the tolerance.
    pub(crate) fn plan(
        &self,
        graph: Graph,
        runs: &[Vec<Tensor>],
        is_guarded: bool,
    ) -> Result<(SourceModel, Plan)> {
        let (settings, samples) = (self.settings, Samples { runs, state: &[] });
        settings.quantization.inspect(|form| form.advise(self.chip, settings));
        let source = SourceModel::new(graph.into(), samples, settings)?.quantized(samples, settings)?;
        let plan = source.plan(self.chip, samples, (Effort::Full, is_guarded), settings)?;
        if !source.spared.is_empty() {
            let names: Vec<String> = source.spared.iter().map(|name| format!("`{name}`")).collect();
            settings
                .reporter
                .notice(&format!("these layers are too sensitive, and keep more bits: {}", names.join(", ")));
        }
        match plan.assurance.output_error {
            Some(error) => {
                settings.check_error("the samples' outputs", error - plan.assurance.excused(settings))?;
                settings.tell_error("the samples' outputs", error);
            }
            None if settings.quantization.is_some() => {
                settings.reporter.notice("without sample inputs nothing is scaled, and what quantizing costs is not measured");
            }
            None if is_guarded => settings.reporter.notice(
                "without sample inputs nothing is scaled or verified, so calls that the engine gets wrong will run on the cpu",
            ),
            None => settings.reporter.notice("without sample inputs nothing is scaled or verified"),
        }
        Ok((source, plan))
    }

    pub fn write_folder(&self, out: &Path) -> Result<CompiledFolder> {
        let (signature, graph) = self.read()?;
        let runs = self.runs(&signature, &graph)?;
        let mut artifacts = self.artifacts(graph, &runs)?;
        if signature.interface != Interface::default() {
            artifacts = artifacts.with_section(INTERFACE, &signature.interface);
        }
        publish(out, &[], |root| artifacts.write(root))
    }

    /// A verified plan with its fp32 reference. Each of `runs` has the graph's inputs in order.
    pub(crate) fn artifacts(&self, graph: Graph, runs: &[Vec<Tensor>]) -> Result<Artifacts> {
        let (source, Plan { lowered, mut assurance, .. }) = self.plan(graph, runs, true)?;
        let (reference, is_rounded) =
            sharing_weights(&source.reference(self.chip)?, std::slice::from_ref(&lowered.function))?;
        if let Some(error) = assurance.reference_error.as_mut().filter(|_| is_rounded) {
            *error += ROUNDED_WEIGHTS;
        }
        Ok(Artifacts::new(self.chip, &[lowered.function, reference])?
            .with_reference()
            .with_section(ACCURACY, &assurance))
    }
}
