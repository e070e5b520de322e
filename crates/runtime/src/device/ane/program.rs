//! Finds a way to run a program: on some route, else in pieces, and a single op at last on the host.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use anekit_apple::{FailureKind, Files, Route};
use anekit_base::{Error, ErrorKind, Event, Result};
use anekit_compiler::{cut, form_of};
use anekit_ir::{Graph, Node, Op, Operand};

use super::binding::EngineBinding;
use super::residence::Resident;
use super::{Context, store};
use crate::device::{Binding, Buffer, Compiled, Device, PortInfo, Program, Source, lock};

/// How the event begins that announces a load.
pub(super) const LOADING: &str = "loading onto";

pub struct EngineProgram {
    pub(super) context: Arc<Context>,
    pub graph: Arc<Graph>,
    pub peak: Option<String>,
    source: Source,
    inputs: Vec<PortInfo>,
    outputs: Vec<PortInfo>,
    /// A program that is run as is must stay whole.
    may_split: bool,
    search: Mutex<Search>,
}

#[derive(Default)]
struct Search {
    files: Option<Arc<Files>>,
    /// Routes that failed for reasons that may pass, and so are not noted for later runs.
    setbacks: Vec<(Route, String)>,
    found: Option<Arc<Strategy>>,
}

pub enum Strategy {
    Engine {
        resident: Arc<Resident>,
        /// Its results need no more comparing with the simulator's.
        is_trusted: AtomicBool,
    },
    /// Programs that run in turn, joined by port names.
    Pieces(Vec<Arc<EngineProgram>>),
    Host(Arc<dyn Program>),
}

/// Why a route is given up.
pub enum Fault {
    /// Apple's compiler refuses the program, or its result is wrong. That will not change.
    Lasting(String),
    Passing(String),
}

impl EngineProgram {
    /// Compiles and loads.
    pub(super) fn new(
        context: &Arc<Context>,
        source: Source,
        graph: Arc<Graph>,
        peak: Option<String>,
        may_split: bool,
    ) -> Result<Arc<Self>> {
        let (inputs, outputs) =
            (PortInfo::sorted(&graph, graph.inputs()), PortInfo::sorted(&graph, graph.outputs()));
        let program = Arc::new(Self {
            context: context.clone(),
            graph,
            peak,
            source,
            inputs,
            outputs,
            may_split,
            search: Mutex::default(),
        });
        program.strategy()?;
        Ok(program)
    }

    /// The way that it runs at present.
    pub fn strategy(&self) -> Result<Arc<Strategy>> {
        let mut search = lock(&self.search);
        if search.found.is_none() {
            search.found = Some(Arc::new(self.choose(&mut search)?));
        }
        Ok(search.found.clone().expect("it was just found"))
    }

    pub fn is_current(&self, strategy: &Arc<Strategy>) -> bool {
        lock(&self.search).found.as_ref().is_some_and(|found| Arc::ptr_eq(found, strategy))
    }

    /// Notes that a result on `resident` agreed with the simulator's.
    pub fn trust(&self, resident: &Resident) -> Result<()> {
        self.context.notes.write(&topic("verified", &resident.files, resident.route), "")
    }

    /// Makes the next [`EngineProgram::strategy`] look further, unless another thread has done so already.
    pub fn give_up(&self, strategy: &Arc<Strategy>, resident: &Resident, fault: Fault) -> Result<()> {
        let mut search = lock(&self.search);
        if search.found.take_if(|found| Arc::ptr_eq(found, strategy)).is_none() {
            return Ok(());
        }
        self.record(&mut search, &resident.files, resident.route, fault).map(drop)
    }

    fn record(&self, search: &mut Search, files: &Files, route: Route, fault: Fault) -> Result<Fault> {
        let (Fault::Lasting(reason) | Fault::Passing(reason)) = &fault;
        self.context.settings.reporter.notice(&format!(
            "the {} route of {} gave up on a program: {reason}",
            route.name(),
            self.context.name()
        ));
        match &fault {
            Fault::Lasting(reason) => self.context.notes.write(&topic("refused", files, route), reason)?,
            Fault::Passing(reason) => search.setbacks.push((route, reason.clone())),
        }
        Ok(fault)
    }

    fn choose(&self, search: &mut Search) -> Result<Strategy> {
        if let Some(strategy) = self.avoiding_refused_ops()? {
            return Ok(strategy);
        }
        let files = match &search.files {
            Some(files) => files.clone(),
            None => search
                .files
                .insert(Arc::new(store::files_of(&self.context, &self.source, &self.inputs, &self.outputs)?))
                .clone(),
        };
        let (mut reasons, mut is_refused) = (Vec::new(), false);
        for route in self.context.routes_for(&self.graph) {
            let fault = match self.try_route(search, &files, route)? {
                Ok(strategy) => return Ok(strategy),
                Err(fault) => fault,
            };
            is_refused |= matches!(fault, Fault::Lasting(_));
            let (Fault::Lasting(reason) | Fault::Passing(reason)) = fault;
            reasons.push(format!("{}: {reason}", route.name()));
        }
        search.setbacks.clear();
        let (name, reasons) = (self.context.name(), reasons.join("; "));
        match self.graph.nodes() {
            _ if !is_refused => Err(super::unusable(format!("{name} cannot run a program ({reasons})"))),
            _ if !self.may_split => Err(Error::new(
                ErrorKind::Refused,
                format!("{name} does not take the program as it is ({reasons})"),
                "without --as-is, anekit rewrites it and leaves what is still refused to the host",
            )),
            [node] => {
                self.context.notes.write(&self.op_topic(node), &reasons)?;
                self.on_host(node, &reasons)
            }
            nodes => self.in_pieces(&[nodes.len() / 2]),
        }
    }

    fn try_route(
        &self,
        search: &mut Search,
        files: &Arc<Files>,
        route: Route,
    ) -> Result<Result<Strategy, Fault>> {
        let context = &self.context;
        if let Some((_, reason)) = search.setbacks.iter().find(|(failed, _)| *failed == route) {
            return Ok(Err(Fault::Passing(reason.clone())));
        }
        if let Err(reason) = context.verdict(route)? {
            return Ok(Err(Fault::Passing(format!("it fails the self-test: {reason}"))));
        }
        if let Some(reason) = context.notes.read(&topic("refused", files, route)) {
            return Ok(Err(Fault::Lasting(reason)));
        }
        context.settings.reporter.send(Event::Working(&format!("{LOADING} {}", context.name())));
        let layouts =
            [&self.inputs, &self.outputs].map(|ports| ports.iter().map(|port| port.layout).collect());
        match Resident::load(context.engine, route, files.clone(), layouts, &context.settings.reporter) {
            Ok(resident) => {
                // What Apple's compiler has just made is a new program, whatever it made before.
                let is_known = resident.was_cached.load(Relaxed)
                    && context.notes.read(&topic("verified", files, route)).is_some();
                Ok(Ok(Strategy::Engine {
                    resident,
                    is_trusted: AtomicBool::new(is_known || !context.compares),
                }))
            }
            Err(failure) if failure.kind == FailureKind::Refused => {
                self.record(search, files, route, Fault::Lasting(failure.message)).map(Err)
            }
            Err(failure) => self.record(search, files, route, Fault::Passing(failure.message)).map(Err),
        }
    }

    /// Cuts out the ops that were refused on their own before, which saves the waits of finding them again.
    fn avoiding_refused_ops(&self) -> Result<Option<Strategy>> {
        let (nodes, mut known) = (self.graph.nodes(), std::collections::HashMap::new());
        let mut refusal = |node: &Node| {
            known
                .entry(self.op_topic(node))
                .or_insert_with_key(|topic| self.context.notes.read(topic))
                .clone()
        };
        match nodes {
            _ if !self.may_split => Ok(None),
            [node] => refusal(node).map(|reasons| self.on_host(node, &reasons)).transpose(),
            _ => {
                // A lone reshape may be refused as an empty program, which says nothing of others.
                let refused = nodes
                    .iter()
                    .enumerate()
                    .filter(|(_, node)| node.op != Op::Reshape && refusal(node).is_some());
                let mut cuts: Vec<usize> = refused
                    .flat_map(|(at, _)| [at, at + 1])
                    .filter(|at| (1..nodes.len()).contains(at))
                    .collect();
                cuts.dedup();
                (!cuts.is_empty()).then(|| self.in_pieces(&cuts)).transpose()
            }
        }
    }

    /// Names an op by its form, its types and its settings, and the routes that were open to it.
    fn op_topic(&self, node: &Node) -> String {
        let describe = |operand: &Operand| match operand {
            Operand::Attribute(tensor) => format!("{tensor:?}"),
            _ => operand
                .values()
                .iter()
                .map(|&value| format!("{} {}", self.graph.ty(value), self.graph.constant(value).is_some()))
                .collect(),
        };
        let operands: Vec<String> = node.operands.iter().map(describe).collect();
        format!("refused op {} {operands:?} {:?}", form_of(node), self.context.only_route)
    }

    fn in_pieces(&self, cuts: &[usize]) -> Result<Strategy> {
        let piece = |graph: Graph| {
            let graph = Arc::new(graph);
            Self::new(&self.context, Source::Graph(graph.clone()), graph, self.peak.clone(), true)
        };
        Ok(Strategy::Pieces(cut(&self.graph, cuts)?.into_iter().map(piece).collect::<Result<_>>()?))
    }

    fn on_host(&self, node: &Node, reasons: &str) -> Result<Strategy> {
        let (op, label, name) = (node.op, &node.label, self.context.name());
        self.context
            .settings
            .reporter
            .notice(&format!("{op} `{label}` runs on the host, because {name} does not take it ({reasons})"));
        // With the chip's arithmetic, so that an overflow here shows in the peak like any other.
        let host = self.context.host.simulating(self.context.chip);
        Ok(Strategy::Host(host.compile(&Source::Graph(self.graph.clone()), self.peak.as_deref())?.load()?))
    }
}

fn topic(finding: &str, files: &Files, route: Route) -> String {
    format!("{finding} {} {} {}", files.hash, files.function, route.name())
}

impl Compiled for Arc<EngineProgram> {
    fn load(&self) -> Result<Arc<dyn Program>> {
        Ok(self.clone())
    }
}

impl Program for EngineProgram {
    fn inputs(&self) -> &[PortInfo] {
        &self.inputs
    }

    fn outputs(&self) -> &[PortInfo] {
        &self.outputs
    }

    fn bind(self: Arc<Self>, inputs: &[Buffer], outputs: &[Buffer]) -> Result<Arc<dyn Binding>> {
        Ok(EngineBinding::new(self, inputs, outputs)?)
    }
}
