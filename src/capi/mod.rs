//! The exported functions, a file for each C header.
//!
//! Each one's pointers must be what libtirpc's manual pages ask for; a function says so only where
//! it needs or allows more.

#[macro_use]
mod export;

mod pending;
