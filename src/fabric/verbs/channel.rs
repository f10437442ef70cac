//! Commands to the kernel's connection manager, as `<rdma/rdma_user_cm.h>` defines them.
//!
//! The kernel takes commands on a descriptor only from the very credentials that opened it, and a
//! file server changes those for each call. Identifiers then have to move to a new descriptor.
//! librdmacm cannot move a connection request that is still queued, and keeps every device that it
//! has used open, so it is not used for links.

use super::explain;
use crate::abi::rdma::*;
use crate::sys::sync::Mutex;
use crate::sys::thread::{with_fixed_credentials, without_sigpipe};
use crate::sys::{Descriptor, check};
use rustc_hash::FxHashSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub const PATH: &str = "/dev/infiniband/rdma_cm";

#[repr(C)]
struct Message<C>(Header, C);

#[derive(Default)]
struct State {
    ids: FxHashSet<u32>,
    /// Of a listener's: the files that it has left, which own the requests that came to them.
    former: Option<Vec<Descriptor>>,
}

/// One descriptor of the connection manager, and the identifiers whose events come there.
pub struct Channel {
    file: Descriptor,
    state: Mutex<State>,
    has_moved: AtomicBool,
}

fn open() -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(PATH)
}

/// As for [`Channel::run`].
unsafe fn run_on<C, R: Default>(fd: RawFd, code: u32, make: impl Fn(u64) -> C) -> io::Result<R> {
    let mut response = R::default();
    let header = Header { cmd: code, r#in: size_of::<C>() as _, out: size_of::<R>() as _ };
    let message = Message(header, make((&raw mut response).expose_provenance() as u64));
    check(libc::write(fd, (&raw const message).cast(), size_of_val(&message)))?;
    Ok(response)
}

/// The command that takes over the identifier `id` of `from`, with the events that wait for it. Its
/// response is a count of events.
fn migration(id: u32, from: &Descriptor) -> impl Fn(u64) -> MigrateId {
    move |response| MigrateId { response, id, fd: from.number() as u32 }
}

impl Channel {
    pub fn open() -> io::Result<Self> {
        let file = open().map_err(|error| explain(format_args!("cannot use {PATH}"), error))?;
        Ok(Self { file: Descriptor::new(file)?, state: Mutex::default(), has_moved: false.into() })
    }

    /// Fails if the program has closed it.
    pub fn check(&self) -> io::Result<()> {
        self.file.get().map(drop)
    }

    /// For a forked child, which must run no command afterwards. While it has the file open, the
    /// parent's links outlive the parent.
    pub fn close(&self) {
        self.file.close();
    }

    /// Readable when there is an event. Its number stays, but see [`take_moved`](Self::take_moved).
    pub fn descriptor(&self) -> RawFd {
        self.file.number()
    }

    /// Whether the descriptor has become another file, which no epoll set has yet.
    #[inline]
    pub fn take_moved(&self) -> bool {
        self.has_moved.load(Relaxed) && self.has_moved.swap(false, Relaxed)
    }

    /// Runs the command that `make` makes of its response's address; on a new file, if this thread's
    /// credentials did not open the old one.
    ///
    /// `C` and `R` must be the kernel's types for `code`, and any other address in it valid.
    pub unsafe fn run<C, R: Default>(&self, code: u32, make: impl Fn(u64) -> C) -> io::Result<R> {
        self.run_locked(&mut self.state.lock(), code, make)
    }

    unsafe fn run_locked<C, R: Default>(
        &self,
        state: &mut State,
        code: u32,
        make: impl Fn(u64) -> C,
    ) -> io::Result<R> {
        self.check()?;
        match run_on(self.descriptor(), code, &make) {
            Err(error) if error.raw_os_error() == Some(libc::EACCES) => {
                with_fixed_credentials(|| {
                    self.reopen(state).and_then(|()| run_on(self.descriptor(), code, make))
                })
            }
            result => result,
        }
    }

    #[cold]
    fn reopen(&self, state: &mut State) -> io::Result<()> {
        let new = open()?;
        if let Some(former) = &mut state.former {
            former.push(Descriptor::new(self.file.get()?.try_clone()?)?);
        }
        // SAFETY: the types are the command's.
        unsafe {
            for &id in &state.ids {
                run_on::<_, u32>(
                    new.as_raw_fd(),
                    RDMA_USER_CM_CMD_MIGRATE_ID,
                    migration(id, &self.file),
                )?;
            }
        }
        self.file.replace(&new)?;
        self.has_moved.store(true, Relaxed);
        Ok(())
    }

    pub fn create_id(&self, command: impl Fn(u64) -> CreateId) -> io::Result<u32> {
        let state = &mut *self.state.lock();
        // SAFETY: the response is the identifier.
        let id = unsafe { self.run_locked(state, RDMA_USER_CM_CMD_CREATE_ID, command)? };
        state.ids.insert(id);
        Ok(id)
    }

    /// Takes over an identifier of `from`, or a request that has come there.
    pub fn adopt(&self, id: u32, from: &Self) -> io::Result<()> {
        let (source, state) = (&mut *from.state.lock(), &mut *self.state.lock());
        // SAFETY: the types are the command's.
        let mut take = |file| unsafe {
            self.run_locked::<_, u32>(state, RDMA_USER_CM_CMD_MIGRATE_ID, migration(id, file))
        };
        let former = source.former.iter().flatten();
        former.fold(take(&from.file), |taken, file| taken.or_else(|_| take(file)))?;
        source.ids.remove(&id);
        state.ids.insert(id);
        Ok(())
    }

    /// Closing the channel would not do while a forked child has it open.
    pub fn destroy_id(&self, id: u32) {
        let (state, command) =
            (&mut *self.state.lock(), |response| DestroyId { response, id, reserved: 0 });
        // SAFETY: the response is a count of events.
        let _ = unsafe { self.run_locked::<_, u32>(state, RDMA_USER_CM_CMD_DESTROY_ID, command) };
        state.ids.remove(&id);
    }

    /// Each identifier that has a connection then gets an event.
    pub fn disconnect_all(&self) {
        let state = &mut *self.state.lock();
        for id in state.ids.clone() {
            // SAFETY: the type is the command's, which has no response.
            let _ = without_sigpipe(|| unsafe {
                self.run_locked::<_, ()>(state, RDMA_USER_CM_CMD_DISCONNECT, |_| Disconnect { id })
            });
        }
    }

    pub fn expect_requests(&self) {
        self.state.lock().former = Some(Vec::new());
    }

    /// Whether requests may still belong to a file that it has left.
    pub fn has_former_files(&self) -> bool {
        self.state.lock().former.iter().any(|former| !former.is_empty())
    }

    pub fn next_event(&self) -> io::Result<Option<Event>> {
        let (state, command) = (&mut *self.state.lock(), |response| GetEvent { response });
        // SAFETY: the response is an event.
        match unsafe { self.run_locked(state, RDMA_USER_CM_CMD_GET_EVENT, command) } {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                if let Some(former) = &mut state.former {
                    former.clear();
                }
                Ok(None)
            }
            got => got.map(Some).map_err(|it| explain("cannot read RDMA connection events", it)),
        }
    }
}
