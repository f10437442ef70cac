use super::*;
use crate::runtime::server::{Concurrency, Description, Listing, More, Source, mock};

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
