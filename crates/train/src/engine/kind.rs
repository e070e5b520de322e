//! Compiles the distinct blocks of a chain: two functions for each, however many there are of its kind.

use std::sync::Arc;

use anekit_base::Result;
use anekit_compiler::{Module, Placement, accumulated_terms, canonicalize, lower};
use anekit_ir::{Graph, Node};
use anekit_runtime::device::Devices;
use anekit_runtime::{Session, Settings};

use super::block::Block;
use super::instrument::{Site, instrument};

pub struct Function {
    pub name: String,
    pub sites: Arc<[Site]>,
    /// Multiply-adds of conv and matmul: in engine programs, and in all.
    pub work: [usize; 2],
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
            let (graph, sites) = if chip.is_some() { instrument(&graph)? } else { (graph, Vec::new()) };
            let name = format!("{direction}{index}");
            functions.push(Function {
                name: name.clone(),
                sites: sites.into(),
                work: [0, multiply_adds(&graph)],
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
            let canonical = |(name, graph)| Ok((name, canonicalize(&graph)?));
            let module =
                Module { functions: graphs.into_iter().map(canonical).collect::<Result<_>>()?, links };
            let lowered = lower(&module, chip, None)?;
            for (function, lowered) in functions.iter_mut().zip(&lowered) {
                let steps = lowered.steps.iter().map(|step| (step.runs_on, multiply_adds(&step.program)));
                function.work = steps.fold([0, 0], |[engine, all], (place, work)| {
                    [engine + if place == Placement::Engine { work } else { 0 }, all + work]
                });
            }
            Session::of_lowered(devices, (chip, &lowered), "training programs", settings)?
        }
    };
    let mut functions = functions.into_iter();
    Ok((session, std::iter::from_fn(|| Some([functions.next()?, functions.next()?])).collect()))
}

fn multiply_adds(graph: &Graph) -> usize {
    let own = |node: &Node| Some(accumulated_terms(graph.call(node))? * graph.ty(node.result()).count());
    graph.nodes().iter().filter_map(own).sum()
}
