//! Weight files.

use anekit_formats::blob::{BlobFile, BlobWriter};
use anekit_ir::{Constant, DType, Tensor, Type};

use crate::{blob_bytes, check_in_python};

const STORABLE: [&str; 15] = [
    "fp16", "fp32", "int4", "int8", "int16", "int32", "uint1", "uint2", "uint3", "uint4", "uint6", "uint8",
    "uint16", "uint32", "bf16",
];

/// A tensor of each type, with its offset.
fn every_type() -> (BlobWriter, [(u64, Tensor); 15]) {
    let mut blob = BlobWriter::new();
    let entries = STORABLE.map(|name| {
        let tensor = Tensor::from_values(Type::new(DType::from_name(name).unwrap(), &[3]), [1.0, 0.0, 1.0]);
        (blob.add(&tensor.clone().into()).unwrap(), tensor)
    });
    (blob, entries)
}

#[test]
fn every_type_is_read_as_written() {
    let (blob, entries) = every_type();
    let bytes = blob_bytes(&blob);
    assert_eq!(bytes[..8], [15, 0, 0, 0, 2, 0, 0, 0]);
    let file = BlobFile::new(bytes.into());
    for (position, (offset, tensor)) in entries.into_iter().enumerate() {
        assert_eq!(offset, 64 + 128 * position as u64);
        assert_eq!(file.tensor(offset, tensor.ty().clone()).unwrap(), tensor);
    }
    assert_eq!(blob_bytes(&BlobWriter::new()).len(), 64);
    assert!(BlobWriter::new().add(&Tensor::scalar(DType::Bool, 1.0).into()).is_err());
}

#[test]
fn the_same_constant_is_stored_once() {
    let ones = |count: usize| Constant::from(Tensor::from_f32(&[count], &vec![1.0; count]));
    let mut blob = BlobWriter::new();
    let mut add = |constant: &Constant| blob.add(constant).unwrap();
    assert_eq!(add(&ones(6)), add(&ones(6).reshaped(&[2, 3]).unwrap()));

    let large = ones(100_000);
    assert_eq!(add(&large), add(&large.reshaped(&[1000, 100]).unwrap()));
    let half = large.with_dtype(DType::Fp16);
    let distinct =
        [half.scaled(0.5), half, large.narrowed(0, 0, 50_000), large, ones(6).scaled(2.0), ones(6)];
    let offsets = distinct.each_ref().map(add);
    let file = BlobFile::new(blob_bytes(&blob).into());
    for (offset, constant) in offsets.into_iter().zip(distinct) {
        assert_eq!(file.tensor(offset, constant.ty().clone()).unwrap(), constant.to_tensor());
    }
}

#[test]
fn records_that_do_not_fit_are_refused() {
    let intact = blob_bytes(&every_type().0);
    let with_data_at = |start: u64| [&intact[..80], &start.to_le_bytes(), &intact[88..]].concat();
    for (bytes, offset, dtype, count, cause) in [
        (intact.clone(), 128, DType::Fp16, 3, "0xDEADBEEF"),
        (intact.clone(), 64, DType::Int16, 3, "holds fp16, not int16"),
        (intact.clone(), 64, DType::Fp16, 2, "holds 6 bytes"),
        (intact.clone(), u64::MAX, DType::Fp16, 3, "past the end"),
        (intact[..130].to_vec(), 64, DType::Fp16, 3, "past the end"),
        (with_data_at(u64::MAX), 64, DType::Fp16, 3, "past the end"),
        (with_data_at(0), 64, DType::Fp16, 3, "inside the file's header"),
        (b"version https://git-lfs.github.com/spec/v1".to_vec(), 64, DType::Fp16, 3, "Git LFS"),
    ] {
        let error = BlobFile::new(bytes.into()).tensor(offset, Type::new(dtype, &[count])).unwrap_err();
        assert!(error.cause().contains(cause), "{error}");
    }
}

#[test]
#[ignore = "needs ANEKIT_PYTHON with coremltools"]
fn coremltools_reads_what_is_written() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weight.bin");
    std::fs::write(&path, blob_bytes(&every_type().0)).unwrap();
    // Its reader has no method for bf16, and gives fp16 as bits.
    let script = format!(
        r#"
import sys
from coremltools.libmilstoragepython import _BlobStorageReader
reader = _BlobStorageReader(sys.argv[1])
for position, name in enumerate({:?}):
    data = getattr(reader, f"read_{{name.replace('fp32', 'float')}}_data")(64 + 128 * position)
    assert list(data.view("f2") if name == "fp16" else data) == [1, 0, 1], (name, data)
"#,
        &STORABLE[..14]
    );
    check_in_python(&script, &path);
}
