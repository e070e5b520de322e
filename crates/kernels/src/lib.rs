//! SIMD kernels, including the Neural Engine's multiply-accumulate.
