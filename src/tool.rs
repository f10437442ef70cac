//! What the `rdmarpc` command takes from the library besides its C interface. It is no stable API.

pub use crate::auth::gss::api::GSSAPI;
pub use crate::config::{Config, Transport, config, setting_names};
pub use crate::fabric::rdma_core::{newer, rdmacm};
pub use crate::fabric::verbs::{KnownVerbs, check_host};
pub use crate::log::printable;
pub use crate::pool::largest_chunk;
pub use crate::proto::client::{RPCBIND, UNDECIDED};
pub use crate::stats::{counter_names, layout};
pub use crate::sys::lockable_memory;
pub use crate::sys::network::{interface_addresses, routed_source};
pub use crate::tls::is_pem_text;
