//! Compiles, loads, evaluates and unloads on the two Objective-C routes. All of it runs on workers.

use std::collections::BTreeMap;
use std::path::{Component, Path};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use objc2::runtime::AnyObject;

use super::foundation::{self, dictionary, string};
use super::message::Id;
use super::scratch::Scratch;
use super::{failed, lock, threads};
use crate::tables::layout::Layout;
use crate::tables::methods::send;
use crate::{Failure, FailureKind, Files};

/// The default priority.
const QOS: u32 = 21;
pub const MIL_FILE: &str = "model.mil";
const RELOAD_PAUSE: Duration = Duration::from_millis(100);

/// In-memory models by identifier. Identical programs have one folder, which unloading either would delete,
/// so they share one loaded model too.
static IN_MEMORY: Mutex<BTreeMap<String, Weak<Model>>> = Mutex::new(BTreeMap::new());

/// The files with an absolute folder, if they are all there.
pub fn located(files: &Files) -> Result<Files, Failure> {
    let mut files = files.clone();
    // Apple's daemon has another working folder.
    files.folder = std::path::absolute(&files.folder)
        .map_err(|error| failed(format!("{}: {error}", files.folder.display())))?;
    for name in files.weights.iter().map(String::as_str).chain([MIL_FILE]) {
        let is_below = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        if !is_below || !files.folder.join(name).is_file() {
            return Err(failed(format!("{} holds no file `{name}`", files.folder.display())));
        }
    }
    Ok(files)
}

enum Way {
    Client(Id),
    InMemory { _folder: Scratch },
}

pub struct Model {
    model: Id,
    way: Way,
    /// For loading and evaluating.
    options: Id,
    is_loaded: bool,
}

// SAFETY: the framework's client and models are used from several threads by design, and are not changed here
// once shared.
unsafe impl Send for Model {}
// SAFETY: as above.
unsafe impl Sync for Model {}

impl Model {
    /// The loaded model, and whether Apple's cache had it.
    pub fn through_client(files: &Files, options: Id) -> Result<(Arc<Model>, bool), Failure> {
        let client = send::shared_connection()?;
        let model = send::model_at(Some(&*foundation::url(&files.folder)?), Some(&string(&files.hash)))?;
        Model::new(model, Way::Client(client), options).prepare()
    }

    /// The loaded model, and whether it was compiled already.
    pub fn in_memory(files: &Files) -> Result<(Arc<Model>, bool), Failure> {
        let keys: Vec<String> = files.weights.iter().map(|name| format!("@model_path/{name}")).collect();
        let mut weights = Vec::new();
        for (key, name) in keys.iter().zip(&files.weights) {
            let data = foundation::mapped_file(&files.folder.join(name))?;
            weights.push((key.as_str(), dictionary(&[("offset", foundation::number(0)), ("data", data)])));
        }
        let text = foundation::mapped_file(&files.folder.join(MIL_FILE))?;
        let descriptor = send::descriptor(Some(&text), Some(&dictionary(&weights)), None)?;
        let model = send::in_memory_model(Some(&descriptor))?;
        let identifier = foundation::text(&*send::identifier(&model)?)
            .ok_or_else(|| failed("the in-memory model's identifier is not a string"))?;
        let twin = lock(&IN_MEMORY).get(&identifier).and_then(Weak::upgrade);
        if let Some(twin) = twin {
            return Ok((twin, true));
        }

        let folder = Scratch::named(&identifier)?;
        for name in files.weights.iter().map(String::as_str).chain([MIL_FILE]) {
            folder.copy_in(&files.folder, name)?;
        }
        let (model, was_cached) =
            Model::new(model, Way::InMemory { _folder: folder }, dictionary(&[])).prepare()?;
        let mut models = lock(&IN_MEMORY);
        models.retain(|_, model| model.strong_count() > 0);
        models.insert(identifier, Arc::downgrade(&model));
        Ok((model, was_cached))
    }

    fn new(model: Id, way: Way, options: Id) -> Model {
        Model { model, way, options, is_loaded: false }
    }

    fn prepare(mut self) -> Result<(Arc<Model>, bool), Failure> {
        let mut was_cached = self.is_compiled()?;
        if !was_cached {
            self.compile()?;
        }
        match self.load() {
            // The cache can hold what this system no longer loads.
            Err(failure)
                if was_cached && matches!(failure.kind, FailureKind::Failed | FailureKind::Refused) =>
            {
                was_cached = false;
                self.purge()?;
                self.compile()?;
                self.load()?;
            }
            result => result?,
        }
        self.is_loaded = true;
        Ok((Arc::new(self), was_cached))
    }

    fn is_compiled(&self) -> Result<bool, Failure> {
        match &self.way {
            Way::Client(client) => send::is_compiled(client, Some(&self.model)),
            // This route works without its cache's methods.
            Way::InMemory { .. } => Ok(send::in_memory_is_compiled(&self.model).unwrap_or(false)),
        }
    }

    fn purge(&self) -> Result<(), Failure> {
        match &self.way {
            Way::Client(client) => send::purge(client, Some(&self.model)),
            Way::InMemory { .. } => send::in_memory_purge(&self.model).or(Ok(())),
        }
    }

    fn compile(&self) -> Result<(), Failure> {
        match &self.way {
            Way::Client(client) => {
                let options = dictionary(&[
                    ("kANEFModelType", string("kANEFModelMIL")),
                    ("kANEFNetPlistFilenameKey", string(MIL_FILE)),
                ]);
                send::compile(client, Some(&self.model), Some(&options), QOS)
            }
            Way::InMemory { .. } => send::in_memory_compile(&self.model, QOS, Some(&self.options)),
        }
    }

    fn load(&self) -> Result<(), Failure> {
        match &self.way {
            Way::Client(client) => send::load(client, Some(&self.model), Some(&self.options), QOS),
            Way::InMemory { .. } => {
                let load = || send::in_memory_load(&self.model, QOS, Some(&self.options));
                load().or_else(|_| {
                    std::thread::sleep(RELOAD_PAUSE);
                    load()
                })
            }
        }
    }

    pub fn layout(&self, files: &Files) -> Result<Layout, Failure> {
        let attributes = match &self.way {
            Way::Client(_) => send::attributes(&self.model)?,
            Way::InMemory { .. } => send::in_memory_attributes(&self.model)?,
        };
        Layout::read(&foundation::property(&attributes), files)
    }

    /// Blocks until done, unless the request has a completion handler.
    pub fn evaluate(&self, request: &AnyObject) -> Result<(), Failure> {
        let options = Some(&*self.options);
        match &self.way {
            Way::Client(client) => send::evaluate(client, Some(&self.model), options, Some(request), QOS),
            Way::InMemory { .. } => send::in_memory_evaluate(&self.model, QOS, options, Some(request)),
        }
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        debug_assert!(threads::is_worker());
        if self.is_loaded {
            // Nothing can be done about a failure: the daemon unloads what is left when the process ends.
            _ = match &self.way {
                Way::Client(client) => send::unload(client, Some(&self.model), Some(&self.options), QOS),
                Way::InMemory { .. } => send::in_memory_unload(&self.model, QOS),
            };
        }
    }
}
