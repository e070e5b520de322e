//! The one way from a source to a model's programs: build them, quantize them, verify them, and keep them.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anekit_base::{Error, Event, Result, files, limits};
use anekit_compiler::{Chip, Choices, Function, Module, RangeKey};
use anekit_driver::{Calibration, Lowerer, Quantizer, Verification};
use anekit_formats::safetensors::{Safetensors, write_tensor};
use anekit_ir::{Graph, Tensor};
use anekit_runtime::cache::Key;
use anekit_runtime::device::Devices;
use anekit_runtime::folder::{CompiledFolder, publish};
use anekit_runtime::{Session, Settings};
use anekit_text::Tokenizer;

use crate::config::Config;
use crate::stored::{Description, SECTION};
use crate::tasks::embed::{Modules, Recipe};
use crate::tasks::transcribe::bundle::Bundle;
use crate::tasks::{Aim, Extras, Parts, Purpose, Standalone, Task, transcribe, vision};
use crate::weights::adapter::{self, Adapter};
use crate::{Files, ModelKind, Pretrained, Source};

/// A model that is made of many programs, with its configs read and its weights not yet.
pub enum Pipeline {
    Compiled(Box<CompiledFolder>, Box<Description>),
    Checkpoint(Box<Checkpoint>),
}

pub struct Checkpoint {
    files: Files,
    modules: Modules,
    config: Config,
    adapter: Option<Adapter>,
    extras: Extras,
}

impl Pipeline {
    pub fn open(name: &Path, adapter: Option<&Path>, settings: &Settings) -> Result<Self> {
        Self::of(Source::resolve(name, &settings.reporter)?, adapter, settings)?
            .map_err(|_| ModelKind::Graph.misused(name.display()))
    }

    /// Gives the source back if it is a graph, or was compiled from one.
    pub fn of(source: Source, adapter: Option<&Path>, settings: &Settings) -> Result<Result<Self, Source>> {
        let description =
            if let Source::Compiled(folder) = &source { Description::of(folder)? } else { None };
        match (source, description) {
            (Source::Checkpoint(files, None), _) => Checkpoint::read(files, adapter, settings).map(Ok),
            _ if adapter.is_some() => Err(Error::invalid(
                "an adapter can change only a checkpoint's weights, and this model is compiled, or a graph or an adapter",
                "name the Hub id or the checkpoint folder that it was made from, or leave out the option `adapter`",
            )),
            (Source::Checkpoint(files, own), _) => Checkpoint::read(files, own.as_deref(), settings).map(Ok),
            (Source::Compiled(folder), Some(description)) => {
                Ok(Ok(Self::Compiled(folder, description.into())))
            }
            (graph, _) => Ok(Err(graph)),
        }
    }

    /// A compiled folder has those that it was compiled with.
    pub fn with(mut self, extras: Extras) -> Result<Self> {
        limits::PARALLEL
            .check(extras.parallel)
            .and_then(|()| limits::ADAPTER_RANK.check(extras.adapter_rank))?;
        if let Self::Checkpoint(checkpoint) = &mut self {
            checkpoint.extras =
                Extras { parallel: if extras.parallel > 1 { extras.parallel } else { 0 }, ..extras };
        }
        Ok(self)
    }

    pub fn kind(&self) -> ModelKind {
        match self {
            Self::Compiled(_, description) => description.kind(),
            Self::Checkpoint(checkpoint) => match &checkpoint.config {
                Config::Decoder(config) if config.mels.is_some() => ModelKind::Transcriber,
                Config::Decoder(_) => ModelKind::Decoder,
                Config::Vision(config) if config.classifier.is_some() => ModelKind::ImageClassifier,
                Config::Vision(_) => ModelKind::ImageEmbedder,
                Config::Encoder(config) => checkpoint.modules.kind_of(config),
            },
        }
    }

    pub fn expect(self, kinds: &[ModelKind], name: &Path) -> Result<Self> {
        if kinds.contains(&self.kind()) { Ok(self) } else { Err(self.kind().misused(name.display())) }
    }

    /// Downloads all that the model needs.
    pub fn fetch(&self, settings: &Settings) -> Result<()> {
        if let Self::Checkpoint(checkpoint) = self {
            checkpoint.job(false, settings)?.fetch()
        } else {
            Ok(())
        }
    }

    /// The model as one graph, with samples of its inputs. `length` is that of a text.
    pub fn standalone(&self, length: Option<usize>, settings: &Settings) -> Result<Standalone> {
        let Self::Checkpoint(checkpoint) = self else {
            return Err(Error::internal("a folder was compiled twice"));
        };
        let job = checkpoint.job(true, settings)?;
        let weights = if matches!(checkpoint.config, Config::Decoder(_)) {
            Pretrained::zeros()
        } else {
            job.weights()?
        };
        let standalone = job.task.standalone(&job.text_folder()?, &weights, length)?;
        checkpoint.config.stacks().try_for_each(|stack| weights.refuse_unread(stack)).map(|()| standalone)
    }

    /// `prepare` gets the description and the tokenizer's folder before any weights are fetched or compiled.
    pub(crate) fn load<T>(
        self,
        settings: &Settings,
        prepare: impl FnOnce(&Description, &Path) -> Result<T>,
    ) -> Result<(T, Parts)> {
        let checkpoint = match self {
            Self::Checkpoint(checkpoint) => checkpoint,
            Self::Compiled(folder, description) => {
                refuse_quantizing(&folder, settings)?;
                let (prepared, devices) =
                    (prepare(&description, &folder.path)?, settings.open_devices(Some(folder.plan.chip))?);
                return Ok((
                    prepared,
                    parts_of(&folder, *description, Session::of_folder(devices, &folder)?)?,
                ));
            }
        };
        let devices = settings.open_devices(None)?;
        let job = checkpoint.job(devices.engine.chip().is_some(), settings)?;
        let prepared = prepare(&job.description, &job.text_folder()?)?;
        if let Some(chip) = devices.engine.chip() {
            let folder = job.cached(chip)?;
            return Ok((
                prepared,
                parts_of(&folder, job.description, Session::of_folder(devices, &folder)?)?,
            ));
        }
        let weights = job.weights()?;
        let session = match settings.quantization {
            None => Session::of_graphs(devices, job.graphs(&weights)?),
            Some(_) => Session::of_graphs(devices, job.quantized(&job.module(&weights)?, &weights)?.graphs()),
        };
        Ok((prepared, job.parts(&session, &weights)?))
    }

    /// It is scaled for built-in samples and for `texts`.
    pub fn compile(
        self,
        texts: &[String],
        chip: Chip,
        out: &Path,
        settings: &Settings,
    ) -> Result<CompiledFolder> {
        let Self::Checkpoint(checkpoint) = self else {
            return Err(Error::internal("a folder was compiled twice"));
        };
        let job = checkpoint.job(true, settings)?;
        settings.quantization.inspect(|form| form.advise(chip, settings));
        let replaced = CompiledFolder::open(out).ok().and_then(|old| Description::of(&old).ok()?);
        let old_files = Vec::from_iter(
            replaced.iter().flat_map(Description::tensors).map(|(name, _)| file_of(name).into()),
        );
        publish(out, &old_files, |root| job.write(texts, chip, root))
    }

    /// Compiles a Whisper checkpoint's encoder for whisper.cpp.
    pub fn compile_for_whisper_cpp(
        &self,
        chip: Chip,
        out: &Path,
        settings: &Settings,
    ) -> Result<CompiledFolder> {
        if let Self::Checkpoint(checkpoint) = self
            && let Config::Decoder(config) = &checkpoint.config
            && let Some(((encoder, _), mels)) = config.source.as_ref().zip(config.mels)
        {
            let job = checkpoint.job(true, settings)?;
            let (tokenizer, weights) = (Tokenizer::open(&job.text_folder()?)?, &job.weights()?);
            return Bundle { config, encoder, mels, weights }.write(
                &tokenizer,
                job.key()?,
                chip,
                out,
                settings,
            );
        }
        let cause = "whisper.cpp's bundle is made from a Whisper checkpoint, and this model is none";
        Err(Error::invalid(cause, "name one, such as openai/whisper-base"))
    }

    /// Shows `visit` the functions for each chip, with their folder if they are compiled. Otherwise they are not
    /// verified, no weights are fetched, and they are scaled only if the weights are here.
    pub fn plan<T>(
        self,
        chips: &[Chip],
        settings: &Settings,
        visit: impl Fn(Chip, &Description, &[Function<Graph>], Option<&CompiledFolder>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let of_folder = |chips: &[Chip], folder: &CompiledFolder, description: &Description| {
            let functions = folder.graphs(&settings.processor()?)?;
            chips
                .iter()
                .map(|&chip| visit(chip, description, &functions, Some(folder)))
                .collect::<Result<Vec<T>>>()
        };
        let checkpoint = match &self {
            Self::Checkpoint(checkpoint) => checkpoint,
            Self::Compiled(folder, description) => {
                return refuse_quantizing(folder, settings)
                    .and_then(|()| of_folder(chips, folder, description));
            }
        };
        let (job, folder) = (checkpoint.job(true, settings)?, checkpoint.modules.transformer_folder());
        if settings.quantization.is_some() {
            return chips
                .iter()
                .map(|&chip| Ok(of_folder(&[chip], &job.cached(chip)?, &job.description)?.remove(0)))
                .collect();
        }
        let has_weights = checkpoint.files.has_weights_here(folder)?;
        let weights = if has_weights { job.weights()? } else { Pretrained::zeros() };
        settings.reporter.send(Event::Working("planning the model's programs"));
        job.tensors(&weights)?;
        let mut module = job.module(&weights)?;
        let mut lowerer = match has_weights
            .then(|| job.text_folder())
            .transpose()?
            .filter(|folder| !job.reads_text() || Tokenizer::exists_in(folder))
        {
            Some(folder) => {
                let run = job.task.samples(&folder, Purpose::Verifying(&[]))?;
                Lowerer::calibrated(&module, &|session| run(job.parts(session, &weights)?), settings)?.0
            }
            None => {
                settings.reporter.notice(
                    "without all of the model's files, its programs are checked before they are scaled",
                );
                Lowerer::default()
            }
        };
        let (choices, passes) = (job.choices(&module), job.description.passes());
        let used: HashSet<_> = passes.iter().flat_map(|pass| &pass.functions).collect();
        module.functions.retain(|(name, _)| used.contains(name));
        let on =
            |&chip: &Chip| visit(chip, &job.description, &lowerer.functions(&module, chip, &choices)?, None);
        chips.iter().map(on).collect()
    }
}

impl Checkpoint {
    fn read(files: Files, adapter: Option<&Path>, settings: &Settings) -> Result<Pipeline> {
        let (files, reporter) = (files.expanded(settings)?, &settings.reporter);
        let read = |folder: &str| {
            Config::from_json(&files.json(folder, "config.json")?)
                .map_err(|error| error.within(files.name.join(folder).join("config.json").display()))
        };
        // Any but a text encoder's config settles it, with no other file asked for.
        let (config, modules) = match read("") {
            Ok(Config::Decoder(config)) if config.may_embed && files.find("", "modules.json")?.is_some() => {
                (config.into_encoder(), Modules::read(&files)?)
            }
            Ok(config @ (Config::Decoder(_) | Config::Vision(_))) => (config, Modules::default()),
            _ => Modules::read(&files)
                .and_then(|modules| Ok((read(modules.transformer_folder())?, modules)))?,
        };
        // One beside the model is applied anyway.
        let is_beside = |folder: &Path| {
            files.name.join(adapter::CONFIG_FILE).exists()
                && folder.canonicalize().ok() == files.name.canonicalize().ok()
        };
        let adapter = adapter
            .filter(|folder| !is_beside(folder))
            .map(|folder| Adapter::open(folder, &files.name, reporter));
        Ok(Pipeline::Checkpoint(
            Self { adapter: adapter.transpose()?, files, modules, config, extras: Extras::default() }.into(),
        ))
    }

    fn job<'a>(&'a self, is_for_chip: bool, settings: &'a Settings) -> Result<Job<'a>> {
        let aim = Aim { is_for_chip, is_quantized: settings.quantization.is_some(), extras: self.extras };
        let task: Box<dyn Task> = match &self.config {
            Config::Decoder(config) => {
                config.mels.map_or(Ok(()), |mels| transcribe::check_features(&self.files, mels))?;
                Box::new(crate::tasks::generate::Predicting::new(config, aim)?)
            }
            Config::Vision(config) => Box::new(vision::Seeing::read(config, &self.files)?),
            Config::Encoder(config) => {
                Box::new(Recipe::read(config, &self.modules, &self.files, &settings.reporter)?)
            }
        };
        Ok(Job { checkpoint: self, description: task.description(), task, settings })
    }
}

/// A checkpoint on its way to a device.
struct Job<'a> {
    checkpoint: &'a Checkpoint,
    task: Box<dyn Task + 'a>,
    description: Description,
    settings: &'a Settings,
}

impl Job<'_> {
    fn text_folder(&self) -> Result<PathBuf> {
        let (files, folder) = (&self.checkpoint.files, self.checkpoint.modules.transformer_folder());
        if self.reads_text() { files.tokenizer(folder) } else { files.folder(folder) }
    }

    fn reads_text(&self) -> bool {
        !matches!(self.description, Description::Vision(_))
    }

    fn is_decoder_only(&self) -> bool {
        matches!(&self.description, Description::Decoder(spec) if spec.source.is_none())
    }

    fn weights(&self) -> Result<Pretrained> {
        let Checkpoint { files, modules, config, adapter, .. } = self.checkpoint;
        let mut weights = Pretrained::open(&files.weights(modules.transformer_folder())?, config)?;
        modules.with_weights().try_for_each(|name| weights.include(name, &files.weights(name)?))?;
        weights.adapted(adapter.as_ref(), config)
    }

    fn graphs(&self, weights: &Pretrained) -> Result<Vec<(String, Graph)>> {
        let graphs = self.task.functions(weights)?;
        self.checkpoint.config.stacks().try_for_each(|stack| weights.refuse_unread(stack)).map(|()| graphs)
    }

    fn module(&self, weights: &Pretrained) -> Result<Module> {
        Module::new(self.graphs(weights)?, self.task.links())
    }

    fn choices(&self, module: &Module) -> Choices {
        Choices {
            // A text's first token draws far larger activations than the others, so such scales seldom need repair.
            favours_small_rows: self.settings.quantization.is_none() && self.is_decoder_only(),
            in_fp32: HashSet::<RangeKey>::from_iter(self.task.kept_in_fp32(module)),
            ..Choices::default()
        }
    }

    fn tensors(&self, weights: &Pretrained) -> Result<Vec<(String, Tensor)>> {
        self.description
            .tensors()
            .into_iter()
            .map(|(name, shape)| Ok((name.into(), weights.tensor(name, &shape)?)))
            .collect()
    }

    fn parts(&self, session: &Session, weights: &Pretrained) -> Result<Parts> {
        Ok(Parts {
            session: session.clone(),
            description: self.description.clone(),
            tensors: self.tensors(weights)?.into_iter().collect(),
        })
    }

    fn fetch(&self) -> Result<()> {
        let Checkpoint { files, modules, .. } = self.checkpoint;
        self.text_folder()?;
        modules
            .with_weights()
            .chain([modules.transformer_folder()])
            .try_for_each(|name| files.weights(name).map(drop))
    }

    /// A key for all that the programs are made from, and a name for them.
    fn key(&self) -> Result<(Key, String)> {
        let (Checkpoint { files, adapter, .. }, mut key) = (self.checkpoint, Key::new("checkpoint"));
        self.fetch()?;
        let adapter_files = adapter.iter().flat_map(Adapter::files).map(|path| ("adapter".into(), path));
        // How to sample is read from the model's own folder at each load.
        for (name, path) in files
            .found()
            .into_iter()
            .filter(|(name, _)| name != "generation_config.json")
            .chain(adapter_files)
        {
            key.add(&name);
            key.add_file(&path, &self.settings.cache)?;
        }
        Ok((
            key,
            format!("{}{}", files.name.display(), if adapter.is_some() { " with an adapter" } else { "" }),
        ))
    }

    /// Its compiled folder in the cache, made now if it is not there.
    fn cached(&self, chip: Chip) -> Result<CompiledFolder> {
        let (Settings { cache, reporter, quantization, .. }, (mut key, name)) = (self.settings, self.key()?);
        quantization.inspect(|form| form.advise(chip, self.settings));
        let target = format!("{chip}{}", quantization.map(|form| format!(" in {form}")).unwrap_or_default());
        key.add(&target);
        if let Description::Decoder(spec) = &self.description {
            key.add(&format!("{} {:?}", spec.batch_width, spec.adapter));
        }
        cache
            .get_or_build(&key, &format!("{name} for {target}"), reporter, |root| self.write(&[], chip, root))
    }

    /// The compressed weights are cached, and serve every device.
    fn quantized(&self, module: &Module, weights: &Pretrained) -> Result<Module> {
        let (settings, Some(form)) = (self.settings, self.settings.quantization) else {
            return Ok(module.clone());
        };
        let run_samples = &|calibration: &Calibration| {
            self.task.samples(&self.text_folder()?, Purpose::Quantizing)?(
                self.parts(&calibration.session(module), weights)?,
            )
            .map(drop)
        };
        let (key, name) = self.key()?;
        let samples = LazyCell::new(|| self.task.samples(&self.text_folder()?, Purpose::Probing));
        let probe = |module: &Module| {
            let session = Session::of_graphs(Devices::only(settings.processor()?), module.graphs());
            Ok(samples.as_ref().map_err(Error::clone)?(self.parts(&session, weights)?)?.remove(0))
        };
        Quantizer { module, form, run_samples, probe: self.is_decoder_only().then_some(&probe), settings }
            .run_cached(key, &name)
    }

    fn write(&self, texts: &[String], chip: Chip, root: &Path) -> Result<()> {
        let text_folder = self.text_folder()?;
        let (run, weights) = (self.task.samples(&text_folder, Purpose::Verifying(texts))?, self.weights()?);
        let original = self.module(&weights)?;
        Verification {
            module: &self.quantized(&original, &weights)?,
            original: self.settings.quantization.map(|_| &original),
            run_samples: &|session| run(self.parts(session, &weights)?),
            chip,
            choices: self.choices(&original),
            settings: self.settings,
        }
        .write(root, |artifacts| artifacts.with_section(SECTION, &self.description))?;

        self.tensors(&weights)?
            .iter()
            .try_for_each(|(name, tensor)| write_tensor(&root.join(file_of(name)), name, tensor))?;
        Tokenizer::files_in(&text_folder).into_iter().try_for_each(|name| {
            let copy =
                fs::read(text_folder.join(name)).and_then(|contents| fs::write(root.join(name), contents));
            copy.map_err(|error| Error::io("copy", &text_folder.join(name), &error))
        })
    }
}

fn file_of(tensor: &str) -> String {
    format!("{tensor}.safetensors")
}

fn parts_of(folder: &CompiledFolder, description: Description, session: Session) -> Result<Parts> {
    let read = |(name, shape): (&str, [usize; 2])| {
        let tensor = Safetensors::open_file(&files::join_within(&folder.path, &file_of(name))?)
            .and_then(|file| file.tensor(name, &shape));
        Ok((name.into(), tensor.map_err(|error| error.with_remedy("compile the model again"))?))
    };
    Ok(Parts {
        tensors: description.tensors().into_iter().map(read).collect::<Result<_>>()?,
        session,
        description,
    })
}

fn refuse_quantizing(folder: &CompiledFolder, settings: &Settings) -> Result<()> {
    let cause = format!("{} is compiled, so its weights cannot be quantized now", folder.path.display());
    let remedy = "give the option `quantize` when compiling, or name the model that it was compiled from";
    settings.quantization.map_or(Ok(()), |_| Err(Error::invalid(cause, remedy)))
}
