//! Makes the state of an address space, for a program that we start or one that we attach to.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::MAP_SHARED;
use pinball_engine::cpuid::Level;
use pinball_engine::layout::Layout;
use pinball_engine::{Estimates, Features, Machine, sys};
use pinball_link::places::{ALIASES, CONTROL, RING, SHADOWS};
use pinball_link::{Checkpointing, Control, Handoff};
use pinball_runtime::start::no_address_space;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use super::main_loop;
use crate::async_io::AsyncIo;
use crate::host::card::Card;
use crate::host::clock::VdsoClock;
use crate::host::ids::{self, Id};
use crate::host::mailbox::Mailbox;
use crate::host::stacks::Stacks;
use crate::host::turn::Turn;
use crate::host::{files, hidden, signals};
use crate::log::Log;
use crate::memory::Guest;
use crate::memory::alias::Pool;
use crate::memory::map::Map;
use crate::range::RangeRecorder;
use crate::state::descriptors::DescriptorTable;
use crate::state::lanes::LanePool;
use crate::state::limits::Limits;
use crate::state::links::Party;
use crate::state::schedule::Schedule;
use crate::state::seccomp::Filters;
use crate::state::slow_paths::SlowPaths;
use crate::state::translations::SharedTranslations;
use crate::state::{AddressSpace, Process, Task, Thread};

/// The process that we are in.
#[derive(Clone, Copy)]
pub struct Host<'a> {
    pub layout: Layout,
    /// `AT_HWCAP2`.
    pub capabilities: u64,
    /// Its address, or 0.
    pub vdso: u64,
    /// The kernel's mappings that are not the guest's.
    pub kernels: &'a [Range<u64>],
}

/// Returns the calling thread's task, whose turn it then is.
///
/// # Safety
/// The layout's areas must be free but for the image, its heap and `stacks`, one of which `mailbox`
/// tops. The rest of `host` must be true. Call it once.
pub unsafe fn create_task(
    host: &Host,
    handoff: &Handoff,
    stacks: Stacks,
    mailbox: &'static Mailbox,
) -> Task<'static> {
    let (Host { layout, capabilities, vdso, kernels }, settings) = (*host, handoff.settings);
    hidden::make_current(&handoff.descriptors);
    // SAFETY: the caller's promise. The map keeps the guest away from the kernel's mappings, and any
    // bytes are a valid `Control`.
    let (mut machine, log, pools, clock) = unsafe {
        let page = layout.in_high(CONTROL..CONTROL + Control::SIZE as u64);
        let file = Some((handoff.descriptors.control, 0));
        sys::map_over(&page, sys::READ_WRITE, MAP_SHARED, file)
            .unwrap_or_else(|_| no_address_space());
        let machine = Machine::new(layout, capabilities).unwrap_or_else(|_| no_address_space());
        let lanes = machine.memory.lanes.clone();
        (
            machine,
            Log::new(&*(page.start as *const Control), layout.high + RING, lanes),
            [ALIASES, SHADOWS].map(|part| Pool::new(layout.in_high(part))),
            VdsoClock::find(vdso),
        )
    };
    let number = handoff.task.process;
    signals::note_arrivals_in((number == 0).then_some(log.control));
    machine.cpu.count = handoff.count;
    let level = Level::from_number(settings.level);
    machine.cpu.components = level.components();
    let used = log.control.used_features.load(Relaxed) & !Features::ESTIMATES.0;
    machine.translator.unused_features = Features(level.noticed().0 & !used);
    machine.translator.stops_at_transcendentals = true;
    machine.translator.estimates = (!Estimates::fit_host()).then(Estimates::of_host);
    let mut map = Map::new(kernels.iter().cloned().chain(layout.areas()));
    if let Some(seed) = settings.chaos.filter(|_| !ids::wants_fixed_addresses()) {
        // All processes get the same addresses, so that they can still share translations.
        let mut random = ChaCha8Rng::seed_from_u64(!seed);
        map.randomise(|| random.next_u64());
    }
    let mut guest = Guest::new(machine, log, map, pools);
    guest.log.repeats.take_if(|_| matches!(settings.checkpointing, Checkpointing::Periodic(_)));
    guest.objects.stores_all = settings.whole_files;
    let next_thread = handoff.resumed.map_or(1, |it| it.next_thread);
    let mut process = Box::new(Process::new(number, next_thread, Limits(handoff.limits)));
    let parent = handoff.resumed.and_then(|it| it.parent);
    process.parent = parent.map(|[number, pid, tid]| Party { number, pid, tid });
    let recording = files::status(handoff.descriptors.control).map_or(0, |it| !it.st_ino);
    let space = AddressSpace {
        lanes: LanePool::new(&settings, &guest.machine),
        guest,
        async_io: AsyncIo::default(),
        range: RangeRecorder::new(&settings),
        schedule: Schedule::new(settings.chaos, number),
        race_finder: None,
        stacks,
        translations: SharedTranslations::default(),
        slow_paths: SlowPaths::new(),
        current: handoff.task,
        process,
        others: Vec::new(),
        sharers: Vec::new(),
        is_orphaned: false,
        current_mailbox: mailbox,
        card: Card {
            recording,
            number: number.into(),
            pid: Id::Process.get().into(),
            ..Card::default()
        },
        spawned: Vec::new(),
        settings,
        layout,
        clock,
        appearance: None,
        host_xsave: None,
        thread_main: main_loop::run,
    };
    let table = DescriptorTable::new(handoff.descriptors, &handoff.standard, settings.destinations);
    let thread = Box::leak(Box::new(Thread::new(handoff.task, mailbox, table)));
    (thread.tid, thread.filters) = (Id::Thread.get(), Filters::from_words(&handoff.filters));
    thread.publish_saved();
    mailbox.tid.store(thread.tid, Relaxed);
    Task { thread, space: Turn::start(space, mailbox) }
}
