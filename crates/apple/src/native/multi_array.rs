//! Copies values into and out of an `MLMultiArray`, whose rows may be padded. All of it runs on workers.

use half::f16;
use objc2::runtime::AnyObject;

use super::core_ml::attempt;
use super::failed;
use super::foundation::{array, number, sizes};
use super::message::Id;
use crate::tables::core_ml::send;
use crate::{Array, Failure, FailureKind};

#[derive(Clone, Copy, PartialEq)]
enum Element {
    F16,
    F32,
    F64,
    I8,
    I32,
}

impl Element {
    /// From an `MLMultiArrayDataType`.
    fn of(code: i64) -> Result<Element, Failure> {
        Ok(match code {
            0x10010 => Element::F16,
            0x10020 => Element::F32,
            0x10040 => Element::F64,
            0x20008 => Element::I8,
            0x20020 => Element::I32,
            _ => return Err(failed(format!("an array has the unknown element type {code:#x}"))),
        })
    }

    fn holds(self, value: f32) -> bool {
        match self {
            Element::F16 => f16::from_f32(value).is_finite() || !value.is_finite(),
            Element::F32 | Element::F64 => true,
            Element::I8 => f32::from(value as i8) == value,
            // Beyond this, an f32 may already have rounded the integer.
            Element::I32 => value.fract() == 0.0 && value.abs() < 16_777_216.0,
        }
    }
}

/// Where an array's elements are. It must not outlive the array.
struct View {
    address: *mut std::ffi::c_void,
    element: Element,
    shape: Vec<usize>,
    /// In elements.
    strides: Vec<usize>,
}

impl View {
    fn of(array: &AnyObject) -> Result<View, Failure> {
        let (address, element) = (send::data(array)?, Element::of(send::data_type(array)?)?);
        match (sizes(&*send::shape(array)?), sizes(&*send::strides(array)?)) {
            (Some(shape), Some(strides))
                if shape.len() == strides.len() && (!address.is_null() || shape.contains(&0)) =>
            {
                Ok(View { address, element, shape, strides })
            }
            _ => Err(failed("an array of Core ML has no memory, or strides that do not match its shape")),
        }
    }

    fn offsets(&self) -> impl Iterator<Item = usize> {
        (0..self.shape.iter().product()).map(|index: usize| {
            let axes = self.shape.iter().zip(&self.strides).rev();
            axes.fold((index, 0), |(rest, offset), (extent, stride)| {
                (rest / extent, offset + rest % extent * stride)
            })
            .1
        })
    }
}

/// An array of the constraint's element type: `given`, or else zeros in the constraint's shape.
pub fn make(constraint: &AnyObject, given: Option<&Array>) -> Result<Id, Failure> {
    let code = send::data_type(constraint)?;
    let shape = match given {
        Some(Array { name, shape, values }) => {
            let refused = |why| Err(Failure::new(FailureKind::Refused, format!("the input `{name}` {why}")));
            if shape.iter().try_fold(1, |count: usize, &extent| count.checked_mul(extent))
                != Some(values.len())
            {
                return refused(format!("has {} values for the shape {shape:?}", values.len()));
            }
            let element = Element::of(code)?;
            if let Some(value) = values.iter().find(|&&value| !element.holds(value)) {
                return refused(format!("holds {value}, which cannot be passed in the model's element type"));
            }
            array(&shape.iter().copied().map(number).collect::<Vec<_>>())
        }
        None => send::shape(constraint)?,
    };
    let blank = send::allocate_array()?;
    // SAFETY: only the method writes the error.
    let array =
        unsafe { attempt("making an array", |error| send::init_array(&blank, Some(&shape), code, error)) }?;
    let view = View::of(&array)?;
    let values = given.iter().flat_map(|given| given.values.iter().copied()).chain(std::iter::repeat(0.0));
    for (offset, value) in view.offsets().zip(values) {
        // SAFETY: the array is alive and ours alone, and its strides put an element of this type there.
        unsafe {
            match view.element {
                Element::F16 => view.address.cast::<f16>().add(offset).write(f16::from_f32(value)),
                Element::F32 => view.address.cast::<f32>().add(offset).write(value),
                Element::F64 => view.address.cast::<f64>().add(offset).write(value.into()),
                Element::I8 => view.address.cast::<i8>().add(offset).write(value as i8),
                Element::I32 => view.address.cast::<i32>().add(offset).write(value as i32),
            }
        }
    }
    Ok(array)
}

pub fn read(name: String, array: &AnyObject) -> Result<Array, Failure> {
    let view = View::of(array)?;
    // SAFETY: the array is alive, and its strides put an element of this type there.
    let value = |offset| unsafe {
        match view.element {
            Element::F16 => view.address.cast::<f16>().add(offset).read().to_f32(),
            Element::F32 => view.address.cast::<f32>().add(offset).read(),
            Element::F64 => view.address.cast::<f64>().add(offset).read() as f32,
            Element::I8 => view.address.cast::<i8>().add(offset).read().into(),
            Element::I32 => view.address.cast::<i32>().add(offset).read() as f32,
        }
    };
    let values = view.offsets().map(value).collect();
    Ok(Array { name, shape: view.shape, values })
}
