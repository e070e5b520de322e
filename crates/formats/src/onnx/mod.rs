//! Reads ONNX models. Shapes are fixed first, so that all arithmetic on them folds into constants.

mod control;
mod data;
mod import;
mod node;
mod ops;
pub(crate) mod outline;
mod ports;
mod prepare;
pub mod proto;
mod trial;

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::path::Path;

use anekit_base::{Error, Result, files, limits};
use anekit_ir::{Builder, DType, Tensor};
use prost::Message;

use self::data::Store;
use self::import::Importer;
use self::node::refuse;
use self::ops::Lowering;
pub use self::ops::MICROSOFT;
pub use self::trial::try_out;
use crate::Signature;
use crate::spelling::malformed;

pub const OPSETS: RangeInclusive<i64> = 7..=29;

pub(crate) struct Decoded {
    graph: proto::Graph,
    functions: Vec<proto::Function>,
    opset: i64,
    store: Store,
}

impl Decoded {
    pub fn open(path: &Path) -> Result<Self> {
        let (proto::Model { functions, .. }, graph, opset) = decode_model(path)?;
        Self::new(path, graph, functions, opset)
    }

    pub fn new(
        path: &Path,
        mut graph: proto::Graph,
        mut functions: Vec<proto::Function>,
        opset: Option<i64>,
    ) -> Result<Self> {
        let name = path.display();
        // A model need not name the standard opset if it has none of its ops.
        let opset =
            opset.or(graph.node.iter().all(|node| !is_standard(&node.domain)).then_some(*OPSETS.end()));
        let opset = opset.ok_or_else(|| broken(path, "it names no opset of the standard ops"))?;
        if !OPSETS.contains(&opset) {
            return Err(Error::unsupported(
                format!("{name} uses opset {opset}, which is not implemented"),
                format!("export or convert it to an opset from {} to {}", OPSETS.start(), OPSETS.end()),
            ));
        }
        prepare::graph(&mut graph);
        functions.iter_mut().for_each(|function| prepare::nodes(&mut function.node, &function.output));
        Ok(Self { graph, functions, opset, store: Store::beside(path) })
    }

    /// `shapes` fix the symbolic dimensions of the inputs that they name.
    pub fn import(
        &self,
        b: &mut Builder,
        signature: &mut Signature,
        shapes: &[(String, Vec<usize>)],
    ) -> Result<()> {
        self.check_ops()?;
        b.folding(true);
        let mut inputs = Vec::new();
        for (name, ty) in ports::input_types(&self.graph, shapes)? {
            inputs.push((name, signature.interface.input(b, name, ty)?));
        }
        if self.graph.output.is_empty() {
            return Err(malformed("the model has no outputs"));
        }
        let is_static = ports::inputs(&self.graph).all(ports::is_static);
        let results = Importer::new(self, b, &mut signature.layer_ops, inputs).graph(&self.graph)?;
        for (port, value) in self.graph.output.iter().zip(results) {
            ports::check_output(port, b.ty(value), is_static)?;
            signature.interface.output(b, &port.name, value)?;
        }
        Ok(())
    }

    pub fn signature(&self) -> Signature {
        let name = |port: &proto::ValueInfo| port.name.clone();
        Signature {
            inputs: ports::inputs(&self.graph).map(name).collect(),
            flexible: ports::inputs(&self.graph).filter(|port| !ports::is_static(port)).map(name).collect(),
            function: "main".into(),
            ..Signature::default()
        }
    }

    /// Names all the missing ops at once, each with its first node. Those of a branch count only if it is taken.
    fn check_ops(&self) -> Result<()> {
        let (mut seen, nodes) = (HashSet::new(), self.graph.node.iter());
        let missing: Vec<_> =
            nodes.filter(|node| !is_known(node, &self.functions) && seen.insert(&node.op_type)).collect();
        let describe = |node: &&proto::Node| format!("{} (`{}`)", op_name(node), label(node));
        let names = missing.iter().map(describe).collect::<Vec<_>>().join(", ");
        let error = refuse(format_args!("the op {names}"));
        match missing.len() {
            0 => Ok(()),
            1 => Err(error),
            _ => Err(Error::unsupported(format!("these ops are not implemented: {names}"), error.remedy())),
        }
    }
}

/// The ops of a domain that the reader implements, each with what it leaves out, sorted by name.
pub fn ops(domain: &str) -> Vec<(&'static str, &'static str)> {
    let mut ops: Vec<_> = ops::of(domain).map(|entry| (entry.name, entry.limits)).collect();
    ops.sort_unstable();
    ops
}

/// The element type of a value that is a tensor.
pub fn dtype_of(value: &proto::ValueInfo) -> Result<DType> {
    data::dtype(ports::tensor_type(value)?.elem_type.into())
}

/// For one that holds its own data.
pub fn tensor_of(stored: &proto::Tensor) -> Result<Tensor> {
    Store::beside(Path::new("")).tensor(stored)
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

fn broken(path: &Path, why: &str) -> Error {
    malformed(format!("{} is truncated or not an ONNX model: {why}", path.display()))
}

/// The model, the graph taken out of it, and the opset of the standard ops.
fn decode_model(path: &Path) -> Result<(proto::Model, proto::Graph, Option<i64>)> {
    limits::MODEL_FILE.check_file(path)?;
    let bytes = files::map(path)?;
    let name = path.display();
    if files::is_lfs_pointer(&bytes) {
        return Err(Error::invalid(
            format!("{name} is a Git LFS pointer, not a model"),
            "run `git lfs pull`",
        ));
    }
    proto::check_limits(&bytes).map_err(|error| error.within(&name))?;
    let mut model = proto::Model::decode(bytes).map_err(|error| broken(path, &error.to_string()))?;
    let graph = model.graph.take().ok_or_else(|| broken(path, "it has no graph"))?;
    if model.opset_import.is_empty() {
        return Err(broken(path, "it names no opset"));
    }
    let opset = model.opset_import.iter().find(|opset| is_standard(&opset.domain)).map(|own| own.version);
    Ok((model, graph, opset))
}

fn lowering(node: &proto::Node) -> Option<Lowering> {
    ops::of(&node.domain).find(|entry| entry.name == node.op_type).map(|entry| entry.lowering)
}

fn function_of<'a>(node: &proto::Node, functions: &'a [proto::Function]) -> Option<&'a proto::Function> {
    functions
        .iter()
        .find(|own| (&own.name, &own.domain, &own.overload) == (&node.op_type, &node.domain, &node.overload))
}

fn is_known(node: &proto::Node, functions: &[proto::Function]) -> bool {
    lowering(node).is_some() || function_of(node, functions).is_some()
}

fn op_name(node: &proto::Node) -> String {
    if is_standard(&node.domain) { node.op_type.clone() } else { format!("{}.{}", node.domain, node.op_type) }
}

pub fn label(node: &proto::Node) -> &str {
    [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty()).unwrap_or(&node.op_type)
}
