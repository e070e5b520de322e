//! Reads ONNX Runtime's graphs, nodes and tensors back into ONNX's own form.

use std::marker::PhantomData;
use std::ptr::{null, null_mut};

use anekit_base::{Error, Result};
use anekit_formats::onnx::proto;
use ort_sys::{
    OrtGraph, OrtNode, OrtOpAttr, OrtOpAttrType, OrtTensorTypeAndShapeInfo, OrtValue, OrtValueInfo,
};

use crate::api::{Api, get, items, list, text};

const STRING: i32 = 8;

/// Something of ONNX Runtime's that is alive for `'a`, as is all that can be reached from it.
pub struct Borrowed<'a, T> {
    api: Api,
    pointer: *const T,
    lifetime: PhantomData<&'a T>,
}

pub type Graph<'a> = Borrowed<'a, OrtGraph>;
pub type Node<'a> = Borrowed<'a, OrtNode>;
pub type Tensor<'a> = Borrowed<'a, OrtValue>;
type Value<'a> = Borrowed<'a, OrtValueInfo>;
type Attribute<'a> = Borrowed<'a, OrtOpAttr>;

/// A node with all that it reads, in its branches too.
#[derive(Default)]
pub struct Read {
    pub node: proto::Node,
    pub constants: Vec<proto::Tensor>,
    pub variables: Vec<proto::ValueInfo>,
    pub outputs: Vec<proto::ValueInfo>,
    /// The nodes of its branches.
    pub inner: Vec<Read>,
}

impl<T> Clone for Borrowed<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Borrowed<'_, T> {}

impl<'a, T> Borrowed<'a, T> {
    /// # Safety
    /// It stays alive and unchanged for `'a`.
    pub unsafe fn new(api: Api, pointer: *const T) -> Self {
        Self { api, pointer, lifetime: PhantomData }
    }

    pub fn pointer(&self) -> *const T {
        self.pointer
    }

    /// For what ONNX Runtime has given as a part of this. Null stands for one that is left out.
    fn part<U>(self, pointer: *const U) -> Option<Borrowed<'a, U>> {
        (!pointer.is_null()).then_some(Borrowed { api: self.api, pointer, lifetime: PhantomData })
    }

    fn parts<U>(self, pointers: Vec<*const U>) -> Vec<Option<Borrowed<'a, U>>> {
        pointers.into_iter().map(|pointer| self.part(pointer)).collect()
    }
}

impl<'a> Graph<'a> {
    /// In an order in which they can run.
    pub fn nodes(self) -> Result<Vec<Node<'a>>> {
        // SAFETY: the graph is alive.
        let nodes = unsafe { list!(self.api, Graph_GetNumNodes, Graph_GetNodes(self.pointer)) }?;
        Ok(self.parts(nodes).into_iter().flatten().collect())
    }

    pub fn parent(self) -> Result<Option<Node<'a>>> {
        // SAFETY: the graph is alive.
        unsafe { get!(self.api, Graph_GetParentNode(self.pointer)) }.map(|node| self.part(node))
    }

    /// That of the standard ops.
    pub fn opset(self) -> Result<i64> {
        let Self { api, pointer, .. } = self;
        // SAFETY: the graph is alive, and both arrays have `count` entries.
        unsafe {
            let count = get!(api, Graph_GetNumOperatorSets(pointer))?;
            let (mut domains, mut versions) = (vec![null(); count], vec![0; count]);
            api.checked((api.0.Graph_GetOperatorSets)(
                pointer,
                domains.as_mut_ptr(),
                versions.as_mut_ptr(),
                count,
            ))?;
            Ok(domains.iter().position(|&domain| text(domain).is_empty()).map_or(0, |index| versions[index]))
        }
    }

    /// A branch or a loop's body. Its nodes are added to `inner`.
    fn read(self, inner: &mut Vec<Read>) -> Result<proto::Graph> {
        let Self { api, pointer, .. } = self;
        // SAFETY: the graph is alive.
        let [inputs, outputs, stored] = unsafe {
            [
                list!(api, Graph_GetNumInputs, Graph_GetInputs(pointer))?,
                list!(api, Graph_GetNumOutputs, Graph_GetOutputs(pointer))?,
                list!(api, Graph_GetNumInitializers, Graph_GetInitializers(pointer))?,
            ]
        }
        .map(|values| self.parts(values).into_iter().flatten());
        let nodes = self.nodes()?.into_iter().map(Node::read).collect::<Result<Vec<_>>>()?;
        let node = nodes.iter().map(|read| read.node.clone()).collect();
        inner.extend(nodes);
        Ok(proto::Graph {
            node,
            initializer: stored.filter_map(|value| value.constant().transpose()).collect::<Result<_>>()?,
            input: inputs.map(Value::declaration).collect::<Result<_>>()?,
            output: outputs.map(Value::declaration).collect::<Result<_>>()?,
            sparse_initializer: Vec::new(),
        })
    }
}

impl<'a> Node<'a> {
    /// Its inputs, the values around it that its branches read, and its outputs.
    fn values(self) -> Result<[Vec<Option<Value<'a>>>; 3]> {
        let Self { api, pointer, .. } = self;
        // SAFETY: the node is alive.
        let values = unsafe {
            [
                list!(api, Node_GetNumInputs, Node_GetInputs(pointer))?,
                list!(api, Node_GetNumImplicitInputs, Node_GetImplicitInputs(pointer))?,
                list!(api, Node_GetNumOutputs, Node_GetOutputs(pointer))?,
            ]
        };
        Ok(values.map(|values| self.parts(values)))
    }

    /// The names that it reads, constants aside, and those that it gives.
    pub fn links(self) -> Result<(Vec<String>, Vec<String>)> {
        let ([inputs, implicit, outputs], mut reads) = (self.values()?, Vec::new());
        for value in inputs.into_iter().chain(implicit).flatten() {
            reads.extend((!value.is_constant()?).then_some(value.name()?));
        }
        Ok((reads, outputs.into_iter().flatten().map(Value::name).collect::<Result<_>>()?))
    }

    /// Without its attributes.
    pub fn bare(self) -> Result<proto::Node> {
        let (Self { api, pointer, .. }, [inputs, _, outputs]) = (self, self.values()?);
        // SAFETY: the node is alive, and so are its texts.
        let [name, op_type, domain] = unsafe {
            [
                get!(api, Node_GetName(pointer))?,
                get!(api, Node_GetOperatorType(pointer))?,
                get!(api, Node_GetDomain(pointer))?,
            ]
            .map(|own| text(own))
        };
        let names = |values: Vec<Option<Value<'_>>>| -> Result<_> {
            values.into_iter().map(|value| value.map_or(Ok(String::new()), Value::name)).collect()
        };
        Ok(proto::Node {
            input: names(inputs)?,
            output: names(outputs)?,
            name,
            op_type,
            domain,
            ..Default::default()
        })
    }

    pub fn title(self) -> Result<String> {
        let node = self.bare()?;
        Ok(format!("{} `{}`", node.op_type, anekit_formats::onnx::label(&node)))
    }

    pub fn read(self) -> Result<Read> {
        let (Self { api, pointer, .. }, [inputs, implicit, outputs]) = (self, self.values()?);
        let mut read = Read { node: self.bare()?, ..Read::default() };
        read.outputs = outputs.into_iter().flatten().map(Value::declaration).collect::<Result<_>>()?;
        for value in inputs.into_iter().chain(implicit).flatten() {
            match (value.constant()?, value.declaration()?) {
                (Some(constant), _) => read.constants.push(constant),
                (None, variable) if !read.variables.contains(&variable) => read.variables.push(variable),
                _ => {}
            }
        }
        // SAFETY: the node is alive, and both arrays have `count` entries.
        let (attributes, branches, names) = unsafe {
            let count = get!(api, Node_GetNumSubgraphs(pointer))?;
            let (mut branches, mut names) = (vec![null(); count], vec![null(); count]);
            api.checked((api.0.Node_GetSubgraphs)(
                pointer,
                branches.as_mut_ptr(),
                count,
                names.as_mut_ptr(),
            ))?;
            (
                list!(api, Node_GetNumAttributes, Node_GetAttributes(pointer))?,
                branches,
                Vec::from_iter(names.into_iter().map(|name| text(name))),
            )
        };
        for attribute in self.parts(attributes).into_iter().flatten() {
            let mut attribute = attribute.read()?;
            let branch = names
                .iter()
                .position(|name| *name == attribute.name)
                .and_then(|index| self.part(branches[index]));
            attribute.graph = branch.map(|branch| branch.read(&mut read.inner)).transpose()?;
            read.node.attribute.push(attribute);
        }
        Ok(read)
    }
}

impl Value<'_> {
    fn name(self) -> Result<String> {
        // SAFETY: the value is alive, and so is its name.
        unsafe { get!(self.api, GetValueInfoName(self.pointer)).map(|name| text(name)) }
    }

    fn is_constant(self) -> Result<bool> {
        // SAFETY: the value is alive.
        unsafe { get!(self.api, ValueInfo_IsConstantInitializer(self.pointer)) }
    }

    fn constant(self) -> Result<Option<proto::Tensor>> {
        if !self.is_constant()? {
            return Ok(None);
        }
        // SAFETY: the value is alive, and its graph owns the tensor.
        let tensor = unsafe { get!(self.api, ValueInfo_GetInitializerValue(self.pointer)) }?;
        self.part(tensor).map(|tensor| tensor.read(self.name()?)).transpose()
    }

    /// It has no type unless it is a tensor.
    fn declaration(self) -> Result<proto::ValueInfo> {
        let Self { api, pointer, .. } = self;
        // SAFETY: the value is alive, and owns its type.
        let tensor = unsafe {
            let ty = get!(api, GetValueInfoTypeInfo(pointer)).ok().filter(|ty| !ty.is_null());
            let tensor = ty.map_or(Ok(null()), |ty| get!(api, CastTypeInfoToTensorInfo(ty)))?;
            self.part(tensor).map(Borrowed::<OrtTensorTypeAndShapeInfo>::read).transpose()?
        };
        Ok(proto::ValueInfo { name: self.name()?, ty: Some(proto::Type { tensor }) })
    }
}

impl Borrowed<'_, OrtTensorTypeAndShapeInfo> {
    fn read(self) -> Result<proto::TensorType> {
        let (Self { api, pointer, .. }, mut elem_type) = (self, 0i32);
        // SAFETY: the type is alive. The enumeration is an `i32`, and is not read as more, since it may have grown.
        let (extents, has_shape) = unsafe {
            api.checked((api.0.GetTensorElementType)(pointer, (&raw mut elem_type).cast()))?;
            (
                list!(api, GetDimensionsCount, GetDimensions(pointer))?,
                (api.0.TensorTypeAndShape_HasShape)(pointer),
            )
        };
        let dim = extents
            .into_iter()
            .map(|extent| proto::Dimension { extent: Some(extent), symbol: String::new() });
        Ok(proto::TensorType { elem_type, shape: has_shape.then(|| proto::Shape { dim: dim.collect() }) })
    }
}

impl Tensor<'_> {
    /// A copy. Strings are left out.
    pub fn read(self, name: String) -> Result<proto::Tensor> {
        let (Self { api, pointer, .. }, mut data_type, mut extents, mut rank) = (self, 0i32, null(), 0);
        // SAFETY: the tensor is alive and in the processor's memory, and the lengths are its own. The enumeration is an `i32`.
        unsafe {
            api.checked((api.0.GetTensorElementTypeAndShapeDataReference)(
                pointer,
                (&raw mut data_type).cast(),
                &mut extents,
                &mut rank,
            ))?;
            let size = if data_type == STRING { 0 } else { get!(api, GetTensorSizeInBytes(pointer))? };
            let raw_data = Some(items(get!(api, GetTensorData(pointer))?.cast::<u8>(), size).to_vec().into());
            Ok(proto::Tensor {
                name,
                data_type,
                dims: items(extents, rank).into(),
                raw_data,
                ..Default::default()
            })
        }
    }
}

impl Attribute<'_> {
    /// Without a graph's contents.
    fn read(self) -> Result<proto::Attribute> {
        use OrtOpAttrType::*;
        let Self { api, pointer, .. } = self;
        // SAFETY: the attribute is alive, and so is its name.
        let (name, kind) =
            unsafe { (text(get!(api, OpAttr_GetName(pointer))?), get!(api, OpAttr_GetType(pointer))?) };
        let mut read = proto::Attribute { name, ..Default::default() };
        match kind {
            ORT_OP_ATTR_FLOAT => (read.kind, read.float) = (1, self.elements(kind)?[0]),
            ORT_OP_ATTR_INT => (read.kind, read.int) = (2, self.elements(kind)?[0]),
            ORT_OP_ATTR_STRING => (read.kind, read.text) = (3, self.elements::<u8>(kind)?.into()),
            ORT_OP_ATTR_TENSOR => (read.kind, read.tensor) = (4, Some(self.tensor()?)),
            ORT_OP_ATTR_GRAPH => read.kind = 5,
            ORT_OP_ATTR_FLOATS => (read.kind, read.floats) = (6, self.elements(kind)?),
            ORT_OP_ATTR_INTS => (read.kind, read.ints) = (7, self.elements(kind)?),
            ORT_OP_ATTR_STRINGS => {
                // Each ends in a zero.
                let joined = self.elements::<u8>(kind)?;
                let texts =
                    joined.split_inclusive(|&byte| byte == 0).map(|own| own[..own.len() - 1].to_vec().into());
                (read.kind, read.texts) = (8, texts.collect());
            }
            ORT_OP_ATTR_UNDEFINED => {
                return Err(Error::unsupported(
                    format!("the attribute `{}` has no known type", read.name),
                    "leave it out",
                ));
            }
        }
        Ok(read)
    }

    /// `T` is the number that `kind` is made of.
    fn elements<T: Copy + Default>(self, kind: OrtOpAttrType) -> Result<Vec<T>> {
        let (Self { api, pointer, .. }, mut size) = (self, 0);
        // SAFETY: the attribute is alive, and no more bytes are written than there is room for.
        unsafe {
            // Given no room, it fails and tells the size.
            let _ = api.checked((api.0.ReadOpAttr)(pointer, kind, null_mut(), 0, &mut size));
            let mut elements = vec![T::default(); size / size_of::<T>()];
            api.checked((api.0.ReadOpAttr)(
                pointer,
                kind,
                elements.as_mut_ptr().cast(),
                size_of_val(&elements[..]),
                &mut size,
            ))?;
            Ok(elements)
        }
    }

    fn tensor(self) -> Result<proto::Tensor> {
        // SAFETY: the attribute is alive, and the tensor is ours until it is released.
        unsafe {
            let tensor = get!(self.api, OpAttr_GetTensorAttributeAsOrtValue(self.pointer))?;
            let read = Tensor::new(self.api, tensor).read(String::new());
            (self.api.0.ReleaseValue)(tensor);
            read
        }
    }
}
