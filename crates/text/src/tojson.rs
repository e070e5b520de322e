//! The `tojson` filter as `transformers` defines it: Python's `json.dumps`, with no HTML escaping.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

/// Bounds both nesting, which can be circular, and the width of an indent.
const LIMIT: usize = 100;

struct Style {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<usize>,
    comma: String,
    colon: String,
}

pub(crate) fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| width.min(LIMIT));
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let style =
        Style { ensure_ascii: flag("ensure_ascii")?, sort_keys: flag("sort_keys")?, indent, comma, colon };
    options.assert_all_used()?;
    style.write(value, 0)
}

impl Style {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let refuse =
            |what: &str| Error::new(ErrorKind::InvalidOperation, format!("tojson cannot write {what}"));
        if depth > LIMIT {
            return Err(refuse("a value nested this deeply"));
        }
        match value.kind() {
            ValueKind::None => Ok("null".into()),
            ValueKind::Bool => Ok(value.is_true().to_string()),
            ValueKind::Number => Ok(value.to_string()),
            ValueKind::String => Ok(self.quote(value)),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.write(&item, depth + 1));
                Ok(format!("[{}]", self.join(&items.collect::<Result<Vec<_>, _>>()?, depth)))
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entries = keys.iter().map(|key| {
                    Ok(self.quote(key) + &self.colon + &self.write(&value.get_item(key)?, depth + 1)?)
                });
                Ok(format!("{{{}}}", self.join(&entries.collect::<Result<Vec<_>, Error>>()?, depth)))
            }
            kind => Err(refuse(&format!("this kind of value: {kind}"))),
        }
    }

    fn join(&self, items: &[String], depth: usize) -> String {
        let Some(width) = self.indent.filter(|_| !items.is_empty()) else { return items.join(&self.comma) };
        let [outer, inner] = [depth, depth + 1].map(|level| format!("\n{}", " ".repeat(width * level)));
        format!("{inner}{}{outer}", items.join(&format!("{}{inner}", self.comma)))
    }

    fn quote(&self, text: &Value) -> String {
        let quoted = serde_json::Value::from(text.to_string()).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x7F) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        quoted.encode_utf16().map(escape).collect()
    }
}
