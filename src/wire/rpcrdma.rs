//! The RPC-over-RDMA version 1 header (RFC 8166, section 4).

use super::rpc::Xid;
use super::{Malformed, Reader, Writer};

pub const VERSION: u32 = 1;
pub const ERR_VERS: u32 = 1;
pub const ERR_CHUNK: u32 = 2;

/// Memory of the requester's that the responder may read or write.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Segment {
    pub handle: u32,
    pub length: u32,
    pub offset: u64,
}

impl Segment {
    /// `len` bytes from `start` bytes in.
    pub fn slice(&self, start: usize, len: usize) -> Self {
        Self {
            handle: self.handle,
            length: len as u32,
            offset: self.offset.wrapping_add(start as u64),
        }
    }

    fn read(from: &mut Reader) -> Result<Self, Malformed> {
        Ok(Self { handle: from.u32()?, length: from.u32()?, offset: from.u64()? })
    }

    fn write(&self, to: &mut Writer) {
        to.words([self.handle, self.length]).u64(self.offset);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReadSegment {
    /// Where its bytes belong in the whole RPC message.
    pub position: u32,
    pub target: Segment,
}

/// A Write chunk or a Reply chunk.
pub type Chunk = Vec<Segment>;

pub fn chunk_len(chunk: &[Segment]) -> usize {
    chunk.iter().map(|segment| segment.length as usize).sum()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// `RDMA_MSG`: the RPC message follows the header.
    Msg,
    /// `RDMA_NOMSG`: the RPC message is in a position-zero or Reply chunk.
    NoMsg,
    /// `RDMA_ERROR`, with `ERR_VERS` or `ERR_CHUNK`.
    Error(u32),
    /// A procedure that this version does not have.
    Unknown,

    // The rest pass only between rdmarpc peers. docs/protocol.md is their specification.
    /// The position-zero chunk holds a part of a call, which a later `Piece` or `NoMsg` goes on.
    Piece,
    /// Returns a credit without a reply. If one follows, it comes over TCP.
    Taken,
    /// The reply has this many bytes, more than were offered. The responder holds it.
    Outgrown(u32),
    /// Asks for the next bytes of a held reply, in the Reply chunk. With no chunk, discards it.
    Fetch,
    /// As `Taken`, for a call in the reverse direction.
    ReverseTaken,
}

const PIECE: u32 = 0x5252_0001;
const TAKEN: u32 = 0x5252_0002;
const OUTGROWN: u32 = 0x5252_0003;
const FETCH: u32 = 0x5252_0004;
const REVERSE_TAKEN: u32 = 0x5252_0005;

#[derive(Clone, Debug, PartialEq)]
pub struct Header {
    pub xid: Xid,
    /// Requested in a call, granted in a reply.
    pub credits: u32,
    pub kind: Kind,
    pub reads: Vec<ReadSegment>,
    pub writes: Vec<Chunk>,
    pub reply: Option<Chunk>,
}

/// A header that could not be read, and how to answer it.
#[derive(Debug, PartialEq)]
pub struct Rejected {
    /// Absent if the message was too short to answer.
    pub xid: Option<Xid>,
    pub code: u32,
    pub why: Malformed,
}

impl Header {
    /// The length of a header with no chunks.
    pub const MIN_LEN: usize = 28;

    #[inline]
    pub fn new(xid: Xid, credits: u32, kind: Kind) -> Self {
        Self { xid, credits, kind, reads: Vec::new(), writes: Vec::new(), reply: None }
    }

    /// The commonest header: an `RDMA_MSG` with no chunks.
    #[inline(always)]
    pub fn plain(xid: Xid, credits: u32) -> [[u8; 4]; 7] {
        [xid.0, VERSION, credits, 0, 0, 0, 0].map(u32::to_be_bytes)
    }

    /// The xid and the credits, if `bytes` start with a [plain](Self::plain) header.
    #[inline(always)]
    pub fn read_plain(bytes: &[u8]) -> Option<(Xid, u32)> {
        let from = &mut Reader::new(bytes.first_chunk::<{ Self::MIN_LEN }>()?);
        let [xid, version, credits] = [from.u32().ok()?, from.u32().ok()?, from.u32().ok()?];
        (version == VERSION && from.array() == Ok([0; 16])).then_some((Xid(xid), credits))
    }

    /// The handle of all its segments, if they have one.
    pub fn sole_handle(&self) -> Option<u32> {
        let offered = self.writes.iter().chain(&self.reply).flatten();
        let mut segments = self.reads.iter().map(|read| &read.target).chain(offered);
        let first = segments.next()?.handle;
        segments.all(|segment| segment.handle == first).then_some(first)
    }

    pub fn write(&self, to: &mut Writer) {
        let start = |procedure| [self.xid.0, VERSION, self.credits, procedure];
        match self.kind {
            Kind::Msg => self.write_lists(to.words(start(0))),
            Kind::NoMsg => self.write_lists(to.words(start(1))),
            Kind::Piece => self.write_lists(to.words(start(PIECE))),
            Kind::Fetch => self.write_lists(to.words(start(FETCH))),
            Kind::Error(ERR_VERS) => _ = to.words(start(4)).words([ERR_VERS, VERSION, VERSION]),
            Kind::Error(_) | Kind::Unknown => _ = to.words(start(4)).words([ERR_CHUNK]),
            Kind::Taken => _ = to.words(start(TAKEN)),
            Kind::ReverseTaken => _ = to.words(start(REVERSE_TAKEN)),
            Kind::Outgrown(len) => _ = to.words(start(OUTGROWN)).words([len]),
        }
    }

    fn write_lists(&self, to: &mut Writer) {
        let write_chunk = |to: &mut Writer, chunk: &Chunk| {
            to.words([1, chunk.len() as u32]);
            chunk.iter().for_each(|segment| segment.write(to));
        };
        for read in &self.reads {
            read.target.write(to.words([1, read.position]));
        }
        to.words([0]);
        self.writes.iter().for_each(|chunk| write_chunk(to, chunk));
        to.words([0]);
        match &self.reply {
            Some(chunk) => write_chunk(to, chunk),
            None => _ = to.words([0]),
        }
    }

    /// Reads a header, and leaves `from` at the RPC message. The lists can be no longer than the
    /// Send that carried them.
    pub fn read(from: &mut Reader) -> Result<Self, Rejected> {
        let fixed = |from: &mut Reader| Ok([from.u32()?, from.u32()?, from.u32()?, from.u32()?]);
        let [xid, version, credits, procedure] =
            fixed(from).map_err(|why| Rejected { xid: None, code: ERR_CHUNK, why })?;
        let reject = |code, why| Rejected { xid: Some(Xid(xid)), code, why };
        if version != VERSION {
            return Err(reject(ERR_VERS, Malformed("its RPC-over-RDMA version is not 1")));
        }
        let mut header = Self::new(Xid(xid), credits, Kind::Unknown);
        header.read_body(procedure, from).map_err(|why| reject(ERR_CHUNK, why))?;
        Ok(header)
    }

    fn read_body(&mut self, procedure: u32, from: &mut Reader) -> Result<(), Malformed> {
        self.kind = match procedure {
            0 => Kind::Msg,
            1 => Kind::NoMsg,
            4 => Kind::Error(from.u32()?),
            PIECE => Kind::Piece,
            TAKEN => Kind::Taken,
            OUTGROWN => Kind::Outgrown(from.u32()?),
            FETCH => Kind::Fetch,
            REVERSE_TAKEN => Kind::ReverseTaken,
            _ => Kind::Unknown,
        };
        if !matches!(self.kind, Kind::Msg | Kind::NoMsg | Kind::Piece | Kind::Fetch) {
            return Ok(());
        }
        let read_chunk = |from: &mut Reader| -> Result<Chunk, Malformed> {
            (0..from.u32()?).map(|_| Segment::read(from)).collect()
        };
        while from.bool()? {
            self.reads.push(ReadSegment { position: from.u32()?, target: Segment::read(from)? });
        }
        while from.bool()? {
            self.writes.push(read_chunk(from)?);
        }
        if from.bool()? {
            self.reply = Some(read_chunk(from)?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(header: &Header) -> Vec<u8> {
        let mut bytes = Writer::default();
        header.write(&mut bytes);
        bytes.bytes().to_vec()
    }

    fn with_chunks() -> Header {
        let segment = Segment { handle: 7, length: 4096, offset: 1 << 33 };
        Header {
            reads: vec![ReadSegment { position: 100, target: segment }],
            writes: vec![vec![segment, segment], vec![]],
            reply: Some(vec![segment]),
            ..Header::new(Xid(1), 32, Kind::Msg)
        }
    }

    #[test]
    fn sizes_are_those_of_the_rfc() {
        let len = |kind| written(&Header::new(Xid(1), 1, kind)).len();
        assert_eq!(len(Kind::Msg), Header::MIN_LEN);
        assert_eq!(len(Kind::Error(ERR_CHUNK)), 20);
        assert_eq!(len(Kind::Error(ERR_VERS)), 28);
    }

    #[test]
    fn a_header_round_trips_and_no_prefix_of_it_parses() {
        let bytes = written(&with_chunks());
        assert_eq!(Header::read(&mut Reader::new(&bytes)), Ok(with_chunks()));
        for len in 0..bytes.len() {
            assert!(Header::read(&mut Reader::new(&bytes[..len])).is_err());
        }
    }

    #[test]
    fn the_plain_header_is_the_general_one_without_chunks() {
        let bytes = written(&Header::new(Xid(7), 32, Kind::Msg));
        assert_eq!(Header::plain(Xid(7), 32).as_flattened(), bytes);
        assert_eq!(Header::read_plain(&bytes), Some((Xid(7), 32)));
        assert_eq!(Header::read_plain(&bytes[..27]), None);
        assert_eq!(Header::read_plain(&written(&with_chunks())), None);
    }

    #[test]
    fn another_version_is_answered_with_err_vers() {
        let mut bytes = written(&with_chunks());
        bytes[7] = 2;
        let rejected = Header::read(&mut Reader::new(&bytes)).unwrap_err();
        assert_eq!((rejected.xid, rejected.code), (Some(Xid(1)), ERR_VERS));
    }

    #[test]
    fn a_segment_count_that_lies_is_an_error() {
        let mut bytes = Writer::default();
        bytes.words([1, VERSION, 1, 0, 0, 1, u32::MAX]);
        assert!(Header::read(&mut Reader::new(bytes.bytes())).is_err());
    }
}
