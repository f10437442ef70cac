//! A link's place in a group.

use super::{Group, Mailbox, State};
use crate::fabric::verbs::channel::Channel;
use crate::fabric::verbs::completions::Batch;
use crate::fabric::verbs::outcome::{Completion, End};
use crate::fabric::verbs::queue_pair::{Capacity, QueuePair, Queues};
use crate::fabric::verbs::shared_receives::{SHARED, SharedReceives};
use crate::fabric::{MAX_RECEIVES, Owner};
use crate::message::Message;
use crate::sys::{Burst, Process};
use rdma_sys::{ibv_qp, ibv_wc, ibv_wc_status};
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Waker;

pub struct Member {
    pub group: Arc<Group>,
    /// Has the group polled.
    waker: Waker,
    index: usize,
    reserved: usize,
    pub shares_receives: bool,
    /// Its queue pair has failed, and takes no more of the shared receives.
    has_last_wqe: AtomicBool,
    process: Process,
}

pub enum Received {
    /// If there is one, and how many more wait.
    Message(Option<Message>, usize),
    /// [`Member::collect`] must follow.
    News,
}

impl Member {
    /// It has shared receives if it `may_share` them, and the device has them.
    pub fn new(
        (group, waker): (Arc<Group>, Waker),
        capacity: Capacity,
        may_share: bool,
    ) -> io::Result<(Arc<Self>, Queues)> {
        let mut state = group.state.lock();
        if may_share && state.receives.is_none() && state.most_receives > MAX_RECEIVES {
            // SAFETY: the group drops its state before its completion queue.
            match unsafe {
                SharedReceives::new(&group.domain, state.most_receives, &group.completions.error)
            } {
                Ok(receives) => state.receives = Some(receives),
                Err(_) => state.most_receives = 0,
            }
        }
        let receives = state.receives.as_ref().filter(|_| may_share).map(SharedReceives::raw);
        let reserved = capacity.sends + receives.map_or(capacity.receives, |_| 0);
        state.check_room(reserved, 0)?;
        state.reserved += reserved;
        let index = state.mailboxes.insert(Mailbox::default());
        drop(state);
        let queues = Queues {
            completions: group.completions.raw(),
            receives: receives.unwrap_or(null_mut()),
        };
        let (shares_receives, process) = (receives.is_some(), Process::current());
        let has_last_wqe = false.into();
        let member = Self { group, waker, index, reserved, shares_receives, has_last_wqe, process };
        Ok((member.into(), queues))
    }

    /// Takes the news of `pair`, which it must outlive.
    pub unsafe fn adopt(self: &Arc<Self>, pair: &QueuePair) {
        (*pair.raw()).qp_context = Arc::as_ptr(self).cast_mut().cast();
        let state = &mut *self.group.state.lock();
        // An earlier pair of the same number may have left some.
        state.sort(&self.group.completions, None);
        state.indices.insert(pair.number(), self.index);
        state.latest = None;
    }

    /// Must come before the pair is destroyed.
    pub fn forget(&self, pair: &QueuePair) {
        let state = &mut *self.group.state.lock();
        state.indices.remove(&pair.number());
        state.latest = None;
    }

    pub fn wake(&self) {
        self.waker.wake_by_ref();
    }

    /// For a thread that waits for this link alone.
    pub fn arm(&self) -> io::Result<()> {
        self.group.completions.arm()
    }

    pub fn channel(&self) -> &Arc<Channel> {
        &self.group.channel
    }

    pub fn set_owner(&self, owner: Owner) {
        let _replaced = self.group.state.lock().mailboxes[self.index].owner.replace(owner);
    }

    /// Backs one more credit with a shared receive.
    pub fn add_receive(&self) -> io::Result<()> {
        let state = &mut *self.group.state.lock();
        state.check_room(0, 1)?;
        let receives = state.receives.as_mut().filter(|receives| receives.room() > 0);
        let full = || io::Error::other("the shared RDMA receive queue is full");
        receives.ok_or_else(full)?.add_credit(&self.group.domain)?;
        state.mailboxes[self.index].credits += 1;
        Ok(())
    }

    /// The next message of the shared receives, unless there is other news. It polls only if none waits.
    #[inline(always)]
    pub fn receive(&self, burst: &mut Burst) -> Received {
        let Group { state, completions, .. } = &*self.group;
        let state = &mut *state.lock();
        let mailbox = &mut state.mailboxes[self.index];
        if !mailbox.completions.is_empty() || mailbox.end.is_some() {
            return Received::News;
        } else if !mailbox.messages.is_empty() {
            let (message, more) = (mailbox.messages.pop_front(), mailbox.messages.len());
            if more > 0 {
                state.list(self.index);
            }
            return Received::Message(message, more);
        }
        let mut batch = Batch::uninit();
        match completions.poll_within(&mut batch, burst) {
            Ok([]) => return Received::Message(None, 0),
            Ok(polled) => {
                if let [only] = polled
                    && state.latest == Some((only.qp_num, self.index))
                    && let Some(len) = Completion::of(only).plain_receive(SHARED)
                    && let Some(receives) = &mut state.receives
                    && let Some(message) = receives.take_at_once(only.wr_id, len)
                {
                    return Received::Message(Some(message), 0);
                }
                self.sort(state, polled)
            }
            Err(end) => state.fail(end),
        }
        Received::News
    }

    #[inline(never)]
    fn sort(&self, state: &mut State, polled: &[ibv_wc]) {
        state.sort_from(polled, &self.group.completions, Some(self.index));
    }

    /// Hands `note` the link's completions. If it is to `take` a message of the shared receives, it
    /// polls only if none waits. Returns that message, how many more wait, and what has ended the link.
    #[inline(always)]
    pub fn collect(
        &self,
        take: bool,
        note: impl FnMut(Completion),
    ) -> (Option<Message>, usize, Option<End>) {
        let state = &mut *self.group.state.lock();
        if !take || state.mailboxes[self.index].messages.is_empty() {
            state.sort(&self.group.completions, Some(self.index));
        }
        let mailbox = &mut state.mailboxes[self.index];
        if !mailbox.completions.is_empty() {
            mailbox.completions.drain(..).for_each(note);
        }
        let message = if take { mailbox.messages.pop_front() } else { None };
        let (more, end) = (mailbox.messages.len(), mailbox.end);
        if more > 0 {
            state.list(self.index);
        }
        (message, more, end)
    }

    /// The link has news that its owner is not about to ask for.
    pub fn list(&self) {
        self.group.state.lock().list(self.index);
    }

    pub fn has_last_wqe(&self) -> bool {
        self.has_last_wqe.load(Relaxed)
    }

    /// A pair that shares receives has none to flush, so only this event tells that it has failed.
    /// `pair` must be live.
    pub unsafe fn note_last_wqe(pair: *mut ibv_qp) {
        if let Some(member) = (*pair).qp_context.cast::<Self>().as_ref() {
            member.has_last_wqe.store(true, Relaxed);
            let end = End::Transfer(ibv_wc_status::IBV_WC_WR_FLUSH_ERR);
            member.group.state.lock().end(member.index, end);
            member.wake();
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return;
        }
        let mut state = self.group.state.lock();
        // What its pair has left must not keep entries that another will count on.
        state.sort(&self.group.completions, None);
        let mailbox = state.mailboxes.remove(self.index);
        if mailbox.is_listed {
            state.ready.take_first(|&index| index == self.index);
        }
        state.reserved -= self.reserved;
        if let Some(receives) = &mut state.receives {
            receives.remove_credits(mailbox.credits);
        }
        // Its owner may be the last of many things.
        drop((state, mailbox));
    }
}
