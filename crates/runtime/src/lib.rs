//! Devices, and what runs on them: compiled folders, sessions, calibration and the cache.

pub mod cache;
mod calibration;
mod call;
pub mod check;
pub mod device;
pub mod doctor;
pub mod folder;
mod inputs;
mod model;
mod overflow;
mod port;
mod session;
mod settings;

pub use calibration::Calibration;
pub use call::{Call, Pending};
pub use inputs::conform;
pub use model::{Model, compile_graph};
pub use port::Port;
pub use session::Session;
pub use settings::{DeviceChoice, Settings};
