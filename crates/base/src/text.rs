//! Reads a text file line by line, in any form that [`read_text`](crate::files::read_text) takes.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use crate::files::{Encoding, not_text};
use crate::{Error, Result};

/// Lines end in LF, CRLF or CR, or with the file. Only one is in memory at a time.
pub struct Lines {
    path: PathBuf,
    reader: BufReader<io::Chain<Cursor<Vec<u8>>, File>>,
    encoding: Encoding,
    number: usize,
    follows_return: bool,
}

impl Lines {
    pub fn open(path: &Path) -> Result<Self> {
        let fail = |error: io::Error| Error::io("read", path, &error);
        let (file, mut start) = (File::open(path).map_err(fail)?, Vec::new());
        (&file).take(4).read_to_end(&mut start).map_err(fail)?;
        let encoding = Encoding::of(&start).map_err(|error| error.within(path.display()))?;
        let reader = BufReader::new(Cursor::new(start).chain(file));
        Ok(Self { path: path.to_owned(), reader, encoding, number: 0, follows_return: false })
    }

    /// Appends the next code unit's bytes, and gives its value.
    fn read_unit(&mut self, bytes: &mut Vec<u8>) -> io::Result<Option<u16>> {
        let mut byte = || {
            let byte = self.reader.fill_buf()?.first().copied();
            self.reader.consume(usize::from(byte.is_some()));
            bytes.extend(byte);
            io::Result::Ok(byte)
        };
        Ok(match self.encoding {
            Encoding::Utf8 => byte()?.map(u16::from),
            Encoding::Utf16(unit) => byte()?.zip(byte()?).map(|(first, second)| unit([first, second])),
        })
    }

    fn read_line(&mut self) -> Result<Option<String>> {
        let mut bytes = Vec::new();
        self.number += 1;
        let is_ended = loop {
            let length = bytes.len();
            let unit = self.read_unit(&mut bytes).map_err(|error| Error::io("read", &self.path, &error))?;
            let follows_return = std::mem::replace(&mut self.follows_return, unit == Some(0x0D));
            match unit {
                None => break false,
                Some(0) => {
                    return Err(
                        not_text("it holds NUL bytes, as a binary file does").within(self.path.display())
                    );
                }
                Some(0x0A) if follows_return => bytes.clear(),
                Some(0x0A | 0x0D) => {
                    bytes.truncate(length);
                    break true;
                }
                Some(_) => {}
            }
        };
        let mut line =
            self.encoding.decode(bytes, self.number).map_err(|error| error.within(self.path.display()))?;
        if self.number == 1 {
            line = line.trim_start_matches('\u{feff}').into();
        }
        Ok((is_ended || !line.is_empty()).then_some(line))
    }
}

impl Iterator for Lines {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_line().transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(bytes: &[u8]) -> Result<Vec<String>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        Lines::open(file.path())?.collect()
    }

    #[test]
    fn lines_are_the_same_however_they_were_saved() {
        // In UTF-16, U+4E0A and U+0D0A hold the bytes of line ends.
        let expected = ["", "caf\u{e9}", "", "\u{4e0a}\u{d0a}\u{1f600}"];
        for (mark, end) in
            ["", "\u{feff}"].into_iter().flat_map(|mark| ["\n", "\r\n", "\r"].map(|end| (mark, end)))
        {
            for text in ["", end].map(|last| format!("{mark}{}{last}", expected.join(end))) {
                let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
                for bytes in [text.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
                    assert_eq!(lines(&bytes).unwrap(), expected, "{bytes:?}");
                }
            }
        }
        assert!(lines(b"").unwrap().is_empty() && lines(b"\xEF\xBB\xBF").unwrap().is_empty());
    }

    #[test]
    fn what_is_not_text_is_refused() {
        assert!(lines(b"fine\ncaf\xe9\n").unwrap_err().cause().contains("line 2"));
        assert!(lines(b"ab\0cd").unwrap_err().cause().contains("binary"));
        assert!(lines(b"\xFF\xFEa\0b").unwrap_err().cause().contains("UTF-16"));
    }
}
