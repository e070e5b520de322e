//! The two forms in which weights stay compressed from the file to the multiplier.

use anekit_base::Result;

use crate::ops::lut_indices;
use crate::{Builder, Call, Constant, DType, Op, Operand, Tensor, Value};

/// What turns a constant's stored codes into its values.
#[derive(Clone, Debug, PartialEq)]
pub enum Codec {
    /// int8 codes, times a scale for each position of the first axis.
    Scales(Tensor),
    /// uint4 codes, which index 16 values.
    Table(Tensor),
}

impl Codec {
    pub fn numbers(&self) -> &Tensor {
        let (Self::Scales(numbers) | Self::Table(numbers)) = self;
        numbers
    }

    /// Replaces codes, which start at element `start` of `count`, with their values.
    pub(crate) fn decode(&self, mut start: usize, count: usize, mut codes: &mut [f32]) {
        match self {
            Self::Table(table) => {
                let table = table.to_f32();
                codes.iter_mut().for_each(|code| *code = table[*code as usize]);
            }
            Self::Scales(scales) => {
                let width = count / scales.ty().count();
                while !codes.is_empty() {
                    let (row, later) = codes.split_at_mut((width - start % width).min(codes.len()));
                    let scale = scales.get(start / width) as f32;
                    row.iter_mut().for_each(|code| *code *= scale);
                    (start, codes) = (start + row.len(), later);
                }
            }
        }
    }
}

impl Call<'_> {
    /// The op's result, still compressed, if it describes weights in a form that has a [`Codec`].
    pub fn compressed(self) -> Option<Constant> {
        let (codes, codec) = match self.op {
            Op::ConstexprAffineDequantize => {
                let (codes, scale) = (self.data("quantized_data"), self.data("scale"));
                let (rows, is_shared) = (*codes.shape().first()?, scale.ty().count() == 1);
                let fits = codes.dtype() == DType::Int8
                    && self.data("zero_point").values().all(|zero| zero == 0.0)
                    && (is_shared || self.axis(codes.ty().rank()).ok()? == 0);
                let scales = match is_shared {
                    true => Tensor::from_values(scale.ty().with_shape(&[rows]), vec![scale.get(0); rows]),
                    false => scale.clone(),
                };
                fits.then(|| (codes.clone(), Codec::Scales(scales)))?
            }
            Op::ConstexprLutToDense => {
                let (codes, table) = (lut_indices(self).ok()?, self.data("lut").reshaped(&[16]).ok()?);
                (codes.dtype() == DType::Uint4).then_some((codes, Codec::Table(table)))?
            }
            _ => return None,
        };
        let is_usable = codec.numbers().dtype().is_float() && codec.numbers().values().all(f64::is_finite);
        is_usable.then(|| Constant::compressed(codes, codec))
    }
}

impl Builder {
    /// Adds a constant, as the `constexpr_` op that gives it if it is compressed. Its factor goes into
    /// the scales or the table.
    pub fn add_weights(&mut self, constant: Constant) -> Result<Value> {
        let Some(codec) = constant.codec() else { return Ok(self.add_constant(constant)) };
        let numbers = Constant::from(codec.numbers().clone()).scaled(constant.factor());
        let (codes, numbers) =
            (constant.stored().clone(), numbers.with_dtype(constant.ty().dtype).to_tensor());
        if matches!(codec, Codec::Scales(_)) {
            return self.constexpr_affine_dequantize(codes, Tensor::scalar(DType::Int8, 0.0), numbers, 0);
        }
        let table = numbers.reshaped(&[&vec![1; codes.ty().rank()][..], &[16, 1]].concat())?;
        let operands =
            vec![Operand::Attribute(codes), Operand::Attribute(table), Operand::Absent, Operand::Absent];
        Ok(self.apply(Op::ConstexprLutToDense, operands)?[0])
    }
}
