//! The state of an address space and of a process, which belong to the thread whose turn it is.

use alloc::boxed::Box;
use alloc::collections::BTreeSet;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use pinball_engine::fault::Action;
use pinball_engine::layout::Layout;
use pinball_engine::{Machine, Remark};
use pinball_format::event::{self, Kind, MAX_EVENT_DATA, Topic};
use pinball_link::Settings;

use crate::calls::clock::Clock;
use crate::descriptors::Descriptors;
use crate::limits::Limits;
use crate::log::Log;
use crate::mailbox::{Mailbox, Stacks};
use crate::procfs::Appearance;
use crate::schedule::Schedule;
use crate::search::Search;
use crate::sharing::Sharing;
use crate::space::Space;
use crate::visit::Visit;
use crate::window::Window;

/// A value that several threads point to, and that only the one whose turn it is may touch.
pub struct Shared<T>(NonNull<T>);

impl<T> Shared<T> {
    /// # Safety
    /// The pointer and its copies must be dereferenced only during a turn, and no reference may be
    /// kept across the end of one.
    pub unsafe fn new(value: T) -> Self {
        Self(NonNull::from(Box::leak(Box::new(value))))
    }

    /// # Safety
    /// No copy of the pointer may be used again.
    pub unsafe fn free(self) {
        // SAFETY: it came from a box, and the caller's promise.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0)
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the promise made to `new`.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for Shared<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the promise made to `new`.
        unsafe { self.0.as_mut() }
    }
}

/// What the threads of a process share. A `vfork` child has its own, in its parent's memory.
#[derive(Clone)]
pub struct Process {
    /// Its count, while another process is current.
    pub count: u64,
    pub next_thread: u32,
    pub live_threads: u32,
    /// By signal number.
    pub actions: [Action; 65],
    pub descriptors: Descriptors,
    pub limits: Limits,
    pub borrows_memory: bool,
}

/// What all tasks of an address space share.
pub struct Recorder {
    pub machine: Machine,
    pub layout: Layout,
    pub log: Log,
    pub space: Space,
    pub settings: Settings,
    pub schedule: Schedule,
    pub stacks: Stacks,
    /// For each task but the first: its mailbox, and the address of what it was born with.
    pub births: Vec<(&'static Mailbox, u64)>,
    pub clock: Clock,
    pub sharing: Sharing,
    pub appearance: Appearance,
    /// The task whose registers the machine holds, and its process.
    pub current: (event::Task, Shared<Process>),
    /// How many tasks there are, of all processes.
    pub tasks: u32,
    pub noted: BTreeSet<String>,
    /// `None` if we started the program.
    pub visit: Option<Visit>,
    pub window: Window,
    /// For the place where the window begins, until it is reached.
    pub search: Option<Search>,
}

impl Recorder {
    #[inline(never)]
    pub fn log(&mut self, kind: Kind) {
        self.log.event(self.machine.cpu.count.0, &self.machine.cpu.registers, kind, None);
    }

    /// Logs something that the guest cannot have noticed since the last event, as if it had come
    /// right then. A replay need not stop for it.
    pub fn log_early(&mut self, kind: Kind) {
        self.log.event(self.log.count, &self.machine.cpu.registers, kind, None);
    }

    /// Logs an event that completes the instruction at `rip`, and counts it.
    #[inline(always)]
    pub fn complete(&mut self, kind: Kind) {
        self.log.event(self.machine.cpu.count.0, &self.machine.cpu.registers, kind, None);
        self.machine.retire();
        self.log.at_call = false;
    }

    #[inline]
    pub fn log_write(&mut self, address: u64, bytes: &[u8]) {
        for (index, data) in bytes.chunks(MAX_EVENT_DATA).enumerate() {
            let kind = Kind::Write { address: address + (index * MAX_EVENT_DATA) as u64, data };
            self.log.event(self.machine.cpu.count.0, &self.machine.cpu.registers, kind, None);
        }
    }

    pub fn log_registers(&mut self) {
        self.log(Kind::Registers(event::Registers(self.machine.cpu.registers.to_words())));
    }

    /// Tells the user, once.
    pub fn note(&mut self, topic: Topic, text: String) {
        if !self.noted.contains(&text) {
            self.log_early(Kind::Note { topic, text: &text });
            self.noted.insert(text);
        }
    }

    pub fn note_remarks(&mut self) {
        for remark in self.machine.cpu.remarks.drain(..).collect::<Vec<_>>() {
            match remark {
                Remark::VendorSpecific(name) => {
                    self.note(Topic::VendorSpecific, format!("{name:?}").to_lowercase())
                }
                Remark::UsedFeatures(used) => {
                    self.log
                        .control
                        .used_features
                        .fetch_or(used.0, core::sync::atomic::Ordering::Relaxed);
                }
                Remark::Refused(name) => {
                    let name = format!("{name:?}").to_lowercase();
                    self.note(
                        Topic::Denied,
                        format!(
                            "the instruction {name} (SIGILL): it cannot be translated in this form"
                        ),
                    );
                }
            }
        }
    }
}
