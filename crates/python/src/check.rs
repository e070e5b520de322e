//! Reports on models and graphs.

use std::path::PathBuf;

use anekit::check::Verdict;
use anekit::{Chip, Error, ErrorKind, Result};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays::to_tensors;
use crate::errors::detached;
use crate::graph::Graph;
use crate::options::options;

fn chip_named(name: Option<&str>) -> Result<Chip> {
    name.map_or_else(|| Ok(anekit::default_chip()), str::parse)
}

/// Whether the model passes, and the report as JSON, as text and as a page.
#[pyfunction]
pub fn check(
    path: PathBuf,
    title: &str,
    samples: Vec<Bound<'_, PyDict>>,
    chip: Option<&str>,
    settings: &Bound<'_, PyDict>,
) -> PyResult<(bool, String, String, String)> {
    let given = samples.iter().map(to_tensors).collect::<PyResult<Vec<_>>>()?.concat();
    let options = options(settings)?;
    detached(settings.py(), || {
        let given: Vec<_> = given.iter().map(|(name, tensor)| (name.as_str(), tensor.clone())).collect();
        let reports = anekit::check(path, &[chip_named(chip)?], &given, &options)?;
        let (text, page) =
            (anekit_cli::report_text(title, &reports), anekit_cli::report_page(title, &reports));
        Ok((reports[0].ok(), serde_json::json!(reports[0]).to_string(), text, page))
    })
}

/// The chip's name, and the estimated time of the graph's engine programs with their copies: NaN with none.
#[pyfunction]
#[pyo3(signature = (graph, chip=None))]
pub fn estimate_graph_ms(
    py: Python<'_>,
    graph: PyRef<'_, Graph>,
    chip: Option<&str>,
) -> PyResult<(String, f64)> {
    let graph = &graph.graph;
    detached(py, || {
        let report = graph.check(chip_named(chip)?)?;
        match report.findings.first().filter(|_| report.verdict == Verdict::Blocked) {
            Some(finding) => Err(Error::new(ErrorKind::Refused, &finding.message, &finding.fix)),
            None => Ok((report.chip.to_string(), report.estimate_with_copies_ms.unwrap_or(f64::NAN))),
        }
    })
}
