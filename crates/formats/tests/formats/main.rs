//! The tests of anekit-formats, in one binary.

mod apple;
mod blob;
mod corpus;
mod npy;
mod ops;
mod printing;
mod reading;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anekit_base::Result;
use anekit_formats::blob::BlobWriter;
use anekit_formats::mil::{self, WeightFiles};
use anekit_ir::{Array, Graph, Tensor, Value};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn path_from_environment(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("set {variable}")).into()
}

/// Runs a script that asserts things about the file `sys.argv[1]`.
fn check_in_python(script: &str, file: &Path) {
    let python = path_from_environment("ANEKIT_PYTHON");
    let output = Command::new(python).args(["-c", script]).arg(file).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn read_text(text: &str) -> Result<Graph> {
    mil::read_str(text, Path::new("."), None, &WeightFiles::default())
}

fn blob_bytes(blob: &BlobWriter) -> Vec<u8> {
    let mut bytes = Vec::new();
    blob.write_to(&mut bytes).unwrap();
    assert_eq!(bytes.len() as u64, blob.byte_len());
    bytes
}

/// Saves a graph as a program with its weights in `folder`, and gives the text.
fn save(graph: &Graph, folder: &Path) -> String {
    let mut blob = BlobWriter::new();
    let text = mil::print(graph, &mut blob).unwrap();
    std::fs::create_dir_all(folder.join("weights")).unwrap();
    std::fs::write(folder.join(mil::WEIGHT_FILE), blob_bytes(&blob)).unwrap();
    std::fs::write(folder.join("model.mil"), &text).unwrap();
    text
}

fn print_and_read(graph: &Graph) -> (String, Graph) {
    let folder = tempfile::tempdir().unwrap();
    let text = save(graph, folder.path());
    let graph = mil::read(&folder.path().join("model.mil"), None, &WeightFiles::default());
    (text, graph.unwrap())
}

/// The outputs by the ops' references, rounding each result to its type.
fn evaluate(graph: &Graph, input: impl Fn(&str) -> Tensor) -> Vec<Array> {
    let mut known: HashMap<Value, Array> =
        graph.inputs().iter().map(|port| (port.value, Array::from(&input(&port.name)))).collect();
    let get = |known: &HashMap<Value, Array>, value: Value| match graph.constant(value) {
        Some(constant) => Array::from(&constant.to_tensor()),
        None => known[&value].clone(),
    };
    for node in graph.nodes() {
        let inputs: Vec<_> = node.inputs().map(|value| get(&known, value)).collect();
        for (&value, result) in node.results.iter().zip(graph.call(node).reference(&inputs).unwrap()) {
            known.insert(value, result.map(|element| graph.ty(value).dtype.round(element)));
        }
    }
    graph.outputs().iter().map(|port| get(&known, port.value)).collect()
}
