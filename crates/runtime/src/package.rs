//! Joins a plan's steps into one program with the source's own ports, for a Core ML package.

use std::collections::HashMap;
use std::path::Path;

use anekit_base::{Error, Result};
use anekit_compiler::{Function, PortSpec};
use anekit_formats::{coreml, read_signature};
use anekit_ir::{Builder, DType, Graph, Op, Rewriter, Type, Value, identifier};

use crate::Compilation;

impl Compilation<'_> {
    /// Core ML itself decides where each op of the package runs.
    pub fn write_package(&self, out: &Path) -> Result<()> {
        let (signature, reporter) = (read_signature(self.path, self.options)?, &self.settings.reporter);
        if out.canonicalize().is_ok_and(|out| self.path.canonicalize().is_ok_and(|own| own.starts_with(out)))
        {
            return Err(Error::invalid(format!("{} holds the source", out.display()), "name a new package"));
        }
        if signature.is_classifier {
            return Err(Error::unsupported(
                "a package with the op `classify` cannot be written",
                "convert the model without a ClassifierConfig, or compile it to a folder",
            ));
        }
        let function = &self.lower(&signature)?[0];
        coreml::write_package(&joined(function)?, &signature.images, out)?;

        for spec in function.inputs.iter().chain(&function.outputs) {
            let (name, dtype) = (identifier(&spec.name), narrowed(spec.dtype));
            if (&name, dtype) != (&spec.name, spec.dtype) {
                let (old_name, old_dtype) = (&spec.name, spec.dtype);
                reporter.notice(&format!(
                    "for Core ML the {old_dtype} port `{old_name}` became the {dtype} port `{name}`"
                ));
            }
        }
        if signature.has_other_functions {
            reporter
                .notice(&format!("the package has only the function `{}`, as `main`", signature.function));
        }
        Ok(())
    }
}

/// Core ML has no 64-bit tensors.
fn narrowed(dtype: DType) -> DType {
    match dtype {
        DType::Int64 | DType::Uint64 => DType::Int32,
        DType::Fp64 => DType::Fp32,
        other => other,
    }
}

/// What the host does at the ports becomes ops, and the peaks are dropped.
fn joined(function: &Function<Graph>) -> Result<Graph> {
    let (mut builder, mut buffers) = (Builder::new(), HashMap::new());
    for spec in &function.inputs {
        let input = builder.input(&identifier(&spec.name), Type::new(narrowed(spec.dtype), &spec.shape))?;
        buffers.insert(spec.port.clone(), converted(&mut builder, spec, input, spec.exponent, spec.stored)?);
    }
    for step in &function.steps {
        builder = append(builder, &step.program, &mut buffers)?;
    }
    for spec in &function.outputs {
        let stored = builder.label(spec.name.as_str()).reshaped(buffers[&spec.port], &spec.shape)?;
        let output = converted(&mut builder, spec, stored, -spec.exponent, spec.dtype)?;
        builder.output(&identifier(&spec.name), output)?;
    }
    Ok(builder.finish().pruned())
}

/// `value` times 2 to the `exponent`. The product is in fp32, which holds every factor.
fn converted(
    builder: &mut Builder,
    spec: &PortSpec,
    mut value: Value,
    exponent: i32,
    dtype: DType,
) -> Result<Value> {
    builder.label(spec.name.as_str());
    if exponent != 0 {
        value = cast(builder, value, DType::Fp32)?;
        let factor = builder.scalar_like(value, 2f64.powi(exponent));
        value = builder.mul(value, factor)?;
    }
    cast(builder, value, dtype)
}

fn cast(builder: &mut Builder, value: Value, dtype: DType) -> Result<Value> {
    let dtype = narrowed(dtype);
    if builder.ty(value).dtype == dtype { Ok(value) } else { builder.cast(value, dtype.name()) }
}

fn append(builder: Builder, program: &Graph, buffers: &mut HashMap<String, Value>) -> Result<Builder> {
    let mut rewriter = Rewriter::bare(program);
    rewriter.new = builder;
    for port in program.inputs() {
        let input = rewriter
            .new
            .label(port.name.as_str())
            .reshaped(buffers[&port.name], program.shape(port.value))?;
        rewriter.set(port.value, input);
    }
    for node in program.nodes() {
        for input in node.inputs() {
            if let Some(constant) = program.constant(input).filter(|_| !rewriter.has(input)) {
                let narrow = rewriter.new.add_constant(constant.with_dtype(narrowed(constant.ty().dtype)));
                rewriter.set(input, narrow);
            }
        }
        if node.op == Op::Cast {
            let x = rewriter.get(program.call(node).value("x"));
            let result = cast(rewriter.new.label(node.label.clone()), x, program.ty(node.result()).dtype)?;
            rewriter.set(node.result(), result);
        } else {
            rewriter.copy(node)?;
        }
    }
    buffers.extend(program.outputs().iter().map(|port| (port.name.clone(), rewriter.get(port.value))));
    Ok(rewriter.new)
}
