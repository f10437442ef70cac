//! A process for each step, so that a hang or a crash costs only that step.
//!
//! The parent starts no thread and calls neither the library nor the device. Each worker thus
//! begins with its own settings, counters of zero, and the whole locked-memory limit.

use super::channel::Channel;
use crate::Outcome;
use serde_json::Value;
use std::io;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

/// A process that is stuck in a driver cannot be reaped, and is left behind after this.
const EXIT_PATIENCE: Duration = Duration::from_millis(500);

pub struct Worker {
    pid: libc::pid_t,
    channel: Channel,
    deadline: Instant,
}

impl Worker {
    /// The result of `job` is the worker's last message.
    pub fn start(
        limit: Duration,
        job: impl FnOnce(&mut Channel) -> Outcome<Value>,
    ) -> Outcome<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        // SAFETY: the command has one thread, and the library provides for its own across a fork.
        let pid = unsafe { libc::fork() };
        if pid < 0 {
            return Err(format!("cannot fork: {}", io::Error::last_os_error()).into());
        } else if pid > 0 {
            return Ok(Self { pid, channel: Channel::new(ours), deadline: Instant::now() + limit });
        }
        // SAFETY: neither call takes a pointer. They end a worker whose parent no longer can.
        unsafe {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            libc::alarm(limit.as_secs() as u32 + 2);
        }
        let mut channel = Channel::new(theirs);
        let outcome = catch_unwind(AssertUnwindSafe(|| job(&mut channel)));
        let sent = channel.send_outcome(outcome.unwrap_or_else(|_| Err("it panicked".into())));
        // SAFETY: it ends the process, without running what belongs to the parent.
        unsafe { libc::_exit(sent.is_err().into()) }
    }

    pub fn run(limit: Duration, job: impl FnOnce() -> Outcome<Value>) -> Outcome<Value> {
        Self::start(limit, |_| job())?.answer()
    }

    pub fn answer(&mut self) -> Outcome<Value> {
        self.channel.receive(self.deadline)
    }

    /// The error that it has ended with, if it has.
    pub fn complaint(&mut self) -> Option<String> {
        let message = self.channel.next(Instant::now() + Duration::from_millis(5)).ok()?;
        message["error"].as_str().map(String::from)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let deadline = Instant::now() + EXIT_PATIENCE;
        // SAFETY: the process is our child and has not been reaped, and the status may be null.
        unsafe {
            libc::kill(self.pid, libc::SIGKILL);
            while libc::waitpid(self.pid, std::ptr::null_mut(), libc::WNOHANG) == 0
                && Instant::now() < deadline
            {
                std::thread::sleep(Duration::from_millis(2));
            }
        }
    }
}
