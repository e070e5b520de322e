//! Turns a checkpoint into a compiled folder.

use std::fs;
use std::path::Path;

use anekit_base::{Error, Event, Result};
use anekit_compiler::{Chip, Module, Ranges, canonicalize, lower};
use anekit_runtime::cache::Key;
use anekit_runtime::folder::{Artifacts, CompiledFolder, publish};
use anekit_runtime::{Calibration, Settings};
use anekit_text::Tokenizer;

use crate::adapter::Adapter;
use crate::checkpoint::{self, Checkpoint};
use crate::decoder::{self, Decoder, Spec};
use crate::generate::Prompt;
use crate::pretrained::Pretrained;
use crate::source;

pub const EMBEDDING_FILE: &str = "embedding.safetensors";
pub const EMBEDDING_NAME: &str = "embedding";

/// Prose, code, other scripts, a table and arithmetic, in about one chunk of tokens.
const SAMPLE_TEXT: &str = include_str!("calibration.txt");

/// Compiles a Hub model or a checkpoint folder into `out`. It is scaled for built-in text and for `texts`.
pub fn compile_language_model(
    model: &Path,
    adapter: Option<&Path>,
    texts: &[String],
    chip: Chip,
    out: &Path,
    settings: &Settings,
) -> Result<CompiledFolder> {
    let adapter = adapter.map(|adapter| Adapter::open(adapter, model, &settings.reporter)).transpose()?;
    let folder = source::locate(model, &settings.reporter)?;
    publish(out, |root| write(&folder, adapter.as_ref(), texts, chip, root, settings))
}

/// The checkpoint's compiled folder in the cache, made now if it is not there.
pub fn cached(
    model: &Path,
    folder: &Path,
    adapter: Option<&Adapter>,
    chip: Chip,
    settings: &Settings,
) -> Result<CompiledFolder> {
    let mut key = Key::new("language model");
    key.add(&chip.to_string());
    let text_files = Tokenizer::FILES.iter().map(|name| folder.join(name)).filter(|path| path.exists());
    for path in
        text_files.chain(Checkpoint::files(folder)?).chain(adapter.into_iter().flat_map(Adapter::files))
    {
        key.add(&path.file_name().unwrap_or_default().to_string_lossy());
        key.add_file(&path, &settings.cache)?;
    }
    let with = if adapter.is_some() { " with an adapter" } else { "" };
    let description = format!("{}{with} for {chip}", model.display());
    settings.cache.get_or_build(&key, &description, &settings.reporter, |root| {
        write(folder, adapter, &[], chip, root, settings)
    })
}

fn write(
    folder: &Path,
    adapter: Option<&Adapter>,
    texts: &[String],
    chip: Chip,
    root: &Path,
    settings: &Settings,
) -> Result<()> {
    let (model, tokenizer) = (Pretrained::adapted(folder, adapter)?, Tokenizer::open(folder)?);
    let spec = Spec::new(&model.config);
    let canonical = |(name, graph)| Ok((name, canonicalize(&graph)?));
    let functions = decoder::functions(&model, &spec)?.into_iter().map(canonical).collect::<Result<_>>()?;
    let module = Module { functions, links: decoder::links() };

    settings.reporter.send(Event::Working(&format!("compiling for {chip}")));
    let ranges = calibrate(&model, &module, &spec, &samples(&tokenizer, &spec, texts)?, settings)?;
    let section = serde_json::to_value(&spec).map_err(|error| Error::internal(error.to_string()))?;
    Artifacts::new(chip, &lower(&module, chip, Some(&ranges))?, Some(section))?.write(root)?;

    checkpoint::write_tensor(&root.join(EMBEDDING_FILE), EMBEDDING_NAME, &model.embedding()?)?;
    for name in Tokenizer::FILES.iter().filter(|name| folder.join(name).exists()) {
        let contents =
            fs::read(folder.join(name)).map_err(|error| Error::io("read", &folder.join(name), &error))?;
        fs::write(root.join(name), contents).map_err(|error| Error::io("write", &root.join(name), &error))?;
    }
    Ok(())
}

/// A sequence's first token draws the largest activations, so there are several short ones: a chat,
/// plain text, and tokens from all over the vocabulary.
fn samples(tokenizer: &Tokenizer, spec: &Spec, texts: &[String]) -> Result<Vec<Vec<u32>>> {
    let second_half = &SAMPLE_TEXT[SAMPLE_TEXT.ceil_char_boundary(SAMPLE_TEXT.len() / 2)..];
    let spread = (0..spec.prefill_width)
        .map(|step| (step * 37 % spec.prefill_width * spec.vocabulary / spec.prefill_width) as u32);
    // A tokenizer or template that cannot take the built-in text is no reason to fail.
    let built_in = [Prompt::user(second_half), Prompt::raw(SAMPLE_TEXT)]
        .map(|prompt| prompt.encode(tokenizer).unwrap_or_default());
    let mut samples: Vec<Vec<u32>> = built_in.into_iter().chain([spread.collect()]).collect();
    samples.iter_mut().for_each(|tokens| tokens.truncate(spec.prefill_width.min(spec.context)));
    for text in texts {
        samples.extend(tokenizer.encode(text)?.chunks(spec.context).map(<[u32]>::to_vec));
    }
    samples.iter_mut().for_each(|tokens| tokens.retain(|&token| (token as usize) < spec.vocabulary));
    Ok(samples)
}

fn calibrate(
    model: &Pretrained,
    module: &Module,
    spec: &Spec,
    samples: &[Vec<u32>],
    settings: &Settings,
) -> Result<Ranges> {
    let calibration = Calibration::new(settings)?;
    let mut decoder = Decoder::new(calibration.session(module), spec.clone(), model.embedding()?)?;
    for tokens in samples {
        decoder.reset()?;
        decoder.feed_scoring(tokens, &mut |_| ())?;
    }
    Ok(calibration.ranges())
}
