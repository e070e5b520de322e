//! CSV and TSV. The header is the row near the top that has most of the names that we know.

use anekit_base::{Error, Result};
use csv::{ReaderBuilder, StringRecord};

use super::record::{Record, is_known};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// A title and notes may stand above the header.
const MOST_ROWS_ABOVE: usize = 10;
const QUOTE_IT: &str =
    "put quotes around a cell that holds the separator or a quote, and double each quote inside";

pub struct Table {
    header: StringRecord,
    /// With their lines.
    rows: Vec<(usize, StringRecord)>,
}

enum Misread {
    /// It is broken with any separator.
    Quote(Error),
    /// Another separator may fit.
    Cells(Error),
}

impl Table {
    pub fn read(text: &str, prefers_tabs: bool) -> Result<Self> {
        let score = |separator: u8| {
            let top =
                reader(text, separator, true).into_records().take(MOST_ROWS_ABOVE + 1).map_while(Result::ok);
            let known = top.map(|row| row.iter().filter(|cell| is_known(cell)).count());
            known.enumerate().map(|(row, count)| (count, std::cmp::Reverse(row))).max().unwrap_or_default()
        };
        let mut separators = SEPARATORS;
        separators.rotate_left(if prefers_tabs { 2 } else { 0 });
        let scores = separators.map(score);
        let best = scores.into_iter().max().unwrap_or_default();
        if best.0 == 0 {
            let first = String::from_iter(text.trim_start().chars().take_while(|&own| own != '\n').take(80));
            return Err(Error::invalid(
                format!("no column has a known name; the table begins with {first:?}"),
                "give it a header with `text`, `prompt` and `completion`, `text` and `label`, or `anchor` and `positive`",
            ));
        }
        // A header of one column shows no separator, so the rows decide. Many tools write TSV without quoting.
        let fitting = separators.into_iter().zip(scores).filter(|(_, score)| *score == best);
        let attempts = fitting.map(|(separator, _)| {
            let read = |has_quotes| Self::with(text, separator, has_quotes, best.1.0);
            read(true)
                .or_else(|error| if separator == b'\t' { read(false).or(Err(error)) } else { Err(error) })
        });
        let mut first_error = None;
        for attempt in attempts {
            match attempt {
                Err(Misread::Quote(error)) => return Err(error),
                Err(Misread::Cells(error)) => _ = first_error.get_or_insert(error),
                Ok(table) => return Ok(table),
            }
        }
        Err(first_error.expect("a separator has the best score"))
    }

    fn with(text: &str, separator: u8, has_quotes: bool, above: usize) -> Result<Self, Misread> {
        let mut rows = Vec::new();
        for row in reader(text, separator, has_quotes).into_records().skip(above) {
            let row = row.map_err(|error| Misread::Cells(Error::invalid(error.to_string(), QUOTE_IT)))?;
            let (start, line) = row.position().map_or((0, 0), |at| (at.byte() as usize, at.line() as usize));
            let own = text[start..].trim_start_matches(['\n', '\r']);
            let line = line + text[start..text.len() - own.len()].matches('\n').count();
            if has_quotes && !is_quoted_well(own, &row) {
                let cause = format!("line {line}: a quote is not closed at its cell's end");
                return Err(Misread::Quote(Error::invalid(cause, QUOTE_IT)));
            }
            if row.iter().any(|cell| !cell.trim().is_empty()) {
                rows.push((line, row));
            }
        }
        let header = if rows.is_empty() { StringRecord::new() } else { rows.remove(0).1 };
        let is_too_wide = |(_, row): &&(usize, StringRecord)| {
            row.iter().skip(header.len()).any(|cell| !cell.trim().is_empty())
        };
        if let Some((line, row)) = rows.iter().find(is_too_wide) {
            let cause =
                format!("line {line}: it has {} cells, and the header has {}", row.len(), header.len());
            return Err(Misread::Cells(Error::invalid(cause, QUOTE_IT)));
        }
        // Where the header has a space after each separator, that space is no part of a cell.
        if header.len() > 1 && header.iter().skip(1).all(|name| name.starts_with(' ')) {
            for (line, row) in &mut rows {
                if row.iter().any(|cell| cell.starts_with(" \"")) {
                    let cause = format!("line {line}: a space stands before a quote");
                    return Err(Misread::Cells(Error::invalid(
                        cause,
                        "remove the spaces after the separators",
                    )));
                }
                *row = row.iter().map(|cell| cell.strip_prefix(' ').unwrap_or(cell)).collect();
            }
        }
        Ok(Self { header, rows })
    }

    pub fn records(&self) -> impl Iterator<Item = (usize, Result<Record>)> {
        // pandas writes its index in a first column with no name.
        let skipped = usize::from(self.header.get(0) == Some(""));
        self.rows.iter().map(move |(line, row)| {
            let cells = self.header.iter().zip(row.iter().chain(std::iter::repeat(""))).skip(skipped);
            (*line, Record::new(cells.map(|(name, cell)| (name.into(), cell.into()))))
        })
    }
}

fn reader(text: &str, separator: u8, has_quotes: bool) -> csv::Reader<&[u8]> {
    let mut builder = ReaderBuilder::new();
    builder
        .has_headers(false)
        .flexible(true)
        .delimiter(separator)
        .quoting(has_quotes)
        .from_reader(text.as_bytes())
}

/// The library reads on past a stray quote, and would join rows or drop the quotes. `text` begins with the row.
fn is_quoted_well(mut text: &str, row: &StringRecord) -> bool {
    row.iter().all(|cell| {
        let written =
            if text.starts_with('"') { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell.into() };
        text.strip_prefix(&written).map(|rest| text = rest.get(1..).unwrap_or_default()).is_some()
    })
}
