//! Whether a range of the program's memory keeps its pages.
//!
//! A pin holds pages, not addresses. Truncating a file, or punching a hole in it, gives its mappings
//! new pages, private mappings too, and leaves a device with the old ones. Any process that can open
//! the file may do that. Nor does the kernel learn that a device has written to a file's pages.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::mem::MaybeUninit;
use std::ops::Range;

const MAPS: &str = "/proc/self/maps";
/// How the kernel's names begin for the files behind anonymous and System V memory.
const ANONYMOUS: [&str; 4] = ["/dev/zero", "/anon_hugepage", "/SYSV", "[anon"];

/// Fails if any of `range` maps a file, or if that cannot be ruled out.
pub fn check_pinnable(range: Range<usize>) -> io::Result<()> {
    let unknown = |error| io::Error::other(format!("it may map a file: {MAPS}: {error}"));
    for line in BufReader::new(File::open(MAPS).map_err(unknown)?).split(b'\n') {
        let line = line.map_err(unknown)?;
        let line = String::from_utf8_lossy(&line);
        let (area, file) =
            parse(&line).ok_or_else(|| unknown(io::ErrorKind::InvalidData.into()))?;
        if area.start >= range.end {
            break;
        }
        if let Some(file) = file.filter(|_| area.end > range.start)
            && !ANONYMOUS.iter().any(|name| file.starts_with(name))
            && !is_static(area.start.max(range.start))
        {
            let cause = format!("it maps the file {file}, whose pages may be replaced");
            return Err(io::Error::other(cause));
        }
    }
    Ok(())
}

/// A line's addresses, and the name of its file if it has one.
fn parse(line: &str) -> Option<(Range<usize>, Option<&str>)> {
    let mut fields = line.splitn(6, ' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let address = |digits| usize::from_str_radix(digits, 16).ok();
    let has_inode = fields.nth(3)? != "0";
    let name = fields.next().unwrap_or_default().trim_start();
    Some((address(start)?..address(end)?, has_inode.then_some(name)))
}

/// Whether it is in the program or one of its libraries, whose files cannot change under it.
fn is_static(address: usize) -> bool {
    let mut found = MaybeUninit::uninit();
    // SAFETY: the address is only compared, and `found` is valid to write.
    unsafe { libc::dladdr(std::ptr::without_provenance(address), found.as_mut_ptr()) != 0 }
}
