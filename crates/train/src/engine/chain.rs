//! Loads each block's programs, and joins them by their buffers.

use std::collections::HashMap;

use anekit_base::{Error, ErrorKind, Result};
use anekit_runtime::device::{Buffer, Devices};
use anekit_runtime::{Port, Session, Settings};

use super::instrument::{FACTORS, SIZES};
use super::program::Program;
use super::{Block, Parameters, Use, kind, port};

pub struct Chain {
    pub session: Session,
    pub links: Vec<Link>,
    /// Of one batch, forward and backward.
    pub work: kind::Work,
}

pub struct Link {
    name: String,
    pub weights: Vec<Use>,
    pub forward: Program,
    pub backward: Program,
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
        let (mut links, mut work, mut gradients) =
            (Vec::<Link>::new(), kind::Work::default(), HashMap::new());
        let mut from_below = HashMap::new();
        for (index, (name, block, weights)) in blocks.iter().enumerate() {
            let kind = kinds.iter().position(|kind| *kind == block).expect("every block has a kind");
            let mut buffers: HashMap<String, Buffer> = std::mem::take(&mut from_below);
            let mut load = |function: &kind::Function| {
                for (position, used) in weights.iter().enumerate() {
                    let (weight, own) = (port::weight(position), session.function(&function.name)?);
                    let fresh = |name: &str| Ok(session.port(&function.name, name)?.buffer);
                    if own.inputs.iter().any(|spec| spec.name == weight) {
                        buffers.insert(weight.clone(), parameters.copy(used, || fresh(&weight))?);
                    }
                    // The host reads one block's gradients while the next is computing its own.
                    let key = (kind, index % 2, port::gradient(&weight));
                    if own.outputs.iter().any(|spec| spec.name == key.2) {
                        if !gradients.contains_key(&key) {
                            gradients.insert(key.clone(), fresh(&key.2)?);
                        }
                        buffers.insert(key.2.clone(), gradients[&key].clone());
                    }
                }
                let given: Vec<_> = buffers.iter().map(|(name, buffer)| (name.as_str(), buffer)).collect();
                let call = session.load(&function.name, &given)?;
                let ports = call.inputs.iter().chain(&call.outputs).filter(|port| is_shared(&port.spec.name));
                buffers.extend(ports.map(|port| (port.spec.name.clone(), port.buffer.clone())));
                Result::<Program>::Ok(Program::new(call, function.sites.clone()))
            };
            let (forward, backward) = (load(&functions[kind][0])?, load(&functions[kind][1])?);
            for (ours, theirs) in
                [(port::OUTPUT, port::INPUT.into()), (port::SEED, port::gradient(port::INPUT))]
            {
                from_below.extend(buffers.remove(ours).map(|buffer| (theirs, buffer)));
            }
            for function in &functions[kind][usize::from(block.is_fused)..] {
                work = work.and(function.work);
            }
            let (name, weights, is_fused) = (name.clone(), weights.clone(), block.is_fused);
            links.push(Link { name, weights, forward, backward, is_fused });
        }
        Ok(Self { session, links, work })
    }
}

impl Link {
    pub fn port(&self, name: &str) -> Option<&Port> {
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
                .with_remedy("lower the learning rate, or train in fp32 with --device cpu"),
            _ => error,
        }
    }
}

/// Whether a block's two programs mean the same by a port's name.
fn is_shared(name: &str) -> bool {
    ![FACTORS, SIZES].contains(&name)
}
