//! A completion queue, and the channel that it wakes.

use super::device::Device;
use super::outcome::End;
use super::owned::Owned;
use super::queue_error::QueueError;
use super::standing::with_room;
use super::status;
use crate::fabric::rdma_core::ibverbs::*;
use crate::sys::Burst;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::sync::Arc;

pub const BATCH: usize = 16;

pub type Batch = MaybeUninit<[ibv_wc; BATCH]>;

pub struct Completions {
    queue: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    pub error: Arc<QueueError>,
}

impl Completions {
    /// Every work request needs an entry, since all complete at once when a queue pair fails.
    pub fn new(device: &Device, entries: usize) -> io::Result<Self> {
        let (context, attempt) = (device.context.raw(), "cannot make an RDMA completion queue");
        device.context.check()?;
        let error = Arc::<QueueError>::default();
        // SAFETY: the context is live, and each call returns a new object or null.
        unsafe {
            let channel = Owned::new(attempt, ibv_create_comp_channel(context))?;
            let (size, cookie) = (entries as _, error.as_context());
            let on = |vector| {
                let make = || ibv_create_cq(context, size, cookie, channel.raw(), vector);
                with_room(|| Owned::locking(attempt, make))
            };
            // A driver that sets up its vectors on demand may have run out of interrupts.
            let queue = on(device.next_completion_vector()).or_else(|_| on(0))?;
            Ok(Self { queue, channel, error })
        }
    }

    pub fn raw(&self) -> *mut ibv_cq {
        self.queue.raw()
    }

    pub fn descriptor(&self) -> RawFd {
        self.channel.fd
    }

    /// The oldest completions. If they fill `batch`, there may be more.
    #[inline(always)]
    pub fn poll<'a>(&self, batch: &'a mut Batch) -> Result<&'a [ibv_wc], End> {
        let start = batch.as_mut_ptr().cast();
        // SAFETY: the queue is live, and the array is as long as stated.
        let count = usize::try_from(unsafe { ibv_poll_cq(self.raw(), BATCH as _, start) });
        let count = count.map_err(|_| End::DeviceFailed)?;
        // SAFETY: the device has filled as many entries as it says.
        Ok(unsafe { std::slice::from_raw_parts(start, count) })
    }

    /// The same, until there are some or the `burst` is over.
    #[inline(always)]
    pub fn poll_within<'a>(
        &self,
        batch: &'a mut Batch,
        burst: &mut Burst,
    ) -> Result<&'a [ibv_wc], End> {
        loop {
            let count = self.poll(batch)?.len();
            if count > 0 || !burst.pause() {
                // SAFETY: the poll has filled so many.
                return Ok(unsafe { std::slice::from_raw_parts(batch.as_ptr().cast(), count) });
            }
        }
    }

    /// Empties the queue into `take`.
    #[inline(always)]
    pub fn drain(&self, mut take: impl FnMut(&ibv_wc)) -> Result<(), End> {
        let mut batch = Batch::uninit();
        loop {
            let found = self.poll(&mut batch)?;
            found.iter().for_each(&mut take);
            if found.len() < BATCH {
                return Ok(());
            }
        }
    }

    pub fn arm(&self) -> io::Result<()> {
        self.channel.check()?;
        // SAFETY: the queue is live.
        status("cannot wait for the RDMA device", unsafe { ibv_req_notify_cq(self.raw(), 0) })
    }

    /// Takes a wake-up from a descriptor that is readable. Another thread may have been first.
    pub fn acknowledge(&self, is_removed: impl FnOnce() -> bool) -> io::Result<()> {
        self.channel.check()?;
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is live, and has this one queue.
        let result = unsafe { ibv_get_cq_event(self.channel.raw(), &mut queue, &mut context) };
        match status("the RDMA device was removed", result) {
            // SAFETY: as above.
            Ok(()) => unsafe { ibv_ack_cq_events(queue, 1) },
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && !is_removed() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
