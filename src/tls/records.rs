//! A session's reads and writes of its socket, none of which waits.

use super::failure;
use crate::budget;
use crate::sys::{self, View};
use crate::wire::rpc::{LAST_FRAGMENT, Xid};
use crate::wire::starttls;
use rustls::Connection;
use smallvec::SmallVec;
use std::io::{self, IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;

/// The most that is sealed before the socket has taken it: usually, and while memory is short.
const BATCH: [usize; 2] = [128 << 10, 4 << 10];
/// The longest reply that is looked at for the answer to a probe.
const LONGEST_ANSWER: usize = 1 << 10;

/// Reads no byte past the answer to the probe `xid`, and tells whether that is STARTTLS.
pub fn read_answer(fd: RawFd, xid: Xid, record: &mut Vec<u8>) -> io::Result<Option<bool>> {
    loop {
        let mark = record.first_chunk().map(|mark| u32::from_be_bytes(*mark) ^ LAST_FRAGMENT);
        let whole = 4 + mark.unwrap_or(0) as usize;
        if whole > LONGEST_ANSWER {
            return Err(failure("the server's answer to the probe is not a short RPC reply"));
        } else if mark.is_some() && record.len() == whole {
            if record[4..].starts_with(&xid.0.to_be_bytes()) {
                return Ok(Some(starttls::is_consent(&record[4..])));
            }
            // The caller has a deadline to look at.
            record.clear();
            return Ok(None);
        }
        match sys::stream::read(
            fd,
            &mut [MaybeUninit::uninit(); LONGEST_ANSWER][..whole - record.len()],
        ) {
            Ok([]) => return Ok(None),
            Ok(bytes) => record.extend(bytes),
            Err(error) => {
                return Err(failure(format_args!(
                    "the server has not answered the probe: {error}"
                )));
            }
        }
    }
}

struct Socket(RawFd);

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        sys::stream::write(self.0, &[bytes.into()])
    }

    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        sys::stream::write(
            self.0,
            &slices.iter().map(|slice| View::from(&**slice)).collect::<SmallVec<[_; 10]>>(),
        )
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// False if the socket has not taken all.
pub fn flush(fd: RawFd, connection: &mut Connection) -> io::Result<bool> {
    while connection.wants_write() && connection.write_tls(&mut Socket(fd))? > 0 {}
    Ok(!connection.wants_write())
}

pub fn seal(
    fd: RawFd,
    connection: &mut Connection,
    sealed: &mut usize,
    views: &[View],
) -> io::Result<usize> {
    let (len, mut written) = (views.iter().map(|view| view.len()).sum::<usize>(), 0);
    while flush(fd, connection)? {
        let done = (*sealed).min(len - written);
        (written, *sealed) = (written + done, *sealed - done);
        if written == len {
            break;
        }
        let end = written + BATCH[usize::from(len > BATCH[1] && budget::is_short())];
        let mut at = 0;
        let slices = views.iter().filter_map(|view| {
            let range = written.saturating_sub(at)..view.len().min(end.saturating_sub(at));
            at += view.len();
            let view = (!range.is_empty()).then(|| view.slice(range))?;
            // SAFETY: rustls copies the bytes once, to its own buffer, and seals them there.
            Some(IoSlice::new(unsafe { std::slice::from_raw_parts(view.start(), view.len()) }))
        });
        *sealed = connection.writer().write_vectored(&slices.collect::<SmallVec<[_; 4]>>())?;
        if *sealed == 0 {
            return Err(failure("the session takes no more data"));
        }
    }
    Ok(written)
}
