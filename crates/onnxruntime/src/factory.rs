//! What ONNX Runtime finds when it loads the library: one device, and a provider for each session.

use std::ffi::c_char;
use std::ptr::null_mut;

use ort_sys::{
    OrtApiBase, OrtErrorCode, OrtHardwareDevice, OrtHardwareDeviceType, OrtLogger, OrtSessionOptions,
};

use crate::abi::{FactoryTable, Opaque, Status, VERSION};
use crate::api::{Api, Log, OK, items};
use crate::provider::{self, Provider};

#[repr(C)]
struct Factory {
    table: FactoryTable,
    api: Api,
}

/// The plugin's entry point.
///
/// # Safety
/// Only ONNX Runtime calls it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn CreateEpFactories(
    _name: *const c_char,
    base: &OrtApiBase,
    _logger: Opaque,
    factories: *mut Opaque,
    room: usize,
    count: &mut usize,
) -> Status {
    // SAFETY: the tables are statics of ONNX Runtime's, and every version has the first.
    let Some(api) = (unsafe { (base.GetApi)(VERSION).as_ref() }).map(Api) else {
        let message = c"anekit's provider needs ONNX Runtime 1.24 or later; upgrade it";
        // SAFETY: as above. Only one entry is read, since an old table is shorter than ours.
        return unsafe {
            ((*(base.GetApi)(1)).CreateStatus)(OrtErrorCode::ORT_NOT_IMPLEMENTED, message.as_ptr())
        };
    };
    *count = room.min(1);
    if room > 0 {
        let table = FactoryTable {
            version: VERSION,
            name: provider::name,
            vendor,
            devices,
            create,
            release,
            vendor_id,
            own_version,
            validate_compiled: 0,
            create_allocator,
            release_allocator,
            create_transfer,
            has_streams,
            rest: [0; _],
        };
        // SAFETY: there is room for one.
        unsafe { factories.write(Box::into_raw(Box::new(Factory { table, api })).cast()) };
    }
    OK
}

/// Undoes [`CreateEpFactories`].
///
/// # Safety
/// Only ONNX Runtime calls it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ReleaseEpFactory(factory: Opaque) -> Status {
    // SAFETY: it is the box that `CreateEpFactories` gave.
    drop(unsafe { Box::from_raw(factory.cast::<Factory>()) });
    OK
}

/// Offers the Neural Engine where ONNX Runtime lists one, and else the processor, for the simulator.
unsafe extern "C" fn devices(
    factory: Opaque,
    hardware: *const *const OrtHardwareDevice,
    hardware_count: usize,
    offered: *mut Opaque,
    room: usize,
    count: *mut usize,
) -> Status {
    use OrtHardwareDeviceType::{
        OrtHardwareDeviceType_CPU as Processor, OrtHardwareDeviceType_NPU as Engine,
    };
    // SAFETY: `factory` is ours, the devices are alive, and `offered` is written only if it has room.
    unsafe {
        let (api, hardware) = ((*factory.cast::<Factory>()).api, items(hardware, hardware_count));
        let first = |kind| hardware.iter().find(|&&device| (api.0.HardwareDevice_Type)(device) == kind);
        let chosen =
            first(Engine).filter(|_| cfg!(target_os = "macos")).or(first(Processor)).filter(|_| room > 0);
        *count = usize::from(chosen.is_some());
        chosen.map_or(OK, |&device| {
            (api.plugins().create_device)(factory, device, null_mut(), null_mut(), offered)
        })
    }
}

unsafe extern "C" fn create(
    factory: Opaque,
    _hardware: Opaque,
    _metadata: Opaque,
    _count: usize,
    options: *const OrtSessionOptions,
    logger: *const OrtLogger,
    provider: *mut Opaque,
) -> Status {
    // SAFETY: `factory` is ours, the options outlive the call, and the session keeps its logger longer than its
    // providers and their pieces.
    unsafe {
        let api = (*factory.cast::<Factory>()).api;
        api.status_of(|| {
            let made = Provider::new(api, Log::new(api, logger), options)?;
            provider.write(Box::into_raw(Box::new(made)).cast());
            Ok(())
        })
    }
}

unsafe extern "C" fn release(_: Opaque, provider: Opaque) {
    // SAFETY: it is the box that `create` gave.
    drop(unsafe { Box::from_raw(provider.cast::<Provider>()) });
}

extern "C" fn vendor(_: Opaque) -> *const c_char {
    c"anekit".as_ptr()
}

extern "C" fn vendor_id(_: Opaque) -> u32 {
    0
}

extern "C" fn own_version(_: Opaque) -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

// Tensors come and go in the processor's memory, so there is no allocator, transfer or stream of ours.

unsafe extern "C" fn create_allocator(
    factory: Opaque,
    _: Opaque,
    _: Opaque,
    allocator: *mut Opaque,
) -> Status {
    // SAFETY: ONNX Runtime gives a place for the result.
    unsafe { create_transfer(factory, allocator) }
}

unsafe extern "C" fn create_transfer(_: Opaque, transfer: *mut Opaque) -> Status {
    // SAFETY: ONNX Runtime gives a place for the result.
    unsafe { transfer.write(null_mut()) };
    OK
}

extern "C" fn release_allocator(_: Opaque, _: Opaque) {}

extern "C" fn has_streams(_: Opaque) -> bool {
    false
}
