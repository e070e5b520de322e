//! A model's tokenizer, loaded from its folder.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use anekit_base::files::read_text;
use anekit_base::{Error, Result};

use crate::chat::{self, Message};
use crate::settings::{ChatTemplates, Settings};
use crate::stream::{Pieces, TextStream};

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
        let (json, settings) = (read_text(&path)?, Settings::read(folder)?);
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

    /// The ids of `text`, with the special tokens that the tokenizer puts around any text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, true)
    }

    /// Whether the model comes with a template for conversations.
    pub fn has_chat_template(&self) -> bool {
        self.templates.is_some()
    }

    /// The ids of a conversation, ending where the assistant's answer begins.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let templates = self.templates.as_ref().ok_or_else(|| {
            Error::invalid(
                "this model has no chat template",
                "give it plain text to continue, or use an instruction-tuned version of it",
            )
        })?;
        // The template writes every special token itself.
        self.ids(&chat::render(templates, &self.named_tokens, messages)?, false)
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        guarded("the tokenizer cannot encode this text", || {
            Ok(self.inner.encode_fast(text, add_special_tokens)?.get_ids().to_vec())
        })
    }

    /// The id of the tokenizer's end token. A model may have more: see
    /// [`GenerationDefaults`](crate::GenerationDefaults).
    pub fn eos_id(&self) -> Option<u32> {
        let (_, token) = self.named_tokens.iter().find(|(name, _)| name == "eos_token")?;
        self.inner.token_to_id(token)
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
fn guarded<T>(failure: impl fmt::Display, call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err("it is inconsistent".into()));
    outcome.map_err(|error| {
        Error::invalid(format!("{failure}: {error}"), "fetch a fresh copy of the model's tokenizer.json")
    })
}
