//! The calls that name a file, where that may be an entry of `/proc` or a program that runs.

use linux_raw_sys::general as k;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_link::{FileSlot, Message};

use crate::host::files::{self, CWD};
use crate::host::outcome::Outcome;
use crate::host::procfs::entry_of;
use crate::process::{busy, procfs};
use crate::state::Task;
use crate::state::descriptors::ProcEntry;
use crate::syscalls::perform::{perform, perform_with};
use crate::syscalls::reply::Reply;
use crate::syscalls::row::Call;

fn last_part(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

/// Makes a call that opens its path for writing, or truncates it. `flags` are those of `fstatat`.
fn change_file(task: &mut Task, call: &Call, directory: i32, flags: u32) -> Reply {
    let path = files::c_string(&call.path);
    // SAFETY: the call does not use the heap.
    let status = unsafe { task.with_turn_lent(|| files::status_at(directory, &path, flags)) };
    let Ok(status) = status else { return perform(task, call) };
    if busy::is_running(&status) && files::check_access(directory, &path, k::W_OK).is_ok() {
        return Err(Errno::ETXTBSY.into());
    }
    let reply = perform(task, call);
    task.space.guest.log.control.note_write(FileSlot::of(files::identity(&status)));
    reply
}

/// `open`, `creat`, `openat` and `openat2`.
pub fn open(task: &mut Task, call: &Call) -> Reply {
    let (directory, flags) = match call.row.number {
        Sysno::open => (CWD, call.arguments[1] as u32),
        Sysno::creat => (CWD, k::O_WRONLY),
        Sysno::openat => (call.fd(0), call.arguments[2] as u32),
        _ => (call.fd(0), task.guest().get(call.address(2)).unwrap_or(0)),
    };
    let is_new = flags & (k::O_CREAT | k::O_EXCL) == k::O_CREAT | k::O_EXCL;
    let name = last_part(&call.path);
    let outcome = if flags & (k::O_ACCMODE | k::O_TRUNC) != 0
        && flags & (k::O_PATH | k::O_DIRECTORY) == 0
        && !is_new
    {
        let lookup = if flags & k::O_NOFOLLOW == 0 { 0 } else { k::AT_SYMLINK_NOFOLLOW };
        change_file(task, call, directory, lookup)?
    } else if name == b"exe" && flags & k::O_NOFOLLOW == 0 {
        perform_on_program(task, call, directory)?
    } else {
        perform(task, call)?
    };
    // A read looks only at what is known of its descriptor.
    if let Some(fd) = outcome.value().filter(|_| ProcEntry::named(name).is_some()) {
        task.thread.descriptors().target(fd as i32);
    }
    Ok(outcome)
}

/// Makes a call whose path ends in `exe`. If that leads to our image, it gets the program instead.
fn perform_on_program(task: &mut Task, call: &Call, directory: i32) -> Reply {
    let (hidden, mut arguments) = (task.thread.descriptors().hidden, call.arguments);
    let program = procfs::program_behind(&hidden, directory, &call.path);
    if let Some((at, program)) = call.row.path.zip(program.as_deref()) {
        arguments[usize::from(at)] = sys::input(program);
    }
    perform_with(task, call.row, arguments)
}

pub fn truncate(task: &mut Task, call: &Call) -> Reply {
    change_file(task, call, CWD, 0)
}

pub fn readlink(task: &mut Task, call: &Call) -> Reply {
    let directory = if call.row.number == Sysno::readlink { CWD } else { call.fd(0) };
    // Any other link with that name may lead to one of these, and must still show its own target.
    let is_image =
        || files::read_link(directory, &files::c_string(&call.path)).starts_with(b"/memfd:");
    if last_part(&call.path) == b"exe" && is_image() {
        perform_on_program(task, call, directory)
    } else {
        perform(task, call)
    }
}

/// `stat`, `newfstatat` and `statx`, which may follow the link to the program.
pub fn stat(task: &mut Task, call: &Call) -> Reply {
    let (directory, flags) = match call.row.number {
        Sysno::stat => (CWD, 0),
        Sysno::statx => (call.fd(0), call.arguments[2] as u32),
        _ => (call.fd(0), call.arguments[3] as u32),
    };
    let follows = flags & k::AT_SYMLINK_NOFOLLOW == 0 && last_part(&call.path) == b"exe";
    if follows { perform_on_program(task, call, directory) } else { perform(task, call) }
}

/// Leaves our descriptors out of `/proc/self/fd`.
pub fn getdents(task: &mut Task, call: &Call) -> Reply {
    let name_at = if call.row.number == Sysno::getdents64 { 19 } else { 18 };
    let hidden = task.thread.descriptors().all_hidden();
    loop {
        let outcome = perform(task, call)?;
        let Some(length @ 1..) = outcome.value() else { return Ok(outcome) };
        let mut listed = alloc::vec![0; length as usize];
        task.guest().read(call.address(1), &mut listed)?;
        let kept = procfs::without_descriptors(&listed, name_at, &hidden).ok_or(Errno::EIO)?;
        let lists_descriptors =
            || entry_of(call.fd(0)).is_some_and(|it| it.name == b"fd" || it.name == b"fdinfo");
        if kept.len() == listed.len() || !lists_descriptors() {
            return Ok(outcome);
        } else if !kept.is_empty() {
            task.guest().write(call.address(1), &kept)?;
            return Ok(Outcome::of(kept.len() as u64));
        }
    }
}

/// The supervisor may still be reading a program that has run from the mount.
pub fn unmount(task: &mut Task, call: &Call) -> Reply {
    let outcome = perform(task, call)?;
    if outcome == Outcome::error(Errno::EBUSY)
        && task.guest().log.channel.request(Message::CloseFiles)
    {
        return perform(task, call);
    }
    Ok(outcome)
}
