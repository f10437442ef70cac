//! Enhanced connection establishment: a vendor's options, such as selective repeat, that two of its
//! adapters agree on in the handshake. What they mean is the driver's affair.

use super::queue_pair::QueuePair;
use crate::fabric::rdma_core::newer::{Ece, ibv_query_ece, ibv_set_ece};

/// A vendor and its options, as the connection manager carries them. Zeros stand for none.
pub type Options = [u32; 2];

/// What a new pair offers, or what one that has been started has accepted.
pub fn of(pair: &QueuePair) -> Options {
    let mut ece = Ece::default();
    // SAFETY: the pair is live, and `ece` is valid to write.
    match unsafe { ibv_query_ece(pair.raw(), &mut ece) } {
        Some(0) => [ece.vendor_id, ece.options],
        _ => Options::default(),
    }
}

/// Has a pair that is about to be started use the peer's options, or none if those are another
/// vendor's. Returns whether it has taken them.
pub fn apply(pair: &QueuePair, [peers_vendor, options]: Options) -> bool {
    let [vendor_id, _] = of(pair);
    let is_alike = vendor_id == peers_vendor;
    let mut ece = Ece { vendor_id, options: if is_alike { options } else { 0 }, comp_mask: 0 };
    // SAFETY: the pair is live, and `ece` is valid to write.
    vendor_id != 0 && unsafe { ibv_set_ece(pair.raw(), &mut ece) } == Some(0) && is_alike
}
