//! One end of a connection.

use super::cm::{ConnectionParameters, Id};
use super::domain::{Domain, LinkMemory};
use super::leases::Leases;
use super::pieces::{self, Direction};
use super::probe::Probe;
use super::queue_pair::{Capacity, Completions, QueuePair, RETRIES, RNR_RETRIES};
use super::receives::{RECEIVE, Receives};
use super::sends::Sends;
use crate::abi::rdma::ConnParam;
use crate::config::Transport;
use crate::fabric::{Access, FIRST_RECEIVES, Lease, Link, Memory, Serial};
use crate::message::Message;
use crate::pool::Span;
use crate::sys::interest;
use crate::wire::private_data::ProbeTarget;
use crate::wire::rpcrdma::Segment;
use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::*;
use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

const BATCH: usize = 16;
/// A wait for the local device polls, and then naps for a fifth of a second in all. A NIC answers
/// within the polls; a software device needs the processor.
const POLLS: usize = 256;
const NAPS: usize = 1000;
const NAP: Duration = Duration::from_micros(200);

pub struct VerbsLink {
    // In the order of destruction: a pair cannot be destroyed while windows are bound through it,
    // and the device lets go of memory before it is released.
    leases: Leases,
    /// `None` once the link has ended.
    pair: Option<QueuePair>,
    sends: Sends,
    receives: Receives,
    completions: Completions,
    id: Id,
    domain: Arc<Domain>,
    most_receives: usize,
    longest_transfer: usize,
    /// On iWARP the side that connected sends first (RFC 5044 section 7.1.2).
    awaits_first_send: bool,
    /// A listener reads the device's events for the links that it accepts.
    is_accepted: bool,
    /// Whether there has been a completion since the last call of `probe`.
    was_active: bool,
    /// The calls of `probe` in a row that have found the peer silent.
    silences: u32,
    failure: Option<io::Error>,
}

fn closed() -> io::Error {
    io::Error::new(ErrorKind::ConnectionReset, "the RDMA connection was closed")
}

fn completion_error(status: ibv_wc_status::Type, iwarp: bool) -> io::Error {
    match status {
        // Only on iWARP does the peer's disconnect flush our queues.
        ibv_wc_status::IBV_WC_WR_FLUSH_ERR if iwarp => closed(),
        ibv_wc_status::IBV_WC_WR_FLUSH_ERR => {
            io::Error::new(ErrorKind::ConnectionAborted, "the RDMA device closed the connection")
        }
        ibv_wc_status::IBV_WC_RETRY_EXC_ERR => {
            io::Error::new(ErrorKind::ConnectionAborted, "the RDMA path to the peer is dead")
        }
        _ => {
            // SAFETY: the call returns a static string for any status.
            let words = unsafe { CStr::from_ptr(ibv_wc_status_str(status)) }.to_string_lossy();
            io::Error::new(
                ErrorKind::ConnectionAborted,
                format!("an RDMA transfer failed: {words}"),
            )
        }
    }
}

impl VerbsLink {
    /// A link with its first receives posted, ready for the handshake. A failure gives `id` back.
    pub fn new(id: Id, domain: Arc<Domain>, accepting: bool) -> Result<Box<Self>, (Id, io::Error)> {
        let equip = || {
            let longest_transfer = domain.device.longest_transfer(&id)?;
            let capacity = Capacity::wanted(&domain);
            // Before the pair, so that they outlive it.
            let (completions, mut receives) =
                (Completions::new(&domain, capacity)?, Receives::default());
            let (pair, capacity) = QueuePair::new(&id, &domain, &completions, capacity)?;
            let sends = Sends::new(domain.clone(), capacity)?;
            receives.grow_to(FIRST_RECEIVES.min(capacity.receives), &domain, &pair)?;
            Ok((pair, sends, receives, completions, capacity.receives, longest_transfer))
        };
        match equip() {
            Err(error) => Err((id, error)),
            Ok((pair, sends, receives, completions, most_receives, longest_transfer)) => {
                Ok(Box::new(Self {
                    pair: Some(pair),
                    leases: Leases::default(),
                    sends,
                    receives,
                    completions,
                    id,
                    most_receives,
                    longest_transfer,
                    awaits_first_send: accepting && domain.device.iwarp,
                    is_accepted: accepting,
                    was_active: false,
                    silences: 0,
                    domain,
                    failure: None,
                }))
            }
        }
    }

    pub fn id(&self) -> &Id {
        &self.id
    }

    /// Our half of the handshake.
    pub fn parameters(&self, private_data: &[u8], offers_probe: bool) -> io::Result<ConnParam> {
        let mut private_data = private_data.to_vec();
        if offers_probe && self.domain.device.iwarp {
            private_data.extend(self.domain.probe_memory()?.target().write().bytes());
        }
        let mut parameters = ConnParam {
            private_data_len: private_data.len().try_into().map_err(io::Error::other)?,
            responder_resources: self.domain.device.reads_in,
            initiator_depth: self.domain.device.reads_out,
            flow_control: 1,
            retry_count: RETRIES,
            rnr_retry_count: RNR_RETRIES,
            qp_num: self.pair()?.number(),
            valid: 1,
            ..ConnParam::default()
        };
        parameters.private_data[..private_data.len()].copy_from_slice(&private_data);
        Ok(parameters)
    }

    /// Joins the peer's queue pair. Returns the Reads that can be served at once, and be in flight.
    pub fn start(&self, peer: &ConnectionParameters) -> io::Result<(u8, u8)> {
        let device = &self.domain.device;
        let reads = (device.reads_in.min(peer.reads_in), device.reads_out.min(peer.reads_out));
        self.pair()?.start(&self.id, reads.0, reads.1)?;
        Ok(reads)
    }

    /// Learns from the peer's half of the handshake how it can be probed.
    pub fn choose_probe(&mut self, peer: &ConnectionParameters) -> io::Result<()> {
        let device = &self.domain.device;
        // Linux's server takes no Reads. Drivers differ in which of the response's figures says so,
        // and some do not negotiate them.
        let takes_reads = self.is_accepted || device.is_software && peer.reads_in > 0;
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
        self.attempt(|link| {
            link.completions.arm()?;
            link.progress()?;
            let has_answered = !link.sends.probes_by_reads() || link.finished() > Serial(0);
            if another && !has_answered && !link.sends.is_backlogged() {
                link.sends.push_probe();
            }
            link.post().map(|_| has_answered)
        })
    }

    fn pair(&self) -> io::Result<&QueuePair> {
        self.pair.as_ref().ok_or_else(|| self.error())
    }

    fn error(&self) -> io::Error {
        self.failure
            .as_ref()
            .map_or_else(closed, |error| io::Error::new(error.kind(), error.to_string()))
    }

    /// Runs `action` on a live link, and ends the link if it fails.
    #[inline]
    fn attempt<T>(&mut self, action: impl FnOnce(&mut Self) -> io::Result<T>) -> io::Result<T> {
        self.pair()?;
        action(self).map_err(|error| {
            self.end(error);
            self.error()
        })
    }

    fn post(&mut self) -> io::Result<Serial> {
        if let Some(pair) = self.pair.as_ref().filter(|_| !self.awaits_first_send) {
            self.sends.post(pair)?;
        }
        Ok(self.sends.last())
    }

    /// Empties the completion queue. Returns the first failure in it.
    #[inline]
    fn collect(&mut self) -> io::Result<()> {
        let mut batch = [const { MaybeUninit::uninit() }; BATCH];
        let mut result = Ok(());
        loop {
            let completions = self.completions.poll(&mut batch)?;
            for completion in completions {
                self.was_active |= completion.wr_id != 0;
                let succeeded = completion.status == ibv_wc_status::IBV_WC_SUCCESS;
                if completion.wr_id & RECEIVE != 0 {
                    self.receives.complete(completion);
                } else if succeeded {
                    self.sends.complete(completion.wr_id);
                }
                if !succeeded && result.is_ok() {
                    result = Err(completion_error(completion.status, self.domain.device.iwarp));
                }
            }
            if completions.len() < BATCH {
                return result;
            }
        }
    }

    #[inline]
    fn progress(&mut self) -> io::Result<()> {
        self.collect()?;
        let may_begin = self.awaits_first_send && self.receives.any_arrived();
        self.awaits_first_send &= !may_begin;
        if may_begin || self.sends.is_backlogged() {
            self.post()?;
        }
        Ok(())
    }

    /// Repeats `step` until it returns true, for a short while.
    fn await_device(&mut self, mut step: impl FnMut(&mut Self) -> bool) {
        for turn in 0..POLLS + NAPS {
            if step(self) {
                return;
            }
            if turn >= POLLS {
                std::thread::sleep(NAP);
            }
        }
    }

    fn end(&mut self, cause: io::Error) {
        let Some(pair) = self.pair.take() else { return };
        self.failure = Some(cause);
        self.id.disconnect();
        // The flushed receives wake a sleeper, and come after every message that has arrived.
        if pair.flush() {
            self.await_device(|link| {
                let _ = (link.domain.device.take_events(), link.collect());
                !link.receives.any_posted()
            });
        }
        self.leases = Leases::default();
        drop(pair);
        self.sends.clear();
    }

    /// Queues a transfer, in as many work requests as the device needs.
    fn transfer(&mut self, direction: Direction, local: &Span, remote: Segment) -> io::Result<()> {
        for start in (0..local.len()).step_by(self.longest_transfer) {
            let len = self.longest_transfer.min(local.len() - start);
            let (local, remote) = (local.slice(start..start + len), remote.slice(start, len));
            // It must not lock the memory that the work before it waits for.
            let work = match self.sends.ends_with_pieces() {
                true => pieces::in_pieces(direction, local, remote),
                false => pieces::work(&self.domain, direction, local, remote)?,
            };
            self.sends.push(work, false);
        }
        Ok(())
    }

    fn take_events(&mut self) -> io::Result<()> {
        while let Some(event) = self.id.next_event()? {
            match event.kind {
                RDMA_CM_EVENT_ESTABLISHED | RDMA_CM_EVENT_TIMEWAIT_EXIT => {}
                RDMA_CM_EVENT_DEVICE_REMOVAL => self.end(io::Error::new(
                    ErrorKind::ConnectionAborted,
                    "the RDMA device was removed",
                )),
                _ => self.end(closed()),
            }
        }
        Ok(())
    }
}

impl Link for VerbsLink {
    fn transport(&self) -> Transport {
        Transport::Rdma
    }

    fn memory(&self) -> Arc<dyn Memory> {
        Arc::new(LinkMemory::new(self.domain.clone()))
    }

    fn ensure_receives(&mut self, wanted: usize) -> usize {
        if let Some(pair) = &self.pair {
            // Falling short is an answer, not a failure.
            let _ = self.receives.grow_to(wanted.min(self.most_receives), &self.domain, pair);
        }
        self.receives.count()
    }

    fn receive(&mut self) -> io::Result<Option<Message>> {
        // A failure is kept, and reported after the messages that came before it.
        if !self.receives.any_arrived() {
            let _ = self.attempt(Self::progress);
        }
        let Some((message, index)) = self.receives.take()? else {
            return self.pair().map(|_| None);
        };
        if let Some(pair) = &self.pair
            && let Err(error) = self.receives.post(index, pair)
        {
            self.end(error);
        }
        Ok(Some(message))
    }

    fn send(&mut self, pieces: &[&[u8]], prompt: bool) -> io::Result<Serial> {
        self.attempt(|link| {
            // A link that only sends must still get its slots and buffers back.
            if link.sends.is_crowded() {
                link.progress()?;
            }
            link.sends.push_message(pieces, prompt)?;
            link.post()
        })
    }

    fn write(&mut self, from: Span, to: Segment) -> io::Result<()> {
        self.attempt(|link| link.transfer(Direction::Write, &from, to))
    }

    fn read(&mut self, transfers: &[(Span, Segment)]) -> io::Result<Serial> {
        self.attempt(|link| {
            let before = link.sends.last();
            transfers
                .iter()
                .try_for_each(|(into, from)| link.transfer(Direction::Read, into, *from))?;
            if link.sends.last() == before {
                return Ok(link.sends.finished());
            }
            link.sends.prompt_last();
            link.post()
        })
    }

    fn finished(&self) -> Serial {
        self.sends.finished()
    }

    fn expose(&mut self, span: Span, access: Access) -> io::Result<Lease> {
        self.attempt(|link| link.leases.grant(span, access, &link.domain, &mut link.sends))
    }

    fn revoke(&mut self, leases: Vec<Lease>) {
        let before = self.sends.last();
        for work in leases.iter().filter_map(|lease| self.leases.invalidation(lease)) {
            self.sends.push(work, false);
        }
        let serial = self.sends.last();
        if serial > before {
            self.sends.prompt_last();
            if self.attempt(Self::post).is_ok() {
                self.await_device(|link| {
                    link.attempt(Self::progress).is_err() || link.finished() >= serial
                });
            }
        }
        // Otherwise the windows are destroyed, which shuts them as surely. The link outlives that
        // only if the device has already acted on the work that names them.
        let invalidated = serial == before || self.finished() >= serial;
        if !invalidated && self.sends.is_backlogged() {
            let cause = "the RDMA peer takes no messages";
            self.end(io::Error::new(ErrorKind::ConnectionAborted, cause));
        }
        leases.into_iter().for_each(|lease| self.leases.end(lease, invalidated));
    }

    fn descriptors(&self) -> [RawFd; 3] {
        let events = if self.is_accepted { -1 } else { self.domain.device.events_descriptor() };
        [self.completions.descriptor(), self.id.descriptor(), events]
    }

    fn arm(&mut self) -> io::Result<()> {
        match self.pair {
            Some(_) => self.attempt(|link| link.completions.arm()),
            None => Ok(()),
        }
    }

    fn acknowledge(&mut self) -> bool {
        let mut fds = self.descriptors().map(|fd| interest(fd, libc::POLLIN));
        // SAFETY: the array is as long as stated. The call does not wait.
        unsafe { libc::poll(fds.as_mut_ptr(), fds.len() as _, 0) };
        let completions = if fds[0].revents != 0 { self.completions.acknowledge() } else { Ok(()) };
        let events = if fds[1].revents != 0 { self.take_events() } else { Ok(()) };
        let device = if fds[2].revents != 0 { self.domain.device.take_events() } else { Ok(()) };
        if let Err(error) = completions.and(events).and(device) {
            self.end(error);
        }
        self.id.take_moved()
    }

    fn is_backlogged(&self) -> bool {
        self.sends.is_backlogged()
    }

    fn is_short_of_memory(&self) -> bool {
        self.sends.is_short_of_memory()
    }

    fn needs_probes(&self) -> bool {
        self.sends.confirms_by_reads()
    }

    fn probe(&mut self, patience: u32) {
        let _ = self.attempt(|link| {
            link.progress()?;
            let was_active = std::mem::take(&mut link.was_active);
            let is_silent = !was_active && !link.awaits_first_send && !link.is_short_of_memory();
            link.silences = if is_silent { link.silences + 1 } else { 0 };
            if link.silences > patience {
                let cause = "the RDMA peer does not answer";
                return Err(io::Error::new(ErrorKind::ConnectionAborted, cause));
            }
            if link.silences == 1 {
                link.sends.push_probe();
            }
            link.post()
        });
    }

    fn abort(&mut self) {
        self.end(closed());
    }
}

impl Drop for VerbsLink {
    fn drop(&mut self) {
        if let Some(pair) = self.pair.as_ref().filter(|_| !self.id.is_inherited()) {
            self.id.disconnect();
            // No work that names a window may run after the window has gone.
            pair.flush();
        }
    }
}
