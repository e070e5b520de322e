//! Finds the assistant's replies in a conversation, for any chat template: a reply is what the
//! template adds to the prompt that asks for it.

use std::ops::Range;

use anekit_base::{Error, Result};

use crate::Message;

/// The bytes of `whole` that hold the last of `messages` and the mark that ends its turn.
/// `render` takes messages, and whether to ask for a reply.
pub(crate) fn locate(
    whole: &str,
    messages: &[Message],
    render: impl Fn(&[Message], bool) -> Result<String>,
) -> Result<Range<usize>> {
    let Some((reply, before @ [_, ..])) = messages.split_last() else {
        return Err(Error::invalid("the assistant speaks first", "begin with a user's message"));
    };
    let (prompt, content) = (render(before, true)?, reply.content.trim());
    let (start, end) = (shared_length(whole, &prompt), shared_length(whole, &render(messages, false)?));
    let turn = whole.get(start..end).unwrap_or_default();
    // Some prompts go on, with an opening `<think>` for example, where a finished turn has its words.
    let follows_prompt = start == prompt.len() || turn.trim_start().starts_with(content);
    if !follows_prompt || !turn.contains(content) {
        return Err(Error::unsupported(
            format!("the chat template drops or rewrites message {}, or what precedes it", messages.len()),
            "write the conversation out as the model should see it, under the key \"text\"",
        ));
    }
    // Generation stops at the mark, so the line break after it is never the model's to write.
    let has_mark = !turn.trim_end().ends_with(content) || content.is_empty();
    Ok(start..if has_mark { start + turn.trim_end().len() } else { end })
}

fn shared_length(whole: &str, part: &str) -> usize {
    whole.floor_char_boundary(whole.bytes().zip(part.bytes()).take_while(|(a, b)| a == b).count())
}
