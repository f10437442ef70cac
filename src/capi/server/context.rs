//! The program's own state for a connection.

use super::slot::Slot;
use crate::sys::Process;
use crate::sys::sync::Mutex;
use libc::c_void;
use std::sync::Arc;

pub type Closed = Option<unsafe extern "C-unwind" fn(*mut c_void)>;

/// A connection's stream and its rsocket share one. The last to end tells the program.
#[derive(Default)]
struct Shared(Mutex<Option<Value>>);

struct Value {
    pointer: *mut c_void,
    closed: Closed,
    process: Process,
}

// SAFETY: the pointer is only given back to the program.
unsafe impl Send for Value {}

impl Drop for Shared {
    fn drop(&mut self) {
        // A handler's child that destroys its copy of the transport leaves the connection open.
        if let Some(Value { pointer, closed: Some(closed), process }) = self.0.get_mut().take()
            && (process.is_current() || !Slot::is_any_handled_here())
        {
            // SAFETY: the program has given the two together.
            unsafe { closed(pointer) };
        }
    }
}

#[derive(Default)]
enum State {
    #[default]
    Unused,
    Open(Arc<Shared>),
    Ended,
}

#[derive(Default)]
pub struct Context(Mutex<State>);

impl Context {
    fn shared(state: &mut State) -> Option<&Arc<Shared>> {
        if let State::Unused = state {
            *state = State::Open(Arc::default());
        }
        if let State::Open(shared) = state { Some(shared) } else { None }
    }

    /// For a second stream of the same connection.
    pub fn share(&self) -> Self {
        Self(Self::shared(&mut self.0.lock()).cloned().map_or(State::Ended, State::Open).into())
    }

    /// `None` if the connection has ended.
    pub fn set(&self, pointer: *mut c_void, closed: Closed) -> Option<()> {
        *Self::shared(&mut self.0.lock())?.0.lock() =
            Some(Value { pointer, closed, process: Process::current() });
        Some(())
    }

    pub fn get(&self) -> Option<*mut c_void> {
        let State::Open(shared) = &*self.0.lock() else { return None };
        Some(shared.0.lock().as_ref()?.pointer)
    }

    /// May call the program.
    pub fn end(&self) {
        let last = std::mem::replace(&mut *self.0.lock(), State::Ended);
        drop(last);
    }
}
