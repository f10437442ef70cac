//! Objects of libibverbs, destroyed by the process that made them.
//!
//! libibverbs keeps the numbers of its descriptors, and would use them after the program has closed
//! and reused them. Its objects are then left as they are.

use super::explain;
use crate::fabric::rdma_core::ibverbs::*;
use crate::sys::capability::with_ipc_lock;
use crate::sys::{Descriptor, Process, check, inherited_mutex};
use std::collections::BTreeMap;
use std::io;
use std::ops::Deref;
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub trait Object {
    /// `this` must be live, and is not afterwards.
    unsafe fn destroy(this: *mut Self);

    fn context(&self) -> *const ibv_context;

    /// The descriptors that belong to this object alone.
    fn descriptors(&self) -> Vec<RawFd> {
        Vec::new()
    }
}

macro_rules! objects {
    ($($object:ty: $destroy:ident $(, $fd:ident)?;)*) => {$(
        impl Object for $object {
            unsafe fn destroy(this: *mut Self) {
                $destroy(this);
            }
            fn context(&self) -> *const ibv_context {
                self.context
            }
            $(fn descriptors(&self) -> Vec<RawFd> {
                vec![self.$fd]
            })?
        }
    )*};
}

objects! {
    ibv_pd: ibv_dealloc_pd;
    ibv_mr: ibv_dereg_mr;
    ibv_mw: ibv_dealloc_mw;
    ibv_cq: ibv_destroy_cq;
    ibv_qp: ibv_destroy_qp;
    ibv_srq: ibv_destroy_srq;
    ibv_comp_channel: ibv_destroy_comp_channel, fd;
}

impl Object for ibv_context {
    unsafe fn destroy(this: *mut Self) {
        contexts().remove(&this.addr());
        ibv_close_device(this);
    }

    fn context(&self) -> *const ibv_context {
        self
    }

    fn descriptors(&self) -> Vec<RawFd> {
        [self.cmd_fd, self.async_fd].into_iter().filter(|&fd| fd >= 0).collect()
    }
}

/// The descriptors that using an object needs: its context's, and its own.
#[derive(Clone)]
pub struct Files(Arc<[Arc<Descriptor>]>);

impl Files {
    pub fn check(&self) -> io::Result<()> {
        self.0.iter().try_for_each(|file| file.get().map(drop))
    }
}

inherited_mutex! {
    /// By address.
    fn contexts() -> BTreeMap<usize, Files> = BTreeMap::new();
}

/// Structures list these before the objects that they were made from, which must outlive them.
pub struct Owned<T: Object>(NonNull<T>, Process, Files);

// SAFETY: libibverbs may be called from any thread.
unsafe impl<T: Object> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T: Object> Sync for Owned<T> {}

impl<T: Object> Owned<T> {
    /// `made` is a new object, or null with `errno` set.
    pub unsafe fn new(attempt: &str, made: *mut T) -> io::Result<Self> {
        let made =
            NonNull::new(made).ok_or_else(|| explain(attempt, io::Error::last_os_error()))?;
        let context = made.as_ref().context().addr();
        let files = contexts().get(&context).cloned().unwrap_or_else(|| Files([].into()));
        let mut owned = Self(made, Process::current(), files);
        for fd in owned.descriptors() {
            check(libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK))?;
            let own = Arc::new(Descriptor::watch(fd)?);
            owned.2 = Files(owned.2.0.iter().cloned().chain([own]).collect());
        }
        if context == made.addr().get() {
            contexts().insert(context, owned.2.clone());
        }
        Ok(owned)
    }

    /// For an object that locks memory. `make` returns what [`new`](Self::new) takes.
    pub unsafe fn locking(attempt: &str, mut make: impl FnMut() -> *mut T) -> io::Result<Self> {
        /// Once it is, it is raised first, since drivers log each refusal.
        static IS_NEEDED: AtomicBool = AtomicBool::new(false);
        let mut make = || Self::new(attempt, make());
        if IS_NEEDED.load(Relaxed) {
            return with_ipc_lock(&mut make).unwrap_or_else(make);
        }
        make().or_else(|error| {
            with_ipc_lock(make).unwrap_or(Err(error)).inspect(|_| IS_NEEDED.store(true, Relaxed))
        })
    }

    pub fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }

    /// Must come before a use that makes a system call.
    pub fn check(&self) -> io::Result<()> {
        self.2.check()
    }

    pub fn files(&self) -> Files {
        self.2.clone()
    }

    /// In a forked child, whose copies of its descriptors are the child's own.
    fn close_inherited(&self) {
        let is_context = self.context().addr() == self.0.addr().get();
        let own = self.2.0.iter().rev().take(self.descriptors().len());
        for file in own.filter(|file| !is_context && file.is_intact()) {
            // SAFETY: nothing in this process uses it again.
            unsafe { libc::close(file.number()) };
        }
    }
}

impl<T: Object> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the object lives until we drop it.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Object> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.1.is_current() {
            self.close_inherited();
        } else if self.check().is_ok() {
            // SAFETY: the object is ours, and is not used again.
            unsafe { T::destroy(self.raw()) };
        }
    }
}
