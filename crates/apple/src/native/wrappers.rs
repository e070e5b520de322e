//! The functions that take the place of `_ANEClient`'s methods during a trace, and pass each call on.

use std::mem::transmute;
use std::ptr;
use std::sync::Mutex;
use std::time::Instant;

use objc2::msg_send;
use objc2::runtime::{AnyObject, Imp, Method, Sel};

use super::message::{self, Id};
use super::tracer::Entry;
use super::{foundation, lock, threads};
use crate::tables::signature::{Signature, Type};
use crate::{Outcome, Unwrapped};

/// The C type of each `Type`.
mod raw {
    pub type Void = ();
    pub type Bool = objc2::runtime::Bool;
    pub type U32 = u32;
    pub type U64 = u64;
    pub type Object = *mut objc2::runtime::AnyObject;
    pub type ErrorOut = *mut Object;
}

pub struct Wrapper {
    signature: Signature,
    evaluates: bool,
    replacement: Imp,
    /// Kept after removal, for a thread that has already looked the replacement up.
    original: Mutex<Option<Imp>>,
}

impl Wrapper {
    fn method(&self) -> Option<&'static Method> {
        message::method_in(message::class_of(&self.signature)?, &self.signature)
    }

    /// A method of other types is left alone: its arguments could not be passed on.
    pub fn install(&self) -> Result<(), Unwrapped> {
        let left =
            |encoding| Unwrapped { selector: self.signature.selector, evaluates: self.evaluates, encoding };
        let method = self.method().ok_or_else(|| left(None))?;
        let encoding = message::encoding_of(method);
        if !self.signature.accepts(&encoding) {
            return Err(left(Some(encoding)));
        }
        *lock(&self.original) = Some(method.implementation());
        // SAFETY: the replacement has the signature's types, and so has the method. It does what the original does.
        unsafe { method.set_implementation(self.replacement) };
        Ok(())
    }

    pub fn remove(&self) {
        if let Some(method) = self.method() {
            // SAFETY: this is the method's own implementation.
            unsafe { method.set_implementation(self.original()) };
        }
    }

    fn original(&self) -> Imp {
        lock(&self.original).expect("`install` keeps it before anything can call the replacement")
    }

    /// Makes `call` and records it. An exception passes through to the caller.
    ///
    /// # Safety
    /// `error` must be null or the caller's place for an error, and `call` must leave nil or an error in its own.
    unsafe fn observe<R: Reported>(
        &self,
        values: impl FnOnce() -> Vec<String>,
        error: raw::ErrorOut,
        call: impl FnOnce(raw::ErrorOut) -> R,
    ) -> R {
        let selector = self.signature.selector;
        let values = threads::guarded(selector, || Ok(values())).unwrap_or_default();
        let entry = Entry::begin(selector, self.evaluates, selector.split(':').zip(values).collect());
        // The caller's place may be null, or hold rubbish that a bare NO would leave there.
        let mut own_error: raw::Object = ptr::null_mut();
        let result = call(&raw mut own_error);
        let end = Instant::now();
        // An original that leaves no error leaves the caller's place as it was.
        if !error.is_null() && !own_error.is_null() {
            // SAFETY: the caller's promise.
            unsafe { error.write(own_error) };
        }
        if let Some(mut entry) = entry {
            let explain = || {
                // SAFETY: after NO, it is nil or an error that lives until the caller's pool is drained.
                let error = unsafe { own_error.as_ref() }?;
                threads::guarded(selector, || Ok(foundation::explain(&"the call", Some(error)).message)).ok()
            };
            entry.end = Some((end, result.outcome(explain)));
        }
        result
    }
}

trait Reported {
    fn outcome(&self, explain: impl FnOnce() -> Option<String>) -> Outcome;
}

impl Reported for () {
    fn outcome(&self, _: impl FnOnce() -> Option<String>) -> Outcome {
        Outcome::Returned
    }
}

impl Reported for raw::Bool {
    fn outcome(&self, explain: impl FnOnce() -> Option<String>) -> Outcome {
        if self.as_bool() { Outcome::Yes } else { Outcome::No(explain()) }
    }
}

/// Each gives an argument's value on one line.
#[allow(non_snake_case)]
mod show {
    use super::{Id, foundation, msg_send, raw};

    pub fn Bool(value: raw::Bool) -> String {
        if value.as_bool() { "YES" } else { "NO" }.into()
    }

    pub fn U32(value: u32) -> String {
        value.to_string()
    }

    pub fn U64(value: u64) -> String {
        value.to_string()
    }

    /// # Safety
    /// `object` must be nil or alive.
    pub unsafe fn Object(object: raw::Object) -> String {
        // SAFETY: the caller's promise; every object has a description, which is nil or a string.
        let description: Option<Id> =
            unsafe { object.as_ref().and_then(|object| msg_send![object, description]) };
        let text = description.and_then(|description| foundation::text(&description));
        text.map_or("nil".into(), |text| text.split_whitespace().collect::<Vec<_>>().join(" "))
    }
}

macro_rules! wrappers {
    ($(
        $evaluates:literal $selector:literal
        ($($name:ident: $type:ident),* $(; $error:ident: $out:ident)?) -> $result:ident;
    )*) => {
        pub static ALL: &[&Wrapper] = &[$({
            type Function =
                unsafe extern "C-unwind" fn(*mut AnyObject, Sel, $(raw::$type,)* $(raw::$out)?) -> raw::$result;

            unsafe extern "C-unwind" fn replacement(
                this: *mut AnyObject, selector: Sel, $($name: raw::$type,)* $($error: raw::$out)?
            ) -> raw::$result {
                let error = [$($error,)? ptr::null_mut()][0];
                // SAFETY: `install` has checked that the original has this type, and it gets the caller's arguments.
                unsafe {
                    let original = transmute::<Imp, Function>(WRAPPER.original());
                    WRAPPER.observe(|| vec![$(show::$type($name)),*], error, |_own| {
                        $(let $error: raw::$out = _own;)?
                        original(this, selector, $($name,)* $($error)?)
                    })
                }
            }

            static WRAPPER: Wrapper = Wrapper {
                signature: Signature {
                    purpose: "trace",
                    class: "_ANEClient",
                    is_class_method: false,
                    selector: $selector,
                    arguments: &[$(Type::$type,)* $(Type::$out)?],
                    result: Type::$result,
                },
                evaluates: $evaluates,
                // SAFETY: the runtime stores every implementation as this type, and calls it as its own.
                replacement: unsafe { transmute::<Function, Imp>(replacement) },
                original: Mutex::new(None),
            };
            &WRAPPER
        }),*];
    };
}

// Whether it evaluates, then the method as the class dumps of iOS 17 and 18 declare it.
wrappers! {
    false "compiledModelExistsFor:" (model: Object) -> Bool;
    false "compiledModelExistsMatchingHash:" (hash: Object) -> Bool;
    false "purgeCompiledModel:" (model: Object) -> Void;
    false "purgeCompiledModelMatchingHash:" (hash: Object) -> Void;
    false "compileModel:options:qos:error:" (model: Object, options: Object, qos: U32; error: ErrorOut) -> Bool;
    false "loadModel:options:qos:error:" (model: Object, options: Object, qos: U32; error: ErrorOut) -> Bool;
    false "doLoadModel:options:qos:error:" (model: Object, options: Object, qos: U32; error: ErrorOut) -> Bool;
    false "loadRealTimeModel:options:qos:error:"
        (model: Object, options: Object, qos: U32; error: ErrorOut) -> Bool;
    false "loadModelNewInstance:options:modelInstParams:qos:error:"
        (model: Object, options: Object, parameters: Object, qos: U32; error: ErrorOut) -> Bool;
    false "unloadModel:options:qos:error:" (model: Object, options: Object, qos: U32; error: ErrorOut) -> Bool;
    false "doUnloadModel:options:qos:error:" (model: Object, options: Object, qos: U32; error: ErrorOut) -> Bool;
    false "unloadRealTimeModel:options:qos:error:"
        (model: Object, options: Object, qos: U32; error: ErrorOut) -> Bool;
    false "mapIOSurfacesWithModel:request:cacheInference:error:"
        (model: Object, request: Object, cache: Bool; error: ErrorOut) -> Bool;
    false "unmapIOSurfacesWithModel:request:" (model: Object, request: Object) -> Void;
    true "evaluateWithModel:options:request:qos:error:"
        (model: Object, options: Object, request: Object, qos: U32; error: ErrorOut) -> Bool;
    true "doEvaluateDirectWithModel:options:request:qos:error:"
        (model: Object, options: Object, request: Object, qos: U32; error: ErrorOut) -> Bool;
    true "evaluateRealTimeWithModel:options:request:error:"
        (model: Object, options: Object, request: Object; error: ErrorOut) -> Bool;
    false "reportEvaluateFailure:failureReason:qIdx:" (model: Object, reason: U32, queue: U64) -> Void;
    false "prepareChainingWithModel:options:chainingReq:qos:error:"
        (model: Object, options: Object, request: Object, qos: U32; error: ErrorOut) -> Bool;
    false "buffersReadyWithModel:inputBuffers:options:qos:error:"
        (model: Object, buffers: Object, options: Object, qos: U32; error: ErrorOut) -> Bool;
    false "enqueueSetsWithModel:outputSet:options:qos:error:"
        (model: Object, set: Object, options: Object, qos: U32; error: ErrorOut) -> Bool;
}
