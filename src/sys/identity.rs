//! Who and where this process is.

use super::check;
use libc::{c_char, c_int, gid_t, uid_t};
use std::io;
use std::mem::MaybeUninit;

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

/// The primary group of a user, and all of their groups, from the name service.
pub fn groups_of(uid: uid_t) -> Option<(gid_t, Vec<gid_t>)> {
    let mut entry = MaybeUninit::uninit();
    let mut found = std::ptr::null_mut();
    let mut text = vec![0; 1024];
    // SAFETY: the buffer is as long as stated.
    while unsafe {
        libc::getpwuid_r(uid, entry.as_mut_ptr(), text.as_mut_ptr(), text.len(), &mut found)
    } == libc::ERANGE
    {
        text.resize(2 * text.len(), 0);
    }
    // SAFETY: a result that is not null is `entry`, filled in.
    let user = unsafe { found.as_ref() }?;
    let mut groups = Vec::new();
    let mut count = 32;
    // The call raises `count` if there are more.
    while count as usize > groups.len() {
        groups.resize(count as usize, 0);
        // SAFETY: the name is in `text`, and the list is as long as stated.
        unsafe { libc::getgrouplist(user.pw_name, user.pw_gid, groups.as_mut_ptr(), &mut count) };
    }
    groups.truncate(count as usize);
    Some((user.pw_gid, groups))
}
