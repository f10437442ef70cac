//! The optional verbs that each vendor's driver is known to have.
//!
//! A device's flags tell what its kernel driver can do, which may be more than its provider in
//! libibverbs can. So an optional verb needs both the flag and an entry here. The entries for adapters
//! come from the drivers' sources. A device that has none works with the verbs that all have.

/// As `ibv_query_device` gives them.
const MELLANOX: u32 = 0x02c9;
const HUAWEI: u32 = 0x19e5;
const INTEL: u32 = 0x8086;
const PENSANDO: u32 = 0x1dd8;
const SOFT_ROCE: u32 = 0xff_ffff;
const SOFT_IWARP: u32 = 0x62_6d74;

#[derive(Clone, Copy)]
pub struct KnownVerbs {
    /// Memory windows that hold a peer to their bounds. Soft-RoCE checks only those of the region
    /// beneath a window, which holds other connections' bytes.
    pub windows: bool,
    /// Some providers refuse it, and others post it without its key.
    pub send_with_invalidate: bool,
    /// With the last-WQE event. Nothing else tells that a queue pair on a shared receive queue has
    /// failed, or has let go of its last receive.
    pub shared_receives: bool,
}

impl KnownVerbs {
    pub fn of(vendor: u32) -> Self {
        Self {
            windows: vendor == MELLANOX,
            shared_receives: matches!(vendor, MELLANOX | HUAWEI | SOFT_ROCE),
            send_with_invalidate: matches!(
                vendor,
                MELLANOX | INTEL | PENSANDO | SOFT_ROCE | SOFT_IWARP
            ),
        }
    }
}
