//! Ops that are defined by simpler ops. One definition gives their type, their reference and their plan.

use anekit_base::Result;

use crate::{Array, Builder, Call, DType, Graph, Semantics, Type, Value};

/// An op's attributes, and the values that stand for its inputs where it is being spelt out.
#[derive(Clone, Copy)]
pub struct Parts<'a> {
    pub(crate) call: Call<'a>,
    pub(crate) inputs: &'a [Value],
}

impl Parts<'_> {
    /// Where an operand lies among the op's inputs.
    pub(crate) fn position(call: Call<'_>, name: &str) -> usize {
        let slots = call.op.schema().slots.iter().zip(call.operands);
        slots.take_while(|(slot, _)| slot.name != name).map(|(_, operand)| operand.values().len()).sum()
    }

    pub(crate) fn optional(self, name: &str) -> Option<Value> {
        self.call.optional(name).map(|_| self.inputs[Self::position(self.call, name)])
    }

    pub(crate) fn value(self, name: &str) -> Value {
        self.optional(name).expect("the operand is required")
    }
}

impl Call<'_> {
    /// Spells a [`Semantics::Composed`] op in `builder`, on `inputs` in the order of [`crate::Node::inputs`].
    pub fn compose(self, builder: &mut Builder, inputs: &[Value]) -> Result<Value> {
        let Semantics::Composed(compose) = self.op.schema().semantics else {
            panic!("{} is not composed", self.op)
        };
        compose(builder, Parts { call: self, inputs })
    }

    /// A [`Semantics::Composed`] op as a graph of its own, with every float in fp32.
    pub fn composition(self) -> Result<Graph> {
        let (mut builder, mut inputs) = (Builder::new(), Vec::new());
        for (position, ty) in self.input_types().enumerate() {
            let ty = if ty.dtype.is_float() { ty.with_dtype(DType::Fp32) } else { ty.clone() };
            inputs.push(builder.input(&position.to_string(), ty)?);
        }
        let result = self.compose(&mut builder, &inputs)?;
        builder.output("result", result)?;
        Ok(builder.finish())
    }

    /// A float result is as wide as the first float input.
    pub(crate) fn composed_type(self) -> Result<Type> {
        let graph = self.composition()?;
        let result = graph.ty(graph.outputs()[0].value);
        let float = self.input_types().find(|ty| ty.dtype.is_float() && result.dtype.is_float());
        Ok(result.with_dtype(float.map_or(result.dtype, |ty| ty.dtype)))
    }

    pub(crate) fn composed_reference(self, inputs: &[Array]) -> Result<Array> {
        let graph = self.composition()?;
        let mut arrays: Vec<Option<Array>> = vec![None; graph.value_count()];
        for (port, input) in graph.inputs().iter().zip(inputs) {
            arrays[port.value.index()] = Some(input.clone());
        }
        let read = |arrays: &[Option<Array>], value: Value| match graph.constant(value) {
            Some(constant) => Array::from(&constant.to_tensor()),
            None => arrays[value.index()].clone().expect("values are made before they are read"),
        };
        for node in graph.nodes() {
            let operands: Vec<Array> = node.inputs().map(|input| read(&arrays, input)).collect();
            for (value, array) in node.results.iter().zip(graph.call(node).reference(&operands)?) {
                arrays[value.index()] = Some(array);
            }
        }
        Ok(read(&arrays, graph.outputs()[0].value))
    }

    fn input_types(&self) -> impl Iterator<Item = &Type> {
        self.operands.iter().flat_map(|operand| operand.values()).map(|&value| self.graph.ty(value))
    }
}
