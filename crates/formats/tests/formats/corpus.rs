//! Programs written by Apple's tools, and programs known to have run on the Neural Engine.

use std::fs;
use std::path::{Path, PathBuf};

use anekit_base::files;
use anekit_formats::mil::{self, WeightFiles};
use anekit_formats::npy;
use anekit_ir::Graph;
use serde::Deserialize;

use crate::{evaluate, path_from_environment, print_and_read};

/// The spacing of fp16 numbers, relative to their size.
const FP16_STEP: f64 = 1.0 / 1024.0;

#[derive(Deserialize)]
struct Case {
    expected: String,
    rounding_spread: Option<f64>,
}

pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

fn attested() -> Vec<PathBuf> {
    let origins = entries(&path_from_environment("ANEKIT_CORPUS").join("attested"));
    origins.iter().filter(|origin| origin.is_dir()).flat_map(|origin| entries(origin)).collect()
}

#[test]
#[ignore = "needs ANEKIT_CORPUS"]
fn the_corpus_parses() {
    let mut paths = entries(&path_from_environment("ANEKIT_CORPUS").join("apple-mil"));
    paths.extend(attested().iter().map(|case| case.join("model.mil")));
    assert!(paths.len() >= 25 + 419);
    for path in paths {
        let text = files::read_text(&path).unwrap();
        let program = mil::parse(&text).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        assert!(!program.functions[0].statements.is_empty());
    }
}

/// The largest difference from the expected outputs, as a share of the largest of them.
fn deviation(graph: &Graph, run: &Path) -> f64 {
    let load = |kind: &str, port: &str| npy::read(&run.join(format!("{kind}/{port}.npy"))).unwrap();
    let results = evaluate(graph, |port| load("inputs", port));
    let per_output = graph.outputs().iter().zip(results).map(|(port, result)| {
        let expected = load("expected", &port.name);
        assert_eq!(*result.shape, *expected.shape(), "{}", run.display());
        let largest = expected.values().filter(|value| value.is_finite()).fold(1e-30, |a, b| b.abs().max(a));
        let difference =
            |(a, b): (f64, f64)| if a == b || a.is_nan() && b.is_nan() { 0.0 } else { (a - b).abs() };
        expected.values().zip(result.data).map(difference).max_by(f64::total_cmp).unwrap() / largest
    });
    per_output.max_by(f64::total_cmp).unwrap()
}

#[test]
#[ignore = "needs ANEKIT_CORPUS"]
fn attested_programs_give_their_expected_values() {
    let (mut checked, mut failures) = (0, Vec::new());
    for folder in attested() {
        let case: Case = files::read_json(&folder.join("case.json")).unwrap();
        if case.expected == "none" {
            continue;
        }
        let graph = match mil::read(&folder.join("model.mil"), None, &WeightFiles::default()) {
            Ok(graph) => print_and_read(&graph).1,
            Err(error) => {
                failures.push(error.to_string());
                continue;
            }
        };
        // The corpus rounds after each op as `evaluate` does, so only a value that falls on the other
        // side of a tie differs: by one step, and by what rounding can do to the ops after it.
        let tolerance = case.rounding_spread.unwrap() + FP16_STEP;
        let steps = if folder.join("steps").exists() { entries(&folder.join("steps")) } else { Vec::new() };
        let runs: Vec<_> =
            steps.into_iter().chain([folder]).filter(|run| run.join("expected").exists()).collect();
        assert!(!runs.is_empty());
        for run in runs {
            let deviation = deviation(&graph, &run);
            if deviation.is_nan() || deviation > tolerance {
                failures.push(format!("{}: off by {deviation}, over {tolerance}", run.display()));
            }
        }
        checked += 1;
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(checked >= 375, "only {checked} cases were checked");
}
