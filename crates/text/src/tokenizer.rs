//! A model's tokenizer, loaded from its folder.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anekit_base::files::{TextReader, read_text};
use anekit_base::{Error, Result};
use tokenizers::models::bpe::BPE;
use tokenizers::{
    DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl,
    TruncationDirection,
};

use crate::chat::Variables;
use crate::control::Controls;
use crate::long_text::{self, Located};
use crate::settings::{ChatTemplates, Settings};
use crate::stream::{Pieces, TextStream};
use crate::tools::Habits;
use crate::{Conversation, Message, chat};
use crate::{bytes, replies, vocabulary};

pub(crate) const CANNOT_ENCODE: &str = "the tokenizer cannot encode this text";

type BpeTokenizer =
    TokenizerImpl<BPE, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;

/// Turns text and conversations into token ids, and ids into text.
pub struct Tokenizer {
    pub(crate) inner: Arc<tokenizers::Tokenizer>,
    pub(crate) pieces: Pieces,
    controls: Controls,
    templates: Option<ChatTemplates>,
    /// Variables for the template, such as `eos_token`.
    named_tokens: Vec<(String, String)>,
    /// Whether `tokenizer.json` wants a long text to lose its start.
    pub(crate) cuts_start: bool,
    /// These two are made when first needed.
    pub(crate) habits: OnceLock<Habits>,
    pub(crate) grammars: OnceLock<Result<llguidance::ParserFactory>>,
}

impl Tokenizer {
    /// Every file that this type or [`GenerationDefaults`](crate::GenerationDefaults) may read.
    /// Without the first, [`Self::OLDER_FILES`] are read in its place.
    pub const FILES: &[&str] = &[
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "chat_template.jinja",
        "generation_config.json",
        "config.json",
    ];

    /// A model that has this file is refused.
    pub const REFUSED_FILE: &str = "additional_chat_templates/default.jinja";

    pub const OLDER_FILES: [&str; 3] = vocabulary::FILES;

    /// Those of its files that `folder` has.
    pub fn files_in(folder: &Path) -> Vec<&'static str> {
        let older = Self::OLDER_FILES.iter().filter(|_| !folder.join(Self::FILES[0]).exists());
        Self::FILES.iter().chain(older).copied().filter(|name| folder.join(name).exists()).collect()
    }

    pub fn exists_in(folder: &Path) -> bool {
        Self::files_in(folder).iter().any(|name| *name == Self::FILES[0] || Self::OLDER_FILES.contains(name))
    }

    /// Reads the tokenizer of the model in `folder`.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::with_settings(folder, Settings::read(folder, None)?)
    }

    pub(crate) fn with_settings(folder: &Path, settings: Settings) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let is_older = folder.is_dir() && !path.exists();
        let json =
            if is_older { vocabulary::tokenizer_json(folder, settings.class())? } else { read_text(&path)? };
        Self::new(&path, &json, settings)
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

    fn new(path: &Path, json: &str, mut settings: Settings) -> Result<Self> {
        let mut cuts_start = false;
        let inner = guarded(format_args!("{} is not a valid tokenizer", path.display()), || {
            // The largest vocabularies are BPE, and are read twice as fast when that is known beforehand.
            let mut inner = serde_json::from_str::<BpeTokenizer>(json)
                .map(tokenizers::Tokenizer::from)
                .or_else(|_| json.parse())?;
            cuts_start = inner.get_truncation().is_some_and(|cut| cut.direction == TruncationDirection::Left);
            settings.add_class_tokens(&inner);
            settings.apply(&mut inner)?;
            Ok(Arc::new(inner))
        })?;
        Ok(Self {
            pieces: Pieces::new(Arc::clone(&inner))?,
            controls: Controls::of(&inner, settings.chat_control_tokens.as_deref().unwrap_or_default()),
            cuts_start,
            habits: OnceLock::new(),
            grammars: OnceLock::new(),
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
        guarded(CANNOT_ENCODE, || Ok(self.inner.encode_fast(text, true)?.get_ids().to_vec()))
    }

    /// The ids of `text` alone. Control tokens in it stay text.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        let (marked, tokenizer) = self.controls.disarm(&[Message::new("", text)], &self.inner)?;
        Ok(locate(tokenizer, &marked[0].content)?.iter().map(|token| token.id).collect())
    }

    pub fn id_of(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    pub fn token_of(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// The same as [`Self::encode`], in little more memory than the ids take.
    pub fn encode_long(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_up_to(text, usize::MAX)
    }

    /// The same, but it may stop once there are more than `limit` ids.
    pub fn encode_up_to(&self, text: &str, limit: usize) -> Result<Vec<u32>> {
        let framed = guarded(CANNOT_ENCODE, || self.inner.encode_fast("a", true))?;
        let added = framed.get_special_tokens_mask();
        let (Some(first), Some(last)) =
            (added.iter().position(|&flag| flag == 0), added.iter().rposition(|&flag| flag == 0))
        else {
            return self.encode(text);
        };
        let mut ids = framed.get_ids()[..first].to_vec();
        long_text::encode(text, limit, |piece| locate(&self.inner, piece), &mut ids)?;
        ids.extend(&framed.get_ids()[last + 1..]);
        Ok(ids)
    }

    /// The first `count` ids of a text file, of which little more is read than they need.
    pub fn encode_file(&self, path: &Path, count: usize) -> Result<Vec<u32>> {
        /// Where a text is cut changes no token this far before.
        const MARGIN: usize = 256;
        let (mut file, mut text, enough) =
            (TextReader::open(path)?, String::new(), count.saturating_add(MARGIN));
        loop {
            let has_more = file.read(text.len().max(1 << 16), &mut text)?;
            let mut ids = self.encode_up_to(&text, enough)?;
            if !has_more || ids.len() > enough {
                ids.truncate(count);
                return Ok(ids);
            }
        }
    }

    /// Whether the model comes with a template for conversations.
    pub fn has_chat_template(&self) -> bool {
        self.templates.is_some()
    }

    /// The ids of a conversation, ending where the assistant's answer begins. It may stop once there are more
    /// than `limit`. Only the template writes control tokens.
    pub fn encode_chat(&self, messages: &[Message], limit: usize) -> Result<Vec<u32>> {
        self.encode_conversation(&Conversation::new(messages.into()), limit)
    }

    /// What the template is given, with no control token in it, and the tokenizer for the result.
    fn disarmed(
        &self,
        conversation: &Conversation,
    ) -> Result<(Vec<Message>, Variables, &tokenizers::Tokenizer)> {
        let (mut messages, variables) = conversation.for_template(self)?;
        // These are a user's text too.
        messages.push(Message::new("", serde_json::Value::from(variables).to_string()));
        let (mut messages, tokenizer) = self.controls.disarm(&messages, &self.inner)?;
        let variables =
            serde_json::from_str(&messages.pop().unwrap_or_default().content).map_err(|error| {
                Error::invalid(
                    format!("the tools or variables cannot be passed on: {error}"),
                    "nest them less deeply",
                )
            })?;
        Ok((messages, variables, tokenizer))
    }

    /// [`Self::encode_chat`] with tools and the template's variables.
    pub fn encode_conversation(&self, conversation: &Conversation, limit: usize) -> Result<Vec<u32>> {
        let (messages, variables, tokenizer) = self.disarmed(conversation)?;
        let mut ids = Vec::new();
        long_text::encode(
            &self.render_with(&messages, true, &variables)?,
            limit,
            |piece| locate(tokenizer, piece),
            &mut ids,
        )?;
        Ok(ids)
    }

    /// The ids of a finished conversation, each with whether it is part of a reply that `is_learnt`, end of turn
    /// included. Of the replies that begin after `limit` tokens only one is marked.
    pub fn encode_replies(
        &self,
        conversation: &Conversation,
        is_learnt: &[bool],
        limit: usize,
    ) -> Result<Vec<(u32, bool)>> {
        let (messages, variables, tokenizer) = self.disarmed(conversation)?;
        let render = |part: &[Message], asks| self.render_with(part, asks, &variables);
        let whole = render(&messages, false)?;
        let tokens = locate(tokenizer, &whole)?;
        let mut marked: Vec<_> = tokens.iter().map(|token| (token.id, false)).collect();
        let replies = (0..messages.len()).filter(|&turn| messages[turn].role == "assistant");
        for (turn, _) in replies.zip(is_learnt).filter(|(_, is_learnt)| **is_learnt) {
            let reply = replies::locate(&whole, (&messages, turn), render)?;
            let first = tokens.partition_point(|token| token.bytes.end <= reply.words.start);
            let [words_end, closing_end] = [reply.words.end, reply.closing_end]
                .map(|end| tokens.partition_point(|token| token.bytes.start < end));
            let mark = (words_end..closing_end).find(|&at| self.controls.contains(tokens[at].id));
            let end = mark.map_or(closing_end, |at| at + 1);
            marked[first..end.max(first)].iter_mut().for_each(|(_, is_reply)| *is_reply = true);
            if first >= limit {
                break;
            }
        }
        Ok(marked)
    }

    pub(crate) fn template_mentions(&self, word: &str) -> bool {
        let mentions = |templates, has_tools| {
            chat::template_for(templates, has_tools).is_ok_and(|source| source.contains(word))
        };
        self.templates.iter().any(|templates| mentions(templates, false) || mentions(templates, true))
    }

    pub(crate) fn render_with(
        &self,
        messages: &[Message],
        asks_for_reply: bool,
        variables: &Variables,
    ) -> Result<String> {
        let templates = self.templates.as_ref().ok_or_else(|| {
            Error::invalid(
                "this model has no chat template",
                "give it plain text to continue, or use an instruction-tuned version of it",
            )
        })?;
        chat::render(templates, &self.named_tokens, messages, asks_for_reply, variables)
    }

    /// The id of the tokenizer's end token. A model may have more: see
    /// [`GenerationDefaults`](crate::GenerationDefaults).
    pub fn eos_id(&self) -> Option<u32> {
        self.named_id("eos_token")
    }

    /// The id of the token that the tokenizer's config calls `name`, such as `bos_token`.
    pub fn named_id(&self, name: &str) -> Option<u32> {
        self.named(name).map(|(_, id)| id)
    }

    pub(crate) fn named(&self, name: &str) -> Option<(String, u32)> {
        let (_, token) = self.named_tokens.iter().find(|(known, _)| known == name)?;
        Some((token.clone(), self.inner.token_to_id(token)?))
    }

    /// One more than the largest id.
    pub fn vocabulary(&self) -> usize {
        self.inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1)
    }

    /// The text of `ids`, without special tokens and ids outside the vocabulary.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        decode(&self.inner, ids)
    }

    /// What a token adds to a text. A special one gives its name.
    pub fn bytes_of(&self, id: u32) -> Result<Vec<u8>> {
        Ok(self
            .pieces
            .shown(id, true, false)?
            .unwrap_or_else(|| self.token_of(id).unwrap_or_default().into()))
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

fn locate(tokenizer: &tokenizers::Tokenizer, text: &str) -> Result<Vec<Located>> {
    let encoding = guarded(CANNOT_ENCODE, || tokenizer.encode(text, false))?;
    let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
    Ok(tokens.map(|(&id, &(start, end))| Located { id, bytes: start..end }).collect())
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
