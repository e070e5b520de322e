//! Calls into ONNX Runtime, with its statuses as our errors and ours as its statuses.

use std::ffi::{CStr, CString, c_char};
use std::ptr::null_mut;

use anekit_base::{Error, ErrorKind, Result};
use ort_sys::{OrtApi, OrtErrorCode, OrtLogger, OrtLoggingLevel, OrtStatusPtr};

use crate::abi::{PluginApi, Status};

pub const OK: Status = OrtStatusPtr(null_mut());

#[derive(Clone, Copy)]
pub struct Api(pub &'static OrtApi);

/// Calls a function whose last argument receives the result, which is a number or a pointer.
macro_rules! get {
    ($api:expr, $function:ident($($argument:expr),*)) => {{
        let mut result = std::mem::zeroed();
        $api.checked(($api.0.$function)($($argument,)* &mut result)).map(|()| result)
    }};
}

/// Calls a function that counts, and then one that fills an array.
macro_rules! list {
    ($api:expr, $count:ident, $fill:ident($owner:expr)) => {
        get!($api, $count($owner)).and_then(|count| {
            let mut items = vec![std::mem::zeroed(); count];
            $api.checked(($api.0.$fill)($owner, items.as_mut_ptr(), count)).map(|()| items)
        })
    };
}

pub(crate) use {get, list};

/// # Safety
/// It is null or a C string.
pub unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        String::new()
    } else {
        // SAFETY: as the caller says.
        unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
    }
}

/// # Safety
/// Unless `count` is 0, so many items lie there for as long as the result is used.
pub unsafe fn items<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: as the caller says.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

impl Api {
    /// # Safety
    /// `status` is what a call has just returned.
    pub unsafe fn checked(self, status: Status) -> Result<()> {
        if status.0.is_null() {
            return Ok(());
        }
        // SAFETY: the status is ours, and its message is copied before it is released.
        let message = unsafe {
            let message = text((self.0.GetErrorMessage)(status.0));
            (self.0.ReleaseStatus)(status.0);
            message
        };
        Err(Error::unsupported(
            format!("ONNX Runtime says: {message}"),
            "run the model without this provider",
        ))
    }

    /// Runs the body of a function that ONNX Runtime calls.
    pub fn status_of(self, work: impl FnOnce() -> Result<()>) -> Status {
        let Err(error) = Error::caught(work) else { return OK };
        let code = match error.kind() {
            ErrorKind::InvalidInput => OrtErrorCode::ORT_INVALID_ARGUMENT,
            ErrorKind::Unsupported => OrtErrorCode::ORT_NOT_IMPLEMENTED,
            _ => OrtErrorCode::ORT_EP_FAIL,
        };
        let message = c_string(&format!("anekit: {}; {}", error.cause(), error.remedy()));
        // SAFETY: the message is a C string, and is copied.
        unsafe { (self.0.CreateStatus)(code, message.as_ptr()) }
    }

    pub fn plugins(self) -> &'static PluginApi {
        // SAFETY: the table is a static of ONNX Runtime's, and begins as `PluginApi` says.
        unsafe { &*(self.0.GetEpApi)().cast() }
    }
}

/// A session's log.
#[derive(Clone, Copy)]
pub struct Log {
    api: Api,
    logger: *const OrtLogger,
}

// SAFETY: any thread may write to ONNX Runtime's loggers.
unsafe impl Send for Log {}
// SAFETY: as for `Send`.
unsafe impl Sync for Log {}

impl Log {
    /// # Safety
    /// No copy is used after the session that owns `logger` has ended.
    pub unsafe fn new(api: Api, logger: *const OrtLogger) -> Self {
        Self { api, logger }
    }

    pub fn warn(self, message: &str) {
        self.write(OrtLoggingLevel::ORT_LOGGING_LEVEL_WARNING, message);
    }

    pub fn inform(self, message: &str) {
        self.write(OrtLoggingLevel::ORT_LOGGING_LEVEL_INFO, message);
    }

    fn write(self, level: OrtLoggingLevel, message: &str) {
        let (message, place) = (c_string(&anekit_base::escape::one_line(message)), c"anekit".as_ptr());
        // SAFETY: the logger is alive, as `new` demands, and the texts are C strings.
        let _ = unsafe {
            self.api.checked((self.api.0.Logger_LogMessage)(
                self.logger,
                level,
                message.as_ptr(),
                place,
                0,
                c"provider".as_ptr(),
            ))
        };
    }
}
