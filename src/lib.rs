//! ONC RPC over RDMA and shared memory, behind libtirpc's C interface.
//!
//! Modules are listed from the top down; each uses only those after it.
#![allow(dead_code, unused_imports, unused_macros)]

mod capi;

mod rpcbind;

mod auth;

mod message;

mod fabric;

mod pool;

mod abi;

mod wire;

mod stats;

mod config;

mod log;

mod sys;
