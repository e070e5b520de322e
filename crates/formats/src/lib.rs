//! MIL text, weight blobs and NumPy files.
