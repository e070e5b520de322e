//! What has been found out about this chip and OS build, kept in the cache so that it is found out once.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anekit_apple::{IS_STAND_IN, Identity};
use anekit_base::{Result, files};

use crate::cache::{self, Cache, Key};

pub struct Notes {
    cache: Cache,
    machine: String,
}

impl Notes {
    pub fn new(cache: &Cache, identity: &Identity) -> Self {
        Self {
            cache: cache.clone(),
            machine: format!("{} {} {IS_STAND_IN}", identity.processor, identity.os_build),
        }
    }

    fn path(&self, topic: &str) -> PathBuf {
        let mut key = Key::new("engine note");
        key.add(&self.machine);
        key.add(topic);
        self.cache.engine_path(&key)
    }

    pub fn read(&self, topic: &str) -> Option<String> {
        fs::read_to_string(self.path(topic)).ok()
    }

    pub fn write(&self, topic: &str, text: &str) -> Result<()> {
        let path = self.path(topic);
        files::create_folder(path.parent().unwrap_or(&path))?;
        files::write_atomically(&path, |file| file.write_all(text.as_bytes()))
    }

    pub fn forget(&self, topic: &str) -> Result<()> {
        cache::remove(&self.path(topic))
    }

    /// Keeps other processes from working on a topic until the file is dropped.
    pub fn lock(&self, topic: &str, reporter: &anekit_base::Reporter) -> Result<fs::File> {
        cache::lock(&self.path(topic), reporter)
    }
}
