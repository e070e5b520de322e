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
use crate::checkpoint::Checkpoint;
use crate::decoder::{self, Decoder, Spec};
use crate::generate::Prompt;
use crate::pretrained::Pretrained;
use crate::{quantize, source};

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
    settings.quantization.inspect(|form| form.advise(chip, settings));
    publish(out, |root| write(model, &folder, adapter.as_ref(), texts, chip, root, settings))
}

/// The checkpoint's compiled folder in the cache, made now if it is not there.
pub fn cached(
    model: &Path,
    folder: &Path,
    adapter: Option<&Adapter>,
    chip: Chip,
    settings: &Settings,
) -> Result<CompiledFolder> {
    let mut key = key_of(folder, adapter, settings)?;
    let mut target = chip.to_string();
    if let Some(form) = settings.quantization {
        form.advise(chip, settings);
        target += &format!(" in {form}");
    }
    key.add(&target);
    let description = format!("{} for {target}", name_of(model, adapter));
    settings.cache.get_or_build(&key, &description, &settings.reporter, |root| {
        write(model, folder, adapter, &[], chip, root, settings)
    })
}

fn name_of(model: &Path, adapter: Option<&Adapter>) -> String {
    format!("{}{}", model.display(), if adapter.is_some() { " with an adapter" } else { "" })
}

fn key_of(folder: &Path, adapter: Option<&Adapter>, settings: &Settings) -> Result<Key> {
    let mut key = Key::new("language model");
    let text_files = Tokenizer::FILES.iter().map(|name| folder.join(name)).filter(|path| path.exists());
    for path in
        text_files.chain(Checkpoint::files(folder)?).chain(adapter.into_iter().flat_map(Adapter::files))
    {
        key.add(&path.file_name().unwrap_or_default().to_string_lossy());
        key.add_file(&path, &settings.cache)?;
    }
    Ok(key)
}

/// The decoder's functions in the compiler's form, quantized if the settings say so.
pub fn module(
    (name, folder, adapter): (&Path, &Path, Option<&Adapter>),
    (model, tokenizer): (&Pretrained, &Tokenizer),
    spec: &Spec,
    settings: &Settings,
) -> Result<Module> {
    let canonical = |(name, graph)| Ok((name, canonicalize(&graph)?));
    let functions = decoder::functions(model, spec)?.into_iter().map(canonical).collect::<Result<_>>()?;
    let module = Module { functions, links: decoder::links() };
    let Some(form) = settings.quantization else { return Ok(module) };
    let (key, name) = (key_of(folder, adapter, settings)?, name_of(name, adapter));
    quantize::Weights { model, tokenizer, key, name }.quantized(&module, spec, form, settings)
}

fn write(
    name: &Path,
    folder: &Path,
    adapter: Option<&Adapter>,
    texts: &[String],
    chip: Chip,
    root: &Path,
    settings: &Settings,
) -> Result<()> {
    let (model, tokenizer) = (Pretrained::adapted(folder, adapter)?, Tokenizer::open(folder)?);
    let spec = Spec::for_fp16(&model.config);
    let module = module((name, folder, adapter), (&model, &tokenizer), &spec, settings)?;

    settings.reporter.send(Event::Working(&format!("compiling for {chip}")));
    let ranges = calibrate(&model, &module, &spec, &samples(&tokenizer, &spec, texts)?, settings)?;
    let section = serde_json::to_value(&spec).map_err(|error| Error::internal(error.to_string()))?;
    Artifacts::new(chip, &lower(&module, chip, Some(&ranges))?, Some(section))?.write(root)?;

    model.embedding()?.write(root)?;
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
