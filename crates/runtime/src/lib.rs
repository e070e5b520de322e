//! Devices, and what runs on them: compiled folders, sessions, calibration and the cache.

pub mod cache;
mod calibration;
pub mod device;
pub mod folder;
mod model;
mod overflow;
mod port;
mod session;
mod settings;

pub use calibration::Calibration;
pub use model::{Model, compile_graph};
pub use port::Port;
pub use session::{Call, Session};
pub use settings::{DeviceChoice, Settings};
