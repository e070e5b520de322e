//! A model's tokenizer, loaded from its folder.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use anekit_base::files::read_text;
use anekit_base::{Error, Result};

use crate::chat::{self, Message};
use crate::long_text::{self, Located};
use crate::settings::{ChatTemplates, Settings};
use crate::stream::{Pieces, TextStream};
use crate::{bytes, replies};

pub(crate) const CANNOT_ENCODE: &str = "the tokenizer cannot encode this text";

/// Turns text and conversations into token ids, and ids into text.
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    pieces: Pieces,
    templates: Option<ChatTemplates>,
    /// Variables for the template, such as `eos_token`.
    named_tokens: Vec<(String, String)>,
}

impl Tokenizer {
    /// Every file that this type or [`GenerationDefaults`](crate::GenerationDefaults) may read.
    /// Only the first is required.
    pub const FILES: &[&str] = &[
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "generation_config.json",
        "config.json",
    ];

    /// Reads the tokenizer of the model in `folder`.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        if folder.is_dir() && !path.exists() {
            return Err(Error::invalid(
                format!("{} has no tokenizer.json", folder.display()),
                "copy it from the original model, or write it with transformers: \
                 AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)",
            ));
        }
        Self::new(&path, &read_text(&path)?, Settings::read(folder)?)
    }

    /// The built-in tokenizer, whose tokens are the 256 bytes, a beginning and an end.
    pub fn of_bytes() -> Result<Self> {
        let settings = serde_json::from_value(bytes::config_json());
        let settings = settings.map_err(|error| Error::internal(error.to_string()))?;
        Self::new(Path::new(Self::FILES[0]), &bytes::tokenizer_json().to_string(), settings)
    }

    /// The names and contents of the files that hold [`Self::of_bytes`].
    pub fn files_of_bytes() -> [(&'static str, String); 2] {
        [(Self::FILES[0], bytes::tokenizer_json()), (Self::FILES[1], bytes::config_json())]
            .map(|(name, json)| (name, format!("{json:#}\n")))
    }

    fn new(path: &Path, json: &str, settings: Settings) -> Result<Self> {
        let inner = guarded(format_args!("{} is not a valid tokenizer", path.display()), || {
            let mut inner = json.parse()?;
            settings.apply(&mut inner)?;
            Ok(Arc::new(inner))
        })?;
        Ok(Self {
            pieces: Pieces::new(Arc::clone(&inner))?,
            inner,
            named_tokens: settings.named_tokens().map(|(name, token)| (name.into(), token.content)).collect(),
            templates: settings.chat_template,
        })
    }

    pub(crate) fn into_inner(self) -> tokenizers::Tokenizer {
        // With its other owner gone, the vocabulary need not be copied.
        drop(self.pieces);
        Arc::unwrap_or_clone(self.inner)
    }

    /// The ids of `text`, with the special tokens that the tokenizer puts around any text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, true)
    }

    /// The same as [`Self::encode`], in little more memory than the ids take.
    pub fn encode_long(&self, text: &str) -> Result<Vec<u32>> {
        let probe = &text[..text.ceil_char_boundary(64)];
        let framed = guarded(CANNOT_ENCODE, || self.inner.encode_fast(probe, true))?;
        let added = framed.get_special_tokens_mask();
        let (Some(first), Some(last)) =
            (added.iter().position(|&flag| flag == 0), added.iter().rposition(|&flag| flag == 0))
        else {
            return self.encode(text);
        };
        let mut ids = framed.get_ids()[..first].to_vec();
        long_text::encode(text, |piece| self.locate(piece), &mut ids)?;
        ids.extend(&framed.get_ids()[last + 1..]);
        Ok(ids)
    }

    /// Whether the model comes with a template for conversations.
    pub fn has_chat_template(&self) -> bool {
        self.templates.is_some()
    }

    /// The ids of a conversation, ending where the assistant's answer begins.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        // The template writes every special token itself.
        self.ids(&self.render(messages, true)?, false)
    }

    /// The ids of a finished conversation, each with whether it is part of one of the assistant's
    /// replies, end of turn included. Of the replies that begin after `limit` tokens only one is marked.
    pub fn encode_replies(&self, messages: &[Message], limit: usize) -> Result<Vec<(u32, bool)>> {
        let whole = self.render(messages, false)?;
        let tokens = self.locate(&whole)?;
        let mut marked: Vec<_> = tokens.iter().map(|token| (token.id, false)).collect();
        for turn in (0..messages.len()).filter(|&turn| messages[turn].role == "assistant") {
            let reply = replies::locate(&whole, &messages[..=turn], |part, asks| self.render(part, asks))?;
            let first = tokens.partition_point(|token| token.bytes.end <= reply.start);
            let end = tokens.partition_point(|token| token.bytes.start < reply.end);
            marked[first..end.max(first)].iter_mut().for_each(|(_, is_reply)| *is_reply = true);
            if first >= limit {
                break;
            }
        }
        Ok(marked)
    }

    fn render(&self, messages: &[Message], asks_for_reply: bool) -> Result<String> {
        let templates = self.templates.as_ref().ok_or_else(|| {
            Error::invalid(
                "this model has no chat template",
                "give it plain text to continue, or use an instruction-tuned version of it",
            )
        })?;
        chat::render(templates, &self.named_tokens, messages, asks_for_reply)
    }

    fn locate(&self, text: &str) -> Result<Vec<Located>> {
        let encoding = guarded(CANNOT_ENCODE, || self.inner.encode(text, false))?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
        Ok(tokens.map(|(&id, &(start, end))| Located { id, bytes: start..end }).collect())
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        guarded(CANNOT_ENCODE, || Ok(self.inner.encode_fast(text, add_special_tokens)?.get_ids().to_vec()))
    }

    /// The id of the tokenizer's end token. A model may have more: see
    /// [`GenerationDefaults`](crate::GenerationDefaults).
    pub fn eos_id(&self) -> Option<u32> {
        self.named_id("eos_token")
    }

    /// The id of the token that the tokenizer's config calls `name`, such as `bos_token`.
    pub fn named_id(&self, name: &str) -> Option<u32> {
        let (_, token) = self.named_tokens.iter().find(|(known, _)| known == name)?;
        self.inner.token_to_id(token)
    }

    /// One more than the largest id.
    pub fn vocabulary(&self) -> usize {
        self.inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1)
    }

    /// The text of `ids`, without special tokens and ids outside the vocabulary.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        decode(&self.inner, ids)
    }

    /// Decodes the tokens that follow `prompt`, one at a time.
    pub fn stream(&self, prompt: &[u32]) -> TextStream {
        TextStream::new(self.pieces.clone(), prompt)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("named_tokens", &self.named_tokens).finish_non_exhaustive()
    }
}

pub(crate) fn decode(tokenizer: &tokenizers::Tokenizer, ids: &[u32]) -> Result<String> {
    guarded("the tokenizer cannot decode these tokens", || tokenizer.decode(ids, true))
}

/// Calls into `tokenizers`, which panics on some inconsistent files.
pub(crate) fn guarded<T>(
    failure: impl fmt::Display,
    call: impl FnOnce() -> tokenizers::Result<T>,
) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err("it is inconsistent".into()));
    outcome.map_err(|error| {
        Error::invalid(format!("{failure}: {error}"), "fetch a fresh copy of the model's tokenizer.json")
    })
}
