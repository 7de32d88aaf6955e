//! Makes the links of `/proc` lead to the guest's program, and not to our image or descriptors.

use alloc::ffi::CString;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use linux_raw_sys::general as k;
use pinball_engine::sys;
use pinball_link::Descriptors;

use crate::host::files;
use crate::host::limits::RaisedLimits;

/// The position of the descriptor that a recorded process keeps for its program.
const PROGRAM_MARK: u64 = 0x7069_6e62;

pub fn is_image(hidden: &Descriptors, status: &k::stat) -> bool {
    files::status(hidden.image)
        .is_ok_and(|image| files::identity(&image) == files::identity(status))
}

/// Marks the descriptor that a process keeps for its program, so that others can find it. We only
/// ever read that at an offset.
pub fn mark_program(fd: i32) {
    let _ = files::advance(fd, 0).and_then(|at| files::advance(fd, PROGRAM_MARK.wrapping_sub(at)));
}

/// A path to the program of the recorded process whose link `exe` a path names. `None` if the path
/// leads to no image. Where we may not look at that process's descriptors, the link stays as it is.
pub fn program_behind(hidden: &Descriptors, directory: i32, exe: &[u8]) -> Option<CString> {
    let folder = exe.strip_suffix(b"exe")?;
    files::status_at(directory, &files::c_string(exe), 0).ok().filter(|it| is_image(hidden, it))?;
    if folder.ends_with(b"self/") {
        return Some(files::link_to(hidden.program));
    }
    let _raised = RaisedLimits::new();
    let inside = |name: String| files::c_string(&[folder, name.as_bytes()].concat());
    let is_marked = |fd: &i32| {
        let (mut text, wanted) = ([0; 32], format!("pos:\t{PROGRAM_MARK}\n"));
        let opened = files::open(directory, &inside(format!("fdinfo/{fd}")), k::O_RDONLY);
        opened.and_then(|it| sys::read_at(it.0, &mut text, 0)).is_ok()
            && text.starts_with(wanted.as_bytes())
    };
    // Most processes have it at the same number, or next to it.
    let near = (hidden.program - 8..hidden.program + 8).filter(|&fd| fd >= 0);
    let found = [hidden.program].into_iter().chain(near).chain(0..2048).find(is_marked);
    match found {
        Some(fd) => Some(inside(format!("fd/{fd}"))),
        // A process that is not dumpable cannot even read its own list.
        None => (!folder.iter().any(u8::is_ascii_digit)).then(|| files::link_to(hidden.program)),
    }
}

/// What `getdents` returned, without the [`files::entries`] whose names are among `hidden`. `None` if
/// they are malformed.
pub fn without_descriptors(listed: &[u8], name_at: usize, hidden: &[i32]) -> Option<Vec<u8>> {
    let mut kept = Vec::with_capacity(listed.len());
    for entry in files::entries(listed, name_at) {
        let (entry, name) = entry?;
        let number = name.and_then(|name| name.to_str().ok()?.parse().ok());
        if number.is_none_or(|number| !hidden.contains(&number)) {
            kept.extend_from_slice(entry);
        }
    }
    Some(kept)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_descriptors_are_left_out_of_a_listing() {
        let entry = |name: &str| {
            let mut bytes = [&[0; 16][..], &[32, 0, 0], name.as_bytes()].concat();
            bytes.resize(32, 0);
            bytes
        };
        let listed = [".", "1016", "101", "1017"].map(entry).concat();
        let kept = without_descriptors(&listed, 19, &[1016, 1017, -1]);
        assert_eq!(kept, Some([".", "101"].map(entry).concat()));
        assert_eq!(without_descriptors(&listed[..50], 19, &[]), None);
    }
}
