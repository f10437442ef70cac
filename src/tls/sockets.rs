//! The sessions of clients' sockets. A session outlives its handle, since the program may give the socket
//! to another.

use super::Session;
use crate::sys::inherited_mutex;
use crate::sys::socket::Borrowed;
use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

inherited_mutex! {
    /// By the socket's inode, with the descriptor that it last had.
    fn table() -> BTreeMap<u64, (RawFd, Arc<Session>)> = BTreeMap::new();
}

/// The table is searched for closed sockets when it has so many. Zero until it has had any.
static NEXT_SWEEP: AtomicUsize = AtomicUsize::new(0);

fn inode_of(fd: RawFd) -> Option<u64> {
    Some(rustix::fs::fstat(&*Borrowed::new(fd)).ok()?.st_ino)
}

pub fn find(fd: RawFd) -> Option<Arc<Session>> {
    let inode = (NEXT_SWEEP.load(Relaxed) > 0).then(|| inode_of(fd))??;
    let mut table = table();
    let (last, session) = table.get_mut(&inode)?;
    *last = fd;
    Some(session.clone())
}

pub fn add(fd: RawFd, session: &Arc<Session>) {
    let mut table = table();
    table.extend(inode_of(fd).map(|inode| (inode, (fd, session.clone()))));
    if table.len() >= NEXT_SWEEP.load(Relaxed) {
        table.retain(|inode, (fd, session)| {
            Arc::strong_count(session) > 1 || inode_of(*fd) == Some(*inode)
        });
        NEXT_SWEEP.store(2 * table.len() + 1, Relaxed);
    }
}

/// The socket's session has not begun, and will not.
pub fn forget(fd: RawFd) {
    inode_of(fd).and_then(|inode| table().remove(&inode));
}

/// The library is about to close the socket.
pub fn close(fd: RawFd) {
    let inode = (NEXT_SWEEP.load(Relaxed) > 0).then(|| inode_of(fd)).flatten();
    let mut table = inode.map(|inode| (inode, table()));
    if let Some((inode, table)) = &mut table
        && table.get(inode).is_some_and(|(_, session)| Arc::strong_count(session) == 1)
        && let Some((_, session)) = table.remove(inode)
    {
        session.close(fd);
    }
}
