//! Padding and resizing, one axis at a time.

use anekit_base::{Error, Result};

use crate::call::mistake;
use crate::{Builder, DType, Op, Parts, Shape, Tensor, Type, Value};

/// Keeps the tables of positions small, and exact in fp32.
const LONGEST_AXIS: usize = 1 << 24;

const SAMPLING_MODES: [&str; 5] =
    ["DEFAULT", "STRICT_ALIGN_CORNERS", "ALIGN_CORNERS", "OFFSET_CORNERS", "UNALIGN_CORNERS"];

/// `count` positions of an axis, of which the `i`th is `source(i)`.
fn picked(
    b: &mut Builder,
    x: Value,
    axis: usize,
    count: usize,
    source: impl Fn(f64) -> f64,
) -> Result<Value> {
    if !(1..=LONGEST_AXIS).contains(&count) {
        return Err(mistake(format!("axis {axis} would get {count} positions, not 1 to {LONGEST_AXIS}")));
    }
    let last = (b.shape(x)[axis] - 1) as f64;
    let positions = (0..count).map(|at| source(at as f64).clamp(0.0, last));
    let positions = b.add_constant(Tensor::from_values(Type::new(DType::Int32, &[count]), positions));
    b.gather(x, positions, axis as isize, 0, false)
}

pub fn pad(b: &mut Builder, parts: Parts<'_>) -> Result<Value> {
    let (call, mut x) = (parts.call, parts.value("x"));
    let (pads, rank) = (call.sizes("pad", 0)?, b.ty(x).rank());
    let mode = call.choice("mode", &["constant", "reflect", "replicate"])?;
    if pads.len() % 2 != 0 || pads.len() > 2 * rank {
        return Err(mistake(format!("`pad` is {pads:?}, but must have two entries for up to {rank} axes")));
    }
    for (axis, &[before, after]) in (rank - pads.len() / 2..).zip(pads.as_chunks().0) {
        let mut shape = Shape::from(b.shape(x));
        let extent = shape[axis];
        if mode == 1 && before.max(after) >= extent {
            return Err(mistake(format!("an axis of {extent} cannot be reflected by {}", before.max(after))));
        }
        let mut border = |count: usize, first: f64, edge: f64| match mode {
            _ if count == 0 => Ok(None),
            0 => {
                shape[axis] = count;
                let value = b.scalar_like(x, call.real("constant_val"));
                b.fill(&shape, Some(value)).map(Some)
            }
            1 => picked(b, x, axis, count, |at| first - at).map(Some),
            _ => picked(b, x, axis, count, |_| edge).map(Some),
        };
        let last = (extent - 1) as f64;
        let pieces = [border(before, before as f64, 0.0)?, Some(x), border(after, last - 1.0, last)?];
        x = b.joined(&pieces.into_iter().flatten().collect::<Vec<_>>(), axis as isize)?;
    }
    Ok(x)
}

#[derive(Clone, Copy)]
enum Sampling {
    /// The position that holds this point of the new element: 0 is its start, 0.5 its centre.
    Nearest(f64),
    /// Between two positions, on the grid named in `SAMPLING_MODES`.
    Linear(usize),
}

/// Gives the last axes the extents `sizes`.
fn resample(b: &mut Builder, mut x: Value, sizes: &[usize], sampling: Sampling) -> Result<Value> {
    let shape = Shape::from(b.shape(x));
    let first = shape.len().checked_sub(sizes.len());
    let first = first.ok_or_else(|| mistake(format!("`x` has fewer than {} axes", sizes.len())))?;
    for (axis, &size) in (first..shape.len()).zip(sizes).rev() {
        let (from, to) = (shape[axis] as f64, size as f64);
        x = match sampling {
            Sampling::Nearest(point) => picked(b, x, axis, size, |at| (at + point) * from / to)?,
            Sampling::Linear(grid) => {
                let point = |at: f64| {
                    let point = match grid {
                        0 => at * from / to,
                        2 if size == 1 => (from - 1.0) / 2.0,
                        1 | 2 => at * (from - 1.0) / (to - 1.0).max(1.0),
                        3 => (at + 0.5) * (from - 1.0).max(1.0) / to,
                        _ => (at + 0.5) * from / to - 0.5,
                    };
                    point.clamp(0.0, from - 1.0)
                };
                let low = picked(b, x, axis, size, point)?;
                let high = picked(b, x, axis, size, |at| point(at).ceil())?;
                let mut ty = b.ty(x).with_shape(&Shape::from_elem(1, shape.len()));
                ty.shape[axis] = size;
                let shares = (0..size).map(|at| point(at as f64).fract());
                let shares = b.add_constant(Tensor::from_values(ty, shares));
                let step = b.sub(high, low).and_then(|rise| b.mul(rise, shares))?;
                b.add(low, step)?
            }
        };
    }
    Ok(x)
}

/// Every op of the resize and upsample family.
pub fn resize(b: &mut Builder, parts: Parts<'_>) -> Result<Value> {
    let (call, x) = (parts.call, parts.call.ty("x"));
    let from_back = |back: usize| x.rank().checked_sub(back).map_or(1, |axis| x.shape[axis]);
    let scaled = || {
        let size = |(name, back)| (call.real(name) as f32 * from_back(back) as f32) as usize;
        [("scale_factor_height", 2), ("scale_factor_width", 1)].map(size).to_vec()
    };
    let targets = || -> Result<Vec<usize>> {
        Ok(vec![call.sizes("target_size_height", 1)?[0], call.sizes("target_size_width", 1)?[0]])
    };
    let linear = || call.choice("sampling_mode", &SAMPLING_MODES).map(Sampling::Linear);
    let (sizes, sampling) = match call.op {
        Op::UpsampleNearestNeighbor => (scaled(), Sampling::Nearest(0.0)),
        Op::ResizeNearestNeighbor => (targets()?, Sampling::Nearest(0.5)),
        Op::ResizeBilinear => (targets()?, linear()?),
        Op::UpsampleBilinear => {
            let aligned = call.flag("align_corners");
            let centred = call.attribute("half_pixel_centers").map(|_| call.flag("half_pixel_centers"));
            let grid = match (aligned, centred.unwrap_or(!aligned)) {
                (true, true) => return Err(mistake("`align_corners` and `half_pixel_centers` are both set")),
                (true, false) => 1,
                (false, true) => 4,
                (false, false) => 0,
            };
            (scaled(), Sampling::Linear(grid))
        }
        _ => {
            let (shape, count) = (call.sizes("shape", 0)?, call.sizes("resized_dims", 1)?[0]);
            if count > shape.len() {
                return Err(mistake(format!("`resized_dims` is {count}, but `shape` is {shape:?}")));
            }
            let asked = shape[shape.len() - count..].iter().zip((1..=count).rev().map(from_back));
            let sizes: Vec<usize> =
                asked.clone().map(|(&to, from)| if to == 0 { from } else { to }).collect();
            if call.choice("interpolation_mode", &["LINEAR", "NEAREST_NEIGHBOR"])? == 0 {
                (sizes, linear()?)
            } else if asked.into_iter().all(|(to, from)| to % from == 0) {
                call.choice("sampling_mode", &SAMPLING_MODES[..1])?;
                (sizes, Sampling::Nearest(0.0))
            } else {
                return Err(Error::unsupported(
                    "NEAREST_NEIGHBOR is implemented only for whole factors",
                    "use upsample_nearest_neighbor or resize_nearest_neighbor",
                ));
            }
        }
    };
    if matches!(sampling, Sampling::Linear(_)) && !x.dtype.is_float() {
        return Err(mistake(format!("`x` is {x}, but must hold floats")));
    }
    resample(b, parts.value("x"), &sizes, sampling)
}
