//! What Jinja2 has from Python, and minijinja lacks.

use minijinja::formatting::{FormatStyle, format};
use minijinja::machinery::{Span, Token, tokenize};
use minijinja::value::{ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};

pub(crate) fn imitate(jinja: &mut Environment<'_>) {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    jinja.set_unknown_method_callback(method);
    jinja.add_test("iterable", |value: &Value| {
        matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
    });
    jinja.add_test("sequence", |value: &Value| {
        matches!(value.kind(), Undefined | String | Seq | Map) || value.len().is_some()
    });
    jinja.add_filter("percent_operator", |text: &str, values: &Value| match values.kind() {
        Seq => format(FormatStyle::Printf, text, &Vec::from_iter(values.try_iter()?)),
        _ => format(FormatStyle::Printf, text, std::slice::from_ref(values)),
    });
}

fn method(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let absent = || Error::new(ErrorKind::InvalidOperation, format!("{name} found nothing"));
    let text_argument = || from_args(arguments).map(|(text,): (&str,)| text);
    let parts = |parts: [&str; 3]| Value::from_iter(parts);
    Ok(match (value.as_str(), name) {
        (Some(text), "removeprefix") => text.strip_prefix(text_argument()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(text_argument()?).unwrap_or(text).into(),
        (Some(text), "partition") => {
            let mark = text_argument()?;
            parts(text.split_once(mark).map_or([text, "", ""], |(before, after)| [before, mark, after]))
        }
        (Some(text), "rpartition") => {
            let mark = text_argument()?;
            parts(text.rsplit_once(mark).map_or(["", "", text], |(before, after)| [before, mark, after]))
        }
        (Some(text), "index" | "rindex") => {
            let place =
                if name == "index" { text.find(text_argument()?) } else { text.rfind(text_argument()?) };
            text[..place.ok_or_else(absent)?].chars().count().into()
        }
        (Some(text), "rsplit") => {
            let (mark, most): (Option<&str>, Option<isize>) = from_args(arguments)?;
            let count = most.and_then(|most| usize::try_from(most).ok()).map_or(usize::MAX, |most| most + 1);
            split_from_the_end(text, mark, count).into_iter().rev().collect()
        }
        (None, "index") if value.kind() == ValueKind::Seq => {
            let (wanted,): (&Value,) = from_args(arguments)?;
            value.try_iter()?.position(|item| item == *wanted).ok_or_else(absent)?.into()
        }
        _ => return minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments),
    })
}

/// Up to `count` parts, the last first. Without a `mark`, any run of white space divides them.
fn split_from_the_end<'a>(text: &'a str, mark: Option<&str>, count: usize) -> Vec<&'a str> {
    if let Some(mark) = mark {
        return text.rsplitn(count, mark).collect();
    }
    let (mut parts, mut rest) = (Vec::new(), text.trim_end());
    while let Some((before, last)) = rest.rsplit_once(char::is_whitespace).filter(|_| parts.len() + 1 < count)
    {
        parts.push(last);
        rest = before.trim_end();
    }
    parts.extend((!rest.is_empty()).then_some(rest));
    parts
}

/// Turns `'%s' % value` into a filter, since an operator cannot be given a new meaning.
pub(crate) fn with_percent_filters(source: &str) -> String {
    let tokens: Vec<(Token<'_>, Span)> =
        tokenize(source, false, Default::default()).map_while(Result::ok).collect();
    let mut edits = Vec::new();
    for (at, pair) in tokens.windows(2).enumerate() {
        if let [(Token::Str(_) | Token::String(_), _), (Token::Mod, sign)] = pair
            && let Some(end) = end_of_operand(&tokens[at + 2..])
        {
            edits.push((sign.start_offset as usize..sign.end_offset as usize, "|percent_operator("));
            edits.push((end..end, ")"));
        }
    }
    edits.sort_by_key(|(place, _)| std::cmp::Reverse(place.start));
    let mut source = source.to_owned();
    edits.into_iter().for_each(|(place, text)| source.replace_range(place, text));
    source
}

/// An operand is a name, a literal or a bracket, and any attributes, calls, indices and filters after it.
fn end_of_operand(tokens: &[(Token<'_>, Span)]) -> Option<usize> {
    let (mut depth, mut wants_a_word, mut end) = (0, true, None);
    for (token, span) in tokens {
        match token {
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => depth += 1,
            Token::ParenClose | Token::BracketClose | Token::BraceClose if depth > 0 => depth -= 1,
            Token::Dot | Token::Pipe => {}
            _ if depth > 0 || wants_a_word => {}
            _ => break,
        }
        (wants_a_word, end) =
            (matches!(token, Token::Dot | Token::Pipe | Token::Minus), Some(span.end_offset as usize));
    }
    end
}
