//! Runs the guest off the recorded path, so that a debugger can call a function.
//!
//! Only a throw-away copy of the sandbox does this. No event helps it, so it answers the few system
//! calls that printing and allocating need, and fails the rest. None reaches the real kernel.

use linux_raw_sys::general::{FUTEX_CMD_MASK, FUTEX_WAKE, MAP_ANONYMOUS, MAP_FIXED, SIGSYS};
use pinball_engine::memory::Area;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_engine::{Limit, Mnemonic, Stop};
use pinball_format::event::Standard;
use pinball_guest::registers::RAX;
use pinball_guest::{GuestAddr, GuestRange, PAGE};
use pinball_protocol::{Diversion, MOST_BYTES_AT_ONCE, Output, Reason, Reply};

use crate::replay::{Progress, Replay};

/// New mappings go into the first gap from here on.
const FIRST_MAPPING: GuestAddr = GuestAddr(0x6000_0000_0000);

/// A run, and a change that fails, end with the reason.
pub fn apply(replay: &mut Replay, change: Diversion) -> Progress {
    match change {
        Diversion::Withhold(ranges) => {
            for range in ranges.iter().filter(|range| !range.is_empty()) {
                let failed = Reason::Fault(SIGSYS as u8, range.start);
                replay.machine.memory.protect(range, 0).or(Err(failed))?;
            }
        }
        Diversion::Map(range) => {
            let (memory, area) =
                (&mut replay.machine.memory, Area { protection: 7, hidden: false });
            if !memory.areas(&range).is_empty()
                || memory.map(range.clone(), area, sys::FRESH, None).is_err()
            {
                return Err(Reason::Fault(SIGSYS as u8, range.start));
            }
            replay.space.map(range, None, b"");
        }
        Diversion::SetRegister(task, assignment) => {
            replay.switch(task)?;
            replay.assign(assignment)?;
        }
        Diversion::SetXmm(task, number, bytes) => {
            replay.switch(task)?;
            replay.machine.cpu.xmm().as_chunks_mut().0[usize::from(number % 16)] = bytes;
        }
        Diversion::Write(address, bytes) => {
            let failed = Reason::Fault(SIGSYS as u8, address);
            replay.machine.memory.poke(address, bytes).or(Err(failed))?;
            replay.space.write(address.span(bytes.len() as u64));
        }
        Diversion::Run(task, instructions) => {
            replay.switch(task)?;
            run(replay, instructions)?;
            return Err(Reason::Reached);
        }
    }
    Ok(())
}

fn run(replay: &mut Replay, instructions: u64) -> Progress {
    let until = replay.machine.cpu.count.saturating_add(instructions);
    while replay.machine.cpu.count < until {
        let machine = &mut replay.machine;
        let mut stop = match instructions {
            1 => machine.step().unwrap_or(Stop::Limit),
            _ => machine.run(Limit::About(until)),
        };
        // `int 0x80` would be a real system call.
        if let Stop::Unrepeatable(instruction) = stop
            && instruction.mnemonic() != Mnemonic::Int
        {
            stop = machine.run_natively(&instruction).err().unwrap_or(Stop::Limit);
        }
        machine.cpu.remarks.clear();
        let pc = machine.cpu.registers.pc();
        match stop {
            // gdb lets a function return to a breakpoint on the stack, where nothing can be fetched.
            Stop::Fault(_) if replay.breakpoints.contains(&pc) => return Err(Reason::Breakpoint),
            Stop::Breakpoint => return Err(Reason::Breakpoint),
            Stop::Fault(it) | Stop::Trap(it) => {
                return Err(Reason::Fault(it.signal as u8, it.address));
            }
            Stop::Watch(address) => return Err(Reason::Watch(address)),
            Stop::Unrepeatable(_) => return Err(Reason::Fault(SIGSYS as u8, pc)),
            Stop::Syscall => {
                let result = system_call(replay).ok_or(Reason::Fault(SIGSYS as u8, pc))?;
                replay.machine.retire();
                let registers = &mut replay.machine.cpu.registers;
                registers.pass_syscall(registers.rflags);
                registers.general[RAX] = sys::join(result) as u64;
            }
            _ => {}
        }
    }
    Ok(())
}

/// `None` for a call that would end the thread, or wait for another one.
fn system_call(replay: &mut Replay) -> Option<sys::Result> {
    let registers = replay.machine.cpu.registers;
    let [first, second, third, fourth, ..] = registers.syscall_arguments();
    let (pages, memory) = (GuestAddr(first).span(second).pages(), &mut replay.machine.memory);
    let tid_of = |is_meant: &dyn Fn(u32) -> bool| {
        let mut own = replay.threads.iter().filter(|(it, _)| it.process == replay.task.process);
        own.find(|(task, _)| is_meant(task.thread)).map(|(_, it)| it.tid.into()).ok_or(Errno::ESRCH)
    };
    Some(match Sysno::new(registers.general[RAX] as usize) {
        Some(Sysno::exit | Sysno::exit_group | Sysno::kill | Sysno::tgkill) => return None,
        Some(Sysno::futex) if second as i32 & FUTEX_CMD_MASK == FUTEX_WAKE as i32 => Ok(0),
        Some(Sysno::futex) => return None,
        Some(Sysno::getpid) => tid_of(&|_| true),
        Some(Sysno::gettid) => tid_of(&|thread| thread == replay.task.thread),
        // A C library takes a break of 0 for a failure, and goes on with `mmap`.
        Some(Sysno::brk | Sysno::rt_sigprocmask | Sysno::sched_yield) => Ok(0),
        Some(Sysno::mprotect) if !pages.is_empty() => {
            memory.protect(&pages, third as u8 & 7).map(|()| 0)
        }
        Some(Sysno::munmap) if !pages.is_empty() => {
            replay.space.unmap(&pages);
            memory.unmap(&pages).map(|()| 0)
        }
        Some(Sysno::mmap) if fourth as u32 & (MAP_ANONYMOUS | MAP_FIXED) == MAP_ANONYMOUS => {
            map_zeros(replay, second, third as u8 & 7)
        }
        Some(Sysno::lseek) => Err(Errno::ESPIPE),
        Some(Sysno::write) if matches!(first, 1 | 2) => print(replay, GuestAddr(second), third),
        _ => Err(Errno::ENOSYS),
    })
}

fn map_zeros(replay: &mut Replay, length: u64, protection: u8) -> sys::Result {
    let length = length.checked_next_multiple_of(PAGE).ok_or(Errno::ENOMEM)?;
    let (memory, mut range) = (&mut replay.machine.memory, FIRST_MAPPING.span(length));
    for (used, _) in memory.areas(&(FIRST_MAPPING..GuestAddr::USER_END)) {
        if used.start < range.end {
            range = used.end.span(length);
        }
    }
    memory.map(range.clone(), Area { protection, hidden: false }, sys::FRESH, None)?;
    replay.space.map(range.clone(), None, b"");
    Ok(range.start.0)
}

fn print(replay: &mut Replay, address: GuestAddr, length: u64) -> sys::Result {
    let mut bytes = alloc::vec![0; MOST_BYTES_AT_ONCE.min(length as usize)];
    replay.machine.memory.read(address, &mut bytes).or(Err(Errno::EFAULT))?;
    let (process, count) = (replay.task.process, replay.machine.cpu.count);
    let output = Output { process, count, sequence: 0, stream: Standard::Out };
    replay.channel.send(&Reply::Output(output, &bytes));
    Ok(bytes.len() as u64)
}
