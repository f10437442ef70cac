//! What the targets in fuzz/ do with their input. Each may refuse it, and must not panic.

use crate::abi::{self, Bool, RpcMsg, XDR_DECODE, Xdr, composite, opaque, rpc_msg, xdr};
use crate::fabric::{INLINE_SIZE, Link, sealed, shm};
use crate::message::{Decoder, Message, Part};
use crate::pool::Heap;
use crate::proto::rpcrdma::{Requester, Responder, Terms};
use crate::proto::slots::{Call, Expect, Location, Slots};
use crate::rpcbind::{address, netconfig::Database};
use crate::runtime::stream::Inbox;
use crate::tls;
use crate::wire::control::{ControlCall, Notice, Token};
use crate::wire::private_data::PrivateData;
use crate::wire::rpc::{self, CallHeader, Xid};
use crate::wire::rpcrdma::Header;
use crate::wire::upgrade::Answer;
use crate::wire::{Reader, Writer, starttls};
use libc::{c_int, c_void};
use std::mem::zeroed;

/// The first byte, which chooses among ways to use the rest.
fn choice(input: &[u8]) -> (usize, &[u8]) {
    input.split_first().map_or((0, input), |(first, rest)| (*first as usize, rest))
}

fn in_parts(bytes: &[u8], len: usize) -> Message {
    let mut message = Message::default();
    bytes.chunks(len).for_each(|part| message.push(Part::Heap(Heap::copy_of(part).unwrap())));
    message
}

/// A value of every kind that allocates.
#[repr(C)]
struct Tree {
    name: *mut u8,
    bytes: *mut u8,
    len: u32,
    children: *mut u8,
    count: u32,
    next: *mut u8,
}

unsafe extern "C-unwind" fn tree(xdrs: *mut Xdr, node: *mut Tree) -> Bool {
    let (size, routine) = (size_of::<Tree>() as u32, xdr::routine(tree));
    let element = composite::Element::new(size, routine, None);
    (opaque::string(xdrs, &raw mut (*node).name, !0)
        && opaque::counted(
            xdrs,
            &raw mut (*node).bytes,
            &raw mut (*node).len,
            !0,
            crate::pool::release,
        )
        && composite::array(xdrs, &raw mut (*node).children, &raw mut (*node).count, !0, element)
            != 0
        && composite::pointer(xdrs, &raw mut (*node).next, size, routine))
    .into()
}

fn decode_tree(xdrs: *mut Xdr) -> bool {
    // SAFETY: the stream is live, and an empty tree is all zeros.
    unsafe {
        let mut root: Tree = zeroed();
        let decoded = tree(xdrs, &mut root) != 0;
        assert!(xdr::free(xdr::routine(tree), (&raw mut root).cast()));
        decoded
    }
}

/// A memory stream and a message in parts must agree.
pub fn xdr(input: &[u8]) {
    let (part, bytes) = choice(input);
    let mut copy = bytes.to_vec();
    let flat =
        decode_tree(&mut abi::memory::stream(copy.as_mut_ptr(), copy.len() as u32, XDR_DECODE));
    assert_eq!(Decoder::new(in_parts(bytes, part + 1), false).run(decode_tree), flat);
}

unsafe extern "C-unwind" fn read_slice(from: *mut c_void, to: *mut c_void, len: c_int) -> c_int {
    let to = std::slice::from_raw_parts_mut(to.cast(), len as usize);
    match std::io::Read::read(&mut *from.cast::<&[u8]>(), to) {
        Ok(len @ 1..) => len as c_int,
        _ => -1,
    }
}

/// However the bytes of a stream arrive, its records are the same. `xdrrec` reads them too.
pub fn records(input: &[u8]) {
    let (step, mut bytes) = choice(input);
    let [dribbled, whole] = [step + 1, usize::MAX].map(|step| {
        let (mut inbox, mut records) = (Inbox::new(1 << 20), Vec::new());
        let mut keep = |record: Message| records.push(record.to_vec());
        (bytes.chunks(step).all(|piece| inbox.feed(piece, &mut keep).is_ok()), records)
    });
    assert_eq!(dribbled, whole);
    let xdrs = abi::record::stream(0, step as u32, (&raw mut bytes).cast(), Some(read_slice), None);
    let xdrs = &mut Xdr { x_op: XDR_DECODE, ..xdrs.unwrap() };
    // SAFETY: the stream is a record stream, and its bytes outlive it.
    unsafe {
        for _ in 0..8 {
            let _ = abi::record::skip_record(xdrs) && decode_tree(xdrs);
        }
        (*xdrs.x_ops).x_destroy.unwrap()(xdrs);
    }
}

pub fn rpc_header(input: &[u8]) {
    let (part, bytes) = choice(input);
    let decoder = || Decoder::new(in_parts(bytes, part + 1), false);
    let mut bodies = [[0u8; 400]; 2];
    // SAFETY: the streams are live, and each credential has room for the longest body.
    unsafe {
        let (mut call, mut reply): (RpcMsg, RpcMsg) = zeroed();
        call.ru.RM_cmb.cb_cred.oa_base = bodies[0].as_mut_ptr().cast();
        call.ru.RM_cmb.cb_verf.oa_base = bodies[1].as_mut_ptr().cast();
        let decoded = decoder().run(|xdrs| rpc_msg::call(xdrs, &mut call));
        assert!(!decoded || CallHeader::read(&mut Reader::new(bytes)).is_ok());
        unsafe extern "C-unwind" fn nothing(_: *mut Xdr, _: *mut ()) -> Bool {
            1
        }
        reply.ru.RM_rmb.ru.RP_ar.ar_verf.oa_base = bodies[0].as_mut_ptr().cast();
        reply.ru.RM_rmb.ru.RP_ar.ru.AR_results.proc = xdr::routine(nothing);
        let decoded = decoder().run(|xdrs| rpc_msg::reply(xdrs, &mut reply));
        assert!(!decoded || rpc::accept_status(&mut Reader::new(bytes)).is_ok());
    }
}

fn shm_link() -> [Box<dyn Link>; 2] {
    let listener = shm::Listener::bind().unwrap();
    let mut connector =
        shm::Connector::start(listener.name().unwrap(), [Token([0; 16]); 2], None).unwrap();
    let mut request = listener.next().unwrap().unwrap();
    request.read_token().unwrap();
    let server = request.accept(None, Token([0; 16])).unwrap();
    [connector.advance().unwrap().unwrap(), server]
}

/// Both directions have the same key, which does no harm here.
fn seal(link: Box<dyn Link>, side: sealed::Side) -> Box<dyn Link> {
    let (aead, sending, receiving) = (&ring::aead::AES_128_GCM, [0; 32], [0; 32]);
    sealed::seal(link, &tls::LinkSecrets { aead, sending, receiving }, side)
}

/// A peer without the key gets nothing through. [`rpcrdma`] has one that holds it.
pub fn sealed(input: &[u8]) {
    let [mut client, server] = shm_link();
    client.send(&[&input[..input.len().min(INLINE_SIZE)]], false).unwrap();
    assert!(seal(server, sealed::Side::Server).receive().is_err());
}

/// Certificates, keys, and the subject that is taken from a peer's certificate.
pub fn tls_files(input: &[u8]) {
    assert!(tls::certificates_in(input).ok().is_none_or(|all| !all.is_empty()));
    let _ = (tls::key_in(input), tls::subject(input));
}

/// Sends, each after a byte with its length in words, for a responder or a requester to act on.
pub fn rpcrdma(input: &[u8]) {
    let (mode, mut rest) = choice(input);
    let sends = std::iter::from_fn(|| {
        let (words, bytes) = rest.split_first()?;
        let send;
        (send, rest) = bytes.split_at(bytes.len().min(*words as usize * 4));
        if let Ok(header) = Header::read(&mut Reader::new(send)) {
            let mut written = Writer::default();
            header.write(&mut written);
            assert_eq!(
                Header::read(&mut Reader::new(written.bytes())).unwrap().reads,
                header.reads
            );
        }
        Some(send)
    });
    let terms =
        Terms { extended: mode & 1 == 0, max_message: 1 << 16, ..Terms::extended(INLINE_SIZE) };
    let message = |number: u64| in_parts(&vec![7; [40, 9000][number as usize % 2]], 4000);
    let [mut client, mut server] = shm_link();
    if mode & 4 != 0 {
        (client, server) = (seal(client, sealed::Side::Client), seal(server, sealed::Side::Server));
    }
    if mode & 2 == 0 {
        let mut responder = Responder::new(&mut *server, terms);
        let _ = sends.take(40).try_for_each(|send| {
            client.send(&[send], false)?;
            let mut calls = Vec::new();
            responder.poll(&mut *server, |call| {
                calls.push((call.call, call.number, call.message.to_vec()))
            })?;
            for (call, number, _) in calls {
                responder.reply(&mut *server, call, message(number.0));
            }
            std::io::Result::Ok(())
        });
    } else {
        let (mut requester, mut slots) = (Requester::new(&mut *client, terms), Slots::default());
        for xid in 0..4 {
            let (message, expected) = (message(xid as u64), xid as usize * 5000);
            if requester.has_room(&mut *client) {
                let header =
                    crate::wire::rpc::CallHeader { xid: Xid(xid), procedure: Default::default() };
                let call = Call::new(header, Expect::Reply(Default::default()));
                let (index, slot) = slots.open(&call, message, Location::OnLink);
                let _ = requester.submit(&mut *client, (index, slot), &call, expected);
            }
        }
        let _ = sends.take(40).try_for_each(|send| {
            server.send(&[send], false)?;
            let Some(mut send) = client.receive()? else { return Ok(()) };
            if let Some(index) = requester.take_plain(&mut slots, &mut send) {
                slots.release(index);
            } else if let Some((index, _)) = requester.take(&mut *client, &mut slots, send)? {
                slots.release(index);
            }
            std::io::Result::Ok(())
        });
        client.abort();
        while requester.take_oldest(&mut slots).is_some() {}
    }
}

/// Whatever is read is written back as something that reads the same.
pub fn upgrade(input: &[u8]) {
    if let Some((xid, request, _)) = ControlCall::read(input) {
        let again = ControlCall::read(request.write(xid).bytes()).map(|read| read.1);
        // A long doubt is cut.
        assert!(again == Some(request) || matches!(again, Some(ControlCall::Upgrade(_))));
    }
    if let Ok(answer) = Answer::read(input) {
        assert_eq!(Answer::read(answer.write(Xid(1)).bytes()), Ok(answer));
    }
    if let Some(notice) = Notice::read(input) {
        assert_eq!(Notice::read(notice.write().bytes()), Some(notice));
    }
    let is_call = starttls::read_call(input).is_ok();
    assert!(!(is_call && starttls::is_consent(input)));
    let data = PrivateData::read(input);
    assert_eq!(PrivateData::read(data.write().bytes()), data);
}

pub fn netconfig(input: &[u8]) {
    assert!(Database::parse(input).entries.iter().all(|entry| !entry.netid.is_empty()));
}

pub fn universal_address(input: &[u8]) {
    for family in [libc::AF_INET, libc::AF_INET6, libc::AF_UNIX] {
        let written = address::to_universal(family, input);
        for text in written.as_deref().into_iter().chain([input]) {
            let Some(read) = address::from_universal(family, text) else { continue };
            let bytes = crate::sys::socket::address_bytes(&read);
            let again =
                address::from_universal(family, &address::to_universal(family, bytes).unwrap());
            assert_eq!(bytes, crate::sys::socket::address_bytes(&again.unwrap()));
        }
    }
}

/// Words of the kind that headers are made of, so that the targets also run in `make test`.
#[test]
fn every_target_survives_seeded_input() {
    let mut random = fastrand::Rng::with_seed(0);
    let likely = [0, 0, 0, 0, 0, 1, 1, 1, 2, 4, 8, 1 << 20, 1 << 31, 0x8000_0010, u32::MAX];
    for _ in 0..2000 {
        let mut input = vec![random.u8(..), random.u8(..40)];
        input.extend(
            (0..random.u8(..60)).flat_map(|_| random.choice(likely).unwrap().to_be_bytes()),
        );
        rpcrdma(&input);
        [xdr, records, rpc_header].iter().for_each(|target| target(&input[1..]));
        [upgrade, netconfig, universal_address, sealed, tls_files]
            .iter()
            .for_each(|target| target(&input[2..]));
    }
}
