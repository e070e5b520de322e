//! One graph, and the programs that run it.

use std::sync::{Arc, Mutex};

use anekit_base::Result;
use anekit_formats::Signature;
use anekit_ir::{Graph, Tensor};
use anekit_runtime::cache::Key;
use anekit_runtime::device::{Devices, Source};
use anekit_runtime::folder::CompiledFolder;
use anekit_runtime::tolerance::AIM;
use anekit_runtime::{Session, Settings};

use super::answer::{Outcome, Running};
use super::lowering::Lowering;
use super::{Answer, Origin};
use crate::guard::{Assurance, Guard, Reference};
use crate::rounds::Rounds;
use crate::source_model::{MAIN, Ports, unlowered};
use crate::{Compilation, Summary};

pub struct Shaped {
    pub ports: Ports,
    /// `None` until a model that is scaled for its inputs has seen some.
    pub running: Option<Running>,
    lowering: Option<Lowering>,
    /// The graph, until there are inputs to quantize it for.
    unquantized: Option<Arc<Graph>>,
}

impl Shaped {
    /// `signature` is there if the graph is all of a file.
    pub fn new(graph: Arc<Graph>, signature: Option<&Signature>, origin: &Origin) -> Result<Self> {
        if origin.settings.quantization.is_some() {
            return Ok(Self {
                ports: Ports::of_graph(&graph),
                running: None,
                lowering: None,
                unquantized: Some(graph),
            });
        }
        let (devices, Some(chip)) = (origin.devices.clone(), origin.devices.engine.chip()) else {
            return Self::on_the_host(graph, origin);
        };
        let session = match signature.and_then(|own| Some((own.verbatim.clone()?, own.function.clone()))) {
            _ if origin.compiles() => {
                let ports = Ports::of_graph(&graph);
                return Ok(Self {
                    ports,
                    running: None,
                    lowering: Some(Lowering::new(graph, chip, origin)),
                    unquantized: None,
                });
            }
            Some((text, function)) => Session::as_is(devices, Source::File(text, Some(function)))?,
            None => {
                Session::of_lowered(devices, (chip, &[unlowered(&graph)?]), &origin.name, &origin.settings)?
            }
        };
        Self::ready(&session, MAIN, None, Summary::default())
    }

    pub fn on_the_host(graph: Arc<Graph>, origin: &Origin) -> Result<Self> {
        let session = Session::as_is(Devices::only(origin.devices.host.clone()), Source::Graph(graph))?;
        Self::ready(&session, MAIN, None, Summary { output_error: Some(0.0), ..Summary::default() })
    }

    /// Of the present plan, with the error on its samples.
    pub fn summary(&self) -> Summary {
        let as_it_runs = |Running { summary, rounds, .. }: &Running| Summary {
            host_steps: summary.host_steps + rounds.call.session.moved_steps(),
            ..summary.clone()
        };
        self.running.as_ref().map(as_it_runs).unwrap_or_default()
    }

    /// A source is compiled for its first inputs, with `state`, and again for any that this plan does not suit.
    pub fn run(&mut self, inputs: &[Tensor], state: &[(String, Tensor)], origin: &Origin) -> Result<Answer> {
        if let Some(graph) = &self.unquantized {
            *self = Self::quantized(graph, inputs, origin)?;
        }
        let (running, mut lowering) = self.started(Some(inputs), state, origin)?;
        lowering.iter_mut().for_each(|lowering| lowering.count_call());
        let mut outcome = running.attempt(inputs)?;
        if let (Outcome::Doubted(doubted), Some(lowering)) = (&outcome, &mut lowering)
            && let Some(better) = lowering.better(running, inputs, doubted, origin)?
        {
            *running = better;
            outcome = running.attempt(inputs)?;
        }
        let answer = match outcome {
            Outcome::Trusted(answer) => answer,
            Outcome::Doubted(doubted) => running.settle(inputs, doubted)?,
        };
        lowering.into_iter().for_each(|lowering| lowering.record(running, origin));
        Ok(answer)
    }

    /// It is compiled as if ahead of time, into the cache.
    fn quantized(
        graph: &Graph,
        inputs: &[Tensor],
        Origin { name, devices, settings, .. }: &Origin,
    ) -> Result<Self> {
        let (chip, mut key) = (devices.engine.chip().unwrap_or_default(), Key::new("quantized graph"));
        key.add(&format!("{chip} in {:?} within {:?}", settings.quantization, settings.tolerance));
        key.add_graph(graph);
        let compilation =
            Compilation { path: name.as_ref(), options: &Default::default(), samples: &[], chip, settings };
        let folder =
            settings.cache.get_or_build(&key, &format!("{name} for {chip}"), &settings.reporter, |root| {
                compilation.artifacts(graph.clone(), &[inputs.to_vec()])?.write(root)
            })?;
        Self::of_folder(&folder, MAIN, devices, (false, settings))
    }

    fn ready(session: &Session, name: &str, guard: Option<Guard>, summary: Summary) -> Result<Self> {
        let (rounds, function) = (Rounds::load(session, name)?, session.function(name)?);
        let ports = Ports::new(function.inputs.clone(), function.outputs.clone());
        let guard = guard.map(|guard| Arc::new(Mutex::new(guard)));
        Ok(Self {
            ports,
            running: Some(Running { rounds, guard, summary }),
            lowering: None,
            unquantized: None,
        })
    }

    pub fn of_folder(
        folder: &CompiledFolder,
        name: &str,
        devices: &Devices,
        (as_is, settings): (bool, &Settings),
    ) -> Result<Self> {
        let session = Session::of_folder(devices.clone(), folder)?;
        let function = session.function(name)?;
        let (reference, assurance) = match folder.reference()? {
            Some(reference) => (Reference::new(&devices.host, reference), Assurance::of(folder)?),
            None => (Reference::of_lowered(&devices.host, function.clone()), Default::default()),
        };
        let lost = assurance.reference_error.unwrap_or(0.0);
        if lost - assurance.excused(settings) > settings.tolerance().max(AIM) {
            let remedy = "compile the model again without the option `quantize`, or accept that with a larger value of the option `tolerance`";
            settings
                .check_error("the outputs of its quantized weights", lost)
                .map_err(|error| error.with_remedy(remedy))?;
        }
        if devices.engine.chip().is_none() {
            settings.tell_error("the outputs", lost);
            let (session, output_error) = (reference.session(false)?, assurance.reference_error);
            return Self::ready(
                &session,
                reference.name(),
                None,
                Summary { output_error, ..Summary::default() },
            );
        }
        let summary = Summary::new(function.steps.iter().map(|step| step.runs_on), &assurance);
        if as_is {
            return Self::ready(&session, name, None, Summary { output_error: None, ..summary });
        }
        let session = session.guarded(!reference.is_lowered());
        Self::ready(&session, name, Some(Guard::new(assurance, reference, settings)), summary)
    }

    /// Its plan, which a source model gets now if it has none.
    pub fn started(
        &mut self,
        inputs: Option<&[Tensor]>,
        state: &[(String, Tensor)],
        origin: &Origin,
    ) -> Result<(&mut Running, Option<&mut Lowering>)> {
        if let (None, Some(lowering)) = (&self.running, &mut self.lowering) {
            self.running = Some(lowering.first(inputs, state, origin)?);
        }
        Ok((
            self.running.as_mut().expect("a model without a source has its programs"),
            self.lowering.as_mut(),
        ))
    }
}
