//! Who and where this process is.

use super::check;
use libc::{c_char, c_int, gid_t};
use std::io;

fn name(get: unsafe extern "C" fn(*mut c_char, usize) -> c_int) -> io::Result<Vec<u8>> {
    let mut name = [0u8; 256];
    // SAFETY: the buffer is as long as stated.
    check(unsafe { get(name.as_mut_ptr().cast(), name.len() - 1) })?;
    Ok(name.into_iter().take_while(|&byte| byte != 0).collect())
}

pub fn host_name() -> io::Result<Vec<u8>> {
    name(libc::gethostname)
}

/// The NIS domain.
pub fn domain_name() -> io::Result<Vec<u8>> {
    name(libc::getdomainname)
}

/// The supplementary groups.
pub fn groups() -> io::Result<Vec<gid_t>> {
    loop {
        // SAFETY: a size of zero only asks for the count.
        let room = check(unsafe { libc::getgroups(0, std::ptr::null_mut()) })? + 1;
        let mut groups = vec![0; room as usize];
        // SAFETY: the buffer is as long as stated.
        match check(unsafe { libc::getgroups(room, groups.as_mut_ptr()) }) {
            // Another thread has added groups meanwhile.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
            count => return count.map(|count| groups[..count as usize].into()),
        }
    }
}
