//! Making a link: its queues, and its half of the handshake.

use super::{Side, VerbsLink};
use crate::abi::rdma::ConnParam;
use crate::fabric::verbs::allowance::Allowance;
use crate::fabric::verbs::cm::{ConnectionParameters, Id};
use crate::fabric::verbs::completions::Completions;
use crate::fabric::verbs::domain::Domain;
use crate::fabric::verbs::ece;
use crate::fabric::verbs::group::{Group, Member};
use crate::fabric::verbs::probe::Probe;
use crate::fabric::verbs::queue_pair::{Capacity, QueuePair, Queues, RETRIES, RNR_RETRIES};
use crate::fabric::verbs::sends::Sends;
use crate::fabric::verbs::work::Work;
use crate::fabric::{CALL_INLINE, FIRST_RECEIVES, INLINE_SIZE, Link, Serial};
use crate::wire::control::Token;
use crate::wire::private_data::{Greeting, PrivateData, ProbeTarget};
use rdma_sys::ibv_access_flags;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

/// Who has connected.
#[derive(Clone, Copy)]
pub enum Client {
    Standard,
    /// An rdmarpc client, which has been offered `credits` and expects the `proof`.
    Upgrading {
        credits: usize,
        proof: Token,
    },
}

/// What a link is made of, but for its identifier. In the order of destruction.
struct Parts {
    pair: QueuePair,
    sends: Sends,
    side: Side,
    capacity: Capacity,
    longest_transfer: usize,
    domain: Arc<Domain>,
}

impl Parts {
    /// `side` must own `queues`.
    unsafe fn new(
        id: &Id,
        domain: Arc<Domain>,
        side: Side,
        (queues, capacity): (Queues, Capacity),
    ) -> io::Result<Self> {
        let longest_transfer = domain.device.longest_transfer(id)?;
        let (pair, capacity) = QueuePair::new(id, &domain, queues, capacity)?;
        let sends = Sends::new(domain.clone(), &pair, capacity)?;
        if let Side::Accepting(member, _) = &side {
            member.adopt(&pair);
        }
        Ok(Self { pair, sends, side, capacity, longest_transfer, domain })
    }

    fn into_link(self, id: Id, receive_len: usize) -> Box<VerbsLink> {
        let Self { pair, sends, side, capacity, longest_transfer, domain } = self;
        let (leases, receives, credits, silences, failure) = Default::default();
        Box::new(VerbsLink {
            leases,
            pair: Some(pair),
            sends,
            receives,
            id,
            side,
            domain,
            credits,
            most_credits: capacity.receives,
            receive_len,
            longest_transfer,
            arrivals: 0,
            invalidates_remotely: false,
            was_active: false,
            silences,
            failure,
        })
    }
}

impl VerbsLink {
    /// Sends a request to connect, along the route that `id` has. With a `token`, it is for an upgrade.
    pub fn connect(
        id: Id,
        domain: Arc<Domain>,
        token: Option<Token>,
        attempt: &str,
    ) -> io::Result<Box<Self>> {
        let capacity = Capacity::full(&domain.device);
        let queue = Completions::new(&domain.device, capacity.sends + capacity.receives)?;
        queue.error.set_channel(id.channel());
        let queues = Queues { completions: queue.raw(), receives: std::ptr::null_mut() };
        // SAFETY: the side has the queue.
        let parts =
            unsafe { Parts::new(&id, domain, Side::Connecting(queue), (queues, capacity))? };
        let mut link = parts.into_link(id, INLINE_SIZE);
        link.add_receives(FIRST_RECEIVES)?;
        if token.is_some() {
            let access = ibv_access_flags::IBV_ACCESS_REMOTE_READ
                | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
            link.leases.keep_standing(&link.domain, access);
        }
        let data = PrivateData {
            // A registration cannot be invalidated, and standing buffers must not be.
            remote_invalidation: token.is_none() && link.domain.device.windows,
            ..link.private_data(token)
        };
        link.id.connect(attempt, link.parameters(data, token.is_some())?, ece::of(link.pair()?))?;
        Ok(link)
    }

    /// Accepts the request that `id` has brought, or refuses it with `refuse`.
    pub fn accept(
        (id, peer): (Id, &ConnectionParameters),
        shared: Arc<Domain>,
        group: (Arc<Group>, Waker),
        client: Client,
        refuse: impl Fn(&Id, &io::Error),
    ) -> io::Result<Box<Self>> {
        let said = PrivateData::read(&peer.private_data);
        let is_upgrade = matches!(client, Client::Upgrading { .. });
        let make = || {
            // On iWARP the destination of a Read is open to every connection of its domain.
            let is_iwarp = shared.device.iwarp;
            let allowance = Allowance::new(is_upgrade && is_iwarp)?;
            let domain = if is_iwarp { Domain::private(shared)? } else { shared };
            let capacity = match allowance.is_full {
                true => Capacity::full(&domain.device),
                false => Capacity::lean(&domain.device),
            };
            // An rdmarpc client retries a Send that finds no receive, so it can share them.
            let (member, queues) = Member::new(group, capacity, is_upgrade)?;
            let Allowance { is_full, has_standing, .. } = allowance;
            let side = Side::Accepting(member, allowance);
            // SAFETY: the member's group has the queues.
            Ok((
                unsafe { Parts::new(&id, domain, side, (queues, capacity))? },
                is_full,
                has_standing,
            ))
        };
        let (parts, is_full, has_standing) = make().inspect_err(|error| refuse(&id, error))?;
        let mut link = parts.into_link(id, if is_upgrade { CALL_INLINE } else { INLINE_SIZE });
        let first = if is_upgrade && !is_full { 1 } else { FIRST_RECEIVES };
        link.add_receives(first).inspect_err(|error| refuse(&link.id, error))?;
        let data = match client {
            Client::Standard => {
                let invalidates = link.domain.device.invalidates.load(Relaxed);
                link.invalidates_remotely = invalidates && said.remote_invalidation;
                PrivateData { remote_invalidation: invalidates, ..link.private_data(None) }
            }
            Client::Upgrading { credits, proof } => {
                link.ensure_receives(if is_full { credits } else { first });
                link.private_data(Some(proof))
            }
        };
        if has_standing {
            link.leases.keep_standing(&link.domain, ibv_access_flags::IBV_ACCESS_REMOTE_WRITE);
        }
        link.sends.awaits_first_send = link.domain.device.iwarp;
        link.choose_probe(peer)?;
        let mut parameters = link.parameters(data, link.needs_probes())?;
        let (reads, options) = link.start(peer)?;
        (parameters.responder_resources, parameters.initiator_depth) = reads;
        link.id.accept("cannot accept an RDMA connection", parameters, options)?;
        let channel = link.member().expect("it was made so").channel().clone();
        link.id.move_to(&channel)?;
        Ok(link)
    }

    pub fn id(&self) -> &Id {
        &self.id
    }

    fn private_data(&self, secret: Option<Token>) -> PrivateData {
        let (send_size, receive_size) = (INLINE_SIZE, self.receive_len);
        let upgrade = secret.map(|secret| Greeting { secret, credits: self.credits as u32 });
        PrivateData { send_size, receive_size, remote_invalidation: false, upgrade }
    }

    /// Our half of the handshake.
    fn parameters(&self, data: PrivateData, offers_probe: bool) -> io::Result<ConnParam> {
        let mut private_data = data.write().bytes().to_vec();
        if offers_probe && self.domain.device.iwarp {
            private_data.extend(self.domain.probe_memory()?.target().write().bytes());
        }
        let mut parameters = ConnParam {
            private_data_len: private_data.len() as u8,
            responder_resources: self.domain.device.reads_in,
            initiator_depth: self.domain.device.reads_out,
            flow_control: 1,
            retry_count: RETRIES,
            rnr_retry_count: RNR_RETRIES,
            srq: self.shares_receives().into(),
            qp_num: self.pair()?.number(),
            valid: 1,
            ..ConnParam::default()
        };
        parameters.private_data[..private_data.len()].copy_from_slice(&private_data);
        Ok(parameters)
    }

    /// Joins the peer's queue pair. Returns the Reads that can be served at once, and be in flight,
    /// and the options that the device has accepted.
    pub fn start(&self, peer: &ConnectionParameters) -> io::Result<((u8, u8), ece::Options)> {
        let device = &self.domain.device;
        let reads = (device.reads_in.min(peer.reads_in), device.reads_out.min(peer.reads_out));
        let pair = self.pair()?;
        let has_options = ece::apply(pair, peer.ece);
        pair.start(&self.id, reads.0, reads.1)?;
        Ok((reads, if has_options { ece::of(pair) } else { ece::Options::default() }))
    }

    /// Learns from the peer's half of the handshake how it can be probed.
    pub fn choose_probe(&mut self, peer: &ConnectionParameters) -> io::Result<()> {
        let device = &self.domain.device;
        // Linux's server takes no Reads. Drivers differ in which of the response's figures says so,
        // and some do not negotiate them.
        let takes_reads = self.member().is_some() || device.is_software && peer.reads_in > 0;
        match ProbeTarget::read(&peer.private_data) {
            _ if !device.iwarp => {}
            Some(target) => self.sends.set_probe(Probe::read(target, self.domain.probe_memory()?)),
            None if takes_reads && peer.reads_out > 0 => self.sends.set_probe(Probe::EmptyRead),
            None => {}
        }
        Ok(())
    }

    /// Whether the peer has answered a probe, or cannot be asked. If not, a wake-up follows its
    /// answer, and there is `another`.
    pub fn has_answered(&mut self, another: bool) -> io::Result<bool> {
        self.acknowledge();
        self.arm()?;
        self.progress()?;
        let has_answered = !self.sends.probes_by_reads() || self.finished() > Serial(0);
        if another && !has_answered && !self.sends.is_backlogged() {
            self.sends.push(Work::Probe, true);
        }
        self.post().map(|_| has_answered)
    }
}
