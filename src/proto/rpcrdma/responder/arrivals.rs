//! Reading the chunks of calls that are arriving, in order and within the memory budget.

use super::{Arrived, Missing, Responder};
use crate::budget::{Charge, Term};
use crate::fabric::{Link, Memory};
use crate::message::Message;
use crate::pool::{Heap, Span};
use crate::proto::rpcrdma::pull::{self, Pull, Unread};
use crate::wire::control::CallNumber;
use crate::wire::rpcrdma::Header;
use std::io;

/// The chunks of later calls are read ahead while those on their way hold no more than this many of
/// the longest.
const READ_AHEAD: usize = 4;

pub(super) struct Arrival {
    pub header: Header,
    pub inline: Message,
    pub pull: Option<Pull>,
    /// Its chunks are to be read on demand, so its pull is empty.
    pub is_unread: bool,
    /// For the memory that its chunks are read into.
    pub charge: Charge,
}

impl Arrival {
    /// How much memory its chunks need.
    fn len(&self, memory: &dyn Memory) -> usize {
        if memory.is_mapped() { 0 } else { pull::chunk_len(&self.header.reads) }
    }
}

impl Responder {
    #[inline(never)]
    pub(super) fn accept_arrivals(
        &mut self,
        link: &mut dyn Link,
        mut has_changed: bool,
        deliver: &mut impl FnMut(Arrived),
    ) -> io::Result<()> {
        while self.start_pull(link)? {
            has_changed = true;
            let Arrival { header, inline, pull, is_unread, charge } =
                self.arriving.pop_front().expect("not empty");
            let (mut message, missing) = match pull.filter(|_| !header.reads.is_empty()) {
                _ if is_unread => {
                    let unread = Unread { reads: header.reads.clone(), inline };
                    (unread.inline.slice(0..unread.start())?, Some(Missing::Chunks(unread).into()))
                }
                Some(pull) => (pull.assemble(inline)?, None),
                None => (inline, None),
            };
            message.set_charge(charge);
            self.accept(link, header, (message, missing), deliver)?;
        }
        if has_changed { self.read_ahead(link) } else { Ok(()) }
    }

    /// Starts on the chunks of later arrivals, as far as there is locked memory for them.
    fn read_ahead(&mut self, link: &mut dyn Link) -> io::Result<()> {
        let mut room = READ_AHEAD * self.memory.largest_chunk();
        for (index, arrival) in self.arriving.iter_mut().enumerate() {
            let Some(left) = room.checked_sub(pull::chunk_len(&arrival.header.reads)) else {
                break;
            };
            room = left;
            if arrival.pull.is_some() {
                continue;
            }
            if index == 0 || link.is_backlogged() || self.is_paused {
                break;
            }
            let Some(charge) = Charge::new(arrival.len(&*self.memory), Term::Lasting) else {
                break;
            };
            match Pull::start(
                link,
                &*self.memory,
                &arrival.header.reads,
                false,
                &Message::default(),
            ) {
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory => break,
                started => (arrival.pull, arrival.charge) = (Some(started?), charge),
            }
        }
        Ok(())
    }

    /// Starts on the first arrival's chunks, and tells whether they have all come.
    fn start_pull(&mut self, link: &mut dyn Link) -> io::Result<bool> {
        // Finishing an earlier call may free memory. An inline reply finishes without a wake-up.
        let hopeful = self.open > 0
            || !self.held.is_empty()
            || self.unconfirmed.any_longer_than(self.terms.send_inline);
        let Some(arrival) = self.arriving.front_mut() else { return Ok(false) };
        if arrival.pull.is_none() {
            let charge = match arrival.len(&*self.memory) {
                ..=Heap::SMALL => Some(Charge::NONE),
                _ if self.is_paused && self.pieces.is_none() => {
                    Charge::new(arrival.len(&*self.memory), Term::Lasting)
                }
                // A piece is copied out at once, and its handler may be waiting for it.
                len if self.pieces.as_ref().is_some_and(|it| it.early.is_some()) => {
                    (!self.pieces.as_ref().is_some_and(|it| it.waits_for_decoder()))
                        .then(|| Charge::regardless(len))
                }
                len => Charge::or_overdraft(len),
            };
            let Some(charge) = charge else { return Ok(false) };
            let reads = &arrival.header.reads;
            match Pull::start(link, &*self.memory, reads, true, &Message::default()) {
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory && hopeful => {}
                started => (arrival.pull, arrival.charge) = (Some(started?), charge),
            }
        }
        Ok(arrival.pull.as_ref().is_some_and(|pull| pull.serial <= link.finished())
            && !self.pieces.as_ref().is_some_and(|pieces| pieces.waits_for_decoder()))
    }

    /// Starts on the chunks of an open call. `None` if it has been closed.
    pub fn pull(
        &mut self,
        link: &mut dyn Link,
        number: CallNumber,
        unread: &Unread,
        mut destination: Vec<Span>,
    ) -> Option<io::Result<Pull>> {
        self.listed.iter().find(|open| open.number == number)?;
        if !destination.iter().all(|span| self.memory.admit_sink(span)) {
            destination.clear();
        }
        let pull =
            Pull::start(link, &*self.memory, &unread.reads, true, &Message::lent(destination));
        Some(pull.map_err(|error| self.failure.take().unwrap_or(error)))
    }
}
