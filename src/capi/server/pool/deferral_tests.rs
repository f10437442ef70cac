//! Replies from other threads, against the return of handlers, sweeps, and the reuse of slots.

use super::with_local;
use crate::abi::*;
use crate::capi::server::{Xprt, dispatch, services};
use crate::rpcbind::Service;
use crate::runtime::server::mock::{self, Mock};
use crate::runtime::server::{Concurrency, Description, Endpoint};
use crate::sys::model;
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

const CALLS: u32 = 4;

thread_local! {
    static OWN: Cell<*mut SvcXprt> = const { Cell::new(std::ptr::null_mut()) };
    /// How many handlers have returned.
    static RETURNED: Cell<u32> = const { Cell::new(0) };
    /// How many replies the handlers have sent themselves.
    static SENT: Cell<usize> = const { Cell::new(0) };
    /// Each tells whether its reply was sent.
    static REPLIERS: RefCell<Vec<shuttle::thread::JoinHandle<bool>>> = RefCell::default();
}

/// Leaves the reply to another thread. The call's number goes into it, and into its verifier.
unsafe extern "C-unwind" fn defer(request: *mut SvcReq, xprt: *mut SvcXprt) {
    let (number, address) = ((*request).rq_proc, xprt.expose_provenance());
    (*xprt).xp_verf.oa_length = 4;
    (*xprt).xp_verf.oa_base.cast::<[u8; 4]>().write(number.to_be_bytes());
    let replier = model::spawn(move || {
        let xprt = std::ptr::with_exposed_provenance_mut(address);
        let detail = AcceptedDetail { AR_versions: [number; 2] };
        // SAFETY: a transport may be used for ever.
        let reply = || unsafe { dispatch::accept(xprt, PROG_MISMATCH, detail) };
        let sent = reply() || reply();
        // As in libtirpc, a handler and the transport's own handle can reply twice.
        model::wait_until(None, || RETURNED.get() > number);
        assert!(xprt == OWN.get() || !reply(), "a call has had a second reply");
        sent
    });
    REPLIERS.with_borrow_mut(|repliers| repliers.push(replier));
}

/// Sweeps keep `limit` unanswered calls. Returns how many had their replies.
fn serve(limit: usize) -> usize {
    services::register(Service { program: mock::PROGRAM, version: 1 }, None, Some(defer));
    let description = Description { fd: -1, ..Description::default() };
    let endpoint = Endpoint::new(&description, Mock::new(), &Xprt::service);
    OWN.set(Xprt::c_of(&endpoint));
    RETURNED.set(0);
    Mock::of(&endpoint).refuses.store(fastrand::bool(), SeqCst);
    let concurrency = if fastrand::bool() { Concurrency::Deferred } else { Concurrency::Running };
    for number in 0..CALLS {
        let incoming = if fastrand::bool() { mock::incoming } else { mock::plain_incoming };
        endpoint.service.run(&endpoint, &mut incoming(number, concurrency));
        RETURNED.set(number + 1);
        (0..fastrand::u8(..3)).for_each(|_| with_local(|pool| pool.sweep(limit, 0)));
    }
    let sent: Vec<_> = REPLIERS.take().into_iter().map(|it| it.join().unwrap()).collect();
    let replies = std::mem::take(&mut *Mock::of(&endpoint).replies.lock());
    for reply in &replies {
        let [xid, verifier, result] = [0, 20, 28].map(|position| reply.word(position));
        assert!(verifier == xid && result == xid, "{xid:?} has had {verifier:?} and {result:?}");
    }
    for (number, sent) in (0..).zip(sent) {
        let count = replies.iter().filter(|reply| reply.word(0) == Some(number)).count();
        assert_eq!(count, usize::from(sent));
    }
    endpoint.service.destroy(&endpoint);
    endpoint.service.ended();
    (0..2).for_each(|_| with_local(|pool| pool.sweep(0, 0)));
    replies.len()
}

#[test]
fn each_deferred_call_has_its_own_reply_once() {
    model::check(10_000, || assert_eq!(serve(CALLS as usize), CALLS as usize));
}

#[test]
fn a_call_that_gives_way_has_its_own_reply_or_none() {
    model::check(10_000, || _ = serve(0));
}

/// Replies with the call's number. So may another thread, which may come later than the handler's return.
unsafe extern "C-unwind" fn answer(request: *mut SvcReq, xprt: *mut SvcXprt) {
    unsafe extern "C-unwind" fn put(xdrs: *mut Xdr, word: *mut libc::c_void, _: u32) -> Bool {
        xdr::put_u32(xdrs, word.cast::<u32>().read()).into()
    }
    let (mut number, address) = ((*request).rq_proc, xprt.expose_provenance());
    if fastrand::bool() {
        // Not a success, since the model's threads would all seem to be in the handler.
        let detail = move || AcceptedDetail { AR_versions: [number; 2] };
        let xprt = move || std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: a transport may be used for ever.
        let replier =
            model::spawn(move || unsafe { dispatch::accept(xprt(), PROG_MISMATCH, detail()) });
        REPLIERS.with_borrow_mut(|repliers| repliers.push(replier));
    }
    let results = Results { r#where: (&raw mut number).cast(), proc: Some(put) };
    SENT.set(SENT.get() + usize::from(dispatch::succeed(xprt, results) != FALSE));
}

#[test]
fn a_steady_call_has_only_its_own_replies() {
    const PROGRAM: Service = Service { program: mock::PROGRAM, version: 2 };
    model::check(5000, || {
        services::register(PROGRAM, None, Some(answer));
        let description = Description { fd: -1, ..Description::default() };
        let endpoint = Endpoint::new(&description, Mock::new(), &Xprt::service);
        SENT.set(0);
        for number in 0..CALLS {
            let mut call = mock::plain_incoming(number, Concurrency::Running);
            call.message = mock::message_of_version(PROGRAM.version, number);
            endpoint.service.run(&endpoint, &mut call);
        }
        let later = REPLIERS.take().into_iter().map(|it| usize::from(it.join().unwrap()));
        let sent = later.sum::<usize>() + SENT.get();
        let replies = std::mem::take(&mut *Mock::of(&endpoint).replies.lock());
        assert_eq!(replies.len(), sent);
        assert!(replies.iter().all(|reply| reply.word(0) == reply.word(24)));
        assert!((0..CALLS).all(|number| replies.iter().any(|reply| reply.word(0) == Some(number))));
        endpoint.service.destroy(&endpoint);
        endpoint.service.ended();
        (0..2).for_each(|_| with_local(|pool| pool.sweep(0, 0)));
        assert_eq!(Arc::strong_count(&endpoint), 1);
    });
}
