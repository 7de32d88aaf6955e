//! From the image's start to the guest's first instruction.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::auxvec::{AT_HWCAP2, AT_SYSINFO_EHDR};
use linux_raw_sys::general as k;
use pinball_engine::Machine;
use pinball_engine::cpuid::{Features, Level};
use pinball_engine::fault::Action;
use pinball_engine::layout::{Layout, USER_END, page_of};
use pinball_engine::sys::{self, Sysno};
use pinball_engine::vector::VectorState;
use pinball_format::digest::Chain;
use pinball_format::event::{Kind, MAX_EVENT_DATA, Outcome, Syscall};
use pinball_link::places::{ALIASES, CONTROL, RING, STACKS};
use pinball_link::{Control, Handoff, Message, Refusal};
use pinball_runtime::socket;
use pinball_runtime::start::{Start, no_address_space};

use crate::calls::clock::Clock;
use crate::descriptors::Descriptors;
use crate::kernel::{self, Fd};
use crate::limits::{Lifted, Limits};
use crate::loader::{Launch, terminated};
use crate::log::{self, Log, SOCKET};
use crate::mailbox::{Mailbox, STAMPS, Stacks, bit};
use crate::procfs::Appearance;
use crate::program::{self, Elf, Named};
use crate::recorder::{Process, Recorder, Shared};
use crate::schedule::Schedule;
use crate::sharing::Sharing;
use crate::signals::{self, IGNORE};
use crate::space::Space;
use crate::task::Task;
use crate::turn::TURN;
use crate::window::Window;

/// Around the kernel's stack and the vDSO, which stay where they are.
const KERNELS_MARGIN: u64 = 1 << 20;

fn refuse(refusal: Refusal) -> ! {
    let _ = log::send(SOCKET.load(Relaxed), &Message::Refused(refusal), None);
    sys::exit(126)
}

pub fn begin(host: Start) -> ! {
    let owned = |strings: &[&core::ffi::CStr]| {
        strings.iter().map(|it| it.to_bytes().to_vec()).collect::<Vec<_>>()
    };
    let (mut arguments, mut environment) = (owned(&host.arguments), owned(&host.environment));
    let Some(mut handoff) = environment.pop().and_then(|last| Handoff::from_variable(&last)) else {
        let _ = sys::write_all(2, b"pinball: this is the recorder's image, not the recorded program; run that by its own path\n");
        sys::exit(126)
    };
    SOCKET.store(handoff.descriptors.socket, Relaxed);
    let lifted = Lifted::new();
    let program = match handoff.descriptors.program {
        -1 => program::resolve(
            &Named { directory: kernel::HERE, path: &handoff.path, flags: 0 },
            &mut arguments,
            |_| None,
        ),
        fd => Elf::read(Fd(fd)),
    };
    let program = program.unwrap_or_else(|refusal| refuse(refusal));
    let interpreter = program.interpreter().unwrap_or_else(|refusal| refuse(refusal));
    handoff.descriptors.program = program.fd.0;

    let mut task = create_first_task(&host, &handoff, &program);
    if handoff.resumed.is_none() {
        await_pinball(handoff.descriptors.socket);
    }
    take_over_signals(&mut task, &handoff);
    let launch = Launch {
        program: &program,
        interpreter: interpreter.as_ref(),
        path: &handoff.path,
        arguments: &arguments,
        environment: &environment,
    };
    log_start(&mut task, &handoff, &launch, &host);
    drop((interpreter, lifted));
    let recorder = &mut *task.recorder;
    recorder.sharing = Sharing(recorder.program_key(program.fd.keep()));
    recorder.adopt_translations(handoff.descriptors.control);
    task.mailbox.set_mask(task.mask);
    task.run()
}

/// Nothing is replaced for a program that cannot run, and no program runs without its pinball.
fn await_pinball(socket: i32) {
    let answer = log::send(socket, &Message::Recordable, None)
        .and_then(|_| socket::receive(socket, &mut [0]));
    if !matches!(answer, Ok((1, _))) {
        sys::exit(125);
    }
}

fn create_first_task(host: &Start, handoff: &Handoff, program: &Elf) -> Task {
    let mut fixed: Vec<_> = program.ranges().filter(|_| program.is_fixed()).collect();
    fixed.sort_unstable_by_key(|range| range.start);
    let layout = Layout::avoiding(&fixed)
        .filter(|it| it.high == host.base)
        .unwrap_or_else(|| refuse(Refusal::NoRoom));
    let vdso = host.value(AT_SYSINFO_EHDR);
    let kernels = [
        page_of(host.kernel_stack) - KERNELS_MARGIN..USER_END,
        vdso.saturating_sub(KERNELS_MARGIN)..vdso + KERNELS_MARGIN,
    ];
    let kernels = &kernels[..1 + usize::from(vdso != 0)];
    let host = Host { layout, capabilities: host.value(AT_HWCAP2), vdso, kernels };
    // SAFETY: the high area is free beyond the image's own parts, and so is the low one, since no
    // guest is loaded yet.
    let mut task = unsafe {
        let mut stacks = Stacks::with_blocks(layout.in_high(STACKS), 0);
        let mailbox = stacks.allocate().unwrap_or_else(|_| no_address_space());
        mailbox.adopt();
        create_task(&host, handoff, stacks, mailbox)
    };
    task.recorder.machine.cpu.set_vectors(&VectorState::INITIAL);
    task
}

/// The process that we are in.
pub struct Host<'a> {
    pub layout: Layout,
    /// `AT_HWCAP2`.
    pub capabilities: u64,
    /// Its address, or 0.
    pub vdso: u64,
    /// The kernel's mappings that are not the guest's.
    pub kernels: &'a [Range<u64>],
}

/// Makes the recorder, and the calling thread's task, whose turn it then is.
///
/// # Safety
/// The layout's areas must be free but for the image, its heap and `stacks`. Call it once.
pub unsafe fn create_task(
    host: &Host,
    handoff: &Handoff,
    stacks: Stacks,
    mailbox: &'static Mailbox,
) -> Task {
    let Host { layout, capabilities, vdso, kernels } = *host;
    let page = layout.in_high(CONTROL..CONTROL + Control::SIZE as u64);
    // SAFETY: the caller's promise. `Space` keeps the guest away from the kernel's mappings. The
    // shared values are used only during turns.
    unsafe {
        sys::map_over(
            &page,
            sys::READ_WRITE,
            k::MAP_SHARED,
            Some((handoff.descriptors.control, 0)),
        )
        .unwrap_or_else(|_| no_address_space());
        TURN.reset(mailbox);
        let mut machine = Machine::new(layout, capabilities).unwrap_or_else(|_| no_address_space());
        let level = Level::from_number(handoff.settings.level);
        (machine.cpu.count.0, machine.cpu.components) = (handoff.count, level.components());
        machine.translator.unused_features = Features::hidden_at(level);
        let process = Shared::new(Process {
            count: 0,
            next_thread: handoff.resumed.map_or(1, |it| it.next_thread),
            live_threads: 1,
            actions: [Action::default(); 65],
            descriptors: Descriptors::new(handoff.descriptors, &handoff.standard),
            limits: Limits(handoff.limits),
            borrows_memory: false,
        });
        let recorder = Shared::new(Recorder {
            machine,
            layout,
            log: Log::new(&*(page.start as *const Control), layout.high + RING),
            space: Space::new(layout, layout.in_high(ALIASES), kernels.iter().cloned()),
            settings: handoff.settings,
            schedule: Schedule::new(handoff.settings.chaos, handoff.task.process),
            stacks,
            births: Vec::new(),
            clock: Clock::new(vdso),
            sharing: Sharing::default(),
            appearance: Appearance::default(),
            current: (handoff.task, process.clone()),
            tasks: 1,
            noted: BTreeSet::new(),
            visit: None,
            window: Window::UNBOUNDED,
            search: None,
        });
        if handoff.task.process == 0 {
            STAMPS.store(page.start as *mut Control, Relaxed);
        }
        let mut task = Task::new(recorder, process, mailbox, handoff.task);
        task.tid = kernel::thread_id();
        task
    }
}

/// The first program inherits its mask and its ignored signals from whoever started `record`.
fn take_over_signals(task: &mut Task, handoff: &Handoff) {
    // SAFETY: the kernel writes one word.
    let _ = unsafe {
        sys::call(
            Sysno::rt_sigprocmask,
            [k::SIG_BLOCK.into(), sys::input(&!0u64), sys::output(&mut task.mask), 8],
        )
    };
    task.mask = handoff.resumed.map_or(task.mask, |it| it.mask);
    for signal in signals::catchable() {
        let is_ignored = handoff.resumed.map_or_else(
            || signals::real_action(signal).handler == IGNORE,
            |resumed| resumed.ignored & bit(signal) != 0,
        );
        let action = Action { handler: is_ignored.into(), ..Action::default() };
        task.process.actions[signal as usize] = action;
        // Setting it again would drop a pending signal.
        if signals::is_caught(signal, &action) {
            signals::install(signal, &action);
        }
    }
    // The loader's copies may fault.
    task.mailbox.set_mask(!0);
}

fn log_start(task: &mut Task, handoff: &Handoff, launch: &Launch, host: &Start) {
    let (recorder, chain) = (&mut *task.recorder, handoff.resumed.and_then(|it| it.chain));
    recorder.log.open(handoff.task.process);
    recorder.choose_window(handoff.task.process);
    (recorder.log.count, recorder.log.chain) = (handoff.count, Chain(chain.unwrap_or(0)));
    if chain.is_none() {
        recorder.log_start(task.id, task.tid, false);
    }
    let (path, mut command) = (kernel::path_of(launch.program.fd.0), terminated(launch.arguments));
    command.truncate(MAX_EVENT_DATA);
    recorder.log(Kind::Exec {
        path: if path.is_empty() { launch.path } else { &path },
        command: &command,
    });
    let loaded = recorder.load(launch, host);
    if let Some(resumed) = handoff.resumed {
        let call = Syscall {
            number: resumed.number,
            arity: 3,
            arguments: resumed.arguments,
            path: launch.path,
            outcome: Outcome::Replaced,
        };
        recorder.complete(Kind::Syscall(call));
    }
    if chain.is_none() {
        recorder.log(Kind::Ready);
    }
    match loaded {
        Ok(()) => {}
        Err(errno) if handoff.resumed.is_none() => refuse(Refusal::Errno(errno.into_raw())),
        // The kernel too has no way back by now.
        Err(_) => task.die(k::SIGSEGV),
    }
}
