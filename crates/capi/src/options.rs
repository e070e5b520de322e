//! Options as pairs of texts, which each function reads in its own way.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use anekit::{Error, Event, Options, Result};
use anekit_runtime::{Settings, parsed};

use crate::arguments::{c_string, calling_back, given, utf8};
use crate::error::{AnekitError, attempt, free, giving};

/// Named settings. Each function lists those that it takes, and refuses any other.
#[derive(Default)]
pub struct AnekitOptions {
    entries: Vec<(String, String)>,
    listener: Option<Listener>,
}

#[derive(Clone, Copy)]
struct Listener {
    callback: unsafe extern "C" fn(*const c_char, *mut c_void),
    context: *mut c_void,
}

// SAFETY: the header says that the callback may be called from any thread.
unsafe impl Send for Listener {}
// SAFETY: as for `Send`.
unsafe impl Sync for Listener {}

impl Listener {
    fn tell(self, event: Event<'_>) {
        if let Event::Notice(notice) = event {
            // SAFETY: the context outlives the model, and the notice is a C string.
            calling_back(|| unsafe { (self.callback)(c_string(notice).as_ptr(), self.context) });
        }
    }
}

pub fn unknown(key: &str, known: &str) -> Error {
    Error::invalid(format!("this function has no option `{key}`"), format!("use {known}"))
}

fn entries(options: Option<&AnekitOptions>) -> impl Iterator<Item = (&str, &str)> {
    options.into_iter().flat_map(|options| &options.entries).map(|(key, value)| (&**key, &**value))
}

/// Those of one call on a loaded model.
pub fn for_call<T>(
    options: Option<&AnekitOptions>,
    start: T,
    mut apply: impl FnMut(T, &str, &str) -> Result<T>,
) -> Result<T> {
    if options.is_some_and(|options| options.listener.is_some()) {
        return Err(Error::invalid(
            "this function takes no callback for notices",
            "give it when loading the model",
        ));
    }
    entries(options).try_fold(start, |built, (key, value)| apply(built, key, value))
}

/// `other` is offered each option first, and says whether it has taken it.
pub fn for_loading(
    options: Option<&AnekitOptions>,
    mut other: impl FnMut(&str, &str) -> Result<bool>,
) -> Result<Options> {
    let mut built = Options::new();
    for (key, value) in entries(options) {
        if other(key, value)? || built.settings_mut().set(key, value)? {
            continue;
        }
        built = match key {
            "adapter" => built.adapter(value),
            "context" => built.context(parsed(key, value)?),
            "function" => built.function(value),
            _ => return Err(unknown(key, &format!("`adapter`, `context`, `function`, {}", Settings::KEYS))),
        };
    }
    Ok(match options.and_then(|options| options.listener) {
        Some(listener) => built.on_event(move |event| listener.tell(event)),
        None => built,
    })
}

pub fn has(options: Option<&AnekitOptions>, key: &str) -> bool {
    entries(options).any(|(own, _)| own == key)
}

#[unsafe(no_mangle)]
pub extern "C" fn anekit_options_new(out: Option<&mut MaybeUninit<*mut AnekitOptions>>) -> *mut AnekitError {
    giving(out, || Ok(AnekitOptions::default()))
}

/// Values are written as on the command line: "sim:m4", "64", "0.7", "true". The last for a key holds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_options_set(
    options: Option<&mut AnekitOptions>,
    key: *const c_char,
    value: *const c_char,
) -> *mut AnekitError {
    attempt(|| {
        // SAFETY: they are null or C strings.
        let (key, value) = unsafe { (utf8(key, "key")?, utf8(value, "value")?) };
        let entries = &mut given(options, "options")?.entries;
        entries.retain(|(own, _)| own != key);
        entries.push((key.into(), value.into()));
        Ok(())
    })
}

/// For loading and checking: receives what the user should know, such as a fallback to the processor. It may be
/// called from any thread, for as long as the model or one of its requests lives. anekit itself prints nothing.
#[unsafe(no_mangle)]
pub extern "C" fn anekit_options_on_notice(
    options: Option<&mut AnekitOptions>,
    callback: Option<unsafe extern "C" fn(notice: *const c_char, context: *mut c_void)>,
    context: *mut c_void,
) -> *mut AnekitError {
    attempt(|| {
        given(options, "options")
            .map(|options| options.listener = callback.map(|callback| Listener { callback, context }))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn anekit_options_free(options: Option<Box<AnekitOptions>>) {
    free(options);
}
