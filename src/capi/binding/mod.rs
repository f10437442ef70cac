//! The exports that find services and make handles for them: netconfig, rpcbind, and the creation
//! functions above `clnt_vc_create`, `svc_vc_create` and their like.

mod broadcast;
pub mod clnt_create;
mod clnt_soc;
pub mod convert;
pub mod netconfig;
pub mod pmap_clnt;
pub mod rdma;
pub mod rpc_com;
pub mod rpcb_clnt;
mod rpcb_prot;
mod simple;
pub mod svc_create;
mod svc_soc;
