//! Fused nodes, which run as one model.

use std::collections::HashSet;
use std::sync::Mutex;

use anekit_base::{Error, Result};
use anekit_driver::Model;
use anekit_formats::onnx::{self, proto};
use anekit_formats::{ModelFile, ReadOptions};
use anekit_ir::Tensor;
use anekit_runtime::Settings;
use anekit_runtime::device::lock;
use ort_sys::OrtKernelContext;

use crate::abi::{Opaque, PieceTable, Status, VERSION};
use crate::api::{Api, OK, get};
use crate::graph::{self, Graph, Node};

#[repr(C)]
pub struct Piece {
    table: PieceTable,
    api: Api,
    /// Names the inputs and outputs in ONNX Runtime's order.
    fused: proto::Node,
    graph: proto::Graph,
    opset: i64,
    settings: Settings,
    /// It is made by the first run, which gives the shapes. Runs take turns.
    model: Mutex<Option<Model>>,
}

impl Piece {
    pub fn new(api: Api, nodes: Graph<'_>, fused: Node<'_>, settings: &Settings) -> Result<Self> {
        let (fused, mut graph, mut stored) = (fused.read()?, proto::Graph::default(), HashSet::new());
        for node in nodes.nodes()? {
            let read = node.read()?;
            graph.node.push(read.node);
            graph
                .initializer
                .extend(read.constants.into_iter().filter(|own| stored.insert(own.name.clone())));
        }
        (graph.input, graph.output) = (fused.variables, fused.outputs);
        // Exporters leave stale shapes on inner values, and ONNX Runtime does not hold a run to them.
        let ports = graph.input.iter_mut().chain(&mut graph.output);
        ports.filter_map(|port| port.ty.as_mut()?.tensor.as_mut()).for_each(|tensor| tensor.shape = None);
        let table = PieceTable { version: VERSION, create_state, compute, release_state };
        Ok(Self {
            table,
            api,
            fused: fused.node,
            graph,
            opset: nodes.opset()?,
            settings: settings.clone(),
            model: Mutex::default(),
        })
    }

    fn run(&self, inputs: &[(String, Tensor)]) -> Result<Vec<Tensor>> {
        let mut held = lock(&self.model);
        // It stays out of its place while it runs, so that a panic leaves none of it behind.
        let mut model = match held.take() {
            Some(model) => model,
            None => {
                let file = ModelFile::of_onnx(&self.fused.name, self.graph.clone(), self.opset)?;
                Model::of_decoded(file, &ReadOptions::default(), inputs, false, &self.settings)?
            }
        };
        let answer = model.run(inputs);
        *held = Some(model);
        Ok(answer?.outputs)
    }

    /// # Safety
    /// `context` is that of a run of this piece.
    unsafe fn compute(&self, context: *mut OrtKernelContext) -> Result<()> {
        let (api, mut inputs) = (self.api, Vec::new());
        let is_variable =
            |(_, name): &(usize, &String)| self.graph.input.iter().any(|port| port.name == **name);
        for (index, name) in self.fused.input.iter().enumerate().filter(is_variable) {
            // SAFETY: the context has the fused node's inputs, and keeps them for the run.
            let given =
                unsafe { graph::Tensor::new(api, get!(api, KernelContext_GetInput(context, index))?) };
            inputs.push((name.clone(), onnx::tensor_of(&given.read(String::new())?)?));
        }
        for (index, output) in self.run(&inputs)?.iter().enumerate() {
            let (shape, bytes) =
                (Vec::from_iter(output.shape().iter().map(|&extent| extent as i64)), output.bytes());
            // SAFETY: the context has the fused node's outputs, and one is written only if it has that size.
            unsafe {
                let tensor = get!(api, KernelContext_GetOutput(context, index, shape.as_ptr(), shape.len()))?;
                if tensor.is_null() || bytes.is_empty() {
                    continue;
                } else if get!(api, GetTensorSizeInBytes(tensor))? != bytes.len() {
                    return Err(Error::internal(format!(
                        "output {index} is not of the type that ONNX Runtime expects"
                    )));
                }
                get!(api, GetTensorMutableData(tensor))?
                    .cast::<u8>()
                    .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            }
        }
        Ok(())
    }
}

unsafe extern "C" fn create_state(piece: Opaque, _context: Opaque, state: *mut Opaque) -> Status {
    // SAFETY: ONNX Runtime gives a place for the result.
    unsafe { state.write(piece) };
    OK
}

unsafe extern "C" fn compute(piece: Opaque, _state: Opaque, context: *mut OrtKernelContext) -> Status {
    // SAFETY: `piece` is ours, and `context` is for it.
    unsafe {
        let piece = &*piece.cast::<Piece>();
        piece.api.status_of(|| piece.compute(context))
    }
}

extern "C" fn release_state(_: Opaque, _: Opaque) {}

const _: () = {
    const fn can_move_between_threads<T: Send>() {}
    can_move_between_threads::<Model>();
};
