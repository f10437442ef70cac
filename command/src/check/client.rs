//! The client of the RPC program, on the library's C interface.

use super::measure::{self, OFFSETS};
use super::program::{self, Body, COUNTED, PROGRAM, VERSION, xdr_body};
use crate::Outcome;
use crate::library::{
    clnt_spcreateerror, clnt_sperror, owned, rdmarpc_clnt_reason, rdmarpc_clnt_transport,
    rdmarpc_submit, rdmarpc_wait,
};
use libc::{c_char, c_int, c_uint, c_void, timeval};
use socket2::SockAddr;
use std::cell::Cell;
use std::ffi::{CStr, CString};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::IntoRawFd;

/// Shorter than a step's time limit, so that the library can still say what it was waiting for.
const TIMEOUT: timeval = timeval { tv_sec: 7, tv_usec: 0 };

#[repr(C)]
struct Netbuf {
    capacity: c_uint,
    len: c_uint,
    bytes: *const c_void,
}

unsafe extern "C-unwind" {
    fn clnt_vc_create(
        fd: c_int,
        server: *const Netbuf,
        program: u32,
        version: u32,
        send: c_uint,
        receive: c_uint,
    ) -> *mut c_void;
    fn rdmarpc_clnt_create(
        host: *const c_char,
        port: u16,
        program: u32,
        version: u32,
        largest_reply: usize,
    ) -> *mut c_void;
    fn rdmarpc_clnt_lend(client: *mut c_void, on: c_int) -> c_int;
}

/// Values of one end's [`COUNTED`].
#[derive(Clone, Copy)]
pub struct Counts([u64; COUNTED.len()]);

impl Counts {
    pub fn get(&self, name: &CStr) -> u64 {
        self.0[COUNTED.iter().position(|known| *known == name).expect("it is counted")]
    }

    pub fn since(&self, before: &Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].saturating_sub(before.0[index])))
    }
}

/// A call in flight. If it is dropped, its results are leaked, since the library may write them.
pub struct Call {
    call: *mut c_void,
    /// On its handle, from 1.
    number: usize,
    lens: [usize; 2],
    results: *mut Body,
    wanted: &'static [u8],
    whole: bool,
}

/// A handle that lasts until the worker ends.
pub struct Client {
    handle: *mut c_void,
    pattern: &'static [u8],
    calls: Cell<usize>,
}

impl Client {
    fn new(handle: *mut c_void, pattern: &'static [u8]) -> Outcome<Self> {
        if handle.is_null() {
            // SAFETY: the prefix and the result are C strings.
            return Err(unsafe { owned(clnt_spcreateerror(c"no handle".as_ptr())) }.into());
        }
        Ok(Self { handle, pattern, calls: Cell::new(0) })
    }

    pub fn over(stream: TcpStream, pattern: &'static [u8]) -> Outcome<Self> {
        let peer = SockAddr::from(stream.peer_addr()?);
        let server = Netbuf { capacity: peer.len(), len: peer.len(), bytes: peer.as_ptr().cast() };
        // SAFETY: the library is given the socket, and copies the address.
        let handle =
            unsafe { clnt_vc_create(stream.into_raw_fd(), &server, PROGRAM, VERSION, 0, 0) };
        Self::new(handle, pattern)
    }

    pub fn standard(server: SocketAddr, pattern: &'static [u8]) -> Outcome<Self> {
        let (host, port) = (CString::new(server.ip().to_string())?, server.port());
        // SAFETY: the name is a C string.
        let handle =
            unsafe { rdmarpc_clnt_create(host.as_ptr(), port, PROGRAM, VERSION, pattern.len()) };
        Self::new(handle, pattern)
    }

    pub fn borrow_results(&self) {
        // SAFETY: the handle is live, and a body releases its data with `rdma_buf_free`.
        unsafe { rdmarpc_clnt_lend(self.handle, 1) };
    }

    /// The transport, and why.
    fn status(&self) -> [String; 2] {
        // SAFETY: the handle is live, and is the library's own.
        unsafe { [rdmarpc_clnt_transport, rdmarpc_clnt_reason].map(|ask| owned(ask(self.handle))) }
    }

    fn failure(&self, number: usize) -> Box<dyn std::error::Error> {
        // SAFETY: the handle is live, and the prefix and the result are C strings.
        let error = unsafe { owned(clnt_sperror(self.handle, c"failed".as_ptr())) };
        let error = format!("call {number} {error}");
        match self.status() {
            [transport, why] if transport != "rdma" && !error.contains(&why) => {
                format!("{error} ({why})").into()
            }
            _ => error.into(),
        }
    }

    /// Starts a call with `lens[0]` bytes of data, that asks for `lens[1]`.
    pub fn submit(&self, procedure: u32, lens: [usize; 2], whole: bool) -> Outcome<Call> {
        self.calls.set(self.calls.get() + 1);
        let (number, offset) = (self.calls.get(), self.calls.get() * 64 % OFFSETS);
        let [data, wanted] = lens.map(|len| &self.pattern[offset..][..len]);
        let mut body = Body::of(data, offset as u32, wanted.len() as u32, whole);
        let (xdr, results) = (xdr_body as *const c_void, Box::into_raw(Box::new(Body::empty())));
        // SAFETY: the handle is live, the pattern never changes, and the results outlast the call.
        let call = unsafe {
            let body = (&raw mut body).cast();
            rdmarpc_submit(self.handle, procedure, xdr, body, xdr, results.cast(), TIMEOUT)
        };
        if call.is_null() {
            Err(self.failure(number))
        } else {
            Ok(Call { call, number, lens, results, wanted, whole })
        }
    }

    fn results(&self, call: &Call) -> Outcome<Box<Body>> {
        // SAFETY: both callers own the call and drop it, so it is finished once. The library is
        // then done with the results.
        let (status, results) = unsafe { (rdmarpc_wait(call.call), Box::from_raw(call.results)) };
        if status == 0 { Ok(results) } else { Err(self.failure(call.number)) }
    }

    pub fn finish(&self, call: Call) -> Outcome {
        let results = self.results(&call)?;
        let place = match results.flag {
            0 => "arrived at the server",
            _ if !measure::agrees(results.data(), call.wanted, call.whole) => "came back",
            _ => return Ok(()),
        };
        let (number, [out, back]) = (call.number, call.lens);
        Err(format!("wrong bytes {place} in call {number}, of {out} B out and {back} B back")
            .into())
    }

    pub fn exchange(&self, lens: [usize; 2], whole: bool) -> Outcome {
        self.finish(self.submit(program::EXCHANGE, lens, whole)?)
    }

    /// Calls a procedure that takes no data.
    pub fn ask(&self, procedure: u32) -> Outcome<Box<Body>> {
        self.results(&self.submit(procedure, [0, 0], true)?)
    }

    /// The counters here and at the server. Fails if either has ever left RDMA.
    pub fn counts(&self) -> Outcome<[Counts; 2]> {
        // Before the next call, which would start another upgrade and replace the reason.
        let [_, earlier] = self.status();
        let results = self.ask(program::COUNTERS)?;
        let words = <[_; COUNTED.len()]>::try_from(results.data().as_chunks().0);
        let there = Counts(words.or(Err("wrong bytes came back"))?.map(u64::from_be_bytes));
        let here = Counts(COUNTED.map(program::counter));
        let (failovers, [transport, why]) =
            ([here, there].map(|c| c.get(c"failovers")), self.status());
        if transport != "rdma" {
            return Err(format!("the calls went over {transport}: {why}").into());
        } else if failovers != [0, 0] {
            let [here, there] = failovers;
            let count = format!("{here} at the client, {there} at the server");
            return Err(format!("the link failed over to TCP ({count}; now {earlier})").into());
        }
        Ok([here, there])
    }
}
