//! The one error type. It cannot be made without a remedy.

use std::fmt;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use crate::escape::one_line;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What sort of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file, name or setting is missing or malformed.
    InvalidInput,
    /// The input is well formed but uses something that anekit does not implement.
    Unsupported,
    /// The chip is known to reject the program.
    Refused,
    /// A value outgrew the chip's number range.
    Overflow,
    /// The outputs are further from fp32's than the tolerance allows.
    Inexact,
    /// The Neural Engine or Apple's runtime failed, or gave wrong answers.
    Device,
    /// A call to the Neural Engine did not return in time. Its buffers' contents are undefined.
    Timeout,
    /// A download failed.
    Network,
    /// The operating system failed a request, such as a write to a full disk.
    System,
    /// anekit broke one of its own rules.
    Internal,
}

/// A failure, with its cause and what to do about it. Each is one line, whatever the names in it hold.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    cause: String,
    remedy: String,
    excerpt: Vec<String>,
    output_error: Option<f64>,
}

impl Error {
    /// For code that builds on anekit.
    pub fn new(kind: ErrorKind, cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        let [cause, remedy] = [cause.into(), remedy.into()].map(|text| one_line(&text).into_owned());
        Self { kind, cause, remedy, excerpt: Vec::new(), output_error: None }
    }

    /// One of the kind [`ErrorKind::InvalidInput`].
    pub fn invalid(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, cause, remedy)
    }

    /// One of the kind [`ErrorKind::Unsupported`].
    pub fn unsupported(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, cause, remedy)
    }

    /// One of the kind [`ErrorKind::Internal`].
    pub fn internal(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::Internal, cause, "this is a bug in anekit; please report it with the model")
    }

    /// What sort of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What went wrong.
    pub fn cause(&self) -> &str {
        &self.cause
    }

    /// What to do about it.
    pub fn remedy(&self) -> &str {
        &self.remedy
    }

    /// For [`ErrorKind::Inexact`], the relative error that was measured.
    pub fn output_error(&self) -> Option<f64> {
        self.output_error
    }
}

/// Constructors for anekit's own crates; no part of the public API.
#[doc(hidden)]
impl Error {
    pub fn inexact(output_error: f64, cause: String, remedy: &str) -> Self {
        Self { output_error: Some(output_error), ..Self::new(ErrorKind::Inexact, cause, remedy) }
    }

    /// Turns a panic into an error, where one must not reach another language.
    pub fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            Err(Self::internal(text.unwrap_or("a panic with no message")))
        })
    }

    /// `action` is a verb: "read", "write", "create".
    pub fn io(action: &str, path: &Path, error: &io::Error) -> Self {
        use io::ErrorKind as Io;
        let (kind, remedy) = match error.kind() {
            Io::NotFound | Io::NotADirectory => (ErrorKind::InvalidInput, "check the path"),
            Io::IsADirectory => (ErrorKind::InvalidInput, "name a file, not a folder"),
            Io::PermissionDenied | Io::ReadOnlyFilesystem => {
                (ErrorKind::System, "check its permissions, or choose another place")
            }
            Io::StorageFull | Io::QuotaExceeded => {
                (ErrorKind::System, "free some disk space (`anekit cache clear` may help)")
            }
            _ => (ErrorKind::System, "check the path and the disk, then try again"),
        };
        Self::new(kind, format!("cannot {action} {}: {error}", path.display()), remedy)
    }

    /// Says where it happened: "`place`: cause".
    pub fn within(mut self, place: impl fmt::Display) -> Self {
        self.cause = format!("{}: {}", one_line(&place.to_string()), self.cause);
        self
    }

    pub fn with_remedy(mut self, remedy: impl Into<String>) -> Self {
        self.remedy = one_line(&remedy.into()).into_owned();
        self
    }

    /// Lines of the input, to show below the cause.
    pub fn with_excerpt(self, lines: &[String]) -> Self {
        Self { excerpt: lines.iter().map(|line| one_line(line).into_owned()).collect(), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.cause)?;
        self.excerpt.iter().try_for_each(|line| writeln!(f, "    {line}"))?;
        write!(f, "help: {}", self.remedy)
    }
}

impl std::error::Error for Error {}
