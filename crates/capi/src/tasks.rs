//! Generating, embedding, classifying and transcribing.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ops::ControlFlow;

use anekit::{
    Audio, Classification, Classifier, Embeddings, Encoder, GenerateOptions, Image, Prompt, Result, Tensor,
    TranscribeOptions,
};
use anekit_runtime::parsed;
use serde_json::json;

use crate::arguments::{array, c_string, calling_back, file, utf8};
use crate::error::{AnekitError, giving};
use crate::model::{AnekitModel, Loaded, using};
use crate::options::{AnekitOptions, for_call, unknown};
use crate::result::AnekitResult;

/// Receives each piece of text as it comes, in whole characters, on the caller's thread. Return false to cancel:
/// the call then succeeds, with the text so far. It may be NULL.
pub type AnekitTextCallback = Option<unsafe extern "C" fn(text: *const c_char, context: *mut c_void) -> bool>;

/// One turn of a conversation.
#[repr(C)]
pub struct AnekitMessage {
    /// "system", "user" or "assistant". NULL, in the only message, has its content continued with no chat template.
    pub role: *const c_char,
    pub content: *const c_char,
}

unsafe fn tell(callback: AnekitTextCallback, context: *mut c_void, text: &str) -> ControlFlow<()> {
    // SAFETY: the text is a C string, and the context is the caller's.
    let goes_on = callback
        .is_none_or(|callback| calling_back(|| unsafe { callback(c_string(text).as_ptr(), context) }));
    if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
}

unsafe fn prompt(messages: *const AnekitMessage, count: usize) -> Result<Prompt> {
    // SAFETY: each pointer is null or what the header says.
    unsafe {
        match array(messages, count, "messages")? {
            [only] if only.role.is_null() => utf8(only.content, "content").map(Prompt::raw),
            all => {
                let pairs =
                    all.iter().map(|own| Ok((utf8(own.role, "role")?, utf8(own.content, "content")?)));
                pairs.collect::<Result<Vec<_>>>().map(Prompt::messages)
            }
        }
    }
}

unsafe fn all_utf8<'a>(texts: *const *const c_char, count: usize) -> Result<Vec<&'a str>> {
    // SAFETY: it is null or has `count` pointers, each null or a C string.
    unsafe { array(texts, count, "texts")?.iter().map(|&text| utf8(text, "a text")).collect() }
}

/// Answers a conversation. Options: max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, seed, stop,
/// json_schema. Text: the answer. JSON: `finish` ("stop", "length", "context" or "cancelled"), `prompt_tokens`, `tokens`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_generate(
    model: Option<&AnekitModel>,
    messages: *const AnekitMessage,
    count: usize,
    options: Option<&AnekitOptions>,
    callback: AnekitTextCallback,
    context: *mut c_void,
    out: Option<&mut MaybeUninit<*mut AnekitResult>>,
) -> *mut AnekitError {
    giving(out, || {
        let options = for_call(options, GenerateOptions::new(), |options, key, value| {
            Ok(match key {
                "max_tokens" => options.max_tokens(parsed(key, value)?),
                "temperature" => options.temperature(parsed(key, value)?),
                "top_k" => options.top_k(parsed(key, value)?),
                "top_p" => options.top_p(parsed(key, value)?),
                "min_p" => options.min_p(parsed(key, value)?),
                "repetition_penalty" => options.repetition_penalty(parsed(key, value)?),
                "seed" => options.seed(parsed(key, value)?),
                "stop" => options.stop([value]),
                "json_schema" => options.json_schema(value),
                _ => return Err(unknown(key, "those that anekit.h lists for anekit_generate")),
            })
        })?;
        let made = using(model, |loaded| match loaded {
            // SAFETY: the messages and the callback are what the header says.
            Loaded::Language(model) => unsafe {
                model.stream(prompt(messages, count)?, &options, |text| tell(callback, context, text))
            },
            other => Err(other.misused()),
        })?;
        let json = json!({ "finish": made.finish.name(), "prompt_tokens": made.prompt_tokens, "tokens": made.tokens });
        Ok(AnekitResult::new(&made.text, &json))
    })
}

fn embedded(
    model: Option<&AnekitModel>,
    embed: impl FnOnce(&mut Encoder) -> Result<Embeddings>,
) -> Result<AnekitResult> {
    using(model, |loaded| {
        let Loaded::Embedder(model) = loaded else { return Err(loaded.misused()) };
        let Embeddings { rows, tokens, truncated, .. } = embed(model)?;
        let tensor = Tensor::from_f32(&[rows.len(), model.dim()], &rows.concat())?;
        Ok(AnekitResult::new("", &json!({ "tokens": tokens, "truncated": truncated }))
            .with("embeddings", &tensor))
    })
}

/// Option: prompt, the name of one of the model's own, such as "query". Tensor: a row of fp32 for each text.
/// JSON: `tokens`, and how many texts were `truncated`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_embed(
    model: Option<&AnekitModel>,
    texts: *const *const c_char,
    count: usize,
    options: Option<&AnekitOptions>,
    out: Option<&mut MaybeUninit<*mut AnekitResult>>,
) -> *mut AnekitError {
    giving(out, || {
        let named = |_, key: &str, value: &str| {
            if key == "prompt" { Ok(Some(value.to_owned())) } else { Err(unknown(key, "`prompt`")) }
        };
        // SAFETY: it is null or has `count` texts.
        let (texts, prompt) = (unsafe { all_utf8(texts, count) }?, for_call(options, None, named)?);
        embedded(model, |model| match prompt {
            Some(name) => model.embed_with_prompt(&name, &texts),
            None => model.embed(&texts),
        })
    })
}

unsafe fn image(bytes: *const u8, size: usize) -> Result<[Image; 1]> {
    // SAFETY: it is null or has `size` bytes.
    Image::from_bytes("the image", unsafe { array(bytes, size, "bytes") }?).map(|image| [image])
}

/// As `anekit_embed`, for the contents of a PNG, JPEG or WebP file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_embed_image(
    model: Option<&AnekitModel>,
    bytes: *const u8,
    size: usize,
    out: Option<&mut MaybeUninit<*mut AnekitResult>>,
) -> *mut AnekitError {
    // SAFETY: it is null or has `size` bytes.
    giving(out, || embedded(model, |model| model.embed_images(&unsafe { image(bytes, size) }?)))
}

fn classified(
    model: Option<&AnekitModel>,
    classify: impl FnOnce(&mut Classifier) -> Result<Classification>,
) -> Result<AnekitResult> {
    let Classification { results, truncated, .. } = using(model, |loaded| match loaded {
        Loaded::Classifier(model) => classify(model),
        other => Err(other.misused()),
    })?;
    let best = results.first().and_then(|labels| labels.first()).map_or("", |best| &best.label);
    Ok(AnekitResult::new(best, &json!({ "results": results, "truncated": truncated })))
}

/// Text: the first text's best label. JSON: `results`, for each text a list of `label` and `score`, best first, or
/// of spans; and how many texts were `truncated`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_classify(
    model: Option<&AnekitModel>,
    texts: *const *const c_char,
    count: usize,
    out: Option<&mut MaybeUninit<*mut AnekitResult>>,
) -> *mut AnekitError {
    // SAFETY: it is null or has `count` texts.
    giving(out, || classified(model, |model| model.classify(&unsafe { all_utf8(texts, count) }?)))
}

/// As `anekit_classify`, for the contents of a PNG, JPEG or WebP file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_classify_image(
    model: Option<&AnekitModel>,
    bytes: *const u8,
    size: usize,
    out: Option<&mut MaybeUninit<*mut AnekitResult>>,
) -> *mut AnekitError {
    // SAFETY: it is null or has `size` bytes.
    giving(out, || classified(model, |model| model.classify_images(&unsafe { image(bytes, size) }?)))
}

fn transcribed(
    model: Option<&AnekitModel>,
    audio: Audio,
    options: Option<&AnekitOptions>,
    mut tell: impl FnMut(&str) -> ControlFlow<()>,
) -> Result<AnekitResult> {
    let options = for_call(options, TranscribeOptions::new(), |options, key, value| match key {
        "language" => Ok(options.language(value)),
        "translate" => Ok(options.translate(parsed(key, value)?)),
        "prompt" => Ok(options.prompt(value)),
        _ => Err(unknown(key, "`language`, `translate` or `prompt`")),
    })?;
    let made = using(model, |loaded| match loaded {
        Loaded::Transcriber(model) => model.stream(audio, &options, |segments| {
            tell(&String::from_iter(segments.iter().map(|segment| &*segment.text)))
        }),
        other => Err(other.misused()),
    })?;
    Ok(AnekitResult::new(
        &made.text,
        &json!({ "language": made.language, "segments": made.segments, "audio_s": made.audio_s }),
    ))
}

/// Writes down what is said in a sound file. The callback gets the text of each 30 seconds, which may be empty.
/// Options: language, translate, prompt. Text: all of it. JSON: `language`, `audio_s`, and `segments` with `start`,
/// `end` and `text`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_transcribe(
    model: Option<&AnekitModel>,
    path: *const c_char,
    options: Option<&AnekitOptions>,
    callback: AnekitTextCallback,
    context: *mut c_void,
    out: Option<&mut MaybeUninit<*mut AnekitResult>>,
) -> *mut AnekitError {
    // SAFETY: the path and the callback are what the header says.
    giving(out, || unsafe {
        transcribed(model, Audio::open(file(path)?)?, options, |text| tell(callback, context, text))
    })
}

/// As `anekit_transcribe`, for one channel of samples from -1 to 1, at `rate` a second.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_transcribe_samples(
    model: Option<&AnekitModel>,
    samples: *const f32,
    count: usize,
    rate: u32,
    options: Option<&AnekitOptions>,
    callback: AnekitTextCallback,
    context: *mut c_void,
    out: Option<&mut MaybeUninit<*mut AnekitResult>>,
) -> *mut AnekitError {
    // SAFETY: the samples and the callback are what the header says.
    giving(out, || unsafe {
        let audio = Audio::from_samples(array(samples, count, "samples")?.into(), rate)?;
        transcribed(model, audio, options, |text| tell(callback, context, text))
    })
}
