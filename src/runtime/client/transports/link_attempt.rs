//! Asking the server for a link, and connecting to the one that it offers.

use super::{Replaced, Transports};
use crate::config::Transport;
use crate::direct::Protection;
use crate::proto::Record;
use crate::runtime::KEEPALIVE_INTERVAL;
use crate::runtime::client::connection::{LINK_ATTEMPTS, inode_of};
use crate::runtime::client::upgrade::{self, Connecting};
use crate::wire::control;
use crate::wire::upgrade::Offer;
use std::io;
use std::sync::atomic::Ordering::Relaxed;

impl Transports {
    pub(super) fn ask(&mut self, fabric: Transport) {
        let Some(stream) = &mut self.stream else { return };
        self.next_keepalive = self.session.calls.now + KEEPALIVE_INTERVAL;
        stream.inode = inode_of(stream.outbox.fd());
        let nonce = stream.next_nonce();
        let request =
            upgrade::request(stream.outbox.fd(), fabric, &mut self.session.upgrade, nonce);
        self.send(Record::control(request.write(control::UPGRADE_XID)));
    }

    pub(super) fn connect(&mut self, offer: &Offer) {
        let Some(stream) = &mut self.stream else { return };
        let (fd, ends) = (stream.outbox.fd(), self.session.upgrade.ends);
        stream.protection = upgrade::is_checked(offer).then(|| Protection::of(fd));
        match stream
            .derive_secrets(offer)
            .and_then(|()| Connecting::start(fd, ends, offer, self.last_path))
        {
            Ok(connecting) => {
                LINK_ATTEMPTS.fetch_add(1, Relaxed);
                self.connector = Some(connecting.into());
            }
            Err(error) => self.session.connect_failed(error.to_string(), false),
        }
    }

    /// An attempt advances only during calls, so an idle handle would keep its descriptors.
    pub fn give_link_back(&mut self, why: String) {
        match self.connector.take() {
            Some(connector) => {
                self.closed.push(connector);
                self.session.connect_failed(why, true);
            }
            None => self.session.fail_over(&mut self.link, &why),
        }
        self.perform();
    }

    pub(super) fn advance_connector(&mut self) {
        let Some(connector) = self.connector.as_deref_mut() else { return };
        let mut one_way_path = None;
        let made = match connector {
            Connecting::Shm(connector) => connector.advance().map(|it| it.map(|link| (link, None))),
            Connecting::Verbs(connector) => {
                self.closed.push(Box::new(Replaced));
                let made = connector.advance();
                one_way_path = connector.one_way_path();
                made.and_then(|made| {
                    let (Some(made), Some(stream)) = (made, &mut self.stream) else {
                        return Ok(None);
                    };
                    self.last_path = Some(made.path);
                    Ok(Some((stream.seal(made.link)?, Some(made.private_data))))
                })
            }
        };
        let session = &mut self.session;
        match made {
            _ if session.has_failed() => {}
            Ok(Some((made, said))) => session.connected(&mut self.link, made, said),
            Ok(None) if one_way_path.is_some() => {
                match std::mem::replace(&mut self.last_path, one_way_path) {
                    None => session.upgrade.ask_again(&mut session.actions),
                    _ => session.connect_failed("the server's answers do not arrive".into(), true),
                }
            }
            Ok(None) if session.upgrade.deadline() > Some(session.calls.now) => return,
            Ok(None) => session.connect_failed("the connection attempt timed out".into(), true),
            Err(error) => {
                let may_pass = error.kind() != io::ErrorKind::PermissionDenied;
                session.connect_failed(error.to_string(), may_pass)
            }
        }
        self.closed.extend(self.connector.take().map(|connector| connector as _));
        self.perform();
    }
}
