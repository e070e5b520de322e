//! The tables of onnxruntime_ep_c_api.h as of version 24, which `ort-sys` leaves opaque. A plugin's object begins
//! with its table. The entries that stay null are optional.

use std::ffi::{c_char, c_void};

use ort_sys::*;

pub const VERSION: u32 = 24;

pub type Status = OrtStatusPtr;
pub type Opaque = *mut c_void;
type Absent = usize;

#[repr(C)]
pub struct FactoryTable {
    pub version: u32,
    pub name: extern "C" fn(Opaque) -> *const c_char,
    pub vendor: extern "C" fn(Opaque) -> *const c_char,
    pub devices: unsafe extern "C" fn(
        Opaque,
        *const *const OrtHardwareDevice,
        usize,
        *mut Opaque,
        usize,
        *mut usize,
    ) -> Status,
    pub create: unsafe extern "C" fn(
        Opaque,
        Opaque,
        Opaque,
        usize,
        *const OrtSessionOptions,
        *const OrtLogger,
        *mut Opaque,
    ) -> Status,
    pub release: unsafe extern "C" fn(Opaque, Opaque),
    pub vendor_id: extern "C" fn(Opaque) -> u32,
    pub own_version: extern "C" fn(Opaque) -> *const c_char,
    pub validate_compiled: Absent,
    pub create_allocator: unsafe extern "C" fn(Opaque, Opaque, Opaque, *mut Opaque) -> Status,
    pub release_allocator: extern "C" fn(Opaque, Opaque),
    pub create_transfer: unsafe extern "C" fn(Opaque, *mut Opaque) -> Status,
    pub has_streams: extern "C" fn(Opaque) -> bool,
    pub rest: [Absent; 5],
}

#[repr(C)]
pub struct ProviderTable {
    pub version: u32,
    pub name: extern "C" fn(Opaque) -> *const c_char,
    pub capability: unsafe extern "C" fn(Opaque, *const OrtGraph, Opaque) -> Status,
    pub compile: unsafe extern "C" fn(
        Opaque,
        *const *const OrtGraph,
        *const *const OrtNode,
        usize,
        *mut Opaque,
        Opaque,
    ) -> Status,
    pub release_pieces: unsafe extern "C" fn(Opaque, *const Opaque, usize),
    pub rest: [Absent; 10],
}

#[repr(C)]
pub struct PieceTable {
    pub version: u32,
    pub create_state: unsafe extern "C" fn(Opaque, Opaque, *mut Opaque) -> Status,
    pub compute: unsafe extern "C" fn(Opaque, Opaque, *mut OrtKernelContext) -> Status,
    pub release_state: extern "C" fn(Opaque, Opaque),
}

#[repr(C)]
pub struct FusionOptions {
    pub version: u32,
    pub drops_constants: bool,
}

/// The beginning of `OrtEpApi`.
#[repr(C)]
pub struct PluginApi {
    pub create_device:
        unsafe extern "C" fn(Opaque, *const OrtHardwareDevice, Opaque, Opaque, *mut Opaque) -> Status,
    _release_device: Absent,
    pub fuse: unsafe extern "C" fn(Opaque, *const *const OrtNode, usize, *const FusionOptions) -> Status,
}
