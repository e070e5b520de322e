//! What an op's declaration consists of, and the inference and reference that follow from it.

use anekit_base::{Result, limits};

use crate::call::mistake;
use crate::integers::Integers;
use crate::{Array, Builder, Call, DType, Parts, Shape, Tensor, Type, Value};

/// What an operand may be. All but the first two must be constants, and are held as attributes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Value,
    Values,
    Int,
    Ints,
    Flag,
    Flags,
    Real,
    Text,
    /// Any constant tensor.
    Data,
}

/// What happens when an operand is left out.
#[derive(Clone, Copy, Debug)]
pub enum Presence {
    Required,
    /// It stays absent.
    Optional,
    Int(i32),
    Flag(bool),
    Real(f32),
    Text(&'static str),
}

#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub name: &'static str,
    pub kind: Kind,
    pub presence: Presence,
}

#[derive(Clone, Copy, Debug)]
pub struct Schema {
    /// The name in MIL text.
    pub name: &'static str,
    pub doc: &'static str,
    pub slots: &'static [Slot],
    pub semantics: Semantics,
}

/// The positions `begin + step * i` for `i < size` on each axis, given the shape `shape`.
#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    pub begin: Shape,
    pub step: Vec<isize>,
    pub size: Shape,
    pub shape: Shape,
}

/// What an op computes. Executors and passes treat the ops of one variant alike.
#[derive(Clone, Copy, Debug)]
pub enum Semantics {
    /// Of each element of `x`, given the op's [`Call::parameters`].
    Unary(fn(f64, [f64; 2]) -> f64),
    /// Of `x` and `y`, broadcast.
    Binary(fn(f64, f64) -> f64),
    /// As `Binary`, giving booleans.
    Compare(fn(f64, f64) -> bool),
    /// Of the elements of `x` along `axes`.
    Reduce(fn(&[f64]) -> f64),
    /// The elements of `x` in a new shape.
    Reshape(fn(Call<'_>) -> Result<Shape>),
    /// Parts of `x`, one for each result.
    Windows(fn(Call<'_>) -> Result<Vec<Window>>),
    /// The reference takes the node's inputs in order, and the result's shape.
    General {
        infer: fn(Call<'_>) -> Result<Type>,
        reference: fn(Call<'_>, &[Array], &[usize]) -> Result<Array>,
    },
    /// As `General`, with several results.
    Several {
        infer: fn(Call<'_>) -> Result<Vec<Type>>,
        reference: fn(Call<'_>, &[Array]) -> Result<Vec<Array>>,
    },
    /// Defined by simpler ops: see [`Call::compose`].
    Composed(fn(&mut Builder, Parts<'_>) -> Result<Value>),
    /// Weights that follow from the op's attributes alone.
    Compressed { infer: fn(Call<'_>) -> Result<Vec<Type>>, expand: fn(Call<'_>) -> Result<Vec<Tensor>> },
}

impl Call<'_> {
    /// Checks the operands and gives the type of each result.
    pub fn infer(self) -> Result<Vec<Type>> {
        let ty = match self.op.schema().semantics {
            Semantics::Unary(_) => {
                self.parameters()?;
                self.numeric("x")?.clone()
            }
            Semantics::Binary(_) => self.numeric("x")?.with_shape(&self.broadcast_alike("x", "y")?),
            Semantics::Compare(_) => Type::new(DType::Bool, &self.broadcast_alike("x", "y")?),
            Semantics::Reduce(_) => self.reduced_type()?,
            Semantics::Reshape(shape) => {
                let (x, result) = (self.ty("x"), self.ty("x").with_shape(&shape(self)?));
                if x.count() != result.count() {
                    return Err(mistake(format!("the elements of {x} do not fill {:?}", result.shape)));
                }
                result
            }
            Semantics::Windows(windows) => {
                return Ok(windows(self)?.iter().map(|part| self.ty("x").with_shape(&part.shape)).collect());
            }
            Semantics::General { infer, .. } => infer(self)?,
            Semantics::Several { infer, .. } | Semantics::Compressed { infer, .. } => return infer(self),
            Semantics::Composed(_) => self.composed_type()?,
        };
        Ok(vec![ty])
    }

    pub(crate) fn reduced_type(self) -> Result<Type> {
        let (x, axes) = (self.numeric("x")?, self.axes()?);
        let kept = x.shape.iter().enumerate().filter_map(|(axis, &extent)| match axes.contains(&axis) {
            true => self.flag("keep_dims").then_some(1),
            false => Some(extent),
        });
        Ok(x.with_shape(&kept.collect::<Shape>()))
    }

    /// The results for constant `inputs`, each in its own type. Quick for compressed weights.
    pub fn folded(self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let types = self.infer()?;
        types.iter().try_for_each(|ty| self.check_growth(ty, inputs).map_err(|error| error.within(ty)))?;
        if let Semantics::Compressed { expand, .. } = self.op.schema().semantics {
            return expand(self);
        }
        if self.is_on_integers(&types[0]) {
            let results = self.on_integers(&inputs.iter().map(Integers::of).collect::<Vec<_>>())?;
            return Ok(results.iter().zip(types).map(|(result, ty)| result.to_tensor(ty.dtype)).collect());
        }
        let arrays = self.reference(&inputs.iter().map(Array::from).collect::<Vec<_>>())?;
        Ok(arrays.iter().zip(types).map(|(array, ty)| array.to_tensor(ty.dtype)).collect())
    }

    /// Refuses a result far larger than what it is made from, or than the memory that is left.
    fn check_growth(self, result: &Type, inputs: &[Tensor]) -> Result<()> {
        // Stored weights take at least a bit each.
        let attributes = self.op.schema().slots.iter().filter_map(|slot| self.attribute(slot.name));
        let given_bits: usize = inputs.iter().chain(attributes).map(|given| 8 * given.bytes().len()).sum();
        if result.count() > given_bits {
            limits::COMPUTED_CONSTANT.check(result.count())?;
        }
        let working = if self.op.is_constexpr() { 0 } else { size_of::<f64>() * result.count() };
        limits::check_memory(result.byte_len() + working)
    }

    /// The op's definition in f64, slow and plain. `inputs` follow [`crate::Node::inputs`].
    pub fn reference(self, inputs: &[Array]) -> Result<Vec<Array>> {
        let rounded = |(result, ty): (Array, Type)| {
            if ty.dtype.is_float() { result } else { result.map(|value| ty.dtype.round(value)) }
        };
        Ok(self.unrounded_reference(inputs)?.into_iter().zip(self.infer()?).map(rounded).collect())
    }

    pub(crate) fn unrounded_reference(self, inputs: &[Array]) -> Result<Vec<Array>> {
        let ty = self.infer()?.swap_remove(0);
        let pairwise = |function: &dyn Fn(f64, f64) -> f64| {
            Array::from_fn(&ty.shape, |index| function(inputs[0].at(index), inputs[1].at(index)))
        };
        let data = match self.op.schema().semantics {
            Semantics::Unary(function) => {
                let parameters = self.parameters()?;
                inputs[0].map(|x| function(x, parameters)).data
            }
            Semantics::Binary(function) => pairwise(&function).data,
            Semantics::Compare(test) => pairwise(&|x, y| f64::from(test(x, y))).data,
            Semantics::Reduce(fold) => inputs[0].reduce(&self.axes()?, fold).data,
            Semantics::Reshape(_) => inputs[0].data.clone(),
            Semantics::Windows(windows) => {
                return Ok(windows(self)?.iter().map(|window| window.read(&inputs[0])).collect());
            }
            Semantics::General { reference, .. } => reference(self, inputs, &ty.shape)?.data,
            Semantics::Several { reference, .. } => return reference(self, inputs),
            Semantics::Composed(_) => self.composed_reference(inputs)?.data,
            Semantics::Compressed { expand, .. } => {
                return Ok(expand(self)?.iter().map(Array::from).collect());
            }
        };
        Ok(vec![Array { shape: ty.shape, data }])
    }
}

impl Window {
    /// All of a tensor.
    pub fn whole(shape: &[usize]) -> Self {
        let begin = shape.iter().map(|_| 0).collect();
        Self { begin, step: vec![1; shape.len()], size: shape.into(), shape: shape.into() }
    }

    /// Keeps `size` adjacent positions of `axis`.
    pub fn narrowed(mut self, axis: usize, begin: usize, size: usize) -> Self {
        (self.begin[axis], self.size[axis], self.shape[axis]) = (begin, size, size);
        self
    }

    pub(crate) fn read(&self, x: &Array) -> Array {
        let position = |(axis, &at): (usize, &usize)| {
            self.begin[axis].wrapping_add_signed(self.step[axis] * at as isize)
        };
        let element = |index: &[usize]| x.at(&index.iter().enumerate().map(position).collect::<Shape>());
        Array { shape: self.shape.clone(), data: Array::from_fn(&self.size, element).data }
    }
}
