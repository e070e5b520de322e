//! `anekit compile`

use std::path::{Path, PathBuf};

use anekit::{Chip, Device, Error, ModelKind, Options, Result, Sample};
use anekit_base::files;
use anekit_driver::samples_of;
use clap::Args;
use serde_json::json;

use super::{Compute, Quantize, Shapes, Tolerance, accuracy_line, parse, set};
use crate::inputs;
use crate::terminal::Terminal;

#[derive(Args)]
#[command(after_help = "Example:\n  anekit compile model.onnx -o compiled --chip m1 --input samples.npz")]
pub struct Compile {
    /// A Hub id, a checkpoint folder, or a .mlpackage, .mlmodelc, .aimodel, .mil or .onnx
    model: PathBuf,
    /// The folder to write; a Core ML package if it ends in .mlpackage
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// m1 to m6, with -pro, -max or -ultra [default: the device's or this Mac's, else m4]
    #[arg(long, value_parser = parse::<Chip>)]
    chip: Option<Chip>,
    /// Samples to scale for and to verify on: NAME=FILE.npy or FILE.npz, or a text file for a language model; may be repeated
    #[arg(long)]
    input: Vec<String>,
    /// The function to compile [default: the model's own, else main]
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
    /// A LoRA adapter to merge into a checkpoint's weights
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// For `serve`: add programs that decode this many replies at once
    #[arg(long, value_name = "N")]
    parallel: Option<usize>,
    /// Write a Whisper model's encoder, as the bundle that whisper.cpp loads
    #[arg(long, conflicts_with_all = ["input", "function", "parallel", "shapes"])]
    whisper_cpp: bool,
    #[command(flatten)]
    shapes: Shapes,
    #[command(flatten)]
    quantize: Quantize,
    #[command(flatten)]
    tolerance: Tolerance,
    #[command(flatten)]
    compute: Compute,
}

impl Compile {
    pub fn execute(self, terminal: &Terminal) -> Result<()> {
        let simulated = if let Device::Sim(chip) = self.compute.device { chip } else { None };
        let chip = self.chip.or(simulated).unwrap_or_else(anekit::default_chip);
        let options = set(self.compute.options(terminal), self.function, Options::function);
        let options = self.tolerance.apply(self.quantize.apply(self.shapes.apply(options)));
        let options = set(set(options, self.adapter, Options::adapter), self.parallel, Options::parallel);
        let samples = samples(&self.input, &self.model, &options)?;
        if self.parallel.is_some() && anekit::model_kind(&self.model, &options)? != ModelKind::Decoder {
            return Err(Error::invalid(
                "only a language model decodes replies",
                "leave out the option `parallel`",
            ));
        }
        let compiled = match self.whisper_cpp {
            true => anekit::compile_for_whisper_cpp(&self.model, &self.output, chip, &options)?,
            false => anekit::compile(&self.model, &self.output, chip, &samples, &options)?,
        };

        let programs: Vec<_> = compiled.programs.iter().map(|path| path.to_string_lossy()).collect();
        let (count, host_steps, out) = (programs.len(), compiled.host_steps, self.output.display());
        let report = json!({
            "programs": programs,
            "host_steps": host_steps,
            "chip": chip.to_string(),
            "output_error": compiled.output_error,
            "kept_in_fp32": compiled.kept_in_fp32,
        });
        let accuracy = accuracy_line(compiled.output_error, &compiled.kept_in_fp32);
        terminal.result(&report, &format!("wrote {count} engine program(s) and {host_steps} host step(s) for {chip} to {out}\n{accuracy}"))
    }
}

fn samples(values: &[String], model: &Path, options: &Options) -> Result<Vec<Sample>> {
    let (mut texts, mut arrays) = (Vec::new(), Vec::new());
    for value in values {
        match inputs::tensors(value, model, options)? {
            Some(tensors) => arrays.push(tensors),
            None => texts.push(Sample::Text(files::read_text(Path::new(value))?)),
        }
    }
    Ok(texts.into_iter().chain(samples_of(arrays).into_iter().map(Sample::Tensors)).collect())
}
