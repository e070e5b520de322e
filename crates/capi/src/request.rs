//! Device buffers and queued runs.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use anekit::{Buffer, Request, Ticket};
use serde_json::json;

use crate::arguments::{array, given, utf8};
use crate::error::{AnekitError, attempt, free, giving};
use crate::model::{AnekitModel, Loaded, using};
use crate::result::AnekitResult;
use crate::tensor::AnekitTensor;

/// A graph bound to device buffers. It can run any number of times.
pub struct AnekitRequest(Request);

/// Memory on the device, for one port. Reads and writes wait until no run is using it.
pub struct AnekitBuffer(Buffer);

/// A queued run.
pub struct AnekitTicket(Ticket);

/// A port, and the buffer that it is to use.
#[repr(C)]
pub struct AnekitBinding {
    pub port: *const c_char,
    pub buffer: *const AnekitBuffer,
}

const _: () = {
    const fn can_be_shared<T: Send + Sync, U: Send>() {}
    can_be_shared::<(AnekitRequest, AnekitBuffer), AnekitTicket>();
};

/// The ports that `shared` leaves out get fresh buffers. So one graph's output can be another's input, with no copy.
/// Run the model once before, so that it is scaled for typical inputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_request_new(
    model: Option<&AnekitModel>,
    shared: *const AnekitBinding,
    count: usize,
    out: Option<&mut MaybeUninit<*mut AnekitRequest>>,
) -> *mut AnekitError {
    giving(out, || {
        let mut ports = Vec::new();
        // SAFETY: each pointer is null or what the header says.
        unsafe {
            for binding in array(shared, count, "shared")? {
                ports.push((utf8(binding.port, "port")?, &given(binding.buffer.as_ref(), "buffer")?.0));
            }
        }
        using(model, |loaded| match loaded {
            Loaded::Graph(model) => model.request(&ports).map(AnekitRequest),
            other => Err(other.misused()),
        })
    })
}

/// The buffer of an input or an output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_request_buffer(
    request: Option<&AnekitRequest>,
    port: *const c_char,
    out: Option<&mut MaybeUninit<*mut AnekitBuffer>>,
) -> *mut AnekitError {
    // SAFETY: it is null or a C string.
    giving(out, || given(request, "request")?.0.buffer(unsafe { utf8(port, "port") }?).map(AnekitBuffer))
}

/// Queues a run after those that use the same buffers.
#[unsafe(no_mangle)]
pub extern "C" fn anekit_request_submit(
    request: Option<&AnekitRequest>,
    out: Option<&mut MaybeUninit<*mut AnekitTicket>>,
) -> *mut AnekitError {
    giving(out, || Ok(AnekitTicket(given(request, "request")?.0.submit())))
}

/// Waits for the run to end, and frees the ticket. A failed run shows only here, so read its outputs afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn anekit_ticket_wait(ticket: Option<Box<AnekitTicket>>) -> *mut AnekitError {
    attempt(|| given(ticket, "ticket")?.0.wait())
}

#[unsafe(no_mangle)]
pub extern "C" fn anekit_request_free(request: Option<Box<AnekitRequest>>) {
    free(request);
}

/// The tensor is converted, unless a value would be lost. Its name does not matter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_buffer_write(
    buffer: Option<&AnekitBuffer>,
    tensor: Option<&AnekitTensor>,
) -> *mut AnekitError {
    // SAFETY: its pointers are null or what the header says.
    attempt(|| given(buffer, "buffer")?.0.write(&unsafe { given(tensor, "tensor")?.copied() }?.1))
}

/// Tensor: its contents, in the port's declared type.
#[unsafe(no_mangle)]
pub extern "C" fn anekit_buffer_read(
    buffer: Option<&AnekitBuffer>,
    out: Option<&mut MaybeUninit<*mut AnekitResult>>,
) -> *mut AnekitError {
    giving(out, || {
        let buffer = &given(buffer, "buffer")?.0;
        Ok(AnekitResult::new("", &json!({})).with(buffer.name(), &buffer.read()?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn anekit_buffer_free(buffer: Option<Box<AnekitBuffer>>) {
    free(buffer);
}
