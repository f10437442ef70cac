//! A datagram socket.

use super::admission::Admission;
use super::cache::{Cache, Run, Seen};
use super::datagram_clients::Clients;
use super::request::{Reply, Route, Unsent};
use super::{Concurrency, Description, Dispatcher, Endpoint, Incoming, NewService, Next, Source};
use crate::message::{Bounded, Encoder, Message};
use crate::pool::Heap;
use crate::sys::socket::{Borrowed, address_bytes};
use crate::sys::sync::{Inherit, ProcessMutex, replace_inherited};
use crate::sys::{Time, View, datagram};
use crate::tls::Policy;
use crate::wire::control::Notice;
use crate::wire::starttls;
use rustix::event::epoll::EventFlags;
use socket2::SockAddr;
use std::ffi::CStr;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// With workers, each call has an `SVCXPRT` that is fit to be kept. So its reply is awaited this long
/// after its handler, even if its procedure has yet to answer late.
const KEPT_PATIENCE: Duration = Duration::from_secs(1);

pub struct Sender {
    pub address: SockAddr,
    /// The control message that makes a reply come from the address that was called.
    control: Vec<u8>,
    /// How the cache knows the call.
    run: Option<Run>,
    /// Whether its earlier calls may still be wanted.
    overlaps: bool,
}

impl From<SockAddr> for Sender {
    fn from(address: SockAddr) -> Self {
        Self { address, control: Vec::new(), run: None, overlaps: false }
    }
}

impl Sender {
    pub fn is(&self, address: &SockAddr) -> bool {
        address_bytes(&self.address) == address_bytes(address)
    }

    fn send(&self, fd: RawFd, bytes: &[View]) -> io::Result<()> {
        datagram::send(fd, bytes, Some(&self.address), &self.control)
    }
}

#[derive(Default)]
struct State {
    /// Other calls wait in the kernel, which drops them when there are too many.
    ready: Option<(Message, Box<Sender>)>,
    admission: Admission,
    running: usize,
    paused: bool,
    cache: Option<Cache>,
    clients: Clients,
    closing: Option<OwnedFd>,
}

impl Inherit for State {
    fn inherit(&mut self, intact: bool) {
        let mut cache = self.cache.take_if(|_| intact);
        if let Some(cache) = &mut cache {
            cache.give_up_all();
        }
        replace_inherited(self, Self { cache, paused: self.paused, ..Self::default() }, intact);
    }
}

pub struct DatagramSocket {
    size: usize,
    /// TLS is required, so it runs no calls but rpcbind's.
    refuses: AtomicBool,
    state: ProcessMutex<State>,
}

/// `svc_dg_create`. Calls and replies are at most `size` bytes long.
pub fn open_datagram(fd: RawFd, size: usize, service: NewService) -> io::Result<Arc<Endpoint>> {
    let address = Borrowed::new(fd).local_addr()?;
    datagram::report_destinations(fd);
    let description =
        Description { fd, local: Some(&address), datagram_size: Some(size), ..Default::default() };
    // With a bad file, this would be all that is left of the server.
    let refuses =
        super::connection::usual_policy(&address)?.is_some_and(|it| it.is_required()).into();
    let socket = DatagramSocket { size, refuses, state: ProcessMutex::new(State::default()) };
    let endpoint = Endpoint::new(&description, socket, service);
    endpoint.register();
    Ok(endpoint)
}

impl DatagramSocket {
    /// False if it has a cache already.
    pub fn enable_cache(&self, capacity: usize) -> bool {
        let cache = &mut self.state.lock().cache;
        cache.is_none() && cache.replace(Cache::new(capacity)).is_none()
    }

    /// What is sent from here may be lost, as any datagram may. The client then asks again.
    fn receive(&self, endpoint: &Endpoint, state: &mut State) -> Option<(Message, Box<Sender>)> {
        let (mut bytes, mut control) = (Heap::with_capacity(self.size).ok()?, [0u64; 8]);
        let received = datagram::receive(endpoint.fd, bytes.unfilled(), &mut control).ok()??;
        // SAFETY: the kernel has written that many bytes.
        unsafe { bytes.set_len(received.len) };
        let (header, message) = (*bytes.first_chunk()?, Message::from(bytes));
        let control = control.map(u64::to_ne_bytes).as_flattened()[..received.control_len].to_vec();
        let mut sender =
            Box::new(Sender { address: received.from, control, run: None, overlaps: false });
        let (xid, now) = (message.xid().unwrap_or_default(), super::reactor::round());
        if self.refuses.load(Relaxed) {
            let (header, _) = starttls::read_call(message.head()).ok()?;
            if !super::plain_calls::is_exempt(header.procedure) {
                let denial = starttls::denial(xid, starttls::AUTH_TOOWEAK);
                let _ = sender.send(endpoint.fd, &[denial.bytes().into()]);
                return None;
            }
        }
        let is_marked;
        (is_marked, sender.overlaps) = state.clients.note_call(&sender.address, xid, now);
        if is_marked && endpoint.takes_overlap() {
            let _ = sender.send(endpoint.fd, &[Notice::Workers(true).write().bytes().into()]);
        }
        if let Some(cache) = &mut state.cache {
            let key = (header, address_bytes(&sender.address).to_vec());
            match cache.look_up(key, Time::now()) {
                Seen::New(run) => sender.run = Some(run),
                Seen::Pending => return None,
                Seen::Answered(reply) => {
                    let _ = sender.send(endpoint.fd, &[reply[..].into()]);
                    return None;
                }
            }
        }
        Some((message, sender))
    }
}

impl Source for DatagramSocket {
    fn take_new_socket(&self, fd: RawFd) -> bool {
        let is_fit = Borrowed::new(fd).r#type().is_ok_and(|kind| kind == socket2::Type::DGRAM);
        if is_fit {
            datagram::report_destinations(fd);
        }
        is_fit
    }

    fn event(&self, endpoint: &Arc<Endpoint>, _: RawFd, events: EventFlags) -> bool {
        let state = &mut *self.state.lock();
        if events.is_empty() {
        } else if state.ready.is_none() {
            state.ready = self.receive(endpoint, state);
        } else if !std::mem::replace(&mut state.paused, true) {
            endpoint.set_reading(false);
        }
        false
    }

    fn next(&self, endpoint: &Arc<Endpoint>, dispatcher: Dispatcher) -> Next {
        let (state, workers) = (&mut *self.state.lock(), endpoint.has_workers());
        let Some((message, _)) = &state.ready else {
            state.admission.none_can_start(false);
            return Next::Idle;
        };
        if !state.admission.is_granted(dispatcher, || message)
            && let Err(calls) = state.admission.decide(dispatcher, 1)
        {
            return Next::Held(calls);
        }
        let (message, sender) = state.ready.take().expect("just seen");
        state.admission.started(dispatcher, 0);
        state.running += 1;
        // Without workers, a second call runs if a handler has an event loop of its own.
        let concurrency = match workers || state.running > 1 {
            true => Concurrency::Running,
            false if sender.overlaps => Concurrency::Deferred,
            false => Concurrency::Alone,
        };
        if std::mem::take(&mut state.paused) {
            endpoint.set_reading(true);
            // The program may be waiting on a copy of its lists.
            if endpoint.worker().is_none() {
                endpoint.notify();
            }
        }
        Next::Call(Incoming::new(message, Route::Datagram(sender), concurrency))
    }

    fn arm(&self, _: &Arc<Endpoint>) -> bool {
        let state = self.state.lock();
        state.ready.is_none() || state.admission.is_stalled()
    }

    fn reply(&self, endpoint: &Arc<Endpoint>, reply: &mut Reply) -> Result<(), Unsent> {
        let Route::Datagram(sender) = &*reply.route else { return Err(Unsent::Failed) };
        let message = Encoder::run(&Bounded(self.size), |xdrs| (reply.encode)(xdrs, reply.xid))
            .map_err(|_| Unsent::Unencodable)?;
        if let Some(run) = sender.run.as_ref().filter(|_| !reply.forked)
            && let Some(cache) = &mut self.state.lock().cache
        {
            cache.store(run, message.to_vec().into(), Time::now());
        }
        let sent = sender.send(endpoint.fd, &message.all_slices().collect::<Vec<_>>());
        *reply.route = Route::Stream;
        sent.map_err(|_| Unsent::Failed)
    }

    fn defer(&self, endpoint: &Arc<Endpoint>, route: &mut Route) {
        let patience = if endpoint.has_workers() { KEPT_PATIENCE } else { Duration::ZERO };
        if let Route::Datagram(sender) = route
            && let Some(run) = &mut sender.run
            && let Some(cache) = &mut self.state.lock().cache
        {
            cache.note_return(run, Time::now(), patience);
        }
    }

    /// The cache then counts it as running until it is answered or released.
    fn may_keep_open(&self, _: &Arc<Endpoint>, route: &Route) -> bool {
        matches!(route, Route::Datagram(sender) if sender.run.is_some())
    }

    fn decline(&self, _: &Arc<Endpoint>, route: Route) {
        if let Route::Datagram(sender) = route
            && let Some(run) = &sender.run
            && let Some(cache) = &mut self.state.lock().cache
        {
            cache.give_up(run);
        }
    }

    fn finish(&self, _: &Arc<Endpoint>) {
        let mut state = self.state.lock();
        state.running = state.running.saturating_sub(1);
        if state.running == 0 {
            state.closing = None;
        }
    }

    fn set_tls(&self, _: &Endpoint, policy: Option<Arc<Policy>>) -> Result<(), libc::c_int> {
        self.refuses.store(policy.is_some_and(|policy| policy.is_required()), Relaxed);
        Ok(())
    }

    fn resume(&self, endpoint: &Arc<Endpoint>) {
        let mut state = self.state.lock();
        if std::mem::take(&mut state.paused) {
            endpoint.set_reading(true);
        }
        if state.ready.is_some() {
            endpoint.notify();
        }
    }

    fn close(&self, endpoint: &Arc<Endpoint>, socket: Option<OwnedFd>) {
        let mut state = self.state.lock();
        (state.ready, state.cache) = (None, None);
        state.closing = socket.filter(|_| state.running > 0 && endpoint.has_workers());
    }

    fn transport(&self, _: bool) -> &'static CStr {
        c"udp"
    }
}
