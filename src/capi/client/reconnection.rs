//! What a `CLIENT` does so that its calls work again after its server has restarted.

use super::Handle;
use super::features::Feature;
use crate::abi::RPC_CANTRECV;
use crate::abi::error::RpcError;
use crate::config::{Transport, config};
use crate::proto::client::{Call, ConnectionEvent};
use crate::proto::rpcrdma::STANDARD_PORT;
use crate::rpcbind::Service;
use crate::runtime::client::{Observer, Port, ServerName, SharedConnection, Target};
use crate::sys::sync::Mutex;
use socket2::SockAddr;
use std::collections::BTreeSet;
use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[derive(Default)]
pub struct Reconnection {
    /// How the server was found, unless the program gave its whole address.
    pub name: OnceLock<ServerName>,
    pub idempotent: Mutex<BTreeSet<u32>>,
    /// That of a datagram handle, and whether its last call got no reply.
    target: Mutex<Option<Target>>,
    pub is_stale: AtomicBool,
}

impl Handle {
    /// With no address, it no longer reconnects. `None` if its transport cannot.
    pub fn reconnect_to(&self, address: Option<SockAddr>) -> Option<()> {
        let name = self.reconnection.name.get().cloned().unwrap_or_default();
        let new = address.map(|address| Target { address, name, has_moved: false });
        let reconnects = new.is_some();
        if self.is_datagram {
            let mut target = self.reconnection.target.lock();
            *target = new.map(|new| target.take().unwrap_or(new));
        } else {
            self.reconnectable()?.set_target(new);
        }
        self.features.set(Feature::Reconnects, reconnects);
        Some(())
    }

    pub fn reconnectable(&self) -> Option<&SharedConnection> {
        self.channel.connection().filter(|_| config().transport != Some(Transport::Rsocket))
    }

    /// Where the server is now, if reconnection may have changed that.
    pub fn followed_server(&self) -> Option<SockAddr> {
        match self.channel.as_datagram() {
            Some(datagram) => self.features.has(Feature::Reconnects).then(|| datagram.server()),
            None => self.channel.connection()?.server(),
        }
    }

    /// Has a handle that reconnects look for its server there from now on.
    pub fn redirect(&self, host: &CStr, port: u16) {
        let service =
            Service { program: self.program.load(Relaxed), version: self.version.load(Relaxed) };
        let port = match port {
            0 if self.channel.fd().is_none() => Port::Given(STANDARD_PORT),
            0 => Port::Of(service),
            port => Port::Given(port),
        };
        let name = ServerName { host: Some(host.into()), is_any_family: !self.is_datagram, port };
        if let Some(connection) = self.reconnectable() {
            connection.redirect(name);
        } else if let Some(target) = &mut *self.reconnection.target.lock() {
            (target.name, target.has_moved) = (name, true);
            self.reconnection.is_stale.store(true, Relaxed);
        }
    }

    /// For a handle that reconnects. See [`Observer`].
    pub fn observe(&self, routine: impl Fn(ConnectionEvent) -> bool + Send + Sync + 'static) {
        if let Some(connection) = self.reconnectable() {
            self.features.set(Feature::GssOverlaps, true);
            self.features.set(Feature::Observed, true);
            connection.set_observer(self.id, Some(Observer::new(self.id, routine)));
        }
    }

    /// Returns when its routine no longer runs.
    pub fn stop_observing(&self) {
        if let Some(connection) =
            self.reconnectable().filter(|_| self.features.has(Feature::Observed))
        {
            connection.set_observer(self.id, None);
        }
    }

    /// Must come before each call of a handle that reconnects. Tells whether it is idempotent.
    #[inline(never)]
    pub(super) fn prepare_to_reconnect(&self, call: &Call) -> bool {
        if self.channel.connection().is_some_and(|connection| !connection.is_connected()) {
            self.features.set(Feature::Marks, true);
        } else if self.reconnection.is_stale.swap(false, Relaxed) {
            self.follow_server(call.is_patient());
        }
        self.reconnection.idempotent.lock().contains(&call.header.procedure.number)
    }

    /// Whether a datagram was refused because its server has another port now, which is then used.
    #[cold]
    pub(super) fn was_misdirected(&self, error: &RpcError) -> bool {
        (error.status, error.detail[0]) == (RPC_CANTRECV, libc::ECONNREFUSED)
            && self.follow_server(self.deadline().is_none())
    }

    /// False if a datagram handle's server has not moved, which only a call that `may_wait` learns.
    fn follow_server(&self, may_wait: bool) -> bool {
        let (Some(datagram), Some(mut target)) =
            (self.channel.as_datagram(), self.reconnection.target.lock().clone())
        else {
            return false;
        };
        target.address = datagram.server();
        let find = move || {
            let ((), address) = target.try_each(libc::SOCK_DGRAM, |_| Ok(())).ok()?;
            Some(address).filter(|address| *address != target.address)
        };
        if may_wait {
            return find().map(|address| datagram.set_server(address)).is_some();
        }
        datagram.search(find);
        true
    }
}
