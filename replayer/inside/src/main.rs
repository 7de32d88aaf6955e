//! The sandbox of a replay: runs one stream's guest, and does what its caller asks.
//!
//! It holds nothing but its channel, and confines itself with seccomp before it looks at any byte of
//! the pinball. `serve` takes the requests, `replay` runs the guest, `apply` applies the events, and
//! `workers` runs the threads of a parallel recording side by side.
#![no_std]
#![no_main]

extern crate alloc;

mod apply;
mod channel;
mod diversion;
mod jobs;
mod names;
mod replay;
mod sampler;
mod serve;
mod space;
mod workers;

use alloc::format;

use linux_raw_sys::auxvec::AT_HWCAP2;
use linux_raw_sys::prctl::PR_SET_NO_NEW_PRIVS;
use pinball_engine::fault::{self, Action, SignalInfo, UserContext};
use pinball_engine::handlers::intercept_fault;
use pinball_engine::layout::{Layout, USER_END};
use pinball_engine::sys::{self, Sysno};
use pinball_engine::{Estimates, Machine};
use pinball_protocol::{Reply, Request};
use pinball_runtime::start::{Start, no_address_space};

use crate::channel::Channel;
use crate::replay::Replay;

const SECCOMP_SET_MODE_FILTER: u32 = 1;

#[unsafe(no_mangle)]
fn image_main(start: Start) -> ! {
    let mut channel = Channel::new();
    let message = channel.receive();
    let Request::Setup { low, gate, filter, estimates, logs_transcendentals } = message.request()
    else {
        channel::fail("no setup came first")
    };
    let layout = Layout { low, high: start.base };
    let [_, high] = layout.areas();
    workers::allocate_signal_stack();
    // SAFETY: all that we use is in the high area, so the kernel's stack and vDSO can make room for
    // the guest. The handler only asks the engine. `start`'s strings are not used again.
    let mut machine = unsafe {
        let _ = sys::unmap(&(0..high.start));
        let _ = sys::unmap(&(high.end..USER_END));
        fault::SYNCHRONOUS
            .into_iter()
            .for_each(|signal| _ = Action::ours(on_fault).install(signal));
        Machine::new(layout, start.value(AT_HWCAP2)).unwrap_or_else(|_| no_address_space())
    };
    sampler::install_handler();
    if let Err(errno) = [gate, filter]
        .into_iter()
        .filter(|it| !it.is_empty())
        .try_for_each(|it| confine(it).map(drop))
    {
        channel::fail(&format!("seccomp is not available ({errno})"));
    }
    machine.translator.estimates = Estimates::from_bytes(estimates);
    machine.translator.stops_at_transcendentals = logs_transcendentals;
    channel.send(&Reply::Done);
    Replay::new(machine, channel).serve()
}

fn confine(filter: &[u8]) -> sys::Result {
    let program = [filter.len() as u64 / 8, sys::input(filter)];
    // SAFETY: the kernel only reads.
    unsafe {
        sys::call(Sysno::prctl, [PR_SET_NO_NEW_PRIVS.into(), 1])?;
        sys::call(Sysno::seccomp, [SECCOMP_SET_MODE_FILTER.into(), 0, sys::input(&program)])
    }
}

extern "C" fn on_fault(signal: u32, info: &SignalInfo, interrupted: &mut UserContext) {
    // SAFETY: these are the kernel's arguments.
    if !unsafe { intercept_fault(info, interrupted) } {
        panic!("signal {signal} at {:#x}, for the address {:#x}", interrupted.rip, info.fields[0]);
    }
}

#[panic_handler]
fn on_panic(info: &core::panic::PanicInfo) -> ! {
    channel::fail(&format!("{info}"))
}
