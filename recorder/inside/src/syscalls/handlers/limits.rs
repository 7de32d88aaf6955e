//! `getrlimit`, `setrlimit` and `prlimit64`.

use linux_raw_sys::general::RLIMIT_STACK;
use pinball_engine::sys::{Errno, Sysno};
use pinball_guest::GuestAddr;

use super::remote::answered;
use crate::host::ids::Id;
use crate::host::outcome::Outcome;
use crate::memory::change;
use crate::remote::exchange::Question;
use crate::remote::peer::Peer;
use crate::state::{AddressSpace, Task};
use crate::syscalls::perform::perform;
use crate::syscalls::reply::{Reply, zero_or_error};
use crate::syscalls::row::Call;

pub fn limit(task: &mut Task, call: &Call) -> Reply {
    let [first, second, third, fourth, ..] = call.arguments;
    let (pid, resource, new, old) = match call.row.number {
        Sysno::getrlimit => (0, first as u32, 0, second),
        Sysno::setrlimit => (0, first as u32, second, 0),
        _ => (first as u32, second as u32, third, fourth),
    };
    let is_own = pid == 0 || pid == task.thread.tid || pid == Id::Process.get();
    if !is_own
        && task.space.process.limits.get(resource).is_some()
        && let Ok(Some(peer)) = Peer::find(task, pid)
    {
        let new = (new != 0).then(|| task.guest().get(GuestAddr(new))).transpose()?;
        let previous =
            answered(peer.ask(task, Question::Limit { resource, new }, &[]), Errno::EPERM)?;
        return zero_or_error(if old == 0 {
            Ok(())
        } else {
            task.guest().write(GuestAddr(old), &previous)
        });
    }
    let Some(previous) = task.space.process.limits.get(resource).filter(|_| is_own) else {
        let outcome = perform(task, call)?;
        if outcome == Outcome::ZERO && is_own && new != 0 && resource == RLIMIT_STACK {
            change::fit_stack(task.guest());
        }
        return Ok(outcome);
    };
    let AddressSpace { guest, process, .. } = &mut *task.space;
    if new != 0 || call.row.number == Sysno::setrlimit {
        process.limits.set(resource, guest.get(GuestAddr(new))?)?;
    }
    let must_tell = old != 0 || call.row.number == Sysno::getrlimit;
    zero_or_error(if must_tell { guest.put(GuestAddr(old), &previous) } else { Ok(()) })
}
