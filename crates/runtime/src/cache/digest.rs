//! Content hashes. A large file is read once, and known by its stamp from then on.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anekit_base::{Error, Result, files};
use anekit_ir::{Graph, Operand, Tensor};

use super::Cache;

/// Raise this when the compiler's output changes within one version.
const REVISION: &str = "6";
const NAME_DIGITS: usize = 32;
/// Smaller files are hashed every time.
const LARGE: u64 = 4 << 20;

/// What an entry is made from. The version of anekit is part of every key.
pub struct Key(pub(crate) blake3::Hasher);

impl Key {
    pub fn new(kind: &str) -> Self {
        let mut key = Self(blake3::Hasher::new());
        key.add(env!("CARGO_PKG_VERSION"));
        key.add(REVISION);
        key.add(kind);
        key
    }

    pub fn add(&mut self, text: &str) {
        self.0.update(&text.len().to_le_bytes()).update(text.as_bytes());
    }

    /// Adds all that a graph computes, and its names.
    pub fn add_graph(&mut self, graph: &Graph) {
        for port in graph.inputs().iter().chain(graph.outputs()) {
            self.add(&format!("{port:?} {}", graph.ty(port.value)));
        }
        for node in graph.nodes() {
            self.add(&format!("{} {:?} {:?}", node.op, node.label, node.results));
            for operand in &node.operands {
                match operand {
                    Operand::Attribute(tensor) => self.add_tensor(tensor),
                    _ => self.add(&format!("{operand:?}")),
                }
            }
        }
        for constant in graph.constants_from(0) {
            self.add(&format!("{} {}", constant.ty(), constant.factor()));
            self.add_tensor(constant.stored());
            constant.codec().into_iter().for_each(|codec| self.add_tensor(codec.numbers()));
        }
    }

    fn add_tensor(&mut self, tensor: &Tensor) {
        self.add(&tensor.ty().to_string());
        self.0.update(tensor.bytes());
    }

    /// Adds a file's contents. `cache` remembers the hashes of large files, if it can be written to.
    pub fn add_file(&mut self, path: &Path, cache: &Cache) -> Result<()> {
        let memo = stamp(path)?.map(|stamp| cache.root.join("digests").join(Self::new(&stamp).name()));
        let remembered = memo.as_ref().and_then(|memo| fs::read_to_string(memo).ok());
        let digest = match remembered.filter(|digest| blake3::Hash::from_hex(digest).is_ok()) {
            Some(digest) => digest,
            None => {
                let digest = hash_file(path)?;
                if let Some(memo) = memo.filter(|_| files::create_folder(&cache.root.join("digests")).is_ok())
                {
                    // Without it the file is just hashed again.
                    let _ = files::write_atomically(&memo, |file| file.write_all(digest.as_bytes()));
                }
                digest
            }
        };
        self.add(&digest);
        Ok(())
    }

    pub(crate) fn name(&self) -> String {
        self.0.finalize().to_hex()[..NAME_DIGITS].into()
    }
}

pub(super) fn names_a_key(path: &Path) -> bool {
    let stem = path.file_stem().and_then(|stem| stem.to_str());
    path.extension().is_none_or(|ending| ending == "lock" || ending == "partial")
        && stem.is_some_and(|stem| {
            stem.len() == NAME_DIGITS && stem.bytes().all(|digit| digit.is_ascii_hexdigit())
        })
}

pub fn hash_file(path: &Path) -> Result<String> {
    let hash = |file: File| Ok(blake3::Hasher::new().update_reader(file)?.finalize().to_hex().to_string());
    File::open(path).and_then(hash).map_err(|error| Error::io("read", path, &error))
}

/// For a large file, a text that changes whenever its contents may have. The change time is part of
/// it because, unlike the modification time, no program can set it back.
pub(crate) fn stamp(path: &Path) -> Result<Option<String>> {
    let found = fs::metadata(path).map_err(|error| Error::io("read", path, &error))?;
    #[cfg(unix)]
    let identity = {
        use std::os::unix::fs::MetadataExt;
        format!("{}:{}:{}.{}", found.dev(), found.ino(), found.ctime(), found.ctime_nsec())
    };
    #[cfg(not(unix))]
    let identity = format!("{:?}:{:?}", fs::canonicalize(path).ok(), found.modified().ok());
    Ok((found.len() >= LARGE).then(|| format!("{identity}:{}", found.len())))
}
