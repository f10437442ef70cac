//! The private data of an RDMA connection: RFC 8797's block, then ours.

use super::control::Token;
use super::{Malformed, Reader, Writer};

const FORMAT: u32 = 0xf6ab_0e18;
const VERSION: u8 = 1;
/// "RRPC"
const UPGRADE_FORMAT: u32 = 0x5252_5043;
/// The flag R.
const REMOTE_INVALIDATION: u8 = 1;
/// What a peer that says nothing can take (RFC 8166, section 3.3.3).
const DEFAULT_INLINE: usize = 1024;
/// The private data that InfiniBand's REJ message holds.
const LONGEST_REFUSAL: usize = 148;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PrivateData {
    /// The longest Send that the peer will make, and that it can take.
    pub send_size: usize,
    pub receive_size: usize,
    /// Whether the requester takes Send With Invalidate, or the responder makes it.
    pub remote_invalidation: bool,
    /// Only an upgrade has this.
    pub upgrade: Option<Greeting>,
}

/// What each end of an upgrade tells the other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Greeting {
    /// The offer's token from the client, and its proof from the server.
    pub secret: Token,
    /// The receives that the sender has posted.
    pub credits: u32,
}

/// What a peer that says nothing stands for.
impl Default for PrivateData {
    fn default() -> Self {
        let (send_size, receive_size) = (DEFAULT_INLINE, DEFAULT_INLINE);
        Self { send_size, receive_size, remote_invalidation: false, upgrade: None }
    }
}

impl PrivateData {
    pub fn write(&self) -> Writer {
        let size = |bytes: usize| (bytes / 1024 - 1) as u8;
        let flags = u8::from(self.remote_invalidation) * REMOTE_INVALIDATION;
        let mut data = Writer::default();
        data.words([FORMAT]).raw(&[VERSION, flags, size(self.send_size), size(self.receive_size)]);
        if let Some(Greeting { secret, credits }) = self.upgrade {
            data.words([UPGRADE_FORMAT]).raw(&secret.0).words([credits]);
        }
        data
    }

    /// Anything that is not understood stands for the defaults (RFC 8797, section 5.2).
    pub fn read(bytes: &[u8]) -> Self {
        let mut data = Self::default();
        // The block may follow data of another layer, at any offset.
        let start = bytes.windows(4).position(|word| word == FORMAT.to_be_bytes());
        let _ = start.map(|start| data.fill(&mut Reader::new(&bytes[start + 4..])));
        data
    }

    fn fill(&mut self, from: &mut Reader) -> Result<(), Malformed> {
        let [VERSION, flags, send, receive] = from.array()? else { return Ok(()) };
        self.remote_invalidation = flags & REMOTE_INVALIDATION != 0;
        [self.send_size, self.receive_size] =
            [send, receive].map(|size| (size as usize + 1) * 1024);
        if from.u32()? == UPGRADE_FORMAT {
            self.upgrade = Some(Greeting { secret: Token(from.array()?), credits: from.u32()? });
        }
        Ok(())
    }
}

/// The 64 bytes that the peer may read, to learn that its Sends have arrived. This comes last.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProbeTarget {
    pub key: u32,
    pub address: u64,
}

impl ProbeTarget {
    /// "PROB"
    const FORMAT: u32 = 0x5052_4f42;

    pub fn write(&self) -> Writer {
        let mut data = Writer::default();
        data.words([Self::FORMAT, self.key]).u64(self.address);
        data
    }

    /// `bytes` is all of the private data.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let start = bytes.windows(4).rposition(|word| word == Self::FORMAT.to_be_bytes())?;
        let from = &mut Reader::new(&bytes[start + 4..]);
        Some(Self { key: from.u32().ok()?, address: from.u64().ok()? })
    }
}

/// The private data of a refused connection, which says why.
pub fn write_refusal(why: &str) -> Vec<u8> {
    UPGRADE_FORMAT.to_be_bytes().into_iter().chain(why.bytes()).take(LONGEST_REFUSAL).collect()
}

/// The fabric may have added zeros.
pub fn read_refusal(bytes: &[u8]) -> Option<String> {
    let why = bytes.strip_prefix(&UPGRADE_FORMAT.to_be_bytes())?;
    Some(String::from_utf8_lossy(why).trim_end_matches('\0').into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_cut_to_fit_and_read_without_its_padding() {
        let padded = [write_refusal("no memory"), vec![0; 100]].concat();
        assert_eq!(read_refusal(&padded).unwrap(), "no memory");
        assert_eq!(write_refusal(&"x".repeat(500)).len(), LONGEST_REFUSAL);
        assert_eq!(read_refusal(&[0; 148]), None);
    }

    #[test]
    fn the_standard_block_comes_first() {
        for upgrade in [None, Some(Greeting { secret: Token([7; 16]), credits: 1 })] {
            let (send_size, receive_size, remote_invalidation) = (4096, 8192, true);
            let data = PrivateData { send_size, receive_size, remote_invalidation, upgrade };
            let written = data.write();
            assert_eq!(written.bytes()[..8], [0xf6, 0xab, 0x0e, 0x18, 1, 1, 3, 7]);
            assert_eq!(PrivateData::read(written.bytes()), data);
        }
    }

    #[test]
    fn zero_padding_is_no_token_and_silence_is_one_kibibyte() {
        let mut padded = [0; 56];
        assert_eq!(PrivateData::read(&padded).receive_size, 1024);
        padded[..8].copy_from_slice(&[0xf6, 0xab, 0x0e, 0x18, 1, 0, 3, 3]);
        assert_eq!(
            PrivateData::read(&padded),
            PrivateData { send_size: 4096, receive_size: 4096, ..PrivateData::default() }
        );
    }
}
