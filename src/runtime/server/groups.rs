//! The [groups](verbs::Group) of a server's RDMA links: on each device, one for each reactor that
//! there may be.
//!
//! A group is an endpoint that has no calls of its own, and names those of its members that have. A
//! member is therefore polled only while it is busy. A group and its members move between reactors
//! together.

use super::{Description, Dispatcher, Endpoint, Next, Source, workers};
use crate::fabric::Link;
use crate::fabric::verbs::{self, Client, Needs, Poll};
use crate::log;
use crate::sys::sync::Mutex;
use crate::sys::{PerProcess, Process};
use rustix::event::epoll::EventFlags;
use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

struct Shared(Arc<verbs::Group>);

/// Keeps a group served. Each of its links has it, as their waker.
struct Membership {
    group: Arc<verbs::Group>,
    endpoint: Arc<Endpoint>,
    process: Process,
}

static GROUPS: PerProcess<Mutex<Vec<Weak<Membership>>>> = PerProcess::new();

fn memberships() -> Vec<Arc<Membership>> {
    let Some(groups) = GROUPS.get() else { return Vec::new() };
    let (mut groups, mut live) = (groups.lock(), Vec::new());
    groups.retain(|group| group.upgrade().map(|group| live.push(group)).is_some());
    live
}

pub(super) fn all() -> Vec<Arc<Endpoint>> {
    memberships().iter().map(|membership| membership.endpoint.clone()).collect()
}

/// A link, and the endpoint of its group if it has one.
pub struct Accepted {
    pub link: Box<dyn Link>,
    pub group: Option<Arc<Endpoint>>,
}

pub(super) fn accept(request: verbs::ConnectRequest, client: Client) -> io::Result<Accepted> {
    let mut group = None;
    let link = request.accept(client, |needs| {
        let chosen = choose(needs)?;
        group = Some(chosen.endpoint.clone());
        Ok((chosen.group.clone(), Waker::from(chosen)))
    })?;
    Ok(Accepted { link, group })
}

/// A new group while there are fewer than reactors, and then the one with the fewest links.
fn choose(needs: Needs) -> io::Result<Arc<Membership>> {
    let (mut all, wanted) = (memberships(), workers::reactors());
    all.retain(|it| needs.are_met_by(&it.group));
    let (mut open, full): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| it.group.has_room());
    open.sort_by_cached_key(|it| it.group.links());
    if open.len() >= wanted {
        return Ok(open.swap_remove(0));
    }
    let made = needs.new_group(wanted, full.last().map(|it| &*it.group)).and_then(start);
    made.or_else(|error| open.into_iter().next().ok_or(error))
}

fn start(group: verbs::Group) -> io::Result<Arc<Membership>> {
    let (group, description) = (Arc::new(group), Description { fd: -1, ..Description::default() });
    let endpoint = Endpoint::new(&description, Shared(group.clone()), &|_| Box::new(()));
    let membership = Arc::new(Membership { group, endpoint, process: Process::current() });
    for fd in membership.group.descriptors() {
        membership.endpoint.watch(fd, EventFlags::IN)?;
    }
    GROUPS.get_or(Mutex::default).lock().push(Arc::downgrade(&membership));
    membership.endpoint.notify();
    Ok(membership)
}

impl Wake for Membership {
    fn wake(self: Arc<Self>) {
        self.endpoint.notify();
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.group.descriptors().into_iter().for_each(|fd| self.endpoint.unwatch(fd));
            self.endpoint.retire();
        }
    }
}

impl Shared {
    #[inline(always)]
    fn follow_channel(&self, endpoint: &Arc<Endpoint>) {
        if self.0.take_moved() {
            let fd = self.0.descriptors()[1];
            if let Err(error) = endpoint.watch_anew(fd) {
                log::error!("cannot wait on descriptor {fd}: {error}");
            }
        }
    }
}

/// A member that is on another reactor than its group has news.
#[cold]
fn reunite(group: &Arc<Endpoint>, member: &Arc<Endpoint>) {
    match (group.worker(), member.worker()) {
        (None, Some(reactor)) => workers::place(member, reactor),
        (Some(reactor), _) if member.has_workers() => workers::place(member, reactor),
        _ => {}
    }
    member.notify();
}

impl Source for Shared {
    fn event(&self, endpoint: &Arc<Endpoint>, fd: RawFd, _: EventFlags) -> bool {
        self.0.acknowledge(fd);
        self.follow_channel(endpoint);
        true
    }

    fn next(&self, endpoint: &Arc<Endpoint>, dispatcher: Dispatcher) -> Next {
        self.next_within(endpoint, dispatcher, 1)
    }

    fn next_within(&self, endpoint: &Arc<Endpoint>, _: Dispatcher, mut polls: u32) -> Next {
        let (owner, more) = loop {
            if let Poll::Ready { owner, more } = self.0.poll() {
                break (owner, more);
            } else if polls <= 1 {
                self.follow_channel(endpoint);
                return Next::Idle;
            }
            polls -= 1;
            std::hint::spin_loop();
        };
        let member = owner.downcast::<Endpoint>().expect("only endpoints own links");
        if member.shares_reactor_with(endpoint) {
            return Next::Member { member, more };
        }
        reunite(endpoint, &member);
        Next::Progress
    }

    fn busy_member(&self, endpoint: &Arc<Endpoint>) -> Option<(Arc<Endpoint>, Arc<AtomicBool>)> {
        let (owner, other_news) = self.0.busy_member()?;
        let member = owner.downcast::<Endpoint>().expect("only endpoints own links");
        member.shares_reactor_with(endpoint).then_some((member, other_news))
    }

    fn arm(&self, endpoint: &Arc<Endpoint>) -> bool {
        self.follow_channel(endpoint);
        self.0.arm()
    }
}
