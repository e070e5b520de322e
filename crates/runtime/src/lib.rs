//! Devices, and what runs on them: buffers, sessions, compiled folders and the cache.

pub mod cache;
mod call;
pub mod device;
pub mod folder;
mod overflow;
mod port;
mod session;
mod settings;
pub mod tolerance;

pub use call::{Call, Pending};
pub use port::BoundPort;
pub use session::Session;
pub use settings::{DeviceChoice, Quantization, Settings, parsed};
