//! A peer's wish to connect.

use super::cm::{ConnectionParameters, Id};
use super::domain::Domain;
use super::group::Group;
use super::link::{Client, VerbsLink};
use crate::fabric::Link;
use crate::wire::private_data::write_refusal;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;

/// Dropping it refuses.
pub struct ConnectRequest {
    /// Taken by `accept`.
    open: Option<(Id, io::Result<Arc<Domain>>)>,
    parameters: ConnectionParameters,
}

/// What a request needs of a group.
pub struct Needs<'a>(&'a Arc<Domain>);

impl Needs<'_> {
    pub fn are_met_by(&self, group: &Group) -> bool {
        group.is_on(self.0)
    }

    /// One of `count` groups that share the work, or a larger one beside one that is `full`.
    pub fn new_group(&self, count: usize, full: Option<&Group>) -> io::Result<Group> {
        Group::new(self.0.clone(), count, full)
    }
}

impl ConnectRequest {
    pub(super) fn new(
        id: Id,
        domain: io::Result<Arc<Domain>>,
        parameters: ConnectionParameters,
    ) -> Self {
        Self { open: Some((id, domain)), parameters }
    }

    fn id(&self) -> &Id {
        &self.open.as_ref().expect("accepting consumes the request").0
    }

    /// It may be followed by zeros that the peer did not send.
    pub fn private_data(&self) -> &[u8] {
        &self.parameters.private_data
    }

    pub fn peer(&self) -> SocketAddr {
        self.id().peer()
    }

    pub fn local(&self) -> SocketAddr {
        self.id().local()
    }

    /// Makes a link in the group that `choose` gives, with a waker that has that group polled.
    pub fn accept(
        mut self,
        client: Client,
        choose: impl FnOnce(Needs) -> io::Result<(Arc<Group>, Waker)>,
    ) -> io::Result<Box<dyn Link>> {
        let (id, domain) = self.open.take().expect("as above");
        let refuse = |id: &Id, error: &io::Error| id.reject(&write_refusal(&error.to_string()));
        let chosen = domain.and_then(|domain| Ok((choose(Needs(&domain))?, domain)));
        let (group, domain) = chosen.inspect_err(|error| refuse(&id, error))?;
        Ok(VerbsLink::accept((id, &self.parameters), domain, group, client, refuse)?)
    }
}

impl Drop for ConnectRequest {
    fn drop(&mut self) {
        if let Some((id, _)) = self.open.as_ref().filter(|(id, _)| !id.is_inherited()) {
            id.reject(&write_refusal(""));
        }
    }
}
