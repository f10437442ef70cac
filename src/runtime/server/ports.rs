//! The listeners where clients take up offers of RDMA: one for each address on an RDMA port.

use super::Endpoint;
use crate::config::{Waiver, config};
use crate::fabric::verbs;
use crate::sys::Time;
use crate::wire::upgrade::Listener;
use crate::{direct, log};
use rustix::event::epoll::EventFlags;
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

/// How long a look at the host's addresses holds.
const SURVEY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Ports {
    /// By local address, with port zero.
    listeners: HashMap<SocketAddr, verbs::Listener>,
    /// Those that are offered to every client, by interface.
    listed: Vec<(verbs::Port, Vec<SocketAddr>)>,
    /// The interface of each address, as last seen.
    interfaces: HashMap<SocketAddr, String>,
    next_survey: Time,
    offers: usize,
}

impl Ports {
    /// The port of the listener at a local address, which `acceptor` then has events for.
    pub fn at(&mut self, acceptor: &Arc<Endpoint>, mut local: SocketAddr) -> io::Result<u16> {
        local.set_port(0);
        if let Some(listener) = self.listeners.get(&local).filter(|it| it.is_intact()) {
            return Ok(listener.port());
        }
        self.close(acceptor, local);
        let listener = verbs::Listener::bind(local)?;
        acceptor.watch(listener.descriptor(), EventFlags::IN)?;
        Ok(self.listeners.entry(local).or_insert(listener).port())
    }

    /// Every listener on a plain interface. Each offer begins at the next of the best, so that links spread.
    pub fn all(&mut self, acceptor: &Arc<Endpoint>) -> Vec<SocketAddr> {
        if self.next_survey <= Time::now() {
            self.next_survey = Time::now() + SURVEY_INTERVAL;
            self.survey(acceptor);
        }
        self.offers = self.offers.wrapping_add(1);
        let mut listed = self.listed.clone();
        verbs::Port::order(&mut listed, self.offers);
        listed.into_iter().flat_map(|(_, addresses)| addresses).collect()
    }

    fn survey(&mut self, acceptor: &Arc<Endpoint>) {
        let Ok(mut own) = verbs::check_host().and_then(|()| verbs::own_addresses()) else {
            return self.listed.clear();
        };
        // A listener stays with its device, and is not told that its address has left.
        let now = own.iter().map(|own| (own.address, own.interface.clone())).collect();
        for (address, interface) in std::mem::replace(&mut self.interfaces, now) {
            if self.interfaces.get(&address) != Some(&interface) {
                self.close(acceptor, address);
            }
        }
        own.sort_by_key(|own| own.interface.clone());
        let mut listed = Vec::new();
        for own in own.into_iter().filter(|own| own.is_global()) {
            if listed.len() < Listener::MAX_ADDRESSES
                && let Ok(port) = self.at(acceptor, own.address)
                && (config().waiver == Waiver::Any
                    || direct::check_interface(&own.interface).is_ok())
            {
                listed.push((own.interface, SocketAddr::new(own.address.ip(), port)));
            }
        }
        let interfaces = listed.chunk_by(|one, next| one.0 == next.0);
        self.listed = interfaces
            .map(|its| (verbs::Port::of(&its[0].0), its.iter().map(|(_, at)| *at).collect()))
            .collect();
    }

    fn close(&mut self, acceptor: &Endpoint, local: SocketAddr) {
        if let Some(listener) = self.listeners.remove(&local) {
            acceptor.unwatch(listener.descriptor());
        }
    }

    /// The next request of the listener that has `fd`. One that has failed is made again for the
    /// next offer.
    pub fn next(&mut self, acceptor: &Endpoint, fd: RawFd) -> Option<verbs::ConnectRequest> {
        let (&local, listener) = self.listeners.iter_mut().find(|(_, it)| it.descriptor() == fd)?;
        listener.next().unwrap_or_else(|error| {
            log::info!("no longer listening for RDMA at {}: {error}", local.ip());
            self.close(acceptor, local);
            self.next_survey = Time::ZERO;
            None
        })
    }
}
