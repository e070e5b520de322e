//! Fetching one blob: resumed, checked, and only then given its name.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use anekit_base::{Event, Reporter, Result};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::cache::{Cache, cannot_write, create_parent};
use crate::client::{Client, Remote};
use crate::failure::{Failure, network, retry};
use crate::names::{Commit, FileName};

const CHUNK: usize = 256 * 1024;

pub(crate) struct Download<'a> {
    pub client: &'a Client,
    pub reporter: &'a Reporter,
    pub commit: &'a Commit,
    pub file: FileName<'a>,
    pub remote: &'a Remote,
}

impl Download<'_> {
    pub fn store_in(&self, cache: &Cache) -> Result<()> {
        let (name, blob) = (self.file.as_str(), cache.blob(&self.remote.etag));
        let is_stored = || length(&blob) == Some(self.remote.size);
        if is_stored() {
            return Ok(());
        }
        let waiting = format!("Waiting for another download of {name}");
        let _lock = cache.lock(&self.remote.etag, || self.reporter.send(Event::Working(&waiting)))?;
        if is_stored() {
            return Ok(());
        }

        create_parent(&blob)?;
        let partial = blob.with_extension("incomplete");
        // An earlier run may have left damaged bytes, so a resumed download gets a second chance.
        let resumed = length(&partial).is_some_and(|length| length > 0);
        if !(self.fetch_checked(&partial)? || resumed && self.fetch_checked(&partial)?) {
            return Err(network(
                format!("the downloaded {name} does not match its checksum, and was deleted"),
                "try again; if it happens again, a proxy or mirror is altering the file",
            ));
        }
        fs::rename(&partial, &blob).map_err(|error| cannot_write(&blob, &error))?;
        self.report(self.remote.size);
        Ok(())
    }

    /// Completes `partial`, and deletes it if its checksum is wrong.
    fn fetch_checked(&self, partial: &Path) -> Result<bool> {
        retry(|| length(partial).unwrap_or(0), || self.fetch_rest(partial))?;
        if !self.remote.etag.is_checksum() {
            return Ok(length(partial) == Some(self.remote.size));
        }
        let checksum = if self.remote.etag.is_sha256() {
            hash(Sha256::new(), partial)
        } else {
            hash(Sha1::new_with_prefix(format!("blob {}\0", self.remote.size)), partial)
        };
        let unwritable = |error| cannot_write(partial, &error);
        let is_intact = checksum.map_err(unwritable)? == self.remote.etag.as_str();
        if !is_intact {
            fs::remove_file(partial).map_err(unwritable)?;
        }
        Ok(is_intact)
    }

    fn fetch_rest(&self, partial: &Path) -> Result<(), Failure> {
        let unwritable = |error| cannot_write(partial, &error);
        let total = self.remote.size;
        let mut output = File::options().create(true).append(true).open(partial).map_err(unwritable)?;
        let mut done = output.metadata().map_err(unwritable)?.len();
        if done < total {
            let (body, start) = self.client.read(self.commit, self.file, done)?;
            output.set_len(start).map_err(unwritable)?;
            done = start;
            let mut body = body.take(total - done);
            let mut buffer = vec![0; CHUNK];
            while done < total {
                self.report(done);
                let count = match body.read(&mut buffer) {
                    Ok(0) => return Err(self.cut_short(done, "the server sent no more")),
                    Ok(count) => count,
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    Err(error) => return Err(self.cut_short(done, &error.to_string())),
                };
                output.write_all(&buffer[..count]).map_err(unwritable)?;
                done += count as u64;
            }
        }
        // Blobs are trusted by name, so the bytes must reach the disk before the name does.
        Ok(output.sync_all().map_err(unwritable)?)
    }

    fn cut_short(&self, done: u64, why: &str) -> Failure {
        let (name, total) = (self.file.as_str(), self.remote.size);
        Failure::Transient(network(
            format!("the download of {name} stopped after {done} of {total} bytes: {why}"),
            "check the network connection and try again; the download resumes where it stopped",
        ))
    }

    fn report(&self, done: u64) {
        self.reporter.send(Event::Download { file: self.file.as_str(), done, total: self.remote.size });
    }
}

fn length(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|found| found.len())
}

fn hash(mut hasher: impl Digest, path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    let mut buffer = vec![0; CHUNK];
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()),
            count => hasher.update(&buffer[..count]),
        }
    }
}
