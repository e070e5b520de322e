//! Loads each block's programs, and joins them by their buffers.

use std::collections::HashMap;

use anekit_base::{Error, ErrorKind, Result};
use anekit_runtime::device::{Buffer, Devices};
use anekit_runtime::{BoundPort, Session, Settings};

use super::instrument::{FACTORS, SIZES};
use super::program::BlockProgram;
use super::{Block, Parameters, Use, kind, memory, port};

/// By port.
type Buffers = HashMap<String, Buffer>;

pub struct Chain {
    pub session: Session,
    pub links: Vec<Link>,
    /// Of one batch, forward and backward.
    pub work: kind::Work,
    /// Whether blocks of a kind share the buffers of what they store.
    pub recomputes: bool,
}

pub struct Link {
    name: String,
    pub weights: Vec<Use>,
    pub forward: BlockProgram,
    pub backward: BlockProgram,
    pub is_fused: bool,
}

impl Chain {
    pub fn load(
        blocks: &[(String, Block, Vec<Use>)],
        parameters: &mut Parameters,
        devices: Devices,
        settings: &Settings,
    ) -> Result<Self> {
        let mut kinds: Vec<&Block> = Vec::new();
        for (_, block, _) in blocks {
            if !kinds.contains(&block) {
                kinds.push(block);
            }
        }
        let (session, functions) = kind::compile(&kinds, devices, settings)?;
        let (mut links, mut work) = (Vec::new(), kind::Work::default());
        let kind_of =
            |block: &Block| kinds.iter().position(|kind| *kind == block).expect("every block has a kind");
        let all = Vec::from_iter(blocks.iter().map(|(_, block, _)| &functions[kind_of(block)]));
        let recomputes = memory::plan(&session, &all, parameters.trained_count())?;
        let (mut from_below, mut shared, mut stored) =
            (Buffers::new(), Buffers::new(), vec![Buffers::new(); kinds.len()]);
        for (name, block, weights) in blocks {
            let (kind, mut buffers) = (kind_of(block), std::mem::take(&mut from_below));
            buffers.extend(stored[kind].drain().chain(shared.drain()));
            let mut load = |function| load(&session, function, (parameters, weights), &mut buffers);
            let (forward, backward) = (load(&functions[kind][0])?, load(&functions[kind][1])?);
            shared.extend(buffers.extract_if(|name, _| name.starts_with(port::SHARED)));
            stored[kind].extend(buffers.extract_if(|name, _| recomputes && name.starts_with(port::STORED)));
            for (ours, theirs) in
                [(port::OUTPUT, port::INPUT.into()), (port::SEED, port::gradient(port::INPUT))]
            {
                from_below.extend(buffers.remove(ours).map(|buffer| (theirs, buffer)));
            }
            for function in &functions[kind][usize::from(block.is_fused)..] {
                work = work.and(function.work);
            }
            if recomputes && !block.is_fused {
                work = work.and(functions[kind][0].work);
            }
            let (name, weights, is_fused) = (name.clone(), weights.clone(), block.is_fused);
            links.push(Link { name, weights, forward, backward, is_fused });
        }
        Ok(Self { session, links, work, recomputes })
    }
}

impl Link {
    pub fn port(&self, name: &str) -> Option<&BoundPort> {
        self.forward.call.port(name).or_else(|_| self.backward.call.port(name)).ok()
    }

    pub fn gather(&self, parameters: &mut Parameters) {
        for (position, used) in self.weights.iter().enumerate() {
            let name = port::gradient(&port::weight(position));
            if let Some(port) = self.backward.call.outputs.iter().find(|port| port.spec.name == name) {
                parameters.add_gradient(used, &port.buffer, self.backward.scale_of(&name));
            }
        }
    }

    pub fn explain(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Overflow => error
                .within(&self.name)
                .with_remedy("lower the learning rate, or train in fp32 with the option `device=cpu`"),
            _ => error,
        }
    }
}

/// Binds the ports that `buffers` names, and adds the others to it.
fn load(
    session: &Session,
    function: &kind::Function,
    (parameters, weights): (&mut Parameters, &[Use]),
    buffers: &mut Buffers,
) -> Result<BlockProgram> {
    for (position, used) in weights.iter().enumerate() {
        let name = port::weight(position);
        if session.function(&function.name)?.inputs.iter().any(|spec| spec.name == name) {
            let buffer = parameters.copy(used, || Ok(session.port(&function.name, &name)?.buffer))?;
            buffers.insert(name, buffer);
        }
    }
    let given: Vec<_> = buffers.iter().map(|(name, buffer)| (name.as_str(), buffer)).collect();
    let call = session.load(&function.name, &given)?;
    let is_shared = |port: &&BoundPort| ![FACTORS, SIZES].contains(&port.spec.name.as_str());
    let ports = call.inputs.iter().chain(&call.outputs).filter(is_shared);
    buffers.extend(ports.map(|port| (port.spec.name.clone(), port.buffer.clone())));
    Ok(BlockProgram::new(call, function.gauges.clone()))
}
