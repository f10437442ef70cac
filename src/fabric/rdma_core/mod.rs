//! rdma-core: the types and inline functions of `rdma-sys`, and libraries that are loaded when needed.

pub mod ibverbs;
pub mod newer;
pub mod rdmacm;

/// For a library that `check_host` has not found. No caller gets that far.
fn missing<T>() -> T {
    panic!("rdma-core has not been loaded")
}
