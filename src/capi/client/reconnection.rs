//! What a `CLIENT` does so that its calls work again after its server has restarted.

use super::Handle;
use super::features::Feature;
use crate::abi::RPC_CANTRECV;
use crate::abi::error::RpcError;
use crate::config::{Transport, config};
use crate::proto::client::{Call, Expect};
use crate::rpcbind::Service;
use crate::runtime::client::Target;
use crate::sys::sync::Mutex;
use socket2::SockAddr;
use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[derive(Default)]
pub struct Reconnection {
    /// What rpcbind was asked for, if that is how the server was found.
    pub looked_up: OnceLock<Service>,
    pub idempotent: Mutex<BTreeSet<u32>>,
    /// That of a datagram handle, and whether its last call got no reply.
    target: Mutex<Option<Target>>,
    pub is_stale: AtomicBool,
}

impl Handle {
    /// With no address, it no longer reconnects. `None` if its transport cannot.
    pub fn reconnect_to(&self, address: Option<SockAddr>) -> Option<()> {
        let Reconnection { looked_up, target, .. } = &self.reconnection;
        let new = address.map(|address| Target { address, service: looked_up.get().copied() });
        let reconnects = new.is_some();
        match self.channel.connection() {
            _ if self.is_datagram => *target.lock() = new,
            Some(connection) if config().transport != Some(Transport::Rsocket) => {
                connection.set_target(new)
            }
            _ => return None,
        }
        self.features.set(Feature::Reconnects, reconnects);
        Some(())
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
    pub(super) fn was_misdirected(&self, error: &RpcError, expect: Expect) -> bool {
        (error.status, error.detail[0]) == (RPC_CANTRECV, libc::ECONNREFUSED)
            && self.follow_server(!matches!(expect, Expect::ReplyBy(_)))
    }

    /// False if a datagram handle's server has not moved, which only a call that `may_wait` learns.
    fn follow_server(&self, may_wait: bool) -> bool {
        let (Some(datagram), Some(mut target)) =
            (self.channel.as_datagram(), self.reconnection.target.lock().clone())
        else {
            return false;
        };
        target.address = datagram.server();
        let find = move || target.locate(libc::SOCK_DGRAM).ok().filter(|it| *it != target.address);
        if may_wait {
            return find().map(|address| datagram.set_server(address)).is_some();
        }
        datagram.search(find);
        true
    }
}
