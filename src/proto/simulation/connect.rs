//! Taking up an offer, and the ways in which that fails.

use super::coverage::Path;
use super::scenario::{Peer, pick};
use super::wire::{self, LinkOnWire};
use super::world::World;
use crate::config::Transport;
use crate::proto::client::Expect;
use crate::sys::Time;
use crate::wire::control::{LinkId, Token};
use crate::wire::private_data::{Greeting, PrivateData};
use crate::wire::upgrade::Offer;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Works,
    NotBegun,
    Rejected,
    /// Nothing comes back.
    Ignored,
    /// The server thinks that the link was made, and the client does not.
    FailsAtClient,
    /// The reverse.
    FailsAtServer,
}

pub enum Attempt {
    /// The server has yet to see it.
    Begun(LinkId, Fate),
    Ignored,
    /// The client has yet to see what became of it.
    Over(Option<LinkOnWire>),
}

impl World {
    pub fn begin_attempt(&mut self, offer: &Offer) {
        use Fate::*;
        let fabric = offer.listener.fabric();
        let is_near = fabric != Transport::Shm || self.scenario.same_host;
        let allowed = self.scenario.named.is_none_or(|named| named == fabric);
        assert!(is_near && allowed, "it connects by {fabric}");
        assert!(self.attempt.is_none() && self.client.link.is_none(), "it connects twice");
        let fates = [Works, Works, NotBegun, Rejected, Ignored, FailsAtClient, FailsAtServer];
        let fate = if self.scenario.flaky { pick(&mut self.random, &fates) } else { Works };
        self.disturbed |= fate != Works;
        if fate == NotBegun {
            self.reached.note(Path::ConnectNotBegun);
            return self.client.session.connect_failed("no device".into(), false);
        }
        self.attempt = Some(Attempt::Begun(offer.link, fate));
    }

    pub fn advance_attempt(&mut self) -> bool {
        match self.attempt {
            Some(Attempt::Begun(id, fate)) if self.random.bool() || !self.is_attempt_overdue() => {
                self.attempt = Some(self.accept_attempt(id, fate));
                true
            }
            _ => self.is_client_reading() && self.finish_attempt(),
        }
    }

    fn accept_attempt(&mut self, id: LinkId, fate: Fate) -> Attempt {
        match fate {
            _ if self.reconnection.is_server_gone => return Attempt::Over(None),
            Fate::Ignored => return Attempt::Ignored,
            Fate::Rejected => return Attempt::Over(None),
            _ => {}
        }
        let (wire, [near, far]) = wire::connect(&self.memory, self.scenario.most_receives);
        self.wires.push(wire.clone());
        let terms = self.scenario.terms;
        if fate == Fate::FailsAtServer {
            self.reached.note(Path::AttachFailed);
            self.server_event(|session, _| session.attach_failed(id));
        } else if self.server_event(|session, link| session.attach(link, far, id, terms)) {
            self.server.wire = Some(wire.clone());
        }
        Attempt::Over((fate != Fate::FailsAtClient).then_some((near, wire)))
    }

    fn is_attempt_overdue(&self) -> bool {
        self.client.session.upgrade.deadline().is_some_and(|deadline| deadline <= self.now)
    }

    /// Tells the session what became of the attempt; false if that is not known yet.
    pub fn finish_attempt(&mut self) -> bool {
        let overdue = self.is_attempt_overdue();
        match self.attempt.take_if(|attempt| overdue || matches!(attempt, Attempt::Over(_))) {
            None => return false,
            Some(Attempt::Over(Some((made, wire)))) => {
                self.client.wire = Some(wire);
                // As on shared memory, or as a server with many links.
                let receive_size = self.scenario.terms.send_inline;
                let upgrade = Some(Greeting { secret: Token([0; 16]), credits: 1 });
                let told = PrivateData { upgrade, receive_size, ..Default::default() };
                let said = pick(&mut self.random, &[None, Some(told)]);
                self.client_event(|session, link| session.connected(link, made, said));
            }
            Some(attempt) => {
                let failed = matches!(attempt, Attempt::Over(_));
                self.reached.note(if failed { Path::ConnectFailed } else { Path::ConnectTimedOut });
                self.client_event(|session, _| session.connect_failed("no route".into(), true));
            }
        }
        true
    }

    pub fn attempt_timer(&self) -> Option<Time> {
        self.client.session.upgrade.deadline().filter(|_| self.is_client_reading())
    }

    pub fn note_upgrade(&mut self) {
        self.calls.iter_mut().for_each(|call| call.awaits_link = false);
        let named = self.scenario.named.is_some();
        self.reached.note(if named { Path::UpgradedByName } else { Path::Upgraded });
        self.reached.note_if(!named && self.client.failed_over_at.is_some(), Path::UpgradedAgain);
        self.reached.note_if(self.reconnection.generation > 0, Path::UpgradedAfterReconnection);
    }

    pub fn calls_with_replies(&self) -> usize {
        self.calls.iter().filter(|call| matches!(call.plan.expect, Expect::Reply(_))).count()
    }

    /// The client is asking for an offer.
    pub fn check_question_is_due(&self) {
        assert!(self.scenario.named != Some(Transport::Tcp), "it asks though told to use TCP");
        if self.scenario.named.is_none() {
            assert!(self.scenario.peer != Peer::Stock, "a server that sent no notice is asked");
            assert!(self.calls_with_replies() > 2, "a call or two paid for an upgrade");
            let rested = |failed| self.now - failed >= Duration::from_millis(500);
            assert!(self.client.failed_over_at.is_none_or(rested), "it asks again without a pause");
        }
    }

    /// The calls are over, and the client has read everything.
    pub fn check_transport(&self) {
        let (scenario, transport) = (&self.scenario, self.client.session.upgrade.transport());
        if self.reached.has(Path::VersionRefusal) && self.reconnection.generation == 0 {
            let reason = self.client.session.upgrade.reason();
            assert!(reason.contains("version") || scenario.named.is_some(), "{reason}");
        }
        if scenario.peer != Peer::Current {
            return;
        }
        assert_eq!(self.client.link.is_some(), transport != Transport::Tcp);
        let [shm, rdma] = [scenario.fabrics[0] && scenario.same_host, scenario.fabrics[1]];
        let expected = match scenario.named {
            _ if self.disturbed || self.has_lacked_memory() => return,
            Some(Transport::Shm) if shm => Transport::Shm,
            Some(Transport::Rdma) if rdma => Transport::Rdma,
            None if self.calls_with_replies() <= 2 => Transport::Tcp,
            // The question waits for a call after the notice, and there may have been none.
            None if !self.client.has_called_since_hearing => return,
            None if shm => Transport::Shm,
            // The second question waits for a call, and there may have been none.
            None if rdma && scenario.same_host => return,
            None if rdma => Transport::Rdma,
            _ => Transport::Tcp,
        };
        assert_eq!(transport, expected, "it has ended up on the wrong transport");
    }
}
