//! Reading and writing XDR words (RFC 4506) in byte slices.

use smallvec::SmallVec;
use std::io;

/// What is wrong with a peer's bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Malformed(pub &'static str);

impl From<Malformed> for io::Error {
    fn from(Malformed(what): Malformed) -> Self {
        Self::new(io::ErrorKind::InvalidData, format!("malformed message: {what}"))
    }
}

const SHORT: Malformed = Malformed("it ends inside a header");

pub struct Reader<'a> {
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(SHORT)?;
        self.rest = rest;
        Ok(*bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_be_bytes)
    }

    #[inline]
    pub fn bool(&mut self) -> Result<bool, Malformed> {
        match self.u32()? {
            0 => Ok(false),
            1 => Ok(true),
            _ => Err(Malformed("a Boolean is neither 0 nor 1")),
        }
    }

    /// Variable-length opaque data.
    #[inline]
    pub fn opaque(&mut self) -> Result<&'a [u8], Malformed> {
        let len = self.u32()? as usize;
        let padded = len.checked_next_multiple_of(4).ok_or(SHORT)?;
        let (bytes, rest) = self.rest.split_at_checked(padded).ok_or(SHORT)?;
        self.rest = rest;
        Ok(&bytes[..len])
    }
}

/// It holds a change to rpcbind without the heap, which a signal handler may not use.
#[derive(Default)]
pub struct Writer(SmallVec<[u8; 128]>);

impl Writer {
    /// Bytes as they are, with no length or padding.
    #[inline]
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    #[inline]
    pub fn words<const N: usize>(&mut self, words: [u32; N]) -> &mut Self {
        self.raw(words.map(u32::to_be_bytes).as_flattened())
    }

    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    /// Variable-length opaque data.
    pub fn opaque(&mut self, bytes: &[u8]) -> &mut Self {
        let padding = bytes.len().next_multiple_of(4) - bytes.len();
        self.words([bytes.len() as u32]).raw(bytes).raw(&[0; 3][..padding])
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}
