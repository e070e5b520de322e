//! Compiles the distinct blocks of a chain: two functions for each, however many there are of its kind.

use std::sync::Arc;

use anekit_base::Result;
use anekit_compiler::{Chip, Choices, Module, Placement, Step, cost};
use anekit_driver::Lowerer;
use anekit_ir::Graph;
use anekit_runtime::device::Devices;
use anekit_runtime::{Session, Settings};

use super::block::Block;
use super::instrument::{Gauges, instrument, is_covered};

pub struct Function {
    pub name: String,
    pub gauges: Arc<Gauges>,
    pub work: Work,
    /// The elements of its largest value.
    pub largest: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Work {
    /// Those of conv and matmul.
    multiply_adds: f64,
    on_engine: f64,
    /// The latency model's time for the engine programs on the chip.
    pub estimate_ms: f64,
}

impl Work {
    fn of(graph: &Graph, engine: Option<Chip>) -> Self {
        let multiply_adds = graph.nodes().iter().map(|node| cost::multiply_adds(graph, node)).sum();
        let estimate_ms = engine.map_or(0.0, |chip| cost::estimate(graph, chip).ms);
        Self { multiply_adds, on_engine: engine.map_or(0.0, |_| multiply_adds), estimate_ms }
    }

    pub fn and(self, other: Self) -> Self {
        Self {
            multiply_adds: self.multiply_adds + other.multiply_adds,
            on_engine: self.on_engine + other.on_engine,
            estimate_ms: self.estimate_ms + other.estimate_ms,
        }
    }

    pub fn engine_share(self) -> f64 {
        self.on_engine / self.multiply_adds.max(1.0)
    }
}

/// Gives each block's forward and backward function.
pub fn compile(
    kinds: &[&Block],
    devices: Devices,
    settings: &Settings,
) -> Result<(Session, Vec<[Function; 2]>)> {
    let (chip, mut graphs, mut functions) = (devices.engine.chip(), Vec::new(), Vec::new());
    for (index, block) in kinds.iter().enumerate() {
        for (direction, graph) in ["forward", "backward"].into_iter().zip(block.derive()?) {
            let (graph, gauges) =
                if chip.is_some() { instrument(&graph)? } else { (graph, Gauges::default()) };
            let largest = graph.nodes().iter().map(|node| graph.ty(node.result()).count()).max().unwrap_or(0);
            let name = format!("{direction}{index}");
            functions.push(Function {
                name: name.clone(),
                gauges: gauges.into(),
                work: Work::default(),
                largest,
            });
            graphs.push((name, graph));
        }
    }
    let session = match chip {
        None => Session::of_graphs(devices, graphs),
        Some(chip) => {
            // A linked port is stored in fp16 wherever its ops run, so that any two can share a buffer.
            let ports = graphs.iter().flat_map(|(_, graph)| graph.inputs().iter().chain(graph.outputs()));
            let links = ports.map(|port| vec![port.name.clone()]).collect();
            let outputs = graphs.iter().flat_map(|(_, graph)| graph.outputs()).map(|port| port.name.clone());
            let unwatched_outputs = outputs.filter(|name| is_covered(name)).collect();
            let choices = Choices { unwatched_outputs, ..Choices::default() };
            let lowered = Lowerer::default().functions(&Module::new(graphs, links)?, chip, &choices)?;
            for (function, lowered) in functions.iter_mut().zip(&lowered) {
                let work = |step: &Step<Graph>| {
                    Work::of(&step.program, (step.runs_on == Placement::Engine).then_some(chip))
                };
                function.work = lowered.steps.iter().map(work).fold(Work::default(), Work::and);
            }
            Session::of_lowered(devices, (chip, &lowered), "training programs", settings)?
        }
    };
    let mut functions = functions.into_iter();
    Ok((session, std::iter::from_fn(|| Some([functions.next()?, functions.next()?])).collect()))
}
