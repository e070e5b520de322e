//! Compressed weights. They can be large, so they are expanded row by row, straight into their own type.

use anekit_base::Result;
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::call::{mistake, resolve_axis};
use crate::{Call, DType, Op, Semantics, Shape, Tensor, Type};

/// Makes a tensor from its rows, which `fill` is given in order with their number.
fn from_rows(ty: &Type, mut fill: impl FnMut(usize, &mut [f32])) -> Result<Tensor> {
    let (mut row, mut halves) = (vec![0.0; ty.width()], vec![f16::ZERO; ty.width()]);
    let stored = if ty.dtype == DType::Fp16 { ty.clone() } else { ty.with_dtype(DType::Fp32) };
    let mut bytes = Vec::with_capacity(stored.byte_len());
    for number in 0..ty.count() / ty.width() {
        fill(number, &mut row);
        if ty.dtype == DType::Fp16 {
            halves.convert_from_f32_slice(&row);
            bytes.extend_from_slice(bytemuck::cast_slice(&halves));
        } else {
            bytes.extend_from_slice(bytemuck::cast_slice(&row));
        }
    }
    Ok(Tensor::new(stored, bytes.into())?.cast(ty.dtype))
}

/// A tensor cut into equal blocks, with `counts` of them along each axis.
struct Blocks {
    shape: Shape,
    counts: Shape,
}

impl Blocks {
    fn of(name: &str, shape: &[usize], counts: &[usize]) -> Result<Self> {
        if counts.len() != shape.len() || shape.iter().zip(counts).any(|(extent, count)| extent % count != 0)
        {
            return Err(mistake(format!("`{name}` has {counts:?} blocks, which do not divide {shape:?}")));
        }
        // Trailing axes that lie within one block are merged, so that rows are long.
        let kept = counts.iter().rposition(|&count| count > 1).map_or(0, |axis| axis + 1);
        let (mut merged, mut counts) = (Shape::from(&shape[..kept]), Shape::from(&counts[..kept]));
        merged.push(shape[kept..].iter().product());
        counts.push(1);
        Ok(Self { shape: merged, counts })
    }

    /// Calls `visit` with the number of a block and the part of `values` in it. They start at `start`.
    fn visit(&self, mut start: usize, mut values: &mut [f32], mut visit: impl FnMut(usize, &mut [f32])) {
        let last = self.shape.len() - 1;
        let run =
            self.shape[last] * last.checked_sub(1).map_or(1, |axis| self.shape[axis] / self.counts[axis]);
        while !values.is_empty() {
            let (mut rest, mut block, mut stride) = (start, 0, 1);
            for (&extent, &count) in self.shape.iter().zip(&self.counts).rev() {
                block += rest % extent / (extent / count) * stride;
                (rest, stride) = (rest / extent, stride * count);
            }
            let (own, later) = values.split_at_mut((run - start % run).min(values.len()));
            visit(block, own);
            (start, values) = (start + own.len(), later);
        }
    }
}

/// `(data - offset) * scale`, with one offset and one scale for each block.
struct Affine<'g> {
    ty: Type,
    scale: (&'g Tensor, Blocks),
    offset: Option<(&'g Tensor, Blocks)>,
}

impl<'g> Affine<'g> {
    fn of(call: Call<'g>, shape: &[usize]) -> Result<Self> {
        let by_axis = call.op == Op::ConstexprAffineDequantize;
        let blocks = |name: &str| {
            let tensor = call.data(name);
            let mut counts = Shape::from_elem(1, shape.len());
            if tensor.ty().count() > 1 && by_axis {
                let axis = call.axis(shape.len())?;
                counts[axis] = shape[axis];
                if tensor.shape() != [shape[axis]] {
                    return Err(mistake(format!(
                        "`{name}` is {}, but axis {axis} has {}",
                        tensor.ty(),
                        shape[axis]
                    )));
                }
            } else if tensor.ty().count() > 1 {
                counts = tensor.shape().into();
            }
            Ok((tensor, Blocks::of(name, shape, &counts)?))
        };
        let (offset, dtype) = (if by_axis { "zero_point" } else { "offset" }, call.data("scale").dtype());
        if !dtype.is_float() {
            return Err(mistake(format!("`scale` is {dtype}, but must hold floats")));
        }
        let offset = call.attribute(offset).map(|_| blocks(offset)).transpose()?;
        Ok(Self { ty: Type::new(dtype, shape), scale: blocks("scale")?, offset })
    }

    fn expand(&self, data: &Tensor) -> Result<Tensor> {
        let scales = self.scale.0.to_f32();
        let offsets = self.offset.as_ref().map(|(offsets, blocks)| (offsets.to_f32(), blocks));
        let rows = from_rows(&long_rows(&self.ty), |number, row| {
            let start = number * row.len();
            data.read_f32(start, row);
            if let Some((offsets, blocks)) = &offsets {
                blocks
                    .visit(start, row, |block, run| run.iter_mut().for_each(|code| *code -= offsets[block]));
            }
            self.scale
                .1
                .visit(start, row, |block, run| run.iter_mut().for_each(|code| *code *= scales[block]));
        });
        rows?.reshaped(&self.ty.shape)
    }
}

/// The type as a matrix with a row for each position of the first axis.
fn long_rows(ty: &Type) -> Type {
    let rows = if ty.rank() > 1 { ty.shape[0] } else { 1 };
    ty.with_shape(&[rows, ty.count() / rows])
}

/// The op's first operand.
fn first(call: Call<'_>) -> &Tensor {
    call.data(call.op.schema().slots[0].name)
}

pub const AFFINE: Semantics = Semantics::Compressed {
    infer: |call| Ok(vec![Affine::of(call, first(call).shape())?.ty]),
    expand: |call| Ok(vec![Affine::of(call, first(call).shape())?.expand(first(call))?]),
};

/// Reads the bytes of an iOS 16 operand as the narrow elements that they hold.
fn unpacked(call: Call<'_>, name: &str, dtype: DType) -> Result<Tensor> {
    let (packed, ty) = (call.data(name), Type::new(dtype, &call.sizes("shape", 1)?));
    ty.validate()?;
    if packed.dtype() != DType::Uint8 || packed.ty().count() != ty.byte_len() {
        return Err(mistake(format!("`{name}` is {}, which is not the bytes of {ty}", packed.ty())));
    }
    Tensor::new(ty, packed.bytes().clone())
}

/// Tables of vectors, one table for each block of the indices.
struct Palette<'g> {
    lut: &'g Tensor,
    blocks: Blocks,
    entries: usize,
    /// The length of each entry, and the axis along which it is laid out.
    vector: usize,
    axis: usize,
    ty: Type,
}

impl<'g> Palette<'g> {
    fn of(call: Call<'g>, indices: &Type) -> Result<Self> {
        let (lut, rank) = (call.data("lut"), indices.rank());
        let (counts, entries, vector) = match *lut.shape() {
            [entries] => (Shape::from_elem(1, rank), entries, 1),
            [ref counts @ .., entries, vector] => (counts.into(), entries, vector),
            [] => (Shape::new(), 0, 1),
        };
        if !indices.dtype.is_integer() || indices.dtype.range() != (0.0, entries as f64 - 1.0) || rank == 0 {
            return Err(mistake(format!("`lut` is {}, which does not fit indices of {indices}", lut.ty())));
        }
        let axis = match call.attribute("vector_axis") {
            Some(_) => resolve_axis(call.int("vector_axis"), rank)?,
            None if vector == 1 => 0,
            None => return Err(mistake("`lut` holds vectors, but `vector_axis` is missing")),
        };
        let mut ty = indices.with_dtype(lut.dtype());
        ty.shape[axis] *= vector;
        Ok(Self { lut, blocks: Blocks::of("lut", &indices.shape, &counts)?, entries, vector, axis, ty })
    }

    fn expand(&self, indices: &Tensor) -> Result<Tensor> {
        let (lut, vector) = (self.lut.to_f32(), self.vector);
        let look_up = |start: usize, part: usize, out: &mut [f32]| {
            indices.read_f32(start, out);
            self.blocks.visit(start, out, |block, run| {
                let table = &lut[block * self.entries * vector + part..];
                run.iter_mut().for_each(|code| *code = table[*code as usize * vector]);
            });
        };
        let inner: usize = self.ty.shape[self.axis + 1..].iter().product();
        let rows = if vector == 1 {
            long_rows(&self.ty)
        } else {
            self.ty.with_shape(&[self.ty.count() / inner, inner])
        };
        from_rows(&rows, |number, row| look_up(number / vector * row.len(), number % vector, row))?
            .reshaped(&self.ty.shape)
    }
}

pub fn lut_indices(call: Call<'_>) -> Result<Tensor> {
    if call.attribute("shape").is_none() {
        return Ok(call.data("indices").clone());
    }
    let entries = call.data("lut").ty().count();
    let dtype = DType::from_name(&format!("uint{}", entries.ilog2()));
    unpacked(call, "indices", dtype.ok_or_else(|| mistake(format!("a `lut` cannot have {entries} entries")))?)
}

pub const LUT_TO_DENSE: Semantics = Semantics::Compressed {
    infer: |call| Ok(vec![Palette::of(call, lut_indices(call)?.ty())?.ty]),
    expand: |call| {
        let indices = lut_indices(call)?;
        Ok(vec![Palette::of(call, indices.ty())?.expand(&indices)?])
    },
};

/// Checks that `mask` has a set bit for each of `values`, and gives the type of the two as one tensor.
fn dense_type(mask: &Tensor, values: &Tensor) -> Result<Type> {
    if mask.dtype() != DType::Uint1 {
        return Err(mistake(format!("the mask is {}, but must hold uint1", mask.ty())));
    }
    let whole = mask.ty().count() / 8;
    let set = mask.bytes()[..whole].iter().map(|byte| byte.count_ones() as usize).sum::<usize>()
        + (whole * 8..mask.ty().count()).filter(|&at| mask.get(at) != 0.0).count();
    if set != values.ty().count() {
        return Err(mistake(format!("the mask marks {set} elements, but there are {}", values.ty().count())));
    }
    Ok(mask.ty().with_dtype(values.dtype()))
}

fn densified(mask: &Tensor, values: &Tensor) -> Result<Tensor> {
    let ty = dense_type(mask, values)?;
    let mut values = values.to_f32().into_iter();
    let rows = from_rows(&long_rows(&ty), |number, row| {
        mask.read_f32(number * row.len(), row);
        row.iter_mut().filter(|bit| **bit != 0.0).zip(&mut values).for_each(|(out, value)| *out = value);
    });
    rows?.reshaped(&ty.shape)
}

fn sparse_mask(call: Call<'_>) -> Result<Tensor> {
    call.attribute("shape").map_or(Ok(call.data("mask").clone()), |_| unpacked(call, "mask", DType::Uint1))
}

pub const SPARSE_TO_DENSE: Semantics = Semantics::Compressed {
    infer: |call| Ok(vec![dense_type(&sparse_mask(call)?, first(call))?]),
    expand: |call| Ok(vec![densified(&sparse_mask(call)?, first(call))?]),
};

/// The mask and the values that it marks, which are the first two operands.
fn sparse_operands(call: Call<'_>) -> (&Tensor, &Tensor) {
    (first(call), call.data(call.op.schema().slots[1].name))
}

/// A lookup or an affine map of the marked elements alone. It gives the mask, and their new values.
pub const SPARSE_TO_SPARSE: Semantics = Semantics::Compressed {
    infer: |call| {
        let (mask, values) = sparse_operands(call);
        let dense = dense_type(mask, values)?;
        let ty = match call.op {
            Op::ConstexprLutToSparse => Palette::of(call, &dense)?.ty,
            _ => Affine::of(call, &dense.shape)?.ty,
        };
        let count = values.ty().count() * (ty.count() / dense.count());
        Ok(vec![ty.with_dtype(DType::Uint1), ty.with_shape(&[count])])
    },
    expand: |call| {
        let (mask, values) = sparse_operands(call);
        let dense = densified(mask, values)?;
        let (all, marks) = if call.op == Op::ConstexprLutToSparse {
            let palette = Palette::of(call, dense.ty())?;
            let inner: usize = mask.shape()[palette.axis + 1..].iter().product();
            let marks = mask.to_f32().chunks(inner).flat_map(|run| run.repeat(palette.vector)).collect();
            (palette.expand(&dense)?, marks)
        } else {
            (Affine::of(call, dense.shape())?.expand(&dense)?, mask.to_f32())
        };
        let kept: Vec<f32> = all
            .to_f32()
            .into_iter()
            .zip(&marks)
            .filter(|(_, mark)| **mark != 0.0)
            .map(|(value, _)| value)
            .collect();
        Ok(vec![
            Tensor::from_f32(all.shape(), &marks).cast(DType::Uint1),
            Tensor::from_f32(&[kept.len()], &kept).cast(all.dtype()),
        ])
    },
};

pub const CAST: Semantics = Semantics::Compressed {
    infer: |call| {
        call.choice("output_dtype", &["fp32"]).map(|_| vec![first(call).ty().with_dtype(DType::Fp32)])
    },
    expand: |call| Ok(vec![Tensor::from_f32(first(call).shape(), &first(call).to_f32())]),
};
