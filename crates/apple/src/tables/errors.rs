//! What Apple's error codes and statuses mean.

use std::fmt::Display;

use crate::{Failure, FailureKind};

const DOMAIN: &str = "com.apple.appleneuralengine";
const COMPILER_DOMAIN: &str = "com.apple.appleneuralengine.compiler";
const SMALL_SURFACE: &str = "a surface is smaller than the program expects";

/// The contents of one `NSError`.
pub struct AppleError {
    pub domain: String,
    pub code: isize,
    pub text: String,
}

impl AppleError {
    fn meaning(&self) -> Option<(FailureKind, &'static str)> {
        use FailureKind::{Failed, NoResources, Refused, Timeout};
        let says = |words| self.text.contains(words);
        if says("no ANE resources") || (self.domain == DOMAIN && self.code == 54) {
            return Some((NoResources, "too many programs are loaded on the Neural Engine"));
        }
        if self.domain == COMPILER_DOMAIN || says("InvalidMILProgram") || says("CompilationFailure") {
            return Some((Refused, "Apple's compiler rejects the program, and does not say where"));
        }
        if says("0x20004") {
            return Some((Refused, "the program is probably too large to load"));
        }
        let status = self.text.split_once("status=0x").and_then(|(_, rest)| {
            u64::from_str_radix(rest.split(|digit: char| !digit.is_ascii_hexdigit()).next()?, 16).ok()
        });
        if status == Some(0x1d) || says("IOSurface smaller") {
            return Some((Failed, SMALL_SURFACE));
        }
        Some(match (status, self.code) {
            (Some(0xe), _) => (Failed, "the driver no longer has the program"),
            (Some(0xf), _) => (Timeout, "the driver gave up waiting for the chip"),
            _ if self.domain != DOMAIN => return None,
            (_, 1 | 2) => (Failed, "this process may not use that call or priority"),
            (_, 3) => (Timeout, "Apple's framework gave up waiting for the engine"),
            (_, 4) => (Failed, "the driver could not create the program"),
            (_, 5) => (Failed, "the evaluation overflowed"),
            (_, 6) => (Failed, "the driver could not load the program"),
            (_, 7) => (Failed, "this executable has no signing identity; `codesign --sign -` gives it one"),
            (_, 8) => (Failed, "the evaluation failed in the driver"),
            (_, 9) => (Failed, "Apple's service cannot read the program's files"),
            (_, 10) => {
                (Failed, "the model's folder is judged invalid, as seen with several or huge weight files")
            }
            (_, 11) => (Failed, "the model's key is invalid"),
            (_, 13 | 14) => (Failed, "a surface could not be mapped or unmapped"),
            (_, 15) => (Failed, "chaining could not be prepared"),
            (_, 16 | 17 | 24) => (Failed, "a file, identifier or data of the model was not found"),
            (_, 18..=21) => (Failed, "a new instance of the model could not be made"),
            (_, 22 | 27 | 29) => (Failed, "this virtual machine cannot reach a Neural Engine"),
            (_, 23) => (Failed, "the program is not loaded"),
            (_, 25) => (Failed, "the call is not supported here"),
            (_, 26) => (Failed, "an argument was rejected"),
            _ => return None,
        })
    }
}

/// The failure of `call`, from its error followed by the underlying ones.
pub fn explain(call: &dyn Display, errors: &[AppleError]) -> Failure {
    if errors.is_empty() {
        let message =
            format!("{call} failed without an error, as it does for an invalid request or a full queue");
        return Failure::new(FailureKind::Failed, message);
    }
    let texts: Vec<String> =
        errors.iter().map(|error| format!("{} code {}: {}", error.domain, error.code, error.text)).collect();
    let mut message = format!("{call} failed: {}", texts.join("; underlying error "));
    // An underlying error often says more than the general one around it.
    let meanings = errors.iter().filter_map(AppleError::meaning);
    let meaning = meanings.min_by_key(|&(kind, text)| kind == FailureKind::Failed && text != SMALL_SURFACE);
    if let Some((_, meaning)) = meaning {
        message += &format!(" ({meaning})");
    }
    Failure::new(meaning.map_or(FailureKind::Failed, |(kind, _)| kind), message)
}

pub fn is_small_surface(failure: &Failure) -> bool {
    failure.message.contains(SMALL_SURFACE)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(domain: &str, code: isize, text: &str) -> AppleError {
        AppleError { domain: domain.into(), code, text: text.into() }
    }

    #[test]
    fn apples_words_are_kept_and_the_most_specific_meaning_wins() {
        let failure =
            explain(&"load", &[error(DOMAIN, 6, "load failed"), error("other", 5, "no ANE resources")]);
        assert_eq!(failure.kind, FailureKind::NoResources);
        assert_eq!(
            failure.message,
            "load failed: com.apple.appleneuralengine code 6: load failed; underlying error other code 5: \
             no ANE resources (too many programs are loaded on the Neural Engine)"
        );
        assert_eq!(explain(&"compile", &[error(COMPILER_DOMAIN, 1, "")]).kind, FailureKind::Refused);
        assert_eq!(explain(&"run", &[error("other", 3, "")]).kind, FailureKind::Failed);
        assert!(explain(&"run", &[]).message.contains("without an error"));
    }

    #[test]
    fn a_status_is_read_whole() {
        let run = |text| explain(&"run", &[error(DOMAIN, 8, text)]);
        assert!(is_small_surface(&run("failed with status=0x1d : statusType=0x9")));
        assert!(!is_small_surface(&run("status=0x1d0")));
        assert_eq!(run("status=0xf").kind, FailureKind::Timeout);
        assert_eq!(run("status=0xf1").kind, FailureKind::Failed);
    }
}
