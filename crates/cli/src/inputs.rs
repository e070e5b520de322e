//! The values of `--input`.

use std::path::Path;

use anekit::{Error, Options, Result, Tensor};

/// Whether a value names a NumPy file, rather than text.
pub fn is_numpy(value: &str) -> bool {
    [".npy", ".npz"].iter().any(|ending| value.to_lowercase().ends_with(ending))
}

/// Reads the inputs of one run of `model`.
pub fn read_all(values: &[String], model: &Path, options: &Options) -> Result<Vec<(String, Tensor)>> {
    let is_bare = |value: &String| value.to_lowercase().ends_with(".npy") && named(value).is_none();
    let only_input = if values.iter().any(is_bare) { options.only_input(model)? } else { None };
    Ok(values.iter().map(|value| read(value, only_input.as_deref())).collect::<Result<Vec<_>>>()?.concat())
}

/// Reads `NAME=FILE.npy` or `FILE.npz`. A bare `FILE.npy` is taken for `only_input`, if there is one.
pub fn read(value: &str, only_input: Option<&str>) -> Result<Vec<(String, Tensor)>> {
    match (named(value), only_input) {
        (Some((name, path)), _) => Ok(vec![(name.into(), Tensor::read_npy(path)?)]),
        _ if !value.to_lowercase().ends_with(".npy") => Tensor::read_npz(value),
        (None, Some(name)) => Ok(vec![(name.into(), Tensor::read_npy(value)?)]),
        (None, None) => Err(Error::invalid(
            format!("--input {value} does not say which input it is"),
            format!("write --input NAME={value}"),
        )),
    }
}

/// A path may hold a `=` too, so one that exists is a path.
fn named(value: &str) -> Option<(&str, &str)> {
    value.split_once('=').filter(|_| !Path::new(value).exists())
}

/// The files that these values name.
pub fn paths(values: &[String]) -> impl Iterator<Item = &Path> {
    values.iter().map(|value| Path::new(named(value).map_or(value.as_str(), |(_, path)| path)))
}
