//! The graph that `jit` records into. Python knows a value by its number.

use anekit::graph::{Operand, Value};
use anekit::{Error, Result};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::arrays::{dtype_named, numpy_name, to_tensor};
use crate::errors::{attached, exception};

#[pyclass(module = "anekit._native")]
pub struct Graph {
    pub graph: anekit::graph::Graph,
    values: Vec<Value>,
}

/// What an [`Operand`] borrows from.
enum Given {
    Plain(Operand<'static>),
    Values(Vec<Value>),
    Ints(Vec<i32>),
    Flags(Vec<bool>),
    Text(String),
}

impl Given {
    fn borrowed(&self) -> Operand<'_> {
        match self {
            Self::Plain(operand) => *operand,
            Self::Values(values) => Operand::Values(values),
            Self::Ints(ints) => Operand::Ints(ints),
            Self::Flags(flags) => Operand::Flags(flags),
            Self::Text(text) => Operand::Text(text),
        }
    }
}

impl Graph {
    fn value(&self, id: usize) -> Result<Value> {
        let unknown = || Error::invalid(format!("there is no value {id}"), "use one that this graph gave");
        self.values.get(id).copied().ok_or_else(unknown)
    }

    fn all(&self, ids: &[usize]) -> Result<Vec<Value>> {
        ids.iter().map(|&id| self.value(id)).collect()
    }

    fn number(&mut self, value: Value) -> usize {
        self.values.push(value);
        self.values.len() - 1
    }

    /// To Python a bool is also an int, and an int will do for a float, so the order matters.
    fn given(&self, operand: &Bound<'_, PyAny>) -> Result<Given> {
        Ok(if let Ok((_, id)) = operand.extract::<(String, usize)>() {
            Given::Plain(Operand::Value(self.value(id)?))
        } else if let Ok((_, ids)) = operand.extract::<(String, Vec<usize>)>() {
            Given::Values(self.all(&ids)?)
        } else if let Ok(flag) = operand.extract() {
            Given::Plain(Operand::Flag(flag))
        } else if let Ok(int) = operand.extract() {
            Given::Plain(Operand::Int(int))
        } else if let Ok(text) = operand.extract() {
            Given::Text(text)
        } else if let Some(flags) = operand.extract::<Vec<bool>>().ok().filter(|flags| !flags.is_empty()) {
            Given::Flags(flags)
        } else if let Ok(ints) = operand.extract() {
            Given::Ints(ints)
        } else if let Ok(real) = operand.extract() {
            Given::Plain(Operand::Real(real))
        } else {
            let remedy = "give a value, a number, a string, or a list of bools or of 32-bit integers";
            return Err(Error::invalid(format!("{operand:?} cannot be an operand"), remedy));
        })
    }
}

#[pymethods]
impl Graph {
    #[new]
    fn new() -> Self {
        Self { graph: anekit::graph::Graph::new(), values: Vec::new() }
    }

    fn input(&mut self, py: Python<'_>, name: &str, dtype: &str, shape: Vec<usize>) -> PyResult<usize> {
        let value = attached(py, || self.graph.input(name, dtype_named(dtype)?, &shape))?;
        Ok(self.number(value))
    }

    fn constant(&mut self, array: &Bound<'_, PyAny>) -> PyResult<usize> {
        let value = self.graph.constant(&to_tensor("a constant", array)?);
        Ok(self.number(value))
    }

    fn op(&mut self, py: Python<'_>, name: &str, operands: &Bound<'_, PyDict>) -> PyResult<Vec<usize>> {
        let mut given = Vec::new();
        for (slot, operand) in operands.iter() {
            let operand = self.given(&operand).map_err(|error| exception(py, &error.within(name)))?;
            given.push((slot.extract::<String>()?, operand));
        }
        let operands: Vec<_> = given.iter().map(|(slot, given)| (slot.as_str(), given.borrowed())).collect();
        let results = attached(py, || self.graph.op(name, &operands))?;
        Ok(results.into_iter().map(|value| self.number(value)).collect())
    }

    fn shape<'py>(&self, py: Python<'py>, id: usize) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, attached(py, || self.graph.shape(self.value(id)?))?)
    }

    fn dtype(&self, py: Python<'_>, id: usize) -> PyResult<&'static str> {
        attached(py, || self.graph.dtype(self.value(id)?).map(numpy_name))
    }

    fn label(&mut self, layer: &str) {
        self.graph.label(layer);
    }

    fn output(&mut self, py: Python<'_>, name: &str, id: usize) -> PyResult<()> {
        attached(py, || self.value(id).and_then(|value| self.graph.output(name, value)))
    }

    fn gradients(
        &mut self,
        py: Python<'_>,
        seeds: Vec<(usize, usize)>,
        wrt: Vec<usize>,
    ) -> PyResult<Vec<usize>> {
        let gradients = attached(py, || {
            let pair = |&(value, seed): &(usize, usize)| Ok((self.value(value)?, self.value(seed)?));
            let (seeds, wrt) = (seeds.iter().map(pair).collect::<Result<Vec<_>>>()?, self.all(&wrt)?);
            self.graph.gradients(&seeds, &wrt)
        })?;
        Ok(gradients.into_iter().map(|value| self.number(value)).collect())
    }
}
