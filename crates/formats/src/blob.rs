//! Apple's weight files: a 64-byte header, then a 64-byte record before the data of each tensor.

use std::collections::HashMap;
use std::io::{self, Write};

use anekit_base::{Error, Result, files};
use anekit_ir::{Constant, DType, Tensor, Type};
use bytes::Bytes;

/// The size of the header and of a record, and the alignment of both.
const BLOCK: usize = 64;
const VERSION: u32 = 2;
const SENTINEL: u32 = 0xDEAD_BEEF;
/// Constants under this many bytes are compared by content, and larger ones by address.
const SMALL: usize = 64 << 10;

const TYPE_CODES: [(DType, u32); 15] = [
    (DType::Fp16, 1),
    (DType::Fp32, 2),
    (DType::Uint8, 3),
    (DType::Int8, 4),
    (DType::Bf16, 5),
    (DType::Int16, 6),
    (DType::Uint16, 7),
    (DType::Int4, 8),
    (DType::Uint1, 9),
    (DType::Uint2, 10),
    (DType::Uint4, 11),
    (DType::Uint3, 12),
    (DType::Uint6, 13),
    (DType::Int32, 14),
    (DType::Uint32, 15),
];

/// The format has no code for bools, strings and 64-bit numbers.
pub(crate) fn type_code(dtype: DType) -> Option<u32> {
    TYPE_CODES.iter().find(|entry| entry.0 == dtype).map(|entry| entry.1)
}

fn dtype_of(code: u32) -> Option<DType> {
    TYPE_CODES.iter().find(|entry| entry.1 == code).map(|entry| entry.0)
}

fn require_type_code(dtype: DType) -> Result<u32> {
    type_code(dtype).ok_or_else(|| {
        Error::unsupported(format!("a weight file cannot hold {dtype}"), "write the values in the MIL text")
    })
}

/// A weight file's contents. Its header is not consulted: hand-written files leave it wrong.
#[derive(Clone)]
pub struct BlobFile {
    bytes: Bytes,
}

/// A record of a weight file, with its data. Only the program knows its shape.
pub struct BlobEntry {
    pub offset: u64,
    pub code: u32,
    /// Absent for a code that anekit does not implement.
    pub dtype: Option<DType>,
    pub data: Bytes,
}

impl BlobFile {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn new(bytes: Bytes) -> Self {
        Self { bytes }
    }

    /// The number of records that the header states, if the bytes start as a weight file does.
    pub fn stated_count(&self) -> Option<u32> {
        let (header, rest) = self.bytes.split_at_checked(BLOCK)?;
        let [count, version] = [0, 1].map(|at| u32::from_le_bytes(header.as_chunks().0[at]));
        let is_bare = rest.is_empty() && version == VERSION;
        (is_bare || rest.starts_with(&SENTINEL.to_le_bytes())).then_some(count)
    }

    /// Each record in turn. One follows the data before it, at once or at the next multiple of 64.
    pub fn entries(&self) -> Result<Vec<BlobEntry>> {
        let damaged = |cause: String| Error::invalid(cause, "the file is damaged; fetch a fresh copy");
        let (mut entries, mut end) = (Vec::new(), BLOCK);
        self.range(0, BLOCK as u64, "the header")?;
        while let Some(gap) = self.bytes[end..].iter().position(|&byte| byte != 0) {
            let is_record = |&at: &usize| {
                self.bytes.get(at..).is_some_and(|own| own.starts_with(&SENTINEL.to_le_bytes()))
            };
            let offset = [end + gap, end.next_multiple_of(BLOCK)].into_iter().find(is_record);
            let offset =
                offset.ok_or_else(|| damaged(format!("no record starts at offset {}", end + gap)))?;
            let (_, code, size, start) = self.record(offset as u64)?;
            if start < (offset + BLOCK) as u64 {
                return Err(damaged(format!(
                    "the record at offset {offset} puts its data at {start}, before its own end"
                )));
            }
            let data = self.range(start, size, "the data")?;
            entries.push(BlobEntry { offset: offset as u64, code, dtype: dtype_of(code), data });
            end = (start + size) as usize;
        }
        Ok(entries)
    }

    /// The sentinel, the element type, and the size and offset of the data.
    fn record(&self, offset: u64) -> Result<(u32, u32, u64, u64)> {
        let record = self.range(offset, BLOCK as u64, "the record")?;
        let (words, longs) = (record.as_chunks().0, record.as_chunks().0);
        let [sentinel, code] = [0, 1].map(|at| u32::from_le_bytes(words[at]));
        let [size, start] = [1, 2].map(|at| u64::from_le_bytes(longs[at]));
        Ok((sentinel, code, size, start))
    }

    /// The tensor whose record is at `offset`. It shares the file's bytes.
    pub fn tensor(&self, offset: u64, ty: Type) -> Result<Tensor> {
        if files::is_lfs_pointer(&self.bytes) {
            return Err(Error::invalid("this is a Git LFS pointer, not weights", "run `git lfs pull`"));
        }
        let mismatch = |what: String| {
            Error::invalid(
                format!("the record at offset {offset} {what}"),
                "check that the weight file belongs to this program",
            )
        };
        let expected = require_type_code(ty.dtype)?;
        let (sentinel, code, size, start) = self.record(offset)?;
        if sentinel != SENTINEL {
            return Err(mismatch("does not start with 0xDEADBEEF".into())
                .with_remedy("point `offset` at the 64-byte record before the data; the first is at 64"));
        }
        if code != expected {
            let found = dtype_of(code).map_or(format!("element type {code}"), |dtype| dtype.to_string());
            return Err(mismatch(format!("holds {found}, not {}", ty.dtype)));
        }
        if size != ty.byte_len() as u64 {
            return Err(mismatch(format!("holds {size} bytes, but {ty} takes {}", ty.byte_len())));
        }
        if start < BLOCK as u64 {
            return Err(mismatch(format!("puts its data at {start}, inside the file's header")));
        }
        Tensor::new(ty, self.range(start, size, "the data")?)
    }

    fn range(&self, start: u64, size: u64, what: &str) -> Result<Bytes> {
        let length = self.bytes.len();
        match start.checked_add(size) {
            Some(end) if end <= length as u64 => Ok(self.bytes.slice(start as usize..end as usize)),
            _ => Err(Error::invalid(
                format!("{what} at offset {start} runs past the end of the file, which has {length} bytes"),
                "the file may be cut short or belong to another program; fetch a fresh copy",
            )),
        }
    }
}

/// What makes two constants the same to a weight file, which stores no shapes.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Content(Tensor),
    /// The writer keeps the constant alive, so no other can come to have its address.
    Place {
        addresses: [usize; 2],
        count: usize,
        stored: DType,
        factor: u32,
        dtype: DType,
    },
}

struct Record {
    offset: u64,
    code: u32,
    constant: Constant,
}

/// Collects the constants of any number of programs for one weight file, each of them once.
#[derive(Default)]
pub struct BlobWriter {
    records: Vec<Record>,
    offsets: HashMap<Identity, u64>,
}

impl BlobWriter {
    pub fn new() -> Self {
        Self::default()
    }

    /// The offset of the constant's record, for a `BLOBFILE`.
    pub fn add(&mut self, constant: &Constant) -> Result<u64> {
        let (ty, stored) = (constant.ty(), constant.stored());
        let code = require_type_code(ty.dtype)?;
        let (identity, constant) = if ty.byte_len() < SMALL {
            let flat = converted(constant)?.reshaped(&[ty.count()])?;
            (Identity::Content(flat.clone()), flat.into())
        } else {
            let place = Identity::Place {
                addresses: constant.addresses(),
                count: ty.count(),
                stored: stored.dtype(),
                factor: constant.factor().to_bits(),
                dtype: ty.dtype,
            };
            (place, constant.clone())
        };
        let offset = self.byte_len().next_multiple_of(BLOCK as u64);
        Ok(*self.offsets.entry(identity).or_insert_with(|| {
            self.records.push(Record { offset, code, constant });
            offset
        }))
    }

    /// The size of the file.
    pub fn byte_len(&self) -> u64 {
        let end = |last: &Record| last.offset + last.constant.ty().byte_len() as u64;
        BLOCK as u64 + self.records.last().map_or(0, end)
    }

    pub fn write_to(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut header = [0; BLOCK];
        header[..4].copy_from_slice(&(self.records.len() as u32).to_le_bytes());
        header[4..8].copy_from_slice(&VERSION.to_le_bytes());
        out.write_all(&header)?;
        let mut padding = 0;
        for Record { offset, code, constant } in &self.records {
            let (ty, size) = (constant.ty(), constant.ty().byte_len());
            let unused_bits = size * 8 - ty.count() * ty.dtype.bits();
            let mut record = [0; BLOCK];
            record[..4].copy_from_slice(&SENTINEL.to_le_bytes());
            record[4..8].copy_from_slice(&code.to_le_bytes());
            record[8..16].copy_from_slice(&(size as u64).to_le_bytes());
            record[16..24].copy_from_slice(&(offset + BLOCK as u64).to_le_bytes());
            record[24..32].copy_from_slice(&(unused_bits as u64).to_le_bytes());
            out.write_all(&[0; BLOCK][..padding])?;
            out.write_all(&record)?;
            constant.write_to(out)?;
            padding = size.next_multiple_of(BLOCK) - size;
        }
        Ok(())
    }
}

/// The very bytes that [`Constant::write_to`] gives, so that rounding does not depend on size.
fn converted(constant: &Constant) -> Result<Tensor> {
    if constant.factor() == 1.0 && constant.ty() == constant.stored().ty() {
        return Ok(constant.stored().clone());
    }
    let mut bytes = Vec::with_capacity(constant.ty().byte_len());
    constant.write_to(&mut bytes).map_err(|error| Error::internal(error.to_string()))?;
    Tensor::new(constant.ty().clone(), bytes.into())
}
