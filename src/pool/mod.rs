//! Memory that fabrics send from and receive into, registered once and reused.
//!
//! A [`Span`] is a counted view of a block. Blocks come in size classes and go back to their owner
//! when the last span is dropped. A region is registered with a device when it is first used there,
//! and stays so while it waits for reuse, within a budget taken from `RLIMIT_MEMLOCK`.
//!
//! A thread that repeats its work writes only its own shard's state. The store's lock is for
//! mapping, registering and what overflows a cache. It comes before any shard's lock, so no span
//! may be dropped under one of those.

mod aligned;
mod backing;
mod cache;
mod class;
mod heap;
mod loans;
mod pins;
pub mod program;
mod regions;
mod span;
mod spares;
mod store;
#[cfg(test)]
mod tests;

pub use aligned::lend_aligned;
pub use cache::{allocate, allocate_exactly};
pub use class::{DIRECT_ALIGNMENT, LARGEST_SHARED, SLACK, capacity_for};
pub use heap::Heap;
pub use loans::{borrow_again, borrow_all, borrow_back, lend, release};
pub use pins::{
    DomainId, Keys, LARGEST_CHUNK, Registrar, Registration, check_headroom, check_reserve,
    largest_chunk,
};
pub use span::{BlockOwner, PeerId, Span, WeakSpan};
pub use spares::Spares;
pub use store::{forget_domain, register, release_unused, with_room};
