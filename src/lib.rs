//! ONC RPC over RDMA and shared memory, behind libtirpc's C interface.
//!
//! Modules are listed from the top down; each uses only those after it.

// First, because a macro must be defined before it is used.
#[macro_use]
mod export;

#[cfg(any(fuzzing, test))]
pub mod fuzz;
pub mod tool;

mod capi;

mod runtime;

mod rpcbind;

mod auth;

mod proto;

mod fabric;

mod tls;

mod direct;

mod message;

mod pool;

mod budget;

mod abi;

mod wire;

mod stats;

mod config;

mod queue;

mod sys;

mod log;
