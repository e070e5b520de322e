//! One commit of one model, fetched file by file.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use anekit_base::{Error, Reporter, Result};

use crate::cache::Cache;
use crate::client::{Client, Lookup, Remote, seconds};
use crate::download::Download;
use crate::failure::{Failure, network, retry};
use crate::names::{Commit, FileName, split_revision};
use crate::{HubConfig, is_model_id};

/// The file whose headers tell the current commit. Nearly every model has it and needs it.
const PROBE: &str = "config.json";
/// With a cached copy to fall back on, the Hub gets one try of this length, unless `HF_HUB_ETAG_TIMEOUT` sets another.
const PATIENCE_WHEN_CACHED: Duration = Duration::from_secs(5);

/// A model on the Hub. All its files come from the commit that was current when it was opened.
pub struct Repository {
    id: String,
    commit: Commit,
    folder: PathBuf,
    cache: Cache,
    source: Source,
    /// Where files would lie that the Hub has just said it lacks.
    absent: Vec<PathBuf>,
    reporter: Reporter,
}

enum Source {
    Hub(Client),
    /// The Hub failed once, perhaps only by being slow. A file that is not cached is worth another
    /// try, until one of those fails too.
    Doubtful(Client, OnceLock<Error>),
    Offline(Error),
}

impl Source {
    /// Why the Hub is no longer asked.
    fn outage(&self) -> Option<&Error> {
        match self {
            Self::Hub(_) => None,
            Self::Doubtful(_, outage) => outage.get(),
            Self::Offline(reason) => Some(reason),
        }
    }

    fn look_up(&self, commit: &Commit, file: FileName<'_>) -> Result<(&Client, Lookup)> {
        let ask = |client: &Client| client.look_up(commit.as_str(), file, None);
        match self {
            Self::Hub(client) => Ok((client, retry(|| 0, || ask(client))?)),
            Self::Doubtful(client, outage) => match outage.get() {
                Some(reason) => Err(reason.clone()),
                None => match ask(client) {
                    Ok(found) => Ok((client, found)),
                    // A Hub that is only busy may well have the file.
                    Err(Failure::Busy(..)) => Ok((client, retry(|| 0, || ask(client))?)),
                    Err(failure) => Err(outage.get_or_init(|| failure.into_error()).clone()),
                },
            },
            Self::Offline(reason) => Err(reason.clone()),
        }
    }
}

impl Repository {
    /// Finds the model's current commit, or the cached one if the Hub is out of reach.
    pub fn open(config: HubConfig, id: &str, reporter: Reporter) -> Result<Self> {
        Self::holding(config, id, PROBE, reporter)
    }

    /// The same, for a repository that has `file` and perhaps no config. That file is fetched.
    pub fn holding(config: HubConfig, id: &str, file: &str, reporter: Reporter) -> Result<Self> {
        let probe = FileName::parse(file)?;
        if !is_model_id(id) {
            return Err(Error::invalid(
                format!("{id:?} is not a Hugging Face model id"),
                "write it as owner/name, such as HuggingFaceTB/SmolLM2-135M-Instruct",
            ));
        }
        let (id, revision) = split_revision(id);
        let cache = Cache::new(&config.cache, id, revision);
        let (cached, mut absent) = (cache.latest_commit(), Vec::new());
        let (commit, source, probed) = if config.offline {
            let offline = network(
                "downloads are turned off",
                "unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download it",
            );
            let missing = format!("{id} is not in the cache at {}", config.cache.display());
            (cached.ok_or_else(|| offline.clone().within(missing))?, Source::Offline(offline), None)
        } else {
            let client = Client::new(&config, id)?;
            let current = thread::scope(|scope| {
                let current = scope.spawn(|| current_commit(&client, revision, probe, cached.is_some()));
                absent.extend(cached.iter().flat_map(|commit| still_absent(&client, &cache, commit)));
                current.join().expect("a request does not panic")
            });
            match (current, cached) {
                (Ok((commit, probed)), _) => (commit, Source::Hub(client), probed),
                (Err(error), Some(commit)) => {
                    reporter.notice(&format!("using the cached copy of {id} ({})", error.cause()));
                    (commit, Source::Doubtful(client, OnceLock::new()), None)
                }
                (Err(error), None) => return Err(error),
            }
        };
        let repository =
            Self { id: id.into(), folder: cache.snapshot(&commit), commit, cache, source, absent, reporter };
        if let Source::Hub(client) = &repository.source {
            match probed {
                None => repository.cache.remember_absence(&repository.commit, probe, true),
                Some(_) if repository.folder.join(file).is_file() => {}
                Some(remote) => drop(repository.download(client, probe, &remote)?),
            }
            repository.cache.advance_to(&repository.commit)?;
        }
        Ok(repository)
    }

    /// The snapshot folder, where fetched files lie under their own names.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The path of `file`, downloaded unless it is cached.
    pub fn get(&self, file: &str) -> Result<PathBuf> {
        self.find(FileName::parse(file)?)?.ok_or_else(|| {
            Error::invalid(
                format!("the model {} has no file {file}", self.id),
                "look at its files on the Hub, and choose a version of the model that has this one",
            )
        })
    }

    /// Like [`get`](Self::get), but `None` if the model has no such file. Without the Hub, a file
    /// that the cache knows nothing of is taken to be absent, with a notice.
    pub fn get_optional(&self, file: &str) -> Result<Option<PathBuf>> {
        match self.find(FileName::parse(file)?) {
            Err(_) if self.source.outage().is_some() => {
                self.reporter.notice(&format!("{file} is not cached; assuming that {} has none", self.id));
                Ok(None)
            }
            outcome => outcome,
        }
    }

    fn find(&self, file: FileName<'_>) -> Result<Option<PathBuf>> {
        let path = self.folder.join(file.as_str());
        if path.is_file() {
            return Ok(Some(path));
        }
        if self.cache.is_absent(&self.commit, file) || self.absent.contains(&path) {
            return Ok(None);
        }
        let was_not_found = self.cache.was_not_found(&self.commit, file);
        if was_not_found && !matches!(self.source, Source::Hub(_)) {
            return Ok(None);
        }
        let missing = format!("{} of {} is not in the cache", file.as_str(), self.id);
        let (client, found) =
            self.source.look_up(&self.commit, file).map_err(|error| error.within(missing))?;
        if found.remote.is_none() {
            self.cache.remember_absence(&self.commit, file, found.commit.is_some());
        }
        let path = found.remote.map(|remote| self.download(client, file, &remote)).transpose()?;
        self.cache.advance_to(&self.commit)?;
        Ok(path)
    }

    fn download(&self, client: &Client, file: FileName<'_>, remote: &Remote) -> Result<PathBuf> {
        Download { client, reporter: &self.reporter, commit: &self.commit, file, remote }
            .store_in(&self.cache)?;
        self.cache.link(&self.commit, file, &remote.etag)
    }
}

/// The names of a model's files, if the Hub may be asked and lists them.
pub fn list_files(config: &HubConfig, id: &str) -> Option<Vec<PathBuf>> {
    let (id, revision) = Some(id).filter(|id| is_model_id(id) && !config.offline).map(split_revision)?;
    Client::new(config, id).ok()?.list(revision)
}

fn patience() -> Duration {
    seconds("HF_HUB_ETAG_TIMEOUT").unwrap_or(PATIENCE_WHEN_CACHED)
}

/// A mirror's word that a file is missing holds for one run. Asked one by one, they would delay the first token.
fn still_absent(client: &Client, cache: &Cache, commit: &Commit) -> Vec<PathBuf> {
    const MOST_AT_ONCE: usize = 16;
    let ask = |name: PathBuf| {
        let found =
            client.look_up(commit.as_str(), FileName::parse(name.to_str()?).ok()?, Some(patience())).ok()?;
        found.remote.is_none().then(|| cache.snapshot(commit).join(name))
    };
    thread::scope(|scope| {
        let names = cache.not_found(commit).into_iter().take(MOST_AT_ONCE);
        let asked = Vec::from_iter(names.map(|name| scope.spawn(move || ask(name))));
        asked.into_iter().filter_map(|answer| answer.join().ok()?).collect()
    })
}

fn current_commit(
    client: &Client,
    revision: &str,
    probe: FileName<'_>,
    is_cached: bool,
) -> Result<(Commit, Option<Remote>)> {
    let found = if is_cached {
        client.look_up(revision, probe, Some(patience())).map_err(Failure::into_error)?
    } else {
        retry(|| 0, || client.look_up(revision, probe, None))?
    };
    match (found.commit, found.remote) {
        (Some(commit), remote) => Ok((commit, remote)),
        // A mirror names no commit for a missing file, and an adapter has no config.json.
        (None, None) => match client
            .look_up(revision, FileName::parse("adapter_config.json")?, None)
            .ok()
            .and_then(|found| found.commit)
        {
            Some(commit) => Ok((commit, None)),
            None => Err(client.unknown_model(&format!("there is no {} under that id", probe.as_str()))),
        },
        (None, Some(_)) => Err(client.malformed(probe, "commit")),
    }
}

impl fmt::Debug for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Repository")
            .field("id", &self.id)
            .field("folder", &self.folder)
            .finish_non_exhaustive()
    }
}
