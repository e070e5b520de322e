#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| anekit_fuzz::media(input));
