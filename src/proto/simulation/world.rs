//! A client, a server and what lies between them. Each step is one tick of a virtual clock, on
//! which a seeded choice among the actors acts. When none can, the clock goes to the next timer.

use super::callback_handlers::CallbackHandlers;
use super::callbacks::Callbacks;
use super::callers::{CallState, Callers};
use super::client::Client;
use super::connect::Attempt;
use super::coverage::Reached;
use super::drain::Drain;
use super::handlers::Handlers;
use super::notifications::Notifications;
use super::reconnection::Reconnection;
use super::scenario::{CallingBack, LARGEST_REPLY, Peer, Scenario, pick};
use super::server::Server;
use super::silence::Silence;
use super::stream::Stream;
use super::wire::{self, CLIENT, Pinned, SERVER, Wire};
use crate::proto::Ends;
use crate::proto::client::ClientSession;
use crate::proto::server::ServerSession;
use crate::sys::Time;
use fastrand::Rng;
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::Duration;

const TICK: Duration = Duration::from_micros(1);

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The latest link's path drops every packet from now on.
    Cut,
    /// One end's queue pair fails.
    Break(usize),
    /// So much time passes that every wait under way is over.
    Timeout,
    /// Other connections take the rest of one end's memory.
    Famine(usize),
    /// The server starts its workers, or stops them.
    ToggleWorkers,
    /// The server's process ends, and another takes its place, if the client reconnects.
    Restart,
    /// The same, but the client is told nothing.
    Vanish,
    /// Other connections have their turns first.
    Pause,
    /// The server finishes what it has, and another takes its place, if the client reconnects.
    Drain,
}

pub struct World {
    pub random: Rng,
    pub scenario: Scenario,
    pub now: Time,
    pub client: Client,
    pub callers: Callers,
    pub server: Server,
    pub handlers: Handlers,
    pub callbacks: Callbacks,
    pub callback_handlers: CallbackHandlers,
    pub reconnection: Reconnection,
    pub notifications: Notifications,
    pub silence: Silence,
    pub drain: Drain,
    /// The calls that have been begun, in that order.
    pub calls: Vec<CallState>,
    /// By the side that writes.
    pub streams: [Stream; 2],
    pub attempt: Option<Attempt>,
    /// Those of every link so far.
    pub wires: Vec<Arc<Mutex<Wire>>>,
    pub memory: [Pinned; 2],
    /// Something has happened that may end a link.
    pub disturbed: bool,
    pub reached: Reached,
    /// How often each actor gets a turn. A rare one stands for a long delay.
    pace: [u32; ACTORS.len()],
}

/// Each returns false if it has nothing to do.
const ACTORS: [fn(&mut World) -> bool; 25] = [
    World::begin_call,
    World::advance_caller,
    World::poll_client_link,
    World::read_client_stream,
    World::flush_client_stream,
    World::advance_attempt,
    World::poll_server_link,
    World::read_server_stream,
    World::flush_server_stream,
    World::start_handler,
    World::advance_handler,
    World::send_deferred_reply,
    |world| world.streams[CLIENT].carry(),
    |world| world.streams[SERVER].carry(),
    |world| world.wires.iter().any(|wire| wire.lock().execute(CLIENT)),
    |world| world.wires.iter().any(|wire| wire.lock().execute(SERVER)),
    |world| world.wires.iter().any(|wire| wire.lock().acknowledge(CLIENT)),
    |world| world.wires.iter().any(|wire| wire.lock().acknowledge(SERVER)),
    World::advance_reconnection,
    World::advance_notification,
    World::make_callback,
    World::finish_callbacks,
    World::start_callback,
    World::advance_callback,
    World::send_deferred_callback_reply,
];
/// So many of the last are for callbacks. Other schedules are quicker without them.
const CALLBACK_ACTORS: usize = 5;

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let scenario = Scenario::new(&mut random);
        let (terms, standard) = (scenario.terms, scenario.peer == Peer::Standard);
        let memory = [CLIENT, SERVER].map(|side| {
            let tight = random.u8(..3) == 0 && !standard;
            Pinned::new(side, terms.largest_chunk, if tight { 48 << 10 } else { 1 << 30 })
        });
        let (client, server, wires) = if standard {
            let (wire, [mut near, mut far]) = wire::connect(&memory, scenario.most_receives);
            let client = ClientSession::standard(&mut *near, terms, Ends::default(), LARGEST_REPLY);
            let server = ServerSession::standard(&mut *far, terms);
            let client = Client::new(client, Some((near, wire.clone())));
            (client, Server::new(server, Some((far, wire.clone())), &scenario), vec![wire])
        } else {
            let client = Client::new(ClientSession::new(scenario.named, terms), None);
            let server = Server::new(ServerSession::new(terms.max_message), None, &scenario);
            (client, server, Vec::new())
        };
        let mut world = Self {
            now: Time::ZERO,
            client,
            callers: Callers::new(&scenario),
            server,
            handlers: Handlers::default(),
            callbacks: Callbacks::default(),
            callback_handlers: CallbackHandlers::default(),
            reconnection: Reconnection::default(),
            notifications: Notifications::default(),
            silence: Silence::default(),
            drain: Drain::default(),
            calls: Vec::new(),
            streams: [(); 2].map(|()| Stream::new(pick(&mut random, &[1, 16 << 10, 256 << 10]))),
            attempt: None,
            wires,
            memory,
            disturbed: false,
            reached: Reached::default(),
            pace: ACTORS.map(|_| 1 << random.u32(..7)),
            scenario,
            random,
        };
        if world.scenario.requests_overlap || standard {
            world.request_overlap();
        }
        if world.scenario.reconnects {
            world.client.session.set_reconnecting(&mut world.client.link, true);
            world.client.session.set_notifying(world.scenario.notifies);
            world.callers.has_requested_overlap |= world.scenario.notifies;
            if !world.scenario.heeds_silence {
                world.client.session.set_silence_limit(Duration::ZERO);
            }
        }
        if world.scenario.callbacks == CallingBack::Never {
            world.pace[ACTORS.len() - CALLBACK_ACTORS..].fill(0);
        } else if standard || world.random.bool() {
            // Otherwise it does so just in time, with calls in flight.
            world.accept_callbacks();
        }
        world
    }

    /// False when nobody has anything left to do, or to wait for.
    pub fn step(&mut self) -> bool {
        self.now = self.now + TICK;
        // By the clock, which leaves the seeded choices as they are without it.
        if (self.now - Time::ZERO).as_micros().is_multiple_of(16) && self.advance_drain() {
            return true;
        }
        let mut pace = self.pace;
        while let total @ 1.. = pace.iter().sum() {
            let mut left = self.random.u32(..total);
            let mut passed = |share: &u32| left.checked_sub(*share).map(|rest| left = rest);
            let actor = pace.iter().position(|share| passed(share).is_none()).unwrap();
            if ACTORS[actor](self) {
                return true;
            }
            pace[actor] = 0;
        }
        if self.advance_drain() {
            return true;
        }
        self.check_nobody_is_stuck();
        let timers = [
            self.callers_timer(),
            self.attempt_timer(),
            self.handlers.timer(),
            self.callbacks.timer(),
            self.reconnection_timer(),
        ];
        let next = timers.into_iter().flatten().min();
        self.now = next.unwrap_or(self.now).max(self.now);
        next.is_some() || self.probe_connection()
    }

    pub fn inject(&mut self, fault: Fault) {
        self.disturbed |=
            matches!(fault, Fault::Cut | Fault::Break(_) | Fault::Timeout | Fault::Famine(_));
        match (fault, self.wires.last()) {
            (Fault::Cut, Some(wire)) => wire.lock().cut = true,
            (Fault::Break(side), Some(wire)) => wire.lock().ends[side].die(),
            (Fault::Cut | Fault::Break(_), None) => {}
            (Fault::Famine(side), _) => self.memory[side].blocks.0.lock().budget = 0,
            (Fault::Timeout, _) => self.now = self.now + Duration::from_secs(1000),
            (Fault::ToggleWorkers, _) if self.scenario.peer == Peer::Stock => {}
            (Fault::ToggleWorkers, _) if self.scenario.callbacks == CallingBack::InOneWorker => {}
            (Fault::ToggleWorkers, _) => self.server.toggle_workers(),
            (Fault::Restart, _) if self.scenario.reconnects => self.restart_server(),
            (Fault::Vanish, _) if self.scenario.heeds_silence => self.make_server_vanish(),
            (Fault::Pause, _) => self.pause_server(),
            (Fault::Drain, _) if self.scenario.reconnects && self.scenario.terms.extended => {
                self.begin_drain()
            }
            (Fault::Restart | Fault::Vanish | Fault::Drain, _) => {}
        }
    }

    /// One of the `count` things of which `is_ready` holds.
    pub fn choose(
        &mut self,
        count: usize,
        is_ready: impl Fn(&Self, usize) -> bool,
    ) -> Option<usize> {
        let first = self.random.usize(..count.max(1));
        (first..count).chain(0..first).find(|&index| is_ready(self, index))
    }
}
