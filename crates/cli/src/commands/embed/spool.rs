//! Rows that wait on disk until all are there, in a nameless file that no interruption can leave behind.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};

use anekit::{Error, Result};
use anekit_base::files;
use anekit_formats::npy;

pub struct Spool {
    file: BufWriter<File>,
    /// What errors name.
    place: PathBuf,
    count: usize,
}

impl Spool {
    /// On the disk that `out` is on, which shows at once whether it can be written.
    pub fn new(out: Option<&Path>) -> Result<Self> {
        if let Some(folder) = out.filter(|out| out.is_dir()) {
            return Err(Error::io("write", folder, &io::ErrorKind::IsADirectory.into()));
        }
        let (folder, place) = match out.filter(|out| fs::metadata(out).map_or(true, |found| found.is_file()))
        {
            Some(out) => (Path::new(".").join(out.parent().unwrap_or(out)), out.to_owned()),
            None => (std::env::temp_dir(), std::env::temp_dir()),
        };
        let file = tempfile::tempfile_in(folder).map_err(|error| Error::io("write", &place, &error))?;
        Ok(Self { file: BufWriter::new(file), place, count: 0 })
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn push(&mut self, row: &[f32]) -> Result<()> {
        self.count += 1;
        let written = row.iter().try_for_each(|value| self.file.write_all(&value.to_le_bytes()));
        written.map_err(|error| Error::io("write", &self.place, &error))
    }

    /// Whole or not at all.
    pub fn write_npy(mut self, path: &Path, dim: usize) -> Result<()> {
        files::write_atomically(path, |out| {
            self.file.rewind()?;
            out.write_all(&npy::matrix_header(self.count, dim))?;
            io::copy(self.file.get_mut(), out).map(drop)
        })
    }

    pub fn rows(mut self, dim: usize) -> Result<impl Iterator<Item = Result<Vec<f32>>>> {
        self.file.rewind().map_err(|error| Error::io("write", &self.place, &error))?;
        let (mut file, mut bytes) = (BufReader::new(self.file.into_parts().0), vec![0; 4 * dim]);
        Ok((0..self.count).map(move |_| {
            file.read_exact(&mut bytes).map_err(|error| Error::io("read", &self.place, &error))?;
            Ok(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
        }))
    }
}
