//! The server's side of an upgrade: offers, and the listeners where clients take them up.

use super::connection::attach_link;
use super::groups::{self, Accepted};
use super::ports::Ports;
use super::{Description, Endpoint, Source};
use crate::config::{Transport, config};
use crate::direct::Egress;
use crate::direct::peer_socket::Inode;
use crate::fabric::verbs::{self, Client};
use crate::fabric::{FIRST_RECEIVES, MAX_RECEIVES, shm};
use crate::sys::limits::Descriptors;
use crate::sys::sync::Mutex;
use crate::sys::{self, PerProcess};
use crate::wire::control::{LinkId, Token};
use crate::wire::private_data::PrivateData;
use crate::wire::upgrade::{Listener, Offer};
use crate::{budget, log, pool};
use rustix::event::epoll::EventFlags;
use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::{Arc, Weak};

/// Any local process can connect, so only this many may be waited for to show a token.
const MAX_STRANGERS: usize = 64;

struct Offered {
    by: Weak<Endpoint>,
    link: LinkId,
    condition: Condition,
}

/// What it takes, beside the token, to take an offer up.
enum Condition {
    /// The socket that the client must hold, unless that is waived.
    Shm { holds: Option<Inode>, proof: Token },
    /// The local addresses that it may connect to.
    Rdma { addresses: Vec<IpAddr>, proof: Token },
}

#[derive(Default)]
struct State {
    offers: HashMap<Token, Offered>,
    shm: Option<shm::Listener>,
    strangers: VecDeque<shm::ConnectRequest>,
    ports: Ports,
}

#[derive(Default)]
struct Acceptor(Mutex<State>);

/// An endpoint of the program's reactor that has no socket of its own, and no calls.
static ACCEPTOR: PerProcess<Arc<Endpoint>> = PerProcess::new();

fn state(acceptor: &Endpoint) -> &Mutex<State> {
    &(&*acceptor.source as &dyn Any).downcast_ref::<Acceptor>().expect("it was made so").0
}

/// An offer that stands until it is taken up or dropped.
pub struct OpenOffer(Token);

impl Drop for OpenOffer {
    fn drop(&mut self) {
        if let Some(acceptor) = ACCEPTOR.get() {
            state(acceptor).lock().offers.remove(&self.0);
        }
    }
}

/// Enough for one client to occupy every worker before any of them has replied.
pub fn first_credits(fabric: Transport) -> usize {
    match fabric {
        Transport::Shm => shm::CREDITS,
        _ => super::workers::count().clamp(FIRST_RECEIVES, MAX_RECEIVES),
    }
}

pub(super) fn endpoint() -> &'static Arc<Endpoint> {
    ACCEPTOR.get_or(|| {
        let description = Description { fd: -1, ..Description::default() };
        Endpoint::new(&description, Acceptor::default(), &|_| Box::new(()))
    })
}

/// Closes the listeners, which the next offer makes anew.
pub(super) fn reset() {
    if let Some(acceptor) = ACCEPTOR.get() {
        let _former = std::mem::take(&mut *state(acceptor).lock());
        acceptor.forget_reactor();
    }
}

/// Fails if a link would take what the program needs, unless the user has asked for it by name.
fn check_resources(fabric: Transport) -> io::Result<()> {
    match fabric {
        Transport::Rdma => verbs::check_stack()?,
        _ if config().transport.is_none() => {
            Descriptors::FiveEighths.check().and_then(|()| shm::check_rings())?
        }
        _ => {}
    }
    if config().transport.is_none() { Descriptors::NearlyAll.check() } else { Ok(()) }
}

/// Offers shared memory or RDMA beside a connection that has the address `local`. There is no
/// `egress` if the checks for a direct connection are waived.
pub fn offer(
    endpoint: &Arc<Endpoint>,
    (fabric, link): (Transport, LinkId),
    local: Option<SocketAddr>,
    egress: Option<Egress>,
) -> io::Result<(Offer, OpenOffer)> {
    check_resources(fabric).and_then(|()| sys::check_heap()).and_then(|()| endpoint.hold())?;
    let (acceptor, token) = (self::endpoint(), Token(sys::random()?));
    let mut state = state(acceptor).lock();
    let (listener, condition, largest_chunk) = match local.filter(|_| fabric == Transport::Rdma) {
        Some(local) => {
            let (listener, condition) = state.rdma_listener(acceptor, local, egress)?;
            // One call at a time may be pulled past the memory budget.
            let most = (1 << (budget::limit() / 3).ilog2()) + pool::SLACK;
            (listener, condition, pool::largest_chunk().min(most))
        }
        None => {
            let holds = egress.map(|_| Inode::of_peer(endpoint.fd)).transpose()?;
            let proof = Token(sys::random()?);
            (
                Listener::Shm(state.shm_name(acceptor)?, proof),
                Condition::Shm { holds, proof },
                shm::largest_chunk(),
            )
        }
    };
    state.offers.insert(token, Offered { by: Arc::downgrade(endpoint), link, condition });
    let (largest_chunk, credits) = (largest_chunk as u32, first_credits(fabric) as u32);
    Ok((
        Offer { link, token, largest_chunk, credits, waiver: config().waiver, listener },
        OpenOffer(token),
    ))
}

/// A link, or why it was not made, for the connection that offered it.
type Taken = (Arc<Endpoint>, io::Result<Accepted>, LinkId);

impl State {
    fn shm_name(&mut self, acceptor: &Arc<Endpoint>) -> io::Result<String> {
        if let Some(lost) = self.shm.take_if(|listener| listener.name().is_none()) {
            acceptor.unwatch(lost.descriptor());
        }
        if self.shm.is_none() {
            let listener = shm::Listener::bind()?;
            // Edge-triggered, so that a connection that cannot be accepted does not keep us awake.
            acceptor.watch(listener.descriptor(), EventFlags::IN | EventFlags::ET)?;
            self.shm = Some(listener);
        }
        Ok(self.shm.as_ref().and_then(shm::Listener::name).unwrap_or_default().into())
    }

    fn rdma_listener(
        &mut self,
        acceptor: &Arc<Endpoint>,
        local: SocketAddr,
        egress: Option<Egress>,
    ) -> io::Result<(Listener, Condition)> {
        let others = egress.map_or(Ok(()), |egress| egress.check_other_addresses());
        let addresses = if others.is_ok() { self.ports.all(acceptor) } else { Vec::new() };
        let port = match self.ports.at(acceptor, local) {
            Err(error) if addresses.is_empty() => {
                return Err(verbs::check_host().and(others).err().unwrap_or(error));
            }
            port => port.ok(),
        };
        let proof = Token(sys::random()?);
        let ips = addresses.iter().chain([&local]).map(SocketAddr::ip).collect();
        Ok((Listener::Rdma { proof, port, addresses }, Condition::Rdma { addresses: ips, proof }))
    }

    /// A token works once, and only on what was offered with it: `accept` finds nothing in any other.
    fn redeem(
        &mut self,
        token: Option<Token>,
        accept: impl FnOnce(Condition) -> Option<io::Result<Accepted>>,
    ) -> Option<Taken> {
        let offered = self.offers.remove(&token?);
        let taken = offered.and_then(|it| Some((it.by.upgrade()?, accept(it.condition)?, it.link)));
        if taken.is_none() {
            log::error!("refused a link whose token is not valid");
        }
        taken
    }

    fn hear(
        &mut self,
        mut request: shm::ConnectRequest,
        acceptor: &Arc<Endpoint>,
    ) -> Option<Taken> {
        let Some(token) = request.read_token().ok()? else {
            acceptor.watch(request.descriptor(), EventFlags::IN).ok()?;
            self.strangers.push_back(request);
            if self.strangers.len() > MAX_STRANGERS {
                acceptor.unwatch(self.strangers.pop_front()?.descriptor());
            }
            return None;
        };
        self.redeem(Some(token), |condition| {
            let Condition::Shm { holds, proof } = condition else { return None };
            Some(request.accept(holds, proof).map(|link| Accepted { link, group: None }))
        })
    }
}

impl Source for Acceptor {
    fn event(&self, acceptor: &Arc<Endpoint>, fd: RawFd, _: EventFlags) -> bool {
        let (mut state, mut taken) = (self.0.lock(), Vec::new());
        if let Some(index) = state.strangers.iter().position(|request| request.descriptor() == fd) {
            acceptor.unwatch(fd);
            let request = state.strangers.remove(index).expect("just found");
            taken.extend(state.hear(request, acceptor));
        }
        while let Some(next) = state
            .shm
            .as_ref()
            .filter(|listener| listener.descriptor() == fd)
            .map(shm::Listener::next)
        {
            match next {
                Ok(Some(request)) => taken.extend(state.hear(request, acceptor)),
                Ok(None) => break,
                Err(error) => {
                    log::error!("cannot accept a shm link: {error}");
                    // Closing the socket refuses those that wait. The next offer makes another.
                    acceptor.unwatch(fd);
                    state.shm = None;
                }
            }
        }
        while let Some(request) = state.ports.next(acceptor, fd) {
            let token = PrivateData::read(request.private_data()).upgrade.map(|it| it.secret);
            taken.extend(state.redeem(token, |condition| {
                let Condition::Rdma { addresses, proof } = condition else { return None };
                let client = Client::Upgrading { credits: first_credits(Transport::Rdma), proof };
                let is_offered = addresses.contains(&request.local().ip().to_canonical());
                is_offered.then(|| groups::accept(request, client))
            }));
        }
        drop(state);
        taken.into_iter().for_each(|(offerer, link, id)| attach_link(&offerer, link, id));
        false
    }
}
