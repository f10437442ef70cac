//! Which calls a server runs in the clear, where TLS is required.
//!
//! Every transport reaches every service of the process. So a service that is registered on a transport
//! which the program has made require TLS keeps that requirement on all the others.

use super::{Endpoint, tls_session};
use crate::proto::client::RPCBIND;
use crate::rpcbind::Service;
use crate::sys::inherited_mutex;
use crate::tls::Policy;
use crate::wire::rpc::Procedure;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// What has been registered on a transport, and what the program has required of that.
#[derive(Default)]
pub(super) struct Registered {
    services: Vec<Service>,
    required: Option<Arc<Policy>>,
}

inherited_mutex! {
    fn protected() -> Vec<(Service, Arc<Policy>)> = Vec::new();
}

static IS_ANY_PROTECTED: AtomicBool = AtomicBool::new(false);

/// Calls to rpcbind come before any other, and its clients have no TLS.
pub fn is_exempt(procedure: Procedure) -> bool {
    procedure.program == RPCBIND
}

pub fn note_service(endpoint: &Endpoint, service: Service) {
    change(endpoint, |it| it.services.extend((!it.services.contains(&service)).then_some(service)));
}

pub fn note_policy(endpoint: &Endpoint, policy: Option<Arc<Policy>>) {
    change(endpoint, |it| it.required = policy.filter(|policy| policy.is_required()));
}

fn change(endpoint: &Endpoint, edit: impl FnOnce(&mut Registered)) {
    let mut registered = endpoint.services.lock();
    let registered = registered.get_or_insert_default();
    edit(registered);
    let Some(policy) = &registered.required else { return };
    let mut protected = protected();
    for &service in registered.services.iter().filter(|it| it.program != RPCBIND) {
        if !protected.iter().any(|(its, known)| *its == service && known.admits(policy)) {
            protected.push((service, policy.clone()));
            IS_ANY_PROTECTED.store(true, Relaxed);
        }
    }
}

#[inline(always)]
pub fn is_any_protected() -> bool {
    IS_ANY_PROTECTED.load(Relaxed)
}

/// Whether a call that has come over the network, to `endpoint`, may reach `service`.
pub fn admits(endpoint: &Endpoint, service: Service) -> bool {
    let protected = protected();
    let mut required = protected.iter().filter(|(its, _)| *its == service).peekable();
    required.peek().is_none()
        || tls_session(endpoint)
            .is_some_and(|it| required.any(|(_, known)| known.admits(&it.policy)))
}
