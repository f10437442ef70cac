//! Addresses for `SVCXPRT` structures, which stay readable for ever.
//!
//! The program may keep the `SVCXPRT` of a call that it has not answered, and call through it at
//! any time. Such an address is therefore *retired*: it holds a structure whose operations fail.
//! Where many are retired, pages are private views of a file of such structures, so a page of them
//! can be given back to the kernel and still reads the same.

use super::ops;
use crate::abi::SvcXprt;
use crate::sys::{self, Mapping, inherited_mutex};
use once_cell::race::OnceNonZeroUsize;
use rustix::fs::{MemfdFlags, memfd_create};
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering::AcqRel};

/// What is mapped at once,
const SLAB: usize = 256 << 10;
/// and how many views are made of one file.
const VIEWS: usize = 64;
/// Retired pages are used again, oldest first, once they span this much: some 6 million calls.
const RETIRED_SPAN: usize = 1 << 30;
/// Under `ulimit -v` they span at most this part of it.
const SHARE_OF_LIMIT: usize = 64;

/// At the end of each page.
#[repr(C)]
struct Trailer {
    retired: AtomicUsize,
    is_view: bool,
}

#[derive(Clone, Copy)]
pub struct Place(pub *mut SvcXprt);

// SAFETY: it is only an address, in memory that is never unmapped.
unsafe impl Send for Place {}

struct Arena {
    unused: Vec<Place>,
    retired: VecDeque<Place>,
    /// The bytes of retired pages that could not be given back.
    kept: usize,
}

inherited_mutex! {
    fn arena() -> Arena = Arena { unused: Vec::new(), retired: VecDeque::new(), kept: 0 };
}

fn retired_span() -> usize {
    RETIRED_SPAN.min(sys::limits::address_space() / SHARE_OF_LIMIT).max(SLAB)
}

pub fn per_page() -> usize {
    static COUNT: OnceNonZeroUsize = OnceNonZeroUsize::new();
    let count = || (sys::page_size() - size_of::<Trailer>()) / size_of::<SvcXprt>();
    COUNT.get_or_init(|| NonZeroUsize::new(count()).expect("a page holds many")).get()
}

fn trailer(page: *mut SvcXprt) -> *mut Trailer {
    page.wrapping_byte_add(sys::page_size() - size_of::<Trailer>()).cast()
}

fn pages(slab: &Mapping) -> impl Iterator<Item = Place> + use<> {
    let start = slab.start();
    (0..SLAB).step_by(sys::page_size()).rev().map(move |at| Place(start.wrapping_add(at).cast()))
}

fn places(page: Place) -> impl DoubleEndedIterator<Item = Place> {
    (0..per_page()).map(move |index| Place(page.0.wrapping_add(index)))
}

impl Arena {
    fn map_views(&mut self) -> io::Result<()> {
        if sys::limits::file_size() < SLAB as u64 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let (image, mut file) = (
            Mapping::private(SLAB)?,
            File::from(memfd_create("rdmarpc-handles", MemfdFlags::CLOEXEC)?),
        );
        // SAFETY: the places and trailers are inside the image, which only this thread has.
        file.write_all(unsafe {
            for page in pages(&image) {
                places(page).for_each(|place| place.0.write(ops::dead()));
                (*trailer(page.0)).is_view = true;
            }
            std::slice::from_raw_parts(image.start(), SLAB)
        })?;
        for _ in 0..VIEWS.min(retired_span() / SLAB) {
            self.unused
                .extend(pages(&ManuallyDrop::new(Mapping::copy_on_write(file.as_fd(), SLAB)?)));
        }
        Ok(())
    }

    fn take_page(&mut self) -> io::Result<Place> {
        if self.unused.is_empty() && self.retired.len() * sys::page_size() < retired_span() {
            // Plain memory serves too, but is not given back.
            if self.kept < SLAB || self.map_views().is_err() && self.retired.is_empty() {
                self.unused.extend(pages(&ManuallyDrop::new(Mapping::private(SLAB)?)));
            }
        }
        Ok(self.unused.pop().or_else(|| self.retired.pop_front()).expect("there is one of either"))
    }
}

/// Some addresses that no call has had. Without memory, panics.
pub fn take() -> impl DoubleEndedIterator<Item = Place> {
    places(arena().take_page().expect("out of memory"))
}

/// `place` must have come from [`take`], hold [`ops::dead`], and not be used again.
pub unsafe fn retire(place: Place) {
    let page = place.0.map_addr(|address| address & !(sys::page_size() - 1));
    let trailer = trailer(page);
    if (*trailer).retired.fetch_add(1, AcqRel) + 1 == per_page() {
        let given_back = (*trailer).is_view
            && libc::madvise(page.cast(), sys::page_size(), libc::MADV_DONTNEED) == 0;
        let mut arena = arena();
        if given_back {
            arena.retired.push_back(Place(page))
        } else {
            arena.kept += sys::page_size()
        }
    }
}
