//! Devices, and what runs on them: compiled folders, sessions, verification and the cache.

pub mod accuracy;
pub mod bench;
pub mod cache;
mod calibration;
mod call;
pub mod check;
mod compilation;
pub mod device;
pub mod doctor;
pub mod driver;
pub mod folder;
mod guard;
mod inputs;
mod model;
mod overflow;
mod package;
mod port;
mod quantize;
mod rounds;
mod session;
mod settings;
mod source_model;

pub use calibration::Calibration;
pub use call::{Call, Pending};
pub use compilation::{Compilation, Summary};
pub use guard::{Assurance, GuardedCall, GuardedPending};
pub use inputs::{conform, samples_of};
pub use model::{Answer, Model};
pub use port::Port;
pub use quantize::Quantizer;
pub use session::Session;
pub use settings::{DeviceChoice, Quantization, Settings};
pub use source_model::signature_of;
