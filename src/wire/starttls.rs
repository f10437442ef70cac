//! The AUTH_TLS probe and its answers (RFC 9289, section 4.1).

use super::rpc::{self, CallHeader, Procedure, REPLY, Xid};
use super::{Malformed, Reader, Writer};

const AUTH_NONE: u32 = 0;
const AUTH_TLS: u32 = 7;
const STARTTLS: &[u8] = b"STARTTLS";
/// Values of `auth_stat`.
pub const AUTH_BADCRED: u32 = 1;
pub const AUTH_REJECTEDCRED: u32 = 2;
pub const AUTH_TOOWEAK: u32 = 5;

/// What a call has to do with TLS.
#[derive(Debug, PartialEq)]
pub enum Request {
    Probe,
    /// It has the flavour AUTH_TLS, and is no probe.
    Misuse,
    Ordinary,
}

/// A probe of `service`, whose procedure's number does not matter.
pub fn probe(xid: Xid, service: Procedure) -> Writer {
    let (mut call, procedure) = (Writer::default(), Procedure { number: 0, ..service });
    call.words(CallHeader { xid, procedure }.words()).words([AUTH_TLS, 0, AUTH_NONE, 0]);
    call
}

pub fn read_call(call: &[u8]) -> Result<(CallHeader, Request), Malformed> {
    let from = &mut Reader::new(call);
    let header = CallHeader::read(from)?;
    if from.u32()? != AUTH_TLS {
        return Ok((header, Request::Ordinary));
    }
    let is_probe = header.procedure.number == 0 && from.array::<12>() == Ok([0; 12]);
    Ok((header, if is_probe { Request::Probe } else { Request::Misuse }))
}

pub fn consent(xid: Xid) -> Writer {
    let mut reply = Writer::default();
    reply.words([xid.0, REPLY, 0, AUTH_NONE]).opaque(STARTTLS).words([rpc::SUCCESS]);
    reply
}

/// `why` is an `auth_stat`.
pub fn denial(xid: Xid, why: u32) -> Writer {
    const DENIED_FOR_AUTHENTICATION: [u32; 2] = [1, 1];
    let mut reply = Writer::default();
    reply.words([xid.0, REPLY]).words(DENIED_FOR_AUTHENTICATION).words([why]);
    reply
}

pub fn is_too_weak(reply: &[u8]) -> bool {
    reply.get(4..) == denial(Xid(0), AUTH_TOOWEAK).bytes().get(4..)
}

/// Whether the server awaits a handshake. Linux says so even if it lacks the program, as the status then tells.
pub fn is_consent(reply: &[u8]) -> bool {
    let from = &mut Reader::new(reply);
    let mut read = || {
        let [_xid, kind, denied, flavour] = [from.u32()?, from.u32()?, from.u32()?, from.u32()?];
        Ok::<_, Malformed>(
            [kind, denied, flavour] == [REPLY, 0, AUTH_NONE] && from.opaque()? == STARTTLS,
        )
    };
    read().unwrap_or(false)
}

#[test]
fn only_a_null_call_with_an_empty_credential_is_a_probe() {
    let mut call = probe(Xid(9), Procedure { program: 5, version: 6, number: 7 }).bytes().to_vec();
    let mut request_with = |at: usize, byte| {
        let before = std::mem::replace(&mut call[at], byte);
        let request = read_call(&call).unwrap().1;
        call[at] = before;
        request
    };
    assert_eq!(request_with(0, 0), Request::Probe);
    assert_eq!([request_with(23, 1), request_with(31, 4)], [Request::Misuse, Request::Misuse]);
    assert_eq!(request_with(27, 1), Request::Ordinary);
    assert!(
        is_consent(consent(Xid(9)).bytes()) && !is_consent(denial(Xid(9), AUTH_BADCRED).bytes())
    );
    assert!(!is_consent(rpc::accepted(Xid(9), rpc::SUCCESS).bytes()));
}
