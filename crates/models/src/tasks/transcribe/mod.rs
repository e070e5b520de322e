//! Speech to text with Whisper, in windows of 30 seconds that follow its own timestamps.

pub mod bundle;
mod transcript;
mod vocabulary;
mod window;

use std::ops::ControlFlow;
use std::path::Path;

use anekit_base::{Error, Event, Keys, Reporter, Result, files};
use anekit_media::{Audio, SAMPLE_RATE, Spectrogram, WINDOW_FRAMES};
use anekit_runtime::Settings;
use anekit_text::{GenerationDefaults, Tokenizer, log_total};
use serde::Deserialize;

pub use self::transcript::{Segment, Transcript, TranscriptFormat, Window};
use self::vocabulary::{Vocabulary, english_only};
use super::generate::sampled_logits;
use super::{Purpose, Samples};
use crate::config::UNKNOWN_KEY;
use crate::run::decoder::{Decoder, Input};
use crate::{Description, Files, ModelKind, Pipeline};

const FRAMES_PER_SECOND: f64 = 100.0;
/// Those of generation_config.json that [`Preferences`] holds, or that the tokenizer says too.
const OWN_KEYS: &str = "is_multilingual language task forced_decoder_ids max_initial_timestamp_index lang_to_id task_to_id \
    no_timestamps_token_id prev_sot_token_id return_timestamps alignment_heads";
/// Made by tools/fixtures/speech_sample.
const SAMPLE: (&[u8], &str) = (
    include_bytes!("sample.ogg"),
    " The ferry leaves the harbor at seven, rain or shine. Would you like tea, or just a glass of water?",
);

/// How to transcribe.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TranscribeOptions {
    language: Option<String>,
    translate: bool,
    prompt: String,
}

impl TranscribeOptions {
    /// Detects the language, and writes what is said in it.
    pub fn new() -> Self {
        Self::default()
    }

    /// The spoken language, as a code such as `fr` or by its name in English.
    pub fn language(self, language: impl Into<String>) -> Self {
        Self { language: Some(language.into()), ..self }
    }

    /// Writes English, whatever is spoken.
    pub fn translate(self, translate: bool) -> Self {
        Self { translate, ..self }
    }

    /// Text that is taken to precede each window, to suggest names and spellings.
    pub fn prompt(self, prompt: impl Into<String>) -> Self {
        Self { prompt: prompt.into(), ..self }
    }
}

#[derive(Default, Deserialize)]
struct Preferences {
    is_multilingual: Option<bool>,
    language: Option<String>,
    task: Option<String>,
    forced_decoder_ids: Option<Vec<(usize, Option<u32>)>>,
    max_initial_timestamp_index: Option<usize>,
}

pub struct Transcriber {
    decoder: Decoder,
    tokenizer: Tokenizer,
    vocabulary: Vocabulary,
    defaults: GenerationDefaults,
    /// What the model's authors chose, where the caller does not.
    preferred: TranscribeOptions,
    latest_start: Option<usize>,
    reporter: Reporter,
}

impl Transcriber {
    pub fn load(model: &Path, adapter: Option<&Path>, settings: &Settings) -> Result<Self> {
        let pipeline = Pipeline::open(model, adapter, settings)?.expect(&[ModelKind::Transcriber], model)?;
        let ((tokenizer, vocabulary, defaults, own), parts) =
            pipeline.load(settings, |description, folder| {
                let (path, defaults) = (
                    folder.join("generation_config.json"),
                    GenerationDefaults::open_without(folder, OWN_KEYS)?,
                );
                defaults.refusal.clone().map_or(Ok(()), Err)?;
                let own: Preferences =
                    if path.exists() { files::read_json(&path)? } else { Preferences::default() };
                let (tokenizer, size) = (
                    Tokenizer::open(folder)?,
                    if let Description::Decoder(spec) = description { spec.vocabulary } else { 0 },
                );
                // The English-only models have one token fewer.
                let vocabulary =
                    Vocabulary::of(&tokenizer, size, own.is_multilingual.unwrap_or(size != 51864))?;
                Ok((tokenizer, vocabulary, defaults, own))
            })?;
        let is_forced =
            |token: u32| own.forced_decoder_ids.iter().flatten().any(|(_, id)| *id == Some(token));
        let forced = vocabulary.languages.iter().find(|(_, id)| is_forced(*id)).map(|(code, _)| code.clone());
        let translate = own.task.as_ref().map_or(is_forced(vocabulary.translate), |task| task == "translate");
        let preferred =
            TranscribeOptions { language: own.language.clone().or(forced), translate, prompt: String::new() };
        let (latest_start, reporter) = (own.max_initial_timestamp_index, settings.reporter.clone());
        Ok(Self {
            decoder: Decoder::new(parts)?,
            tokenizer,
            vocabulary,
            defaults,
            preferred,
            latest_start,
            reporter,
        })
    }

    pub fn device(&self) -> String {
        self.decoder.device()
    }

    /// The language if it is settled, the task's token if there is one, and the tokens before the first.
    fn settle(&self, options: &TranscribeOptions) -> Result<(Option<Language>, Option<u32>, Vec<u32>)> {
        let Vocabulary { languages, translate, transcribe, earlier, .. } = &self.vocabulary;
        let given = options.language.as_deref().or(self.preferred.language.as_deref());
        let language = given
            .or(languages.is_empty().then_some("en"))
            .map(|name| self.vocabulary.language(name))
            .transpose()?;
        if options.translate && languages.is_empty() {
            return Err(english_only());
        }
        let task = if options.translate || self.preferred.translate { translate } else { transcribe };
        let (mut before, most) = (Vec::new(), self.decoder.spec().context / 2);
        if !options.prompt.trim().is_empty() {
            before = [vec![*earlier], self.tokenizer.encode_plain(&format!(" {}", options.prompt.trim()))?]
                .concat();
        }
        if before.len() > most || before.iter().any(|&token| token as usize >= self.decoder.spec().vocabulary)
        {
            return Err(Error::invalid(
                format!("the prompt has {} tokens, and the model takes {most}", before.len()),
                "shorten it",
            ));
        }
        Ok((language, (!languages.is_empty()).then_some(*task), before))
    }

    pub fn validate(&self, options: &TranscribeOptions) -> Result<()> {
        self.settle(options).map(drop)
    }

    /// `on_window` gets the segments of each window in turn, which may be none.
    pub fn transcribe(
        &mut self,
        audio: Audio,
        options: &TranscribeOptions,
        on_window: &mut dyn FnMut(&[Segment]) -> ControlFlow<()>,
    ) -> Result<Transcript> {
        let ((mut language, task, before), loading) = (self.settle(options)?, self.decoder.costs().loading);
        let sound = Spectrogram::of(audio, self.decoder.spec().mels().unwrap_or(0))?;
        let (mut segments, mut seek, total) = (Vec::new(), 0, sound.seconds().ceil() as u64);
        self.decoder.prepare(
            before.len() + 3,
            self.decoder.spec().context - before.len() - 3,
            false,
            &self.reporter,
        )?;
        while seek < sound.frames() {
            self.reporter.send(Event::Transcribing { done: (seek as f64 / FRAMES_PER_SECOND) as u64, total });
            let (frames, count, mut heard) =
                ((sound.frames() - seek).min(WINDOW_FRAMES), segments.len(), window::Attempt::default());
            if !sound.is_silent(seek)? {
                self.decoder.encode(Input::Spectrogram(&sound.window(seek)?))?;
                let (no_speech, likeliest) = self.listen()?;
                let spoken = language.clone().or(likeliest);
                let opening = [Some(self.vocabulary.start), spoken.as_ref().and_then(|(_, id)| *id), task];
                heard = self.decode(
                    &Vec::from_iter(before.iter().copied().chain(opening.into_iter().flatten())),
                    no_speech,
                )?;
                heard.window = Window { frame: seek, no_speech, ..heard.window };
                language = if heard.tokens.is_empty() { language } else { spoken };
            }
            let (timed, settled) = window::segments(&heard.tokens, self.vocabulary.first_time, frames);
            for (span, tokens) in timed {
                let words =
                    Vec::from_iter(tokens.iter().copied().filter(|&token| token < self.vocabulary.end));
                let [start, end] =
                    span.map(|frame| ((seek + frame) as f64 / FRAMES_PER_SECOND).min(sound.seconds()));
                let text = self.tokenizer.decode(&words)?;
                segments.extend((!text.trim().is_empty()).then_some(Segment {
                    start,
                    end,
                    text,
                    tokens: words,
                    window: heard.window,
                }));
            }
            seek += if settled == 0 { frames } else { settled };
            if on_window(&segments[count..]).is_break() {
                break;
            }
        }
        self.reporter.send(Event::Transcribing { done: total, total });
        Ok(Transcript {
            text: segments
                .iter()
                .map(|segment: &Segment| segment.text.as_str())
                .collect::<String>()
                .trim()
                .into(),
            language: language.map(|(code, _)| code),
            segments,
            audio_s: sound.seconds(),
            loading: self.decoder.costs().loading - loading,
        })
    }

    /// From the logits after the first token: how likely it is that nobody speaks, and the likeliest language.
    fn listen(&mut self) -> Result<(f64, Option<Language>)> {
        let (logits, Vocabulary { no_speech, languages, .. }) =
            (self.decoder.feed(&[self.vocabulary.start])?, &self.vocabulary);
        let likeliest =
            languages.iter().max_by(|(_, a), (_, b)| logits[*a as usize].total_cmp(&logits[*b as usize]));
        Ok((
            (f64::from(logits[*no_speech as usize]) - log_total(logits)).exp(),
            likeliest.map(|(code, id)| (code.clone(), Some(*id))),
        ))
    }
}

/// A code, and its token if the model has one.
type Language = (String, Option<u32>);

/// Refuses a checkpoint whose spectrogram is not Whisper's.
pub fn check_features(files: &Files, mels: usize) -> Result<()> {
    const FILE: &str = "preprocessor_config.json";
    let (mels, known) =
        (mels.to_string(), &["feature_extractor_type processor_class mel_filters return_attention_mask"]);
    let neutral = &[
        ("feature_size", mels.as_str()),
        ("sampling_rate", "16000"),
        ("chunk_length", "30"),
        ("n_samples", "480000"),
        ("nb_max_frames", "3000"),
        ("n_fft", "400"),
        ("hop_length", "160"),
        ("dither", "0"),
        ("padding_value", "0"),
        ("padding_side", r#""right""#),
    ];
    Keys { known, neutral }
        .check(&files.optional_json("", FILE)?, UNKNOWN_KEY)
        .map_err(|error| error.within(FILE))
}

/// A short clip, and a window that is full of it, quiet and in noise.
fn sample_windows(mels: usize) -> Result<[Vec<f32>; 2]> {
    let (speech, mut random) = (
        Audio::from_bytes("the sample", SAMPLE.0.into())?.samples(SAMPLE_RATE)?,
        fastrand::Rng::with_seed(0),
    );
    let noisy = speech
        .iter()
        .cycle()
        .take(30 * SAMPLE_RATE as usize)
        .map(|value| 0.1 * value + 0.002 * (random.f32() - 0.5))
        .collect();
    let window = |samples| Spectrogram::of(Audio::from_samples(samples, SAMPLE_RATE)?, mels)?.window(0);
    Ok([window(speech)?, window(noisy)?])
}

/// What is said in each of [`sample_windows`], in at most `most` of a model's `size` tokens.
fn sample_tokens(tokenizer: &Tokenizer, size: usize, most: usize) -> Result<[Vec<u32>; 2]> {
    let Vocabulary { start, transcribe, first_time, languages, .. } =
        Vocabulary::of(tokenizer, size, size != 51864)?;
    let opening =
        [start].into_iter().chain(languages.first().into_iter().flat_map(|(_, id)| [*id, transcribe]));
    let words = tokenizer.encode_plain(SAMPLE.1)?;
    Ok([1, 5].map(|times| {
        let said = words.repeat(times).into_iter().filter(|&token| (token as usize) < size);
        opening.clone().chain([first_time]).chain(said).take(most).collect()
    }))
}

/// The decoder is given what is said.
pub fn samples(tokenizer: Tokenizer, mels: usize, purpose: Purpose<'_>) -> Result<Samples<'static>> {
    let windows = purpose.refuse_texts().and_then(|()| sample_windows(mels))?;
    Ok(Box::new(move |parts| {
        let mut decoder = Decoder::new(parts)?;
        let spec = decoder.spec();
        let tokens = sample_tokens(&tokenizer, spec.vocabulary, spec.prefill_width.min(spec.context))?;
        let logits =
            |(sound, tokens): (&Vec<f32>, _)| sampled_logits(&mut decoder, Input::Spectrogram(sound), tokens);
        windows.iter().zip(tokens.iter().map(Vec::as_slice)).map(logits).collect()
    }))
}
