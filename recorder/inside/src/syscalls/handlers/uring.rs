//! The three calls of `io_uring`.

use alloc::format;
use alloc::rc::Rc;

use linux_raw_sys::io_uring as k;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_guest::GuestAddr;
use pinball_link::Control;

use crate::async_io::ring::{Parameters, Ring};
use crate::async_io::{self, Descriptors, Destination, Refusal, Registration};
use crate::host::outcome::Outcome;
use crate::host::{doorbell, files};
use crate::memory::Guest;
use crate::state::descriptors::{ProcEntry, Target};
use crate::state::{AddressSpace, Task, Thread};
use crate::syscalls::perform::{Overlap, make, perform_with};
use crate::syscalls::reply::{Failure, Reply, deny};
use crate::syscalls::row::{Call, Len};

const KNOWN_SETUP_FLAGS: u32 = 2 * k::IORING_SETUP_HYBRID_IOPOLL - 1;
const NEEDED_FEATURES: u32 =
    k::IORING_FEAT_SINGLE_MMAP | k::IORING_FEAT_NODROP | k::IORING_FEAT_SUBMIT_STABLE;
const SHOWN_FEATURES: u32 =
    (2 * k::IORING_FEAT_LINKED_FILE - 1) | k::IORING_FEAT_MIN_TIMEOUT | k::IORING_FEAT_NO_IOWAIT;
pub(super) const NOT_ATTACHED: &str = "what is in flight could not be handed back to the kernel";

/// A thread's descriptors, as operations in flight need them.
pub(super) struct Table<'a>(pub &'a Thread, pub &'static Control);

impl Descriptors for Table<'_> {
    fn is_hidden(&self, fd: i32) -> bool {
        self.0.descriptors().is_hidden(fd)
    }

    fn destination(&mut self, fd: i32) -> Destination {
        match self.0.descriptors().target(fd) {
            Target::Standard(stream) => return Destination::Standard(stream),
            Target::Proc(ProcEntry::Memory, _) => return Destination::Memory,
            Target::File(slot) => self.1.note_write(slot),
            _ => {}
        }
        Destination::Other
    }

    fn note_closed(&mut self, fd: i32) {
        self.0.descriptors().note_closed(fd as u32..=fd as u32);
    }
}

/// The failure of the call `name`.
pub(super) fn refused<T>(name: &str, refusal: Refusal) -> Result<T, Failure> {
    match refusal {
        Refusal::Errno(errno) => Err(errno.into()),
        Refusal::Denied(what, why) => deny(&format!("{what}, in {name}"), Errno::EINVAL, why),
    }
}

fn find<'a>(
    thread: &Thread,
    space: &'a mut AddressSpace,
    fd: i32,
) -> Option<(&'a mut Ring, &'a mut Guest)> {
    let table = thread.descriptors();
    let handle = table.rings.get(&fd)?;
    Some((space.async_io.rings.iter_mut().find(|ring| ring.has_handle(handle))?, &mut space.guest))
}

pub(super) fn ring_at<'a>(task: &'a mut Task, fd: i32) -> Option<(&'a mut Ring, &'a mut Guest)> {
    find(task.thread, &mut task.space, fd)
}

/// Returns the descriptor's handle, if it is for a ring.
pub(super) fn before_close(task: &mut Task, fd: i32) -> Option<Rc<()>> {
    let (ring, guest) = ring_at(task, fd)?;
    ring.before_close(guest, fd);
    task.thread.descriptors().rings.remove(&fd)
}

/// The error for a descriptor that we know no ring for.
fn no_ring(task: &Task, fd: i32) -> Reply {
    match files::status(fd).ok().filter(|_| !task.thread.descriptors().is_hidden(fd)) {
        None => Err(Errno::EBADF.into()),
        Some(_) if !files::path_of(fd).ends_with(b"[io_uring]") => Err(Errno::EOPNOTSUPP.into()),
        Some(_) => {
            deny("an io_uring from another process", Errno::EOPNOTSUPP, "its queues are not known")
        }
    }
}

pub fn setup(task: &mut Task, call: &Call) -> Reply {
    let guest = task.guest();
    let given: Parameters = guest.get(call.address(1))?;
    if guest.map.is_adopted {
        return deny("io_uring_setup", Errno::ENOSYS, NOT_ATTACHED);
    } else if given.has(k::IORING_SETUP_SQPOLL) {
        return deny(
            "io_uring_setup with SQPOLL",
            Errno::EPERM,
            "the kernel would take submissions at any moment",
        );
    } else if given.has(!KNOWN_SETUP_FLAGS | k::IORING_SETUP_REGISTERED_FD_ONLY) {
        return deny(
            &format!("io_uring_setup with the flags {:#x}", given.flags),
            Errno::EINVAL,
            "not all are known",
        );
    }
    let mut real = given;
    real.flags &= !k::IORING_SETUP_NO_MMAP;
    // SAFETY: the kernel writes inside `real`.
    let fd = files::Fd(unsafe {
        sys::call(Sysno::io_uring_setup, [call.arguments[0], sys::output(&mut real)])
    }? as i32);
    if real.features & NEEDED_FEATURES != NEEDED_FEATURES {
        return deny("io_uring_setup", Errno::ENOSYS, "recording it needs Linux 5.5");
    }
    let mut shown = real;
    (shown.flags, shown.features) = (given.flags, real.features & SHOWN_FEATURES);
    if given.has(k::IORING_SETUP_NO_MMAP) {
        (shown.submitting.address, shown.completing.address) =
            (given.submitting.address, given.completing.address);
    }
    // SAFETY: the kernel has just returned the parameters.
    let (ring, handle) =
        unsafe { Ring::new(guest, (fd.0, files::identity(&files::status(fd.0)?)), real, &shown) }?;
    guest.put(call.address(1), &shown)?;
    task.space.async_io.rings.push(ring);
    task.thread.descriptors().rings.insert(fd.0, handle);
    Ok(Outcome::of(fd.keep() as u64))
}

/// What `io_uring_enter` is given for the time of its wait.
#[derive(Default)]
struct Waiting {
    mask: Option<u64>,
    /// What the kernel reads: the mask, the timeout, and an `io_uring_getevents_arg`.
    real_mask: u64,
    timeout: [u64; 2],
    extended: [u64; 3],
}

impl Waiting {
    /// Returns the pointer for the kernel, which leads into `self`.
    fn read(&mut self, guest: &mut Guest, flags: u32, pointer: u64) -> sys::Result {
        let is_extended = flags & k::IORING_ENTER_EXT_ARG != 0;
        if flags & k::IORING_ENTER_GETEVENTS == 0 || pointer == 0 {
            return Ok(0);
        }
        let [mask, sizes, timeout] =
            if is_extended { guest.get(GuestAddr(pointer))? } else { [pointer, 0, 0] };
        self.mask = (mask != 0).then(|| guest.get(GuestAddr(mask))).transpose()?;
        self.real_mask = self.mask.map_or(0, |mask| doorbell::leave_out_of(mask).unwrap_or(mask));
        let mask = self.mask.map_or(0, |_| sys::input(&self.real_mask));
        if timeout != 0 {
            self.timeout = guest.get(GuestAddr(timeout))?;
        }
        self.extended = [mask, sizes, if timeout == 0 { 0 } else { sys::input(&self.timeout) }];
        Ok(if is_extended { sys::input(&self.extended) } else { mask })
    }
}

pub fn enter(task: &mut Task, call: &Call) -> Reply {
    let ([fd, wanted, least, flags, pointer, size], control) =
        (call.arguments, task.space.guest.log.control);
    if flags as u32 & (k::IORING_ENTER_REGISTERED_RING | k::IORING_ENTER_EXT_ARG_REG) != 0 {
        return Err(Errno::EINVAL.into());
    }
    let Some((ring, guest)) = find(task.thread, &mut task.space, call.fd(0)) else {
        return no_ring(task, call.fd(0));
    };
    let mut waiting = Waiting::default();
    let pointer = waiting.read(guest, flags as u32, pointer)?;
    if let Err(refusal) =
        ring.prepare(guest, &mut Table(task.thread, control), call.fd(0), wanted as u32)
    {
        return refused("io_uring_enter", refusal);
    }
    // Other threads may run only once the kernel has taken the submissions.
    let waits_apart = task.space.guest.tasks > 1
        && least as u32 != 0
        && flags as u32 & k::IORING_ENTER_GETEVENTS != 0;
    let first = [fd, wanted, if waits_apart { 0 } else { least }, flags, pointer, size];
    // SAFETY: the kernel writes only to the real ring, and to scratch that the ring keeps.
    let mut outcome = unsafe { make(task, Sysno::io_uring_enter, &first, Overlap::No) };
    ring_at(task, call.fd(0)).into_iter().for_each(|(ring, _)| ring.finish());
    if waits_apart && outcome == Outcome::of((wanted as u32).into()) {
        // SAFETY: as above.
        let waited = unsafe {
            make(task, Sysno::io_uring_enter, &[fd, 0, least, flags, pointer, size], Overlap::Yes)
        };
        outcome = if wanted as u32 == 0 { waited } else { outcome };
    }
    if outcome != Outcome::NotStarted && task.thread.mailbox.has_signal() {
        task.thread.temporary_mask = waiting.mask;
    }
    let count = task.space.guest.count();
    task.space.schedule.note_signal(count);
    Ok(outcome)
}

pub fn register(task: &mut Task, call: &Call) -> Reply {
    let ([fd, command, pointer, count, ..], control) =
        (call.arguments, task.space.guest.log.control);
    let Some((ring, guest)) = find(task.thread, &mut task.space, call.fd(0)) else {
        return no_ring(task, call.fd(0));
    };
    match async_io::register(
        ring,
        guest,
        &mut Table(task.thread, control),
        [fd, command, pointer, count],
    ) {
        Ok(Registration::Done(result)) => Ok(Outcome::of(result)),
        Ok(Registration::PassOn { written: 0 }) => perform_with(task, call.row, call.arguments),
        Ok(Registration::PassOn { written }) => {
            perform_with(task, &call.row.writes(2, Len::Fixed(written)), call.arguments)
        }
        Ok(Registration::Cancel(request)) => perform_with(
            task,
            &call.row.may_block(),
            [fd, command, sys::input(&request), count, 0, 0],
        ),
        Err(refusal) => refused(&format!("io_uring_register {}", command as u32), refusal),
    }
}
