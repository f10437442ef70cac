use super::*;
use crate::runtime::server::{Concurrency, Description, Incoming, Listing, More, Source, mock};

/// It always has one call, and would tell of another.
struct Member;

impl Source for Member {
    fn next(&self, _: &Arc<Endpoint>, _: Dispatcher) -> Next {
        Next::Call(Incoming { more: More::No, ..mock::incoming(1, Concurrency::Alone) })
    }
}

struct Group(Arc<Endpoint>);

impl Source for Group {
    fn next(&self, _: &Arc<Endpoint>, _: Dispatcher) -> Next {
        Next::Member { member: self.0.clone(), more: true }
    }
}

struct Unlisted;

impl Service for Unlisted {
    fn list(&self, _: RawFd, _: Listing) {}
}

/// Counts its calls, and is over after the first, as in a handler's forked child.
struct OneCall(usize);

impl Role for OneCall {
    fn dispatcher(&self) -> Dispatcher {
        Dispatcher::Any
    }

    fn run(&mut self, _: &Arc<Endpoint>, _: &mut Incoming) {
        self.0 += 1;
    }

    fn hand_off(&mut self, _: &Arc<Endpoint>, _: usize) -> bool {
        false
    }

    fn is_over(&self) -> bool {
        self.0 > 0
    }
}

fn endpoint(source: impl Source) -> Arc<Endpoint> {
    let description = Description { fd: -1, ..Description::default() };
    Endpoint::new(&description, source, &|_| Box::new(Unlisted))
}

#[test]
fn a_group_is_not_asked_again_once_a_handler_has_ended_the_role() {
    let mut role = OneCall(0);
    serve(&mut role, &endpoint(Group(endpoint(Member))));
    assert_eq!(role.0, 1);
}

/// Its `busy` member always has a call. After a few of them, the `other` has one too.
struct BusyGroup {
    busy: Arc<Endpoint>,
    other: Arc<Endpoint>,
    news: Arc<AtomicBool>,
}

impl Source for BusyGroup {
    fn next(&self, _: &Arc<Endpoint>, _: Dispatcher) -> Next {
        let member = if self.news.load(SeqCst) { &self.other } else { &self.busy };
        Next::Member { member: member.clone(), more: false }
    }

    fn arm(&self, _: &Arc<Endpoint>) -> bool {
        false
    }

    fn busy_member(&self, _: &Arc<Endpoint>) -> Option<(Arc<Endpoint>, Arc<AtomicBool>)> {
        (!self.news.load(SeqCst)).then(|| (self.busy.clone(), self.news.clone()))
    }
}

/// Raises the news at its hundredth call, and is over at that of the other member.
struct UntilOther {
    calls: usize,
    other: Arc<Endpoint>,
    news: Arc<AtomicBool>,
    is_over: bool,
}

impl Role for UntilOther {
    fn dispatcher(&self) -> Dispatcher {
        Dispatcher::Any
    }

    fn run(&mut self, endpoint: &Arc<Endpoint>, call: &mut Incoming) {
        call.message = Default::default();
        self.calls += 1;
        self.news.store(self.calls >= 100, SeqCst);
        self.is_over = Arc::ptr_eq(endpoint, &self.other);
    }

    fn hand_off(&mut self, _: &Arc<Endpoint>, _: usize) -> bool {
        false
    }

    fn is_over(&self) -> bool {
        self.is_over
    }
}

#[test]
#[cfg_attr(miri, ignore = "it waits on descriptors")]
fn a_busy_member_is_left_as_soon_as_another_has_news() {
    let (reactor, news) = (Arc::new(Reactor::new().unwrap()), Arc::default());
    let (busy, other) = (endpoint(Member), endpoint(Member));
    let group = endpoint(BusyGroup { busy, other: other.clone(), news: Arc::clone(&news) });
    group.move_to(Some(reactor.clone()));
    let mut driver = Driver::new(&reactor, UntilOther { calls: 0, other, news, is_over: false });
    driver.run().unwrap();
    assert!((101..=102).contains(&driver.role.calls), "{}", driver.role.calls);
}
