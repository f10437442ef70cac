//! What the xids of a datagram socket's recent clients have shown.

use crate::proto::server::MarkDetector;
use crate::sys::Time;
use crate::sys::socket::address_bytes;
use crate::wire::mark::Mark;
use crate::wire::rpc::Xid;
use smallvec::SmallVec;
use socket2::SockAddr;
use std::collections::HashMap;
use std::time::Duration;

/// A client is remembered until at least this many others have called.
const REMEMBERED: usize = 4096;
/// After such a pause, an address may be another client's.
const PAUSE: Duration = Duration::from_secs(1);

type Address = SmallVec<[u8; size_of::<libc::sockaddr_in6>()]>;

#[derive(Default)]
struct Client {
    marks: MarkDetector,
    overlaps: bool,
    last_call: Time,
}

/// The recent ones, and the ones before.
#[derive(Default)]
struct Generations([HashMap<Address, Client>; 2]);

impl Generations {
    fn take(&mut self, address: &Address) -> Option<Client> {
        self.0.iter_mut().find_map(|generation| generation.remove(address))
    }

    fn put(&mut self, address: Address, client: Client) {
        if self.0[0].len() >= REMEMBERED {
            self.0[1] = std::mem::take(&mut self.0[0]);
        }
        self.0[0].insert(address, client);
    }
}

/// Those that overlap their calls are kept apart, so that a crowd of others does not displace them.
#[derive(Default)]
pub struct Clients {
    overlapping: Generations,
    others: Generations,
}

impl Clients {
    /// Tells whether the call has a mark, and whether its client overlaps its calls.
    pub fn note_call(&mut self, from: &SockAddr, xid: Xid, now: Time) -> (bool, bool) {
        let address = Address::from_slice(address_bytes(from));
        let known = self.others.take(&address).or_else(|| self.overlapping.take(&address));
        let mut client = known.unwrap_or_default();
        if std::mem::replace(&mut client.last_call, now) + PAUSE <= now {
            client.marks.restore_tries();
        }
        let mark = client.marks.examine(xid);
        client.overlaps |= mark == Some(Mark::Overlaps);
        let overlaps = client.overlaps;
        if overlaps { &mut self.overlapping } else { &mut self.others }.put(address, client);
        (mark.is_some(), overlaps)
    }
}
