//! Ops that pick parts of a tensor.

use anekit_base::{Error, Result};

use crate::call::mistake;
use crate::{Call, Shape, Window};

/// An operand with one entry for each axis of `x`; `default` throughout if it is absent.
fn per_axis(call: Call<'_>, name: &str, default: isize) -> Result<Vec<isize>> {
    let rank = call.ty("x").rank();
    match call.ints(name) {
        _ if call.attribute(name).is_none() => Ok(vec![default; rank]),
        ints if ints.len() == rank => Ok(ints),
        ints => Err(mistake(format!("`{name}` is {ints:?}, but `x` has {rank} axes"))),
    }
}

pub fn by_size(call: Call<'_>) -> Result<Vec<Window>> {
    let (shape, begin, size) = (call.shape("x"), per_axis(call, "begin", 0)?, per_axis(call, "size", 0)?);
    let mut window = Window::whole(shape);
    for (axis, &extent) in shape.iter().enumerate() {
        let extent = extent as isize;
        let first = if begin[axis] < 0 { begin[axis] + extent } else { begin[axis] };
        let count = if size[axis] == -1 { extent - first } else { size[axis] };
        if first < 0 || count < 1 || first + count > extent {
            return Err(mistake(format!("a slice of {size:?} from {begin:?} does not lie within {shape:?}")));
        }
        window = window.narrowed(axis, first as usize, count as usize);
    }
    Ok(vec![window])
}

pub fn by_index(call: Call<'_>) -> Result<Vec<Window>> {
    let shape = call.shape("x");
    let (begin, end, stride) =
        (per_axis(call, "begin", 0)?, per_axis(call, "end", 0)?, per_axis(call, "stride", 1)?);
    let (from_start, to_end) = (per_axis(call, "begin_mask", 0)?, per_axis(call, "end_mask", 0)?);
    let squeezed = per_axis(call, "squeeze_mask", 0)?;
    let mut window = Window::whole(shape);
    for (axis, &extent) in shape.iter().enumerate() {
        let (extent, step) = (extent as isize, if squeezed[axis] != 0 { 1 } else { stride[axis] });
        let (start, stop) = if step > 0 { (0, extent) } else { (extent - 1, -1) };
        let wrap = |index: isize| if index < 0 { index + extent } else { index };
        let limit = |index: isize| wrap(index).clamp(start.min(stop), start.max(stop));
        let first = if from_start[axis] != 0 { start } else { limit(begin[axis]) };
        let last = if to_end[axis] != 0 { stop } else { limit(end[axis]) };
        let count = match step {
            _ if squeezed[axis] != 0 => {
                isize::from(from_start[axis] != 0 || (0..extent).contains(&wrap(begin[axis])))
            }
            0 => 0,
            _ => (last - first + step - step.signum()) / step,
        };
        if count < 1 {
            return Err(mistake(format!("the slice takes nothing from axis {axis} of {shape:?}")));
        }
        window = window.narrowed(axis, first as usize, count as usize);
        window.step[axis] = step;
    }
    window.shape =
        window.size.iter().zip(squeezed).filter(|(_, gone)| *gone == 0).map(|(&size, _)| size).collect();
    Ok(vec![window])
}

pub fn reverse(call: Call<'_>) -> Result<Vec<Window>> {
    let mut window = Window::whole(call.shape("x"));
    for axis in call.axes()? {
        (window.begin[axis], window.step[axis]) = (window.size[axis] - 1, -1);
    }
    Ok(vec![window])
}

pub fn crop(call: Call<'_>) -> Result<Vec<Window>> {
    let shape = call.shape("x");
    let mut window = Window::whole(shape);
    for (name, from_back) in [("crop_height", 2), ("crop_width", 1)] {
        window = match (shape.len().checked_sub(from_back), call.sizes(name, 0)?.as_slice()) {
            (Some(axis), &[front, back]) if front + back < shape[axis] => {
                window.narrowed(axis, front, shape[axis] - front - back)
            }
            (_, sizes) => {
                return Err(mistake(format!("`{name}` is {sizes:?}, which does not fit {shape:?}")));
            }
        };
    }
    Ok(vec![window])
}

pub fn split(call: Call<'_>) -> Result<Vec<Window>> {
    const MOST_PARTS: usize = 1 << 16;
    let shape = call.shape("x");
    let axis = call.axis(shape.len())?;
    let sizes = match (call.sizes("split_sizes", 1)?, call.sizes("num_splits", 1)?.as_slice()) {
        (sizes, &[parts]) if sizes.is_empty() && parts <= MOST_PARTS => {
            Shape::from_elem(shape[axis] / parts, parts)
        }
        (sizes, _) => sizes,
    };
    if sizes.iter().sum::<usize>() != shape[axis] {
        return Err(mistake(format!("the parts do not add up to the extent {} of axis {axis}", shape[axis])));
    }
    let mut end = 0;
    let next = |size: usize| {
        end += size;
        Window::whole(shape).narrowed(axis, end - size, size)
    };
    Ok(sizes.into_iter().map(next).collect())
}

/// The position that a `gather` index names; negative ones count from the end.
pub fn gathered_position(index: f64, extent: usize) -> Result<usize> {
    let position = if index < 0.0 { index + extent as f64 } else { index };
    if (0.0..extent as f64).contains(&position) {
        return Ok(position as usize);
    }
    Err(Error::invalid(
        format!("the index {index} is outside an axis of {extent}"),
        "check the model's inputs",
    ))
}
