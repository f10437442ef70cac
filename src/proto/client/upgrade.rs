//! The client's side of moving a connection from TCP to a fabric, and why it is where it is.

use super::Action;
use crate::config::{Transport, Waiver};
use crate::log;
use crate::proto::{Ends, check_named};
use crate::sys::Time;
use crate::wire::control;
use crate::wire::upgrade::{Answer, Offer, Unable};
use std::collections::VecDeque;
use std::time::Duration;

/// A connection that makes no more calls than this never pays for an upgrade.
const FREE_CALLS: u32 = 2;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// The pause before another try doubles from the first of these to the second.
const PAUSE: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(60)];
/// The reasons of a connection before its upgrade, and during it.
pub const UNDECIDED: [&str; 2] = ["too few calls for an upgrade", "the upgrade is not finished"];

pub const NOT_RDMARPC: &str = "the server does not run rdmarpc";

pub fn why_unable(unable: Unable) -> String {
    match unable {
        Unable::OtherLibrary => NOT_RDMARPC.into(),
        Unable::NeedsTls => "the server finds plain calls too weak: see RDMARPC_TLS".into(),
        Unable::OtherVersion(version) => control::other_version("server", version),
    }
}

/// What is known of the server.
#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    Unheard,
    Rdmarpc,
    /// It is not to be asked, for this reason.
    Unfit(&'static str),
}

enum Phase {
    /// Counting calls.
    Young(u32),
    /// On TCP, unless the server turns out to be rdmarpc after all.
    Unasked,
    /// The question goes with the next call.
    Due(Transport),
    Asked(Transport),
    Connecting {
        fabric: Transport,
        offer: Box<Offer>,
        deadline: Time,
    },
    Linked(Transport),
    /// On TCP, for good or until then.
    Settled(Option<Time>),
    /// A link to a standard server, with no stream.
    Standard,
}

pub struct Upgrade {
    /// The transport that the settings name.
    pub named: Option<Transport>,
    pub waiver: Waiver,
    pub ends: Ends,
    /// Why the connection does not look direct from here, as of the last question.
    pub doubt: Option<String>,
    /// As of the last answer.
    pub server_has_own_loop: bool,
    phase: Phase,
    /// Why each fabric that has been tried is not in use.
    reasons: Vec<String>,
    /// The reasons of the last try, during another.
    earlier: Vec<String>,
    /// Whether one of those reasons may pass.
    hopeful: bool,
    pause: Duration,
    linked_at: Option<Time>,
}

type Actions = VecDeque<Action>;

impl Upgrade {
    pub fn new(named: Option<Transport>) -> Self {
        let (ends, server_has_own_loop, reasons, earlier, hopeful, linked_at) = Default::default();
        let (phase, pause, waiver, doubt) = (Phase::Young(0), PAUSE[0], Waiver::Nothing, None);
        Self {
            named,
            waiver,
            ends,
            doubt,
            server_has_own_loop,
            phase,
            reasons,
            earlier,
            hopeful,
            pause,
            linked_at,
        }
    }

    pub fn standard(ends: Ends) -> Self {
        Self { ends, phase: Phase::Standard, ..Self::new(None) }
    }

    /// For another connection to the same server.
    pub fn anew(&self) -> Self {
        match self.phase {
            Phase::Standard => Self::standard(self.ends),
            _ => Self { ends: self.ends, waiver: self.waiver, ..Self::new(self.named) },
        }
    }

    /// A call is about to be made, and there is no link.
    pub fn note_call(
        &mut self,
        now: Time,
        peer: Peer,
        ends: impl FnOnce() -> Ends,
        actions: &mut Actions,
    ) {
        let begins = match &mut self.phase {
            Phase::Young(calls) if self.named.is_none() && *calls < FREE_CALLS => {
                *calls += 1;
                false
            }
            // Then the stream is relayed over an rsocket, which has been connected.
            Phase::Young(_) if self.named == Some(Transport::Rsocket) => {
                self.phase = Phase::Linked(Transport::Rsocket);
                return actions.push_back(Action::Describe);
            }
            Phase::Young(_) => match peer {
                Peer::Unheard if self.named.is_none() => false,
                Peer::Unfit(reason) if self.named.is_none() => {
                    (self.phase, self.ends) = (Phase::Unasked, ends());
                    self.reasons = vec![reason.into()];
                    return actions.extend([Action::Describe, Action::Report]);
                }
                _ => true,
            },
            Phase::Unasked => peer == Peer::Rdmarpc,
            Phase::Settled(_) if self.named.is_some_and(|named| named != Transport::Tcp) => true,
            Phase::Settled(Some(retry)) => *retry <= now,
            _ => false,
        };
        if begins {
            self.earlier = std::mem::take(&mut self.reasons);
            (self.ends, self.hopeful) = (ends(), false);
            actions.push_back(Action::Describe);
            self.try_fabric(Transport::Shm, now, actions);
        }
        self.ask_if_due(actions);
    }

    fn ask_if_due(&mut self, actions: &mut Actions) {
        if let Phase::Due(fabric) = self.phase {
            actions.push_back(Action::Ask(fabric));
            self.phase = Phase::Asked(fabric);
        }
    }

    fn try_fabric(&mut self, fabric: Transport, now: Time, actions: &mut Actions) {
        match check_named(fabric, self.named).and_then(|()| self.ends.allow(fabric, self.waiver)) {
            Ok(()) => self.phase = Phase::Due(fabric),
            Err(reason) => self.give_up(fabric, reason, now, actions),
        }
    }

    fn give_up(&mut self, fabric: Transport, reason: String, now: Time, actions: &mut Actions) {
        if self.named.is_none_or(|named| named == fabric) {
            self.reasons.push(format!("no {fabric}: {reason}"));
        }
        match fabric {
            Transport::Shm => self.try_fabric(Transport::Rdma, now, actions),
            _ => self.settle(now, actions),
        }
    }

    fn settle(&mut self, now: Time, actions: &mut Actions) {
        self.phase = Phase::Settled(self.hopeful.then(|| now + self.pause));
        self.pause = PAUSE[1].min(self.pause * 2);
        actions.push_back(Action::Report);
    }

    pub fn awaits_answer(&self) -> bool {
        matches!(self.phase, Phase::Asked(_))
    }

    pub fn is_under_way(&self) -> bool {
        matches!(self.phase, Phase::Due(_) | Phase::Asked(_) | Phase::Connecting { .. })
    }

    pub fn is_undecided(&self) -> bool {
        self.is_under_way() || matches!(self.phase, Phase::Young(_))
    }

    pub fn take_answer(
        &mut self,
        answer: Result<Answer, Unable>,
        now: Time,
        actions: &mut Actions,
    ) {
        let Phase::Asked(fabric) = self.phase else { return };
        match answer.map(|answer| self.judge(fabric, answer)) {
            Err(unable) => {
                self.reasons = vec![why_unable(unable)];
                self.settle(now, actions);
            }
            Ok(Err(reason)) => self.not_begun(fabric, reason, now, actions),
            Ok(Ok(offer)) => {
                actions.push_back(Action::Connect(offer.clone()));
                self.phase = Phase::Connecting { fabric, offer, deadline: now + CONNECT_TIMEOUT };
            }
        }
    }

    /// The offer of `fabric` that may be taken up, or why there is none.
    pub fn judge(&self, fabric: Transport, answer: Answer) -> Result<Box<Offer>, String> {
        match (&self.doubt, answer.offer) {
            (Some(doubt), _) if self.waiver < Waiver::Any => Err(doubt.clone()),
            (_, Err(reason)) => Err(format!("at the server, {}", log::printable(&reason))),
            (_, Ok(offer)) if offer.listener.fabric() == fabric => Ok(offer.into()),
            _ => Err("the server offers another transport".into()),
        }
    }

    fn not_begun(&mut self, fabric: Transport, reason: String, now: Time, actions: &mut Actions) {
        // A path that has worked may come back.
        self.hopeful |= self.linked_at.is_some();
        self.give_up(fabric, reason, now, actions);
    }

    /// When the connection attempt under way is to be given up.
    pub fn deadline(&self) -> Option<Time> {
        if let Phase::Connecting { deadline, .. } = self.phase { Some(deadline) } else { None }
    }

    /// Unless the attempt had `begun`, the cause is this host's, and is likely to last.
    pub fn connect_failed(&mut self, why: String, begun: bool, now: Time, actions: &mut Actions) {
        if let Phase::Connecting { fabric, .. } = self.phase {
            self.hopeful |= begun;
            self.not_begun(fabric, why, now, actions);
        }
    }

    /// The attempt has spent its token in vain, and another path may work.
    pub fn ask_again(&mut self, actions: &mut Actions) {
        if let Phase::Connecting { fabric, .. } = self.phase {
            self.phase = Phase::Due(fabric);
            self.ask_if_due(actions);
        }
    }

    /// Returns the offer that has been taken up.
    pub fn connected(&mut self, now: Time, actions: &mut Actions) -> Box<Offer> {
        let phase = std::mem::replace(&mut self.phase, Phase::Settled(None));
        let Phase::Connecting { fabric, offer, .. } = phase else {
            unreachable!("only Action::Connect starts an attempt");
        };
        (self.phase, self.linked_at) = (Phase::Linked(fabric), Some(now));
        actions.extend([Action::Upgraded, Action::Report]);
        offer
    }

    pub fn link_failed(&mut self, why: &str, now: Time, actions: &mut Actions) {
        if self.linked_at.is_some_and(|since| now - since > PAUSE[1]) {
            self.pause = PAUSE[0];
        }
        (self.reasons, self.hopeful) = (vec![format!("{} failed: {why}", self.transport())], true);
        actions.push_back(Action::FailedOver);
        self.settle(now, actions);
    }

    pub fn transport(&self) -> Transport {
        match self.phase {
            Phase::Linked(fabric) => fabric,
            Phase::Standard => Transport::Rdma,
            _ => Transport::Tcp,
        }
    }

    pub fn reason(&self) -> String {
        match (&self.phase, self.named) {
            (_, Some(named)) if named == self.transport() => format!("RDMARPC_TRANSPORT={named}"),
            (Phase::Young(_), _) => UNDECIDED[0].into(),
            (Phase::Linked(Transport::Shm), _) => "the server is on this host".into(),
            (Phase::Linked(_), _) => "both hosts have RDMA".into(),
            (Phase::Standard, _) => "a standard server".into(),
            (Phase::Settled(_) | Phase::Unasked, _) => self.reasons.join("; "),
            _ if self.earlier.is_empty() => UNDECIDED[1].into(),
            _ => format!("trying again; {}", self.earlier.join("; ")),
        }
    }
}
