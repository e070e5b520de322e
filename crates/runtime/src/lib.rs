//! Devices, sessions, the queue and the cache.
