//! Dense f64 arrays, on which the ops' scalar references are defined.

use crate::{DType, Shape, Tensor, Type};

#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub shape: Shape,
    pub data: Vec<f64>,
}

/// Row-major strides, in elements.
pub fn contiguous_strides(shape: &[usize]) -> Shape {
    let mut strides: Shape = shape.iter().map(|_| 1).collect();
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis];
    }
    strides
}

impl Array {
    /// Calls `element` with each index, in row-major order.
    pub fn from_fn(shape: &[usize], mut element: impl FnMut(&[usize]) -> f64) -> Self {
        let mut index: Shape = shape.iter().map(|_| 0).collect();
        let data = (0..shape.iter().product())
            .map(|_| {
                let value = element(&index);
                for axis in (0..shape.len()).rev() {
                    index[axis] += 1;
                    if index[axis] < shape[axis] {
                        break;
                    }
                    index[axis] = 0;
                }
                value
            })
            .collect();
        Self { shape: shape.into(), data }
    }

    /// The element at `index`, broadcasting as numpy does: extra leading positions are ignored,
    /// and so are positions on axes of extent 1.
    pub fn at(&self, index: &[usize]) -> f64 {
        let index = &index[index.len() - self.shape.len()..];
        let step = |offset, (&extent, &position)| offset * extent + if extent == 1 { 0 } else { position };
        self.data[self.shape.iter().zip(index).fold(0, step)]
    }

    pub fn map(&self, function: impl Fn(f64) -> f64) -> Self {
        Self { shape: self.shape.clone(), data: self.data.iter().copied().map(function).collect() }
    }

    /// Combines with an array that broadcasts to this one's shape.
    pub fn zip(&self, other: &Self, function: impl Fn(f64, f64) -> f64) -> Self {
        Self::from_fn(&self.shape, |index| function(self.at(index), other.at(index)))
    }

    /// Folds `axes` away, keeping each with extent 1.
    pub fn reduce(&self, axes: &[usize], fold: impl Fn(&[f64]) -> f64) -> Self {
        let shape_of = |reduced: bool| -> Shape {
            let extent = |(axis, &extent)| if axes.contains(&axis) == reduced { extent } else { 1 };
            self.shape.iter().enumerate().map(extent).collect()
        };
        let folded = shape_of(true);
        Self::from_fn(&shape_of(false), |kept| {
            let member =
                |index: &[usize]| self.at(&kept.iter().zip(index).map(|(a, b)| a + b).collect::<Shape>());
            fold(&Self::from_fn(&folded, member).data)
        })
    }

    pub fn to_tensor(&self, dtype: DType) -> Tensor {
        Tensor::from_values(Type::new(dtype, &self.shape), self.data.iter().copied())
    }
}

impl From<&Tensor> for Array {
    fn from(tensor: &Tensor) -> Self {
        Self { shape: tensor.shape().into(), data: tensor.values().collect() }
    }
}
