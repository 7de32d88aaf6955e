//! A thread that is stopped for its tracer, and the requests of `ptrace` that it carries out.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::elf_uapi::{NT_PRFPREG, NT_PRSTATUS, NT_X86_XSTATE};
use linux_raw_sys::ptrace as k;
use pinball_engine::fault::SignalInfo;
use pinball_engine::sys::{self, Errno};
use pinball_engine::vector::{Image, LEGACY_SIZE, standard_size};
use pinball_guest::GuestAddr;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::user_registers::{Position, UserRegisters};
use crate::host::signals::UNBLOCKABLE;
use crate::memory::Guest;
use crate::state::Task;
use crate::state::links::{Link, State};

/// Where a `struct user` has the debug registers, and its size.
const DEBUG_REGISTERS: u64 = 848;
const USER_SIZE: u64 = 912;
/// Where an image of the vector registers says which components it has.
const COMPONENTS_AT: usize = 464;
/// The error for a request that the kernel knows, and we cannot carry out.
pub const UNSUPPORTED: Errno = Errno::EOPNOTSUPP;

pub struct Stopped {
    pub link: &'static Link,
    pub position: Position,
    pub registers: UserRegisters,
    /// `None` in a stop of the whole process.
    pub info: Option<SignalInfo>,
    pub message: u64,
    /// What `PTRACE_GET_SYSCALL_INFO` calls it.
    pub operation: u32,
    /// Once it has been resumed: the signal that the tracer has given, or 0.
    pub resumed_with: Option<u32>,
}

fn bytes_of<T: IntoBytes + Immutable>(value: &T) -> sys::Result<Vec<u8>> {
    Ok(value.as_bytes().into())
}

fn value_of<T: FromBytes>(bytes: &[u8]) -> sys::Result<T> {
    T::read_from_bytes(bytes).map_err(|_| Errno::EINVAL)
}

impl Stopped {
    /// `bytes` is what the request's pointer leads to, and the result is what it is to get.
    pub fn obey(
        &mut self,
        task: &mut Task,
        request: u32,
        [address, data]: [u64; 2],
        bytes: &[u8],
    ) -> sys::Result<Vec<u8>> {
        let guest = &mut task.space.guest;
        match request {
            k::PTRACE_PEEKTEXT | k::PTRACE_PEEKDATA => {
                let mut word = alloc::vec![0; 8];
                return guest.read_forced(GuestAddr(address), &mut word).map(|()| word);
            }
            k::PTRACE_PEEKUSR => return bytes_of(&self.user_word(address)?.map_or(0, |it| *it)),
            k::PTRACE_GETREGS => return bytes_of(&self.registers.0),
            k::PTRACE_GETFPREGS => return self.register_set(guest, NT_PRFPREG),
            k::PTRACE_GETREGSET => return self.register_set(guest, address as u32),
            k::PTRACE_GETSIGINFO => return bytes_of(&self.info.ok_or(Errno::EINVAL)?),
            k::PTRACE_GETEVENTMSG => return bytes_of(&self.message),
            k::PTRACE_GETSIGMASK if address == 8 => return bytes_of(&task.thread.mask),
            k::PTRACE_GET_SYSCALL_INFO => return Ok(self.call_info()),
            k::PTRACE_POKETEXT | k::PTRACE_POKEDATA => {
                guest.force(GuestAddr(address), data.as_bytes()).map_err(|_| Errno::EIO)?
            }
            k::PTRACE_POKEUSR => match self.user_word(address)? {
                Some(word) => *word = data,
                None if address < DEBUG_REGISTERS => return Err(Errno::EIO),
                // A debugger clears the debug registers even if it uses none.
                None if data == 0 => {}
                None => return Err(UNSUPPORTED),
            },
            k::PTRACE_SETREGS => self.set_registers(guest, NT_PRSTATUS, bytes)?,
            k::PTRACE_SETFPREGS => self.set_registers(guest, NT_PRFPREG, bytes)?,
            k::PTRACE_SETREGSET => self.set_registers(guest, address as u32, bytes)?,
            k::PTRACE_SETSIGINFO => *self.info.as_mut().ok_or(Errno::EINVAL)? = value_of(bytes)?,
            k::PTRACE_SETSIGMASK if address == 8 => {
                task.thread.mask = value_of::<u64>(bytes)? & !UNBLOCKABLE
            }
            k::PTRACE_GETSIGMASK | k::PTRACE_SETSIGMASK => return Err(Errno::EINVAL),
            k::PTRACE_CONT | k::PTRACE_SYSCALL | k::PTRACE_SINGLESTEP | k::PTRACE_DETACH
                if data <= 64 =>
            {
                self.link.resumed_by.store(request, Relaxed);
                self.link.set_state(if request == k::PTRACE_DETACH {
                    State::Claimed
                } else {
                    State::Running
                });
                self.resumed_with = Some(data as u32);
            }
            k::PTRACE_LISTEN if self.link.status.load(Relaxed) >> 16 == k::PTRACE_EVENT_STOP => {
                self.link.set_state(State::Listening)
            }
            k::PTRACE_GET_THREAD_AREA..=k::PTRACE_SINGLEBLOCK
            | k::PTRACE_PEEKSIGINFO..=k::PTRACE_SET_SYSCALL_INFO => return Err(UNSUPPORTED),
            _ => return Err(Errno::EIO),
        }
        Ok(Vec::new())
    }

    /// A word of the `struct user`. `None` if it is no general register.
    fn user_word(&mut self, offset: u64) -> sys::Result<Option<&mut u64>> {
        let is_valid = offset.is_multiple_of(8) && offset < USER_SIZE;
        if is_valid { Ok(self.registers.0.get_mut(offset as usize / 8)) } else { Err(Errno::EIO) }
    }

    fn register_set(&self, guest: &mut Guest, kind: u32) -> sys::Result<Vec<u8>> {
        let components = guest.machine.cpu.components;
        let size = match kind {
            NT_PRSTATUS => return bytes_of(&self.registers.0),
            NT_PRFPREG => LEGACY_SIZE,
            NT_X86_XSTATE => standard_size(components),
            _ => return Err(Errno::EINVAL),
        };
        let mut image = alloc::vec![0; standard_size(components)];
        guest.machine.cpu.vectors().save(Image::Standard, components, &mut image);
        image[COMPONENTS_AT..][..8].copy_from_slice(components.as_bytes());
        image.truncate(size);
        Ok(image)
    }

    /// A short set leaves the other registers as they are.
    fn set_registers(&mut self, guest: &mut Guest, kind: u32, bytes: &[u8]) -> sys::Result<()> {
        let mut all =
            self.register_set(guest, if kind == NT_PRFPREG { NT_X86_XSTATE } else { kind })?;
        let length = bytes.len().min(if kind == NT_PRFPREG { LEGACY_SIZE } else { all.len() });
        all[..length].copy_from_slice(&bytes[..length]);
        if kind == NT_PRSTATUS {
            self.registers.0 = value_of(&all)?;
            return Ok(());
        } else if kind == NT_PRFPREG {
            // The x87 and SSE registers are now in use.
            all[LEGACY_SIZE] |= 3;
        }
        let mut vectors = guest.machine.cpu.vectors();
        vectors.restore(guest.machine.cpu.components, &all).ok_or(Errno::EINVAL)?;
        guest.machine.cpu.set_vectors(&vectors);
        guest.log_vectors(&vectors);
        Ok(())
    }

    /// A `ptrace_syscall_info`, as long as its kind makes it.
    fn call_info(&self) -> Vec<u8> {
        let (registers, result) = (self.registers.registers(), self.registers.result());
        let head = u64::from(self.operation) | u64::from(k::AUDIT_ARCH_X86_64) << 32;
        let mut words = alloc::vec![head, registers.rip, registers.sp().0];
        let length = match self.operation {
            k::PTRACE_SYSCALL_INFO_NONE => 24,
            k::PTRACE_SYSCALL_INFO_EXIT => {
                words.extend([result as u64, sys::split(result).is_err().into()]);
                33
            }
            entry => {
                words.push(self.registers.number());
                words.extend(registers.syscall_arguments());
                words.push(self.message);
                if entry == k::PTRACE_SYSCALL_INFO_SECCOMP { 84 } else { 80 }
            }
        };
        words.as_bytes()[..length].into()
    }
}
