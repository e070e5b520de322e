//! What models are used for. A task tells the pipeline which programs to build, and then drives them.

pub mod classify;
pub mod embed;
pub mod generate;
pub mod trainee;
pub mod transcribe;
pub mod vision;

use std::collections::HashMap;
use std::path::Path;

use anekit_base::{Error, Result};
use anekit_compiler::{Module, RangeKey};
use anekit_ir::{Graph, Tensor};
use anekit_runtime::Session;

use crate::{Description, Pretrained};

/// Prose, code, other scripts, a table and arithmetic, in about one chunk of tokens.
const SAMPLE_TEXT: &str = include_str!("calibration.txt");
/// Passages of many kinds, apart by a line of dashes. One that starts with `?` is a question and its answer.
const TYPICAL_TEXT: &str = include_str!("quantize.txt");

/// What the programs are built for.
#[derive(Clone, Copy)]
pub struct Aim {
    pub is_for_chip: bool,
    pub is_quantized: bool,
    pub extras: Extras,
}

/// What a language model's programs can do beyond one sequence with fixed weights.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Extras {
    /// How many sequences share a pass.
    pub parallel: usize,
    /// The largest rank of an adapter that is given as an input; 0 for none.
    pub adapter_rank: usize,
}

/// What samples are for.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// Calibrating and verifying, with the user's texts besides.
    Verifying(&'a [String]),
    Quantizing,
    /// For a language model: one short text, with all of its logits.
    Probing,
}

impl Purpose<'_> {
    /// For a model that reads no text.
    fn refuse_texts(self) -> Result<()> {
        match self {
            Self::Verifying([_, ..]) => {
                Err(Error::invalid("this model's samples are built in", "leave out the option `input`"))
            }
            _ => Ok(()),
        }
    }
}

/// All that it takes to run a model.
pub struct Parts {
    pub session: Session,
    pub description: Description,
    /// Those of [`Description::tensors`].
    pub tensors: HashMap<String, Tensor>,
}

/// Runs samples through a model, and gives their results.
pub type Samples<'a> = Box<dyn Fn(Parts) -> Result<Vec<Tensor>> + 'a>;

pub type Standalone = (Graph, Vec<Vec<(String, Tensor)>>);

pub trait Task {
    fn description(&self) -> Description;

    fn functions(&self, weights: &Pretrained) -> Result<Vec<(String, Graph)>>;

    /// The groups of ports whose buffers go from one function to another, so that they must share a scale.
    fn links(&self) -> Vec<Vec<String>> {
        Vec::new()
    }

    /// A value that must not be rounded to fp16.
    fn kept_in_fp32(&self, _module: &Module) -> Option<RangeKey> {
        None
    }

    /// The whole model as one graph, with samples of its inputs, if it has no token loop. `length` is that of a text.
    fn standalone(
        &self,
        _folder: &Path,
        _weights: &Pretrained,
        _length: Option<usize>,
    ) -> Result<Standalone> {
        Err(Error::unsupported(
            "a model that generates tokens is many programs, and cannot be one Core ML package",
            "name a folder without the ending .mlpackage",
        ))
    }

    /// `folder` holds the tokenizer.
    fn samples(&self, folder: &Path, purpose: Purpose<'_>) -> Result<Samples<'_>>;
}

/// `count` tokens from all over a vocabulary. `count` and `step` have no common factor.
fn spread(count: usize, step: usize, vocabulary: usize) -> impl Iterator<Item = u32> {
    (0..count).map(move |at| (at * step % count * vocabulary / count) as u32)
}
