//! What the files beside `tokenizer.json` add to it.

use std::collections::BTreeMap;
use std::path::Path;

use anekit_base::Result;
use anekit_base::files::{read_json, read_text};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokenizers::decoders::sequence::Sequence;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper};

/// A file that is not there reads as the default.
pub(crate) fn read_optional<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if path.exists() { read_json(path) } else { Ok(T::default()) }
}

/// `tokenizer_config.json`, with the files that override parts of it merged in.
#[derive(Default, Deserialize)]
pub(crate) struct Settings {
    pub chat_template: Option<ChatTemplates>,
    added_tokens_decoder: Option<BTreeMap<String, Value>>,
    tokenizer_class: Option<String>,
    add_prefix_space: Option<bool>,
    legacy: Option<bool>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "chat_template must be a string or a list of names and templates")]
pub(crate) enum ChatTemplates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
pub(crate) struct NamedTemplate {
    pub name: String,
    pub template: String,
}

impl Settings {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut settings: Self = read_optional(&folder.join("tokenizer_config.json"))?;
        // A config that lists its added tokens is recent enough to name its special ones too.
        if settings.added_tokens_decoder.is_none() {
            settings.others.extend(read_optional::<Map<_, _>>(&folder.join("special_tokens_map.json"))?);
        }
        let template = folder.join("chat_template.jinja");
        if template.exists() {
            settings.chat_template = Some(ChatTemplates::One(read_text(&template)?));
        }
        Ok(settings)
    }

    /// `bos_token`, `eos_token` and the like.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&str, AddedToken)> {
        let named = self.others.iter().filter(|(name, _)| name.ends_with("_token"));
        named.filter_map(|(name, value)| Some((name.as_str(), added_token(value, true)?)))
    }

    /// Makes the changes that `transformers` makes on loading.
    pub fn apply(&self, tokenizer: &mut tokenizers::Tokenizer) -> tokenizers::Result<()> {
        tokenizer.with_truncation(None)?.with_padding(None);
        self.apply_llama_spacing(tokenizer)?;

        let known = tokenizer.get_added_tokens_decoder();
        let mut listed: Vec<(u32, AddedToken)> = (self.added_tokens_decoder.iter().flatten())
            .filter_map(|(id, value)| Some((id.parse().ok()?, added_token(value, false)?)))
            .filter(|(id, token)| known.get(id) != Some(token))
            .collect();
        listed.sort_by_key(|(id, _)| *id);
        if !listed.is_empty() {
            tokenizer.add_tokens(listed.into_iter().map(|(_, token)| token))?;
        }

        let known = tokenizer.get_added_vocabulary().get_vocab();
        let extra = ["additional_special_tokens", "extra_special_tokens"]
            .into_iter()
            .filter_map(|key| self.others.get(key)?.as_array())
            .flatten()
            .filter_map(|value| added_token(value, true));
        let named = self.named_tokens().map(|(_, token)| token);
        let special: Vec<_> =
            named.chain(extra).filter(|token| !known.contains_key(&token.content)).collect();
        if !special.is_empty() {
            tokenizer.add_special_tokens(special)?;
        }
        Ok(())
    }

    /// Files converted from SentencePiece put a space after every special token, which the models
    /// were not trained on. `transformers` replaces that part of them by what the config says.
    fn apply_llama_spacing(&self, tokenizer: &mut tokenizers::Tokenizer) -> tokenizers::Result<()> {
        let is_llama = self.tokenizer_class.as_ref().is_some_and(|class| class.starts_with("LlamaTokenizer"));
        if !is_llama || !matches!(tokenizer.get_model(), ModelWrapper::BPE(model) if model.byte_fallback) {
            return Ok(());
        }
        let scheme = match (self.add_prefix_space, self.legacy) {
            (Some(false), _) => PrependScheme::Never,
            (_, Some(true)) => PrependScheme::Always,
            _ => PrependScheme::First,
        };
        if let (PrependScheme::Never, Some(DecoderWrapper::Sequence(steps))) =
            (scheme, tokenizer.get_decoder())
        {
            let kept = steps.get_decoders().iter().filter(|step| !matches!(step, DecoderWrapper::Strip(_)));
            let decoder = Sequence::new(kept.cloned().collect());
            tokenizer.with_decoder(Some(decoder));
        }
        tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
        tokenizer.with_pre_tokenizer(Some(Metaspace::new('\u{2581}', scheme, false)));
        Ok(())
    }
}

/// A token is saved as its text, or as an object with its text and flags.
fn added_token(value: &Value, always_special: bool) -> Option<AddedToken> {
    let content = value.as_str().or_else(|| value["content"].as_str()).filter(|text| !text.is_empty())?;
    let flag = |name: &str| value[name].as_bool();
    let special = always_special || flag("special") == Some(true);
    let token = AddedToken::from(content, special)
        .single_word(flag("single_word") == Some(true))
        .lstrip(flag("lstrip") == Some(true))
        .rstrip(flag("rstrip") == Some(true))
        .normalized(flag("normalized").unwrap_or(!special));
    Some(token)
}
