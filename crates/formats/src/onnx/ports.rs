//! The model's inputs, with their symbolic dimensions fixed, and the check of its outputs.

use std::collections::{HashMap, HashSet};

use anekit_base::{Error, Result};
use anekit_ir::Type;

use super::{data, malformed, proto};

/// The inputs that have no initializer.
pub fn inputs(graph: &proto::Graph) -> impl Iterator<Item = &proto::ValueInfo> {
    let stored: HashSet<_> = graph.initializer.iter().map(|tensor| &tensor.name).collect();
    graph.input.iter().filter(move |port| !stored.contains(&port.name))
}

pub fn is_static(port: &proto::ValueInfo) -> bool {
    let shape = tensor_type(port).ok().and_then(|ty| ty.shape.as_ref());
    shape.is_some_and(|shape| shape.dim.iter().all(|dimension| fixed(dimension).is_some()))
}

/// A symbol that the shape of one input fixes holds for the inputs that were given no shape.
pub fn input_types<'a>(
    graph: &'a proto::Graph,
    shapes: &[(String, Vec<usize>)],
) -> Result<Vec<(&'a str, Type)>> {
    let ports: Vec<_> = inputs(graph).collect();
    let mut symbols = HashMap::new();
    for (name, shape) in shapes {
        let port = ports.iter().find(|port| port.name == *name).ok_or_else(|| {
            let names: Vec<_> = ports.iter().map(|port| format!("`{}`", port.name)).collect();
            Error::invalid(format!("the model has no input `{name}`"), format!("use {}", names.join(", ")))
        })?;
        let Some(declared) = &tensor_type(port)?.shape else { continue };
        if !fits(declared, shape) {
            return Err(Error::invalid(
                format!("the input `{name}` has the shape {}, but was given {shape:?}", spell(declared)),
                "give a shape that differs only in the flexible dimensions",
            ));
        }
        let named = declared.dim.iter().zip(shape).filter(|(dimension, _)| !dimension.symbol.is_empty());
        symbols.extend(named.map(|(dimension, &extent)| (&dimension.symbol, extent)));
    }
    let resolve = |port: &'a proto::ValueInfo| {
        let (name, declared) = (port.name.as_str(), tensor_type(port)?);
        let dtype = data::dtype(declared.elem_type.into());
        let dtype = dtype.map_err(|error| error.within(format_args!("input `{name}`")))?;
        let extent = |dimension| fixed(dimension).or_else(|| symbols.get(&dimension.symbol).copied());
        let given = shapes.iter().rfind(|(given, _)| given == name).map(|(_, shape)| shape.clone());
        let shape = given.or_else(|| declared.shape.as_ref()?.dim.iter().map(extent).collect());
        Ok((name, Type::new(dtype, &shape.ok_or_else(|| unfixed(name, declared))?)))
    };
    ports.into_iter().map(resolve).collect()
}

/// Exporters leave stale extents on the outputs of flexible models, so only other models' are compared.
pub fn check_output(port: &proto::ValueInfo, found: &Type, is_static: bool) -> Result<()> {
    if port.ty.is_none() {
        return Ok(());
    }
    let declared = tensor_type(port)?;
    let declaration = match (data::dtype(declared.elem_type.into())?, &declared.shape) {
        (dtype, _) if dtype != found.dtype => dtype.to_string(),
        (_, Some(shape)) if !fits(shape, &found.shape) && is_static => spell(shape),
        _ => return Ok(()),
    };
    Err(malformed(format!("the output `{}` is declared as {declaration}, but is {found}", port.name)))
}

pub fn tensor_type(port: &proto::ValueInfo) -> Result<&proto::TensorType> {
    port.ty.as_ref().and_then(|ty| ty.tensor.as_ref()).ok_or_else(|| {
        Error::unsupported(
            format!("`{}` is not a tensor; sequences, maps and optionals are not implemented", port.name),
            "export the model with tensors as its inputs and outputs",
        )
    })
}

/// Some exporters write -1 for a flexible dimension.
pub fn fixed(dimension: &proto::Dimension) -> Option<usize> {
    dimension.extent?.try_into().ok()
}

fn fits(declared: &proto::Shape, shape: &[usize]) -> bool {
    let allows = |(dimension, &extent)| fixed(dimension).is_none_or(|fixed| fixed == extent);
    declared.dim.len() == shape.len() && declared.dim.iter().zip(shape).all(allows)
}

fn spell(shape: &proto::Shape) -> String {
    let spell = |dimension: &proto::Dimension| match fixed(dimension) {
        Some(extent) => extent.to_string(),
        None if dimension.symbol.is_empty() => "?".into(),
        None => dimension.symbol.clone(),
    };
    format!("[{}]", shape.dim.iter().map(spell).collect::<Vec<_>>().join(", "))
}

fn unfixed(name: &str, declared: &proto::TensorType) -> Error {
    let (shape, example) = match &declared.shape {
        Some(shape) => {
            let extents = shape.dim.iter().map(|dimension| fixed(dimension).unwrap_or(1).to_string());
            (format!("the flexible shape {}", spell(shape)), extents.collect::<Vec<_>>().join("x"))
        }
        None => ("no declared shape".into(), "1x128".into()),
    };
    Error::invalid(
        format!("the input `{name}` has {shape}"),
        format!("give its shape, as in the option `shape={name}={example}`"),
    )
}
