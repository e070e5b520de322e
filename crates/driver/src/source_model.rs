//! A model's source on its way through the driver.

use std::collections::HashSet;
use std::sync::Arc;

use anekit_base::Result;
use anekit_compiler::{
    Chip, Choices, Function, Lowered, Module, Placement, PortSpec, Step, canonicalize_with_literal,
};
use anekit_formats::Interface;
use anekit_formats::state::{self, update_of};
use anekit_ir::{Graph, Names, Rewriter, Tensor};
use anekit_runtime::device::{Devices, Source};
use anekit_runtime::tolerance::AIM;
use anekit_runtime::{Session, Settings};

use crate::accuracy::{Distance, jittered};
use crate::feed::Surface;
use crate::guard::Assurance;
use crate::rounding::without_rounding;
use crate::rounds::{Rounds, state_names};
use crate::verify::{Driver, Effort, kept_layers};
use crate::{Calibration, Lowerer, Quantizer};

pub const MAIN: &str = "main";

/// A graph, and the compiler's forms of it.
pub struct SourceModel {
    pub graph: Arc<Graph>,
    /// Whether `graph` is without the rounding of the source's activations.
    is_folded: bool,
    module: Module,
    /// See [`Driver::literal`].
    literal: Module,
    /// The layers whose weights were too sensitive for the quantization that was asked for.
    pub spared: Vec<String>,
    /// What quantizing has cost, if that is known.
    quantization_error: Option<f64>,
    /// What folding its rounding has cost, if that is known.
    rounding_error: Option<f64>,
}

/// Successive runs.
#[derive(Clone, Copy)]
pub struct Samples<'a> {
    /// Each run's inputs in order, without the states.
    pub runs: &'a [Vec<Tensor>],
    /// Before the first.
    pub state: &'a [(String, Tensor)],
}

impl Samples<'_> {
    pub const NONE: Self = Self { runs: &[], state: &[] };

    /// Shows `visit` each run that has been attempted, with its inputs.
    fn each(self, session: &Session, mut visit: impl FnMut(&Rounds, &[Tensor]) -> Result<()>) -> Result<()> {
        let mut rounds = Rounds::load(session, MAIN)?;
        rounds.set_state(self.state)?;
        self.runs.iter().try_for_each(|inputs| {
            rounds.attempt(inputs).and_then(|_| visit(&rounds, inputs)).and_then(|()| rounds.advance(None))
        })
    }

    /// Every run's outputs and states.
    fn results(self, session: &Session) -> Result<Vec<Tensor>> {
        let mut results = Vec::new();
        self.each(session, |rounds, _| rounds.all_outputs().map(|outputs| results.extend(outputs)))?;
        Ok(results)
    }
}

pub struct Plan {
    pub lowered: Lowered,
    pub assurance: Assurance,
    pub is_repaired: bool,
}

impl SourceModel {
    /// The pairs that round a quantized model's activations are folded, unless that changes the samples' results by
    /// more than the model's own noise: any change of its operands turns some of those roundings.
    pub fn new(source: Arc<Graph>, samples: Samples<'_>, settings: &Settings) -> Result<Self> {
        const NOISE: f64 = 4.0;
        let Some(graph) = without_rounding(&source)?.map(Arc::new) else { return Self::as_written(source) };
        let results = |graph: Arc<Graph>| samples.results(&Self::session_of(graph, settings)?);
        let mut rounding_error = None;
        if !samples.runs.is_empty() {
            let exact = results(source.clone())?;
            let error_of = |graph| {
                results(graph).map(|found| Distance::between(&found, &exact, || Ok(found.clone())).whole)
            };
            let error = error_of(graph.clone())?;
            if error > settings.tolerance()
                && (settings.tolerance.is_some() || error > NOISE * error_of(jittered(&source)?.into())?)
            {
                return Self::as_written(source);
            }
            rounding_error = Some(error);
        }
        Ok(Self { is_folded: true, rounding_error, ..Self::as_written(graph)? })
    }

    pub fn as_written(graph: Arc<Graph>) -> Result<Self> {
        let links: Vec<_> =
            state::names(&graph).into_iter().map(|name| vec![update_of(&name), name]).collect();
        let [module, literal] = canonicalize_with_literal(&graph)?
            .map(|function| Module { functions: vec![(MAIN.into(), function)], links: links.clone() });
        Ok(Self {
            graph,
            module,
            literal,
            spared: Vec::new(),
            quantization_error: Some(0.0),
            is_folded: false,
            rounding_error: Some(0.0),
        })
    }

    pub fn has_known_error(&self) -> bool {
        self.rounding_error.is_some()
    }

    fn session_of(graph: Arc<Graph>, settings: &Settings) -> Result<Session> {
        Session::as_is(Devices::only(settings.processor()?), Source::Graph(graph))
    }

    /// The error of `written`, which has the graph's ports in other types, on the processor.
    pub fn error_of(&self, written: Arc<Graph>, runs: &[Vec<Tensor>], settings: &Settings) -> Result<f64> {
        let ports = Ports::of_graph(&written).inputs;
        let converted = |run: &Vec<Tensor>| {
            run.iter().zip(&ports).map(|(own, port)| own.cast(port.dtype).reshaped(&port.shape)).collect()
        };
        let results = |graph, runs| Samples { runs, state: &[] }.results(&Self::session_of(graph, settings)?);
        let converted: Vec<_> = runs.iter().map(converted).collect::<Result<_>>()?;
        let (found, expected) = (results(written, &converted)?, results(self.graph.clone(), runs)?);
        Ok(Distance::between(&found, &expected, || Ok(expected.clone())).whole)
    }

    /// Compresses the weights if the settings say so, but for those that the samples show to be too sensitive.
    pub fn quantized(self, samples: Samples<'_>, settings: &Settings) -> Result<Self> {
        let Some(form) = settings.quantization else { return Ok(self) };
        let run_samples =
            &|calibration: &Calibration| samples.results(&calibration.session(&self.module)).map(drop);
        let expected = match samples.runs {
            [] => Vec::new(),
            _ => samples.results(&Self::session_of(self.graph.clone(), settings)?)?,
        };
        let error_of = |module: &Module| {
            let graph = Arc::new(module.functions[0].1.graph().clone());
            let found = samples.results(&Self::session_of(graph, settings)?)?;
            Ok(Distance::between(&found, &expected, || self.jittered(samples, settings)).error())
        };
        let quantizer = Quantizer { module: &self.module, form, run_samples, probe: None, settings };
        let weights = quantizer.sparing((!samples.runs.is_empty()).then_some(&error_of))?;
        let (module, literal) = (weights.applied_to(&self.module)?, weights.applied_to(&self.literal)?);
        Ok(Self { module, literal, spared: weights.spared, quantization_error: weights.error, ..self })
    }

    fn jittered(&self, samples: Samples<'_>, settings: &Settings) -> Result<Vec<Tensor>> {
        samples.results(&Self::session_of(Arc::new(jittered(&self.graph)?), settings)?)
    }

    /// The best plan that was found, which may still be off. Without samples nothing is scaled or verified.
    /// `is_guarded` is as for the [`Driver`].
    pub fn plan(
        &self,
        chip: Chip,
        samples: Samples<'_>,
        (effort, is_guarded): (Effort, bool),
        settings: &Settings,
    ) -> Result<Plan> {
        let choices = Choices {
            watches_domains: is_guarded,
            keeps_selects: !is_guarded,
            folds_ports: true,
            ..Choices::default()
        };
        let assurance = |lowered: &[Lowered]| Assurance {
            kept_in_fp32: kept_layers(lowered).iter().map(|kept| kept.name().into()).collect(),
            reference_error: self
                .quantization_error
                .zip(self.rounding_error)
                .map(|(weights, rest)| weights + rest),
            rounding_error: self.is_folded.then(|| self.rounding_error.unwrap_or(0.0)),
            ..Assurance::default()
        };
        if samples.runs.is_empty() {
            let mut lowered = Lowerer::default().lowered(&self.module, chip, &choices)?;
            return Ok(Plan {
                assurance: assurance(&lowered),
                lowered: lowered.remove(0),
                is_repaired: false,
            });
        }
        let mut runs = Vec::new();
        samples.each(&Self::session_of(self.graph.clone(), settings)?, |rounds, inputs| {
            runs.push([rounds.all_inputs(inputs)?, rounds.all_outputs()?, rounds.results()?]);
            Ok(())
        })?;
        let exact: Vec<Tensor> = runs.iter().flat_map(|[_, outputs, _]| outputs.clone()).collect();
        // No repair gives back what the weights have lost, so a quantized module is held to its own results.
        let is_quantized = settings.quantization.is_some();
        let mut best = Driver {
            spares_unstable_rows: false,
            aim: AIM,
            module: &self.module,
            literal: Some(&self.literal),
            run_samples: &|session| samples.results(session),
            expected: (!is_quantized).then_some(&exact),
            chip,
            choices,
            effort,
            is_guarded,
            folder: None,
            settings,
        }
        .run()?;
        let own = best.distance.error();
        let error = match &best.results {
            Ok(found) if is_quantized => {
                Distance::between(found, &exact, || self.jittered(samples, settings)).error()
            }
            _ => own,
        } + self.rounding_error.unwrap_or(0.0);
        let mut assurance = Assurance { output_error: Some(error), ..assurance(&best.lowered) };
        for (inputs, [all_inputs, _, results]) in samples.runs.iter().zip(&runs) {
            if own <= settings.tolerance().max(AIM) {
                assurance.envelope.widen(inputs, results, own);
            }
            assurance.remember(all_inputs, own.min(f64::MAX));
        }
        let is_repaired = best.choices.keeps_all_in_fp32 || !best.choices.in_fp32.is_empty();
        Ok(Plan { lowered: best.lowered.remove(0), assurance, is_repaired })
    }

    /// The model as one host step.
    pub fn reference(&self, chip: Chip) -> Result<Function<Graph>> {
        let module = Module { links: Vec::new(), ..self.literal.clone() };
        let choices = Choices { keeps_all_in_fp32: true, ..Choices::default() };
        let lowered = Lowerer::default().lowered(&module, chip, &choices)?.remove(0);
        Ok(Function { name: "reference".into(), ..lowered.function })
    }
}

/// A graph's, with the states apart.
pub struct Ports {
    pub inputs: Vec<PortSpec>,
    pub outputs: Vec<PortSpec>,
    pub states: Vec<PortSpec>,
}

impl Ports {
    pub fn new(mut inputs: Vec<PortSpec>, mut outputs: Vec<PortSpec>) -> Self {
        let states: HashSet<String> = state_names(&inputs, &outputs).into_iter().collect();
        let updates: HashSet<String> = states.iter().map(|state| update_of(state)).collect();
        let states = inputs.extract_if(.., |input| states.contains(&input.name)).collect();
        outputs.retain(|output| !updates.contains(&output.name));
        Self { inputs, outputs, states }
    }

    pub fn surface(&self, interface: &Interface) -> Surface {
        Surface::new(&self.inputs, &self.outputs, &self.states, interface)
    }

    pub fn of_graph(graph: &Graph) -> Self {
        Self::new(PortSpec::all(graph, graph.inputs()), PortSpec::all(graph, graph.outputs()))
    }
}

/// A graph as one engine program, unchanged but for ports that MIL cannot spell.
pub fn unlowered(graph: &Graph) -> Result<Function<Graph>> {
    let (mut rewriter, mut names) = (Rewriter::bare(graph), Names::default());
    let (mut inputs, mut outputs) =
        (PortSpec::all(graph, graph.inputs()), PortSpec::all(graph, graph.outputs()));
    inputs.iter_mut().chain(&mut outputs).for_each(|spec| spec.port = names.fresh(&spec.name));
    for (port, spec) in graph.inputs().iter().zip(&inputs) {
        let input = rewriter.new.input(&spec.port, graph.ty(port.value).clone())?;
        rewriter.set(port.value, input);
    }
    graph.nodes().iter().try_for_each(|node| rewriter.copy(node))?;
    let mut taken: HashSet<_> = rewriter.new.inputs().iter().map(|port| port.value).collect();
    for (port, spec) in graph.outputs().iter().zip(&outputs) {
        let (mut value, builder) = (rewriter.get(port.value), &mut rewriter.new);
        // States often share a value with another port. The printer's `identity` would be refused.
        if !taken.insert(value) && spec.dtype.is_float() {
            let one = builder.scalar_like(value, 1.0);
            value = builder.label(spec.port.as_str()).mul(value, one)?;
        }
        rewriter.new.output(&spec.port, value)?;
    }
    let steps = vec![Step { runs_on: Placement::Engine, program: rewriter.new.finish(), peak: None }];
    Ok(Function { name: MAIN.into(), inputs, outputs, steps })
}
