//! The server's decision whether a connection is direct, from what each end sees of it.

use crate::config::{Transport, Waiver};
use crate::proto::Ends;
use crate::sys::Time;
use crate::wire::upgrade::Question;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

/// The guess of this number is the first that is penalised.
const FEW_GUESSES: u32 = 3;
/// A penalty doubles from the first of these to the second.
const PENALTY: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(24 * 60 * 60)];
const MOST_GUESSERS: usize = 4096;

const MISMATCH: &str =
    "the client sees other addresses or ports, so a proxy, a tunnel or NAT is in the path";
const PENALISED: &str = "clients at this address have too often stated a wrong port, \
                         as they do through a proxy";

/// The peers that have stated the right addresses with a wrong port. A client behind a gateway may
/// know the gateway's address, and must not be able to try each of its ports.
#[derive(Default)]
pub struct Guesses(BTreeMap<IpAddr, (u32, Time)>);

impl Guesses {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    fn is_penalised(&self, peer: IpAddr, now: Time) -> bool {
        self.0.get(&peer).is_some_and(|&(_, until)| now < until)
    }

    fn note(&mut self, peer: IpAddr, now: Time) {
        if self.0.len() >= MOST_GUESSERS && !self.0.contains_key(&peer) {
            let mildest = self.0.iter().min_by_key(|(_, record)| **record).map(|(ip, _)| *ip);
            self.0.remove(&mildest.expect("it is full"));
        }
        let (count, until) = self.0.entry(peer).or_default();
        *count = count.saturating_add(1);
        if let Some(doublings) = count.checked_sub(FEW_GUESSES) {
            *until = now + PENALTY[1].min(PENALTY[0] * (1 << doublings.min(16)));
        }
    }
}

/// What has become of a connection's statements of its addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Comparison {
    #[default]
    NotMade,
    Same,
    /// It first asked during a penalty. It is not told whether it was right, unless it is on this host
    /// and asks for shared memory, which no guess can get.
    Penalised,
    Different,
}

impl Comparison {
    /// Fails unless the client sees the connection as the server does, or both waive that. After one
    /// failure it always does.
    pub fn check(
        &mut self,
        ends: &Ends,
        question: &Question,
        waiver: Waiver,
        (guesses, now): (&mut Guesses, Time),
    ) -> Result<(), String> {
        if waiver >= Waiver::Nat {
            return Ok(());
        }
        let seen = ends.addresses().map(|[server, client]| [client, server]);
        let is_same = seen == question.addresses;
        if let (Self::NotMade | Self::Same, Some(seen), Some(stated)) =
            (*self, seen, question.addresses)
        {
            if *self == Self::NotMade && guesses.is_penalised(seen[0].ip(), now) {
                *self = Self::Penalised;
            }
            if !is_same && seen.map(|it| it.ip()) == stated.map(|it| it.ip()) {
                guesses.note(seen[0].ip(), now);
            }
        }
        let may_share =
            question.fabric == Transport::Shm && ends.allow(Transport::Shm, waiver).is_ok();
        match *self {
            Self::Penalised if !may_share => return Err(PENALISED.into()),
            Self::Penalised if is_same => {}
            Self::NotMade | Self::Same if is_same => *self = Self::Same,
            _ => {
                *self = Self::Different;
                return Err(MISMATCH.into());
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLIENT: &str = "192.0.2.2:700";

    /// What a server at 192.0.2.1:1 says at `second` to a client at [`CLIENT`] that states `stated`.
    fn ask(
        comparison: &mut Comparison,
        (guesses, second): (&mut Guesses, u64),
        stated: &str,
        waiver: Waiver,
    ) -> Result<(), String> {
        let [server, client, stated] =
            ["192.0.2.1:1", CLIENT, stated].map(|it| it.parse().unwrap());
        let ends = Ends { local: Some(server), peer: Some(client) };
        let question = Question::plain(Transport::Rdma, Some([stated, server]), waiver);
        comparison.check(
            &ends,
            &question,
            waiver,
            (guesses, Time::ZERO + Duration::from_secs(second)),
        )
    }

    fn first_try(guesses: &mut Guesses, second: u64, stated: &str) -> Result<(), String> {
        ask(&mut Comparison::default(), (guesses, second), stated, Waiver::Nothing)
    }

    #[test]
    fn a_connection_has_one_try_and_learns_nothing_from_it() {
        for wrong in ["192.0.2.2:701", "192.0.2.3:700"] {
            let (comparison, guesses) = (&mut Comparison::default(), &mut Guesses::new());
            for stated in [wrong, CLIENT] {
                let answer = ask(comparison, (guesses, 0), stated, Waiver::Nothing);
                assert_eq!(answer.unwrap_err(), MISMATCH);
            }
            assert_eq!(ask(comparison, (guesses, 0), wrong, Waiver::Nat), Ok(()));
            assert_eq!(first_try(guesses, 0, CLIENT), Ok(()));
        }
    }

    #[test]
    fn each_upgrade_is_compared_and_a_penalty_hides_the_outcome() {
        let (comparison, guesses) = (&mut Comparison::default(), &mut Guesses::new());
        assert_eq!(ask(comparison, (guesses, 0), CLIENT, Waiver::Nothing), Ok(()));
        assert!(ask(comparison, (guesses, 0), "192.0.2.3:700", Waiver::Nothing).is_err());
        (0..FEW_GUESSES).for_each(|_| drop(first_try(guesses, 0, "192.0.2.2:701")));
        assert_eq!(first_try(guesses, 0, "192.0.2.2:701"), first_try(guesses, 0, CLIENT));
        assert_eq!(first_try(guesses, 119, CLIENT).unwrap_err(), PENALISED);
    }

    #[test]
    fn guesses_of_a_port_earn_a_penalty_that_doubles() {
        let guesses = &mut Guesses::new();
        (0..100).for_each(|_| drop(first_try(guesses, 0, "192.0.2.3:700")));
        (1..FEW_GUESSES).for_each(|_| drop(first_try(guesses, 0, "192.0.2.2:701")));
        let mut second = 0;
        for penalty in [60, 120, 240] {
            assert_eq!(first_try(guesses, second, CLIENT), Ok(()));
            assert!(first_try(guesses, second, "192.0.2.2:701").is_err());
            second += penalty;
            let lucky = &mut Comparison::default();
            for second in [second - 1, second] {
                let answer = ask(lucky, (guesses, second), CLIENT, Waiver::Nothing);
                assert_eq!(answer.unwrap_err(), PENALISED);
            }
        }
    }

    #[test]
    fn a_crowd_of_guessers_takes_bounded_memory_and_frees_none_from_its_penalty() {
        let (guesses, first) = (&mut Guesses::new(), IpAddr::from([192, 0, 2, 2]));
        (0..FEW_GUESSES).for_each(|_| guesses.note(first, Time::ZERO));
        let crowd = if cfg!(miri) { 10 } else { MOST_GUESSERS as u32 + 100 };
        (0..crowd).for_each(|ip| guesses.note(IpAddr::from(ip.to_be_bytes()), Time::ZERO));
        assert!(guesses.0.len() <= MOST_GUESSERS && guesses.is_penalised(first, Time::ZERO));
    }
}
