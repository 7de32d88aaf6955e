//! Calls that are blocked when we attach. They go on with the time that they have left.

use pinball_engine::memory::WRITE;
use pinball_engine::sys::Sysno;

use crate::host::outcome::Outcome;
use crate::state::Task;
use crate::syscalls::perform::perform_with;
use crate::syscalls::reply::Reply;
use crate::syscalls::row::{Call, row};

/// Goes on with the `poll`, `futex` or sleep that a thread was found in. Only the kernel knows which
/// it is and when it ends, so all that any of them writes is logged.
pub fn restart_syscall(task: &mut Task, call: &Call) -> Reply {
    const MOST_POLLED: u64 = 1 << 20;
    if task.space.guest.map.shadow_alias(call.address(0)).is_some() {
        // The kernel would look for the word where its shadow is now. A futex may wake for no reason.
        return Ok(Outcome::ZERO);
    }
    let polled = if call.arguments[1] <= MOST_POLLED { 8 * call.arguments[1] } else { 0 };
    let written = [(0, polled), (1, 16), (3, 16)].map(|(argument, length)| {
        let start = call.address(argument);
        let extent = task.guest().extent(&start.span(length), WRITE);
        start..if extent.is_shadowed { start } else { extent.end }
    });
    let outcome = perform_with(task, &row(Sysno::restart_syscall, 0).may_block(), call.arguments);
    written.into_iter().for_each(|range| task.guest().log_in_place(range));
    outcome
}
