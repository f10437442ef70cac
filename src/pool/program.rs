//! Ranges of the program's own memory that it has registered, to be sent and received in place.
//!
//! Each is pinned whole, when it is first sent through a device. One that maps a file is copied.

use super::backing::check_pinnable;
use super::pins::{Keys, Pin, Registrar};
use super::regions::REGIONS;
use super::{Span, with_room};
use crate::sys::{Mapping, Time, View, lockable_memory};
use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// An attempt to pin ends unused registrations first, so one that failed is not made for each call.
const RETRY: Duration = Duration::from_secs(10);

pub struct Range {
    span: Span,
    pub(super) pins: Vec<Pin>,
    /// Why it was last copied, and when that was found.
    failure: Option<(String, Time)>,
}

/// By start address.
pub type Ranges = BTreeMap<usize, Range>;

/// Until then, the program's memory needs no look-up.
static ANY_REGISTERED: AtomicBool = AtomicBool::new(false);

fn error(errno: libc::c_int) -> io::Error {
    io::Error::from_raw_os_error(errno)
}

fn holding(ranges: &Ranges, address: usize) -> Option<&Range> {
    let (start, range) = ranges.range(..=address).next_back()?;
    (address - start < range.span.len()).then_some(range)
}

/// The program must keep the range mapped until it has [deregistered](deregister) it.
pub unsafe fn register(start: *mut u8, len: usize) -> io::Result<()> {
    let address = start.addr();
    let end = address.checked_add(len).filter(|_| address > 0 && len > 0);
    let end = end.ok_or_else(|| error(libc::EINVAL))?;
    let span = Span::of_program(Mapping::of_program(start, len)?.into());
    REGIONS.write(|regions| {
        let own = regions.programs.range(..end).next_back().map(|(at, it)| at + it.span.len());
        let pooled = regions.pooled.range(..end).next_back().map(|(at, it)| at + it.len());
        if own.max(pooled).is_some_and(|other_end| other_end > address) {
            return Err(error(libc::EEXIST));
        }
        regions.programs.insert(address, Range { span, pins: Vec::new(), failure: None });
        ANY_REGISTERED.store(true, Relaxed);
        Ok(())
    })
}

pub fn deregister(start: *mut u8) -> io::Result<()> {
    // The registrations end once calls can read the table again.
    let removed = REGIONS.write(|regions| match regions.programs.get(&start.addr()) {
        None => Err(error(libc::EINVAL)),
        Some(range) if !range.span.is_sole() => Err(error(libc::EBUSY)),
        Some(_) => Ok(regions.programs.remove(&start.addr())),
    });
    removed.map(drop)
}

/// Why data at `address` is copied; `None` if nothing has shown that it must be.
pub fn reason(address: usize) -> Option<String> {
    REGIONS.read(|regions| match holding(&regions.programs, address) {
        Some(range) => range.failure.as_ref().map(|(why, _)| why.clone()),
        None => Some("it has not been registered".into()),
    })
}

/// The span of `bytes`, if they all lie in one range.
#[inline]
pub(super) fn borrow(bytes: View) -> Option<Span> {
    let address = Some(bytes.start().addr()).filter(|_| ANY_REGISTERED.load(Relaxed))?;
    REGIONS.read(|regions| {
        let span = &holding(&regions.programs, address)?.span;
        let offset = address - span.start().addr();
        (bytes.len() <= span.len() - offset).then(|| span.slice(offset..offset + bytes.len()))
    })
}

fn change<T>(span: &Span, change: impl FnOnce(&mut Range) -> T) -> T {
    let start = span.mapping().start().addr();
    REGIONS.write(|regions| change(regions.programs.get_mut(&start).expect("it is in use")))
}

/// Notes why `span` is about to be copied.
pub fn note_copied(span: &Span, why: &str) {
    if reason(span.start().addr()).is_none() {
        change(span, |range| range.failure = Some((why.into(), Time::ZERO)));
    }
}

pub(super) fn keys(span: &Span, registrar: &dyn Registrar) -> io::Result<Keys> {
    let (mapping, domain) = (span.mapping(), registrar.id());
    let keys_of = |range: &Range| Some(range.pins.iter().find(|pin| pin.domain == domain)?.keys);
    let known = REGIONS.read(|regions| {
        let range = &regions.programs[&mapping.start().addr()];
        let failure = range.failure.as_ref().filter(|(_, when)| Time::now() < *when + RETRY);
        keys_of(range)
            .map(Ok)
            .or_else(|| failure.map(|(why, _)| Err(io::Error::other(why.clone()))))
    });
    known.unwrap_or_else(|| {
        let start = mapping.start().addr();
        let mut pinned = check_pinnable(start..start + mapping.len())
            .and_then(|()| check_share(mapping.len()))
            .and_then(|()| with_room(|| Pin::new(registrar, mapping)))
            .map(Some);
        // A pin that another thread has made needless is dropped outside the table.
        change(span, |range| {
            range.failure = pinned.as_ref().err().map(|error| (error.to_string(), Time::now()));
            if let (None, Ok(pin)) = (keys_of(range), &mut pinned) {
                range.pins.extend(pin.take());
            }
            keys_of(range).ok_or_else(|| io::Error::other("the range cannot be pinned"))
        })
    })
}

/// These pins are never ended to make room, so they leave half the limit to links and transfers.
fn check_share(len: usize) -> io::Result<()> {
    let pinned = |range: &Range| {
        range.pins.iter().filter(|pin| !pin.is_inherited()).count() * range.span.len()
    };
    let (limit, before) =
        (lockable_memory(), REGIONS.read(|all| all.programs.values().map(pinned).sum::<usize>()));
    if before + len <= limit / 2 {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "registered ranges would take over half the locked-memory limit of {} KiB: raise it with \
         ulimit -l or LimitMEMLOCK",
        limit >> 10
    )))
}
