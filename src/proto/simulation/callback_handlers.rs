//! The client program's threads in `rdmarpc_clnt_serve`, which run the server's calls.

use super::content;
use super::coverage::Path;
use super::departure::Stage;
use super::scenario::{Answer, PROGRAM, Peer};
use super::world::World;
use crate::message::Message;
use crate::proto::client::HandleId;
use crate::wire::control::ControlCall;
use crate::wire::rpc::Xid;

#[derive(Clone, Copy, PartialEq)]
enum Step {
    AboutToCall,
    /// Until the call of this index returns.
    Calling(usize),
    Running,
    Returning,
}

#[derive(Default)]
pub struct CallbackHandlers {
    pub is_registered: bool,
    /// The session has said that a callback waits.
    pub is_woken: bool,
    threads: Vec<(usize, Step)>,
    deferred: Vec<usize>,
    /// The latest callback that each handle has started.
    latest: [Option<usize>; 2],
}

impl CallbackHandlers {
    pub fn is_about_to_call(&self) -> bool {
        self.threads.iter().any(|(_, step)| *step == Step::AboutToCall)
    }

    pub fn is_calling(&self) -> bool {
        self.threads.iter().any(|(_, step)| matches!(step, Step::AboutToCall | Step::Calling(_)))
    }

    /// The thread that was about to has begun the call of this index.
    pub fn note_call(&mut self, call: usize) {
        let caller = self.threads.iter_mut().find(|(_, step)| *step == Step::AboutToCall);
        caller.expect("there is one").1 = Step::Calling(call);
    }

    pub fn are_done(&self) -> bool {
        self.threads.is_empty() && self.deferred.is_empty()
    }
}

impl World {
    /// `rdmarpc_clnt_register`
    pub fn accept_callbacks(&mut self) {
        if !std::mem::replace(&mut self.callback_handlers.is_registered, true) {
            self.callers.has_requested_overlap = true;
            self.client_event(|session, link| session.accept_callbacks(link));
            for handle in 0..self.scenario.handles {
                let service = (PROGRAM + 1 + handle, 1);
                self.client.session.set_served(HandleId(handle.into()), service, true);
            }
        }
    }

    pub fn note_call_inside_callback(&mut self) {
        let awaits = |index: usize| {
            self.calls[index].plan.awaits_callbacks && !self.callbacks.are_over_for(index)
        };
        let is_awaited = self.client.link.is_some() && self.handlers.unreplied().any(awaits);
        self.reached.note(Path::CallInsideCallback);
        self.reached.note_if(is_awaited, Path::CallInsideAwaitedCallback);
    }

    /// The client has read a record that is a call.
    pub fn note_streamed_callback(&mut self, xid: Xid, bytes: &[u8]) {
        let control = ControlCall::read(bytes).map(|(_, control, _)| control);
        if control == Some(ControlCall::Fence) {
            return self.reached.note(Path::CallbackFence);
        }
        let index = self.callbacks.index_of(xid);
        let callback = &mut self.callbacks.all[index];
        let is_duplicate = matches!(control, Some(ControlCall::Duplicate { .. }));
        self.reached.note_if(is_duplicate && callback.has_run, Path::CallbackDuplicateLeftOut);
        callback.was_resent = matches!(control, Some(ControlCall::Resend { .. }));
        callback.came_by_stream = !callback.was_resent;
        self.reached.note_if(callback.was_resent && callback.has_run, Path::CallbackResendLeftOut);
    }

    pub fn start_callback(&mut self) -> bool {
        let handlers = &mut self.callback_handlers;
        if !handlers.is_woken || handlers.threads.len() >= self.scenario.serving_threads {
            return false;
        }
        let (count, session) = (self.scenario.handles, &mut self.client.session);
        let first = self.random.u32(..count);
        let take = |handle: u32| Some((handle, session.next_callback(HandleId(handle.into()))?));
        let Some((handle, message)) = (first..count).chain(0..first).find_map(take) else {
            handlers.is_woken = false;
            return true;
        };
        let index = self.callbacks.index_of(message.xid().unwrap());
        let callback = &mut self.callbacks.all[index];
        let intact = message.to_vec() == content::call(callback.header, callback.len);
        assert!(intact, "callback {index} is damaged");
        let is_own = callback.header.procedure.program == PROGRAM + 1 + handle;
        assert!(is_own, "callback {index} reaches another handle");
        self.reached.note_if(handle > 0, Path::CallbackOfSecondHandle);
        assert!(!std::mem::replace(&mut callback.has_run, true), "callback {index} runs twice");
        assert!(
            handlers.latest[handle as usize].replace(index) < Some(index),
            "callback {index} runs after a later one"
        );
        let is_current = callback.generation == self.reconnection.generation;
        assert!(is_current, "callback {index} is taken for one of a later connection");
        self.reached.note(match (callback.was_resent, callback.came_by_stream) {
            (true, _) => Path::CallbackResent,
            (_, false) => Path::CallbackOnLink,
            _ if self.client.link.is_some() => Path::CallbackBesideLink,
            _ => Path::CallbackOnStream,
        });
        self.reached.note_if(callback.generation > 0, Path::CallbackAfterReconnection);
        let calls = callback.makes_call && !matches!(self.callers.stage, Stage::Closing(_));
        handlers.threads.push((index, if calls { Step::AboutToCall } else { Step::Running }));
        true
    }

    pub fn advance_callback(&mut self) -> bool {
        let is_due = |world: &Self, place: usize| match world.callback_handlers.threads[place].1 {
            Step::AboutToCall => false,
            Step::Calling(call) => !world.callers.is_under_way(call),
            _ => true,
        };
        let count = self.callback_handlers.threads.len();
        let Some(place) = self.choose(count, is_due) else { return false };
        let (index, step) = self.callback_handlers.threads.swap_remove(place);
        if step == Step::Returning {
            self.answer_callback(index, false);
            return true;
        }
        match self.callbacks.all[index].answer {
            Answer::Never => {}
            Answer::Deferred => self.callback_handlers.deferred.push(index),
            _ => self.answer_callback(index, true),
        }
        self.callback_handlers.threads.push((index, Step::Returning));
        true
    }

    pub fn send_deferred_callback_reply(&mut self) -> bool {
        let count = self.callback_handlers.deferred.len();
        let Some(place) = self.choose(count, |_, _| true) else { return false };
        let index = self.callback_handlers.deferred.remove(place);
        self.reached.note(Path::CallbackDeferred);
        self.answer_callback(index, true);
        true
    }

    /// `svc_sendreply`, or unless it `replies`, the handler's return.
    fn answer_callback(&mut self, index: usize, replies: bool) {
        let callback = &self.callbacks.all[index];
        if callback.generation != self.reconnection.generation {
            return;
        }
        let xid = callback.header.xid;
        let reply =
            replies.then(|| Message::copy_of(&content::reply(xid, callback.reply_len)).unwrap());
        let came_by_link = !callback.came_by_stream && !callback.was_resent;
        let has_lost_link = replies && came_by_link && self.client.link.is_none();
        let sent = self.client_event(|session, link| session.answer_callback(link, xid, reply));
        let may_fail = self.scenario.peer == Peer::Standard;
        assert!(sent || may_fail, "the reply to callback {index} has no way");
        self.reached.note_if(sent && has_lost_link, Path::CallbackOutlivedLink);
    }
}
