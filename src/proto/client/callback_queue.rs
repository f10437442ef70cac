//! The server's calls that wait to be run, and which of a connection's handles is to run each.

use super::{FEW, HandleId};
use crate::message::Message;
use std::collections::{BTreeMap, VecDeque};

/// A program and its version.
pub type Service = (u32, u32);

/// Which handles may take a call.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Route {
    /// Those that serve it.
    Service(Service),
    /// Those that serve another version of its program, and can say which.
    Program(u32),
    /// Any, to refuse it.
    Unserved,
}

#[derive(Default)]
pub struct CallbackQueue {
    served: Vec<(HandleId, Service)>,
    /// Each call with its number in the order of arrival.
    waiting: BTreeMap<Route, VecDeque<(u64, Message)>>,
    arrived: u64,
    len: usize,
    bytes: usize,
}

impl CallbackQueue {
    /// With the same handles, and no calls.
    pub fn anew(&self) -> Self {
        Self { served: self.served.clone(), ..Self::default() }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn set_served(&mut self, handle: HandleId, service: Service, is_served: bool) {
        self.served.retain(|&known| known != (handle, service));
        self.served.extend(is_served.then_some((handle, service)));
        self.reroute();
    }

    pub fn forget(&mut self, handle: HandleId) {
        self.served.retain(|&(other, _)| other != handle);
        self.reroute();
    }

    fn reroute(&mut self) {
        let mut all: Vec<_> = std::mem::take(&mut self.waiting).into_values().flatten().collect();
        all.sort_unstable_by_key(|(number, _)| *number);
        for (number, call) in all {
            self.waiting.entry(self.route(&call)).or_default().push_back((number, call));
        }
    }

    fn route(&self, call: &Message) -> Route {
        let Some(service) = call.word(12).zip(call.word(16)) else { return Route::Unserved };
        if self.served.iter().any(|(_, served)| *served == service) {
            Route::Service(service)
        } else if self.served.iter().any(|(_, (program, _))| *program == service.0) {
            Route::Program(service.0)
        } else {
            Route::Unserved
        }
    }

    fn takes(&self, handle: HandleId, route: Route) -> bool {
        let mut own = self.served.iter().filter(|(other, _)| *other == handle);
        match route {
            Route::Service(service) => own.any(|(_, served)| *served == service),
            Route::Program(program) => own.any(|(_, (served, _))| *served == program),
            Route::Unserved => true,
        }
    }

    pub fn push(&mut self, call: Message) {
        let call = if self.len < FEW { call } else { call.compacted() };
        (self.arrived, self.len, self.bytes) =
            (self.arrived + 1, self.len + 1, self.bytes + call.len());
        self.waiting.entry(self.route(&call)).or_default().push_back((self.arrived, call));
    }

    /// The route of the oldest call that `handle` may take.
    fn next_route(&self, handle: HandleId) -> Option<Route> {
        let firsts =
            self.waiting.iter().filter_map(|(&route, calls)| Some((calls.front()?.0, route)));
        firsts.filter(|&(_, route)| self.takes(handle, route)).min().map(|(_, route)| route)
    }

    pub fn has_call_for(&self, handle: HandleId) -> bool {
        self.next_route(handle).is_some()
    }

    pub fn pop(&mut self, handle: HandleId) -> Option<Message> {
        let (_, call) = self.waiting.get_mut(&self.next_route(handle)?)?.pop_front()?;
        (self.len, self.bytes) = (self.len - 1, self.bytes - call.len());
        Some(call)
    }
}
