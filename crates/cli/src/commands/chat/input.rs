//! The user's messages: edited on a terminal, or a line each from a pipe.

use std::collections::VecDeque;
use std::io::{self, BufRead, IsTerminal, Read};
use std::path::Path;

use anekit::{Error, Result};
use anekit_base::files;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use crate::signals;

const NAME: &str = "the standard input";

pub enum Input {
    Typed(Box<DefaultEditor>),
    /// With the lines that were read and not yet asked for.
    Piped(VecDeque<String>),
}

impl Input {
    pub fn open() -> Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self::Piped(VecDeque::new()));
        }
        // The line is edited on the terminal even if the replies go to a file.
        let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build();
        // The editor would take the signal for good, though it reads a typed Ctrl-C as a key.
        let editor = signals::keeping_ctrl_c(|| DefaultEditor::with_config(config));
        Ok(Self::Typed(Box::new(editor.map_err(unreadable)?)))
    }

    pub fn is_typed(&self) -> bool {
        matches!(self, Self::Typed(_))
    }

    /// Gives nothing at the end of the input.
    pub fn next_message(&mut self) -> Result<Option<String>> {
        match self {
            Self::Typed(editor) => match editor.readline("> ") {
                Ok(message) => Ok(Some(message)),
                Err(ReadlineError::Interrupted) => Ok(Some(String::new())),
                Err(ReadlineError::Eof) => Ok(None),
                Err(error) => Err(unreadable(error)),
            },
            Self::Piped(lines) => {
                if lines.is_empty() {
                    let bytes = read_line().map_err(unreadable)?;
                    let text = files::decode_text(bytes).map_err(|error| error.within(NAME))?;
                    lines.extend(text.lines().map(String::from));
                }
                Ok(lines.pop_front())
            }
        }
    }
}

/// One line, since the writer may wait for the reply. UTF-16 cannot be cut at a byte, so it is read whole.
fn read_line() -> io::Result<Vec<u8>> {
    let (mut stdin, mut bytes) = (io::stdin().lock(), Vec::new());
    let is_utf16 = matches!(stdin.fill_buf()?, [0xFE | 0xFF | 0, ..] | [_, 0, ..]);
    if is_utf16 { stdin.read_to_end(&mut bytes) } else { stdin.read_until(b'\n', &mut bytes) }?;
    Ok(bytes)
}

fn unreadable(error: impl Into<ReadlineError>) -> Error {
    let error = match error.into() {
        ReadlineError::Io(error) => error,
        other => io::Error::other(other),
    };
    Error::io("read", Path::new(NAME), &error)
}
