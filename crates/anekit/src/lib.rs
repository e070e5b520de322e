//! Run neural networks on the Apple Neural Engine, or on a simulator of it.
