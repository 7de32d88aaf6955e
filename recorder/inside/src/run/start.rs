//! From the image's start to the guest's first instruction.

use alloc::vec::Vec;
use core::ffi::CStr;

use linux_raw_sys::auxvec::{AT_HWCAP2, AT_SYSINFO_EHDR};
use linux_raw_sys::general::SIGSEGV;
use pinball_engine::cpuid::Level;
use pinball_engine::fault::Action;
use pinball_engine::layout::{Layout, USER_END, page_of};
use pinball_engine::vector::VectorState;
use pinball_engine::{Snapshot, sys};
use pinball_format::event::{Kind, MAX_EVENT_DATA, Outcome, Syscall};
use pinball_format::wire;
use pinball_guest::GuestRange;
use pinball_link::places::{ATTACHMENT, BLOCK, STACKS};
use pinball_link::{Attachment, Handoff, Logged, Message, Refusal};
use pinball_runtime::socket;
use pinball_runtime::start::{Start, no_address_space};

use super::setup::{Host, create_task};
use super::{main_loop, traced};
use crate::attach::take_over;
use crate::host::files::{self, Fd};
use crate::host::hidden;
use crate::host::limits::RaisedLimits;
use crate::host::signals::{self, IGNORE, bit};
use crate::host::stacks::{self, Stacks};
use crate::log;
use crate::process::elf::Elf;
use crate::process::loader::{self, Command, Launch, terminated};
use crate::process::resolve::{ExecPath, Program};
use crate::process::{busy, exit, procfs};
use crate::state::translations::SharedTranslations;
use crate::state::{AddressSpace, Task};

/// The room left around the kernel's stack and the vDSO, which stay where they are.
const KERNELS_MARGIN: u64 = 1 << 20;

fn refuse(refusal: Refusal) -> ! {
    let _ = log::send(&Message::Refused(refusal), None);
    sys::exit(126)
}

/// Loads and runs the program that the supervisor, or an `execve` of the guest's, has asked for.
///
/// # Safety
/// The kernel must just have executed the image, and `host` be what it handed over.
pub unsafe fn start_program(host: Start) -> ! {
    let owned = |strings: &[&CStr]| Vec::from_iter(strings.iter().map(|it| it.to_bytes().to_vec()));
    let (mut arguments, mut environment) = (owned(&host.arguments), owned(&host.environment));
    let Some(mut handoff) = environment.pop().and_then(|last| Handoff::from_variable(&last)) else {
        let _ = sys::write_all(2, b"pinball: this is the recorder's image, not the recorded program; run that by its own path\n");
        sys::exit(126)
    };
    hidden::make_current(&handoff.descriptors);
    let raised = RaisedLimits::new();
    let program = match handoff.descriptors.program {
        -1 => ExecPath::relative(&handoff.path).resolve(&mut arguments, |_| None),
        fd => Program::read(Fd(fd)),
    };
    let program = program.unwrap_or_else(|refusal| refuse(refusal));
    let interpreter = program.interpreter().unwrap_or_else(|refusal| refuse(refusal));
    handoff.descriptors.program = program.fd.0;
    busy::mark_running(program.fd.0);
    procfs::mark_program(program.fd.0);

    let layout = layout_for(&program.elf, &host);
    let mut pinball = handoff.resumed.is_none().then(PinballRequest::send);
    // SAFETY: the caller's promise.
    let mut task = unsafe { create_first_task(&host, &handoff, layout) };
    // The search for a symbol needs the socket for answers of its own.
    if let Some(request) = pinball.take_if(|_| handoff.settings.logged != Logged::All) {
        request.wait();
    }
    take_over_signals(&mut task, &handoff);
    let command = Command { path: &handoff.path, arguments: &arguments, environment: &environment };
    let level = Level::from_number(handoff.settings.level);
    let launch = Launch {
        program: &program,
        interpreter: interpreter.as_ref(),
        command,
        level,
        host: &host,
    };
    load_and_log(&mut task, &handoff, &launch);
    drop((interpreter, raised));
    pinball.into_iter().for_each(PinballRequest::wait);
    let AddressSpace { guest, translations, layout, range, .. } = &mut *task.space;
    // The search's breakpoints decide whether translations can be shared.
    range.before_run(guest, task.thread.ids());
    *translations = {
        let key = Snapshot::key(&files::path_of(program.fd.keep()), *layout, level);
        SharedTranslations::adopt(guest, key, &handoff.settings)
    };
    task.space.publish_card();
    task.thread.mailbox.set_mask(task.thread.mask);
    handoff.resumed.inspect(|resumed| traced::after_exec(&mut task, resumed.number));
    main_loop::run(&mut task)
}

/// No pinball is made for a program that cannot run, and no program runs without its pinball. It is
/// loaded while the supervisor makes that.
struct PinballRequest(sys::Result);

impl PinballRequest {
    fn send() -> Self {
        Self(log::send(&Message::Recordable, None))
    }

    fn wait(self) {
        if !matches!(self.0.and_then(|_| socket::receive(hidden::socket(), &mut [0])), Ok((1, _))) {
            sys::exit(125);
        }
    }
}

fn layout_for(program: &Elf, host: &Start) -> Layout {
    let mut fixed: Vec<_> =
        program.ranges().filter(|_| program.is_fixed).map(|it| it.raw()).collect();
    fixed.sort_unstable_by_key(|range| range.start);
    let layout = Layout::avoiding(&fixed).filter(|it| it.high == host.base);
    layout.unwrap_or_else(|| refuse(Refusal::NoRoom))
}

/// # Safety
/// As for [`start_program`], and the layout must be the program's.
unsafe fn create_first_task(host: &Start, handoff: &Handoff, layout: Layout) -> Task<'static> {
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
        let mut stacks = Stacks::new(layout.in_high(STACKS), 0);
        let mailbox = stacks.allocate().unwrap_or_else(|_| no_address_space());
        stacks::use_for_signals(mailbox);
        stacks::clear_at_exit(mailbox);
        create_task(&host, handoff, stacks, mailbox)
    };
    task.guest().machine.cpu.set_vectors(&VectorState::INITIAL);
    task
}

/// The first program inherits its mask and its ignored signals from whoever started `record`.
fn take_over_signals(Task { thread, space }: &mut Task, handoff: &Handoff) {
    let inherited = signals::set_real_mask(!0);
    thread.mask = handoff.resumed.map_or(inherited, |it| it.mask);
    for signal in signals::catchable() {
        let is_ignored = match handoff.resumed {
            Some(resumed) => resumed.ignored & bit(signal) != 0,
            None => signals::real_action(signal).handler == IGNORE,
        };
        space
            .process
            .inherit_action(signal, Action { handler: is_ignored.into(), ..Action::default() });
    }
    // This opens the signals that the loader's copies can raise.
    thread.mailbox.set_mask(!0);
}

fn load_and_log(task: &mut Task, handoff: &Handoff, launch: &Launch) {
    let (AddressSpace { guest, range, appearance, .. }, (id, tid)) =
        (&mut *task.space, task.thread.ids());
    let digest = handoff.resumed.and_then(|it| it.chain);
    guest.log.channel.open(id.process);
    range.begin_process(guest, id.process);
    match digest {
        Some(digest) => guest.log.resume(id, handoff.count, digest),
        None => guest.log.start(&guest.machine.cpu, id, tid, false),
    }
    let (path, mut command) =
        (files::path_of(launch.program.fd.0), terminated(launch.command.arguments));
    command.truncate(MAX_EVENT_DATA);
    guest.log_event(Kind::Exec {
        path: if path.is_empty() { &handoff.path } else { &path },
        command: &command,
    });
    let loaded = loader::load(guest, launch);
    if let Some(resumed) = handoff.resumed {
        let (number, arguments, path) = (resumed.number, resumed.arguments, &handoff.path);
        guest.complete(Kind::Syscall(Syscall {
            number,
            arity: 3,
            arguments,
            path,
            outcome: Outcome::Replaced,
        }));
    }
    if digest.is_none() {
        guest.log_event(Kind::Ready);
    }
    match loaded {
        Ok(shown) => *appearance = Some(shown),
        Err(errno) if handoff.resumed.is_none() => refuse(Refusal::Errno(errno.into_raw())),
        // The kernel too has no way back by now.
        Err(_) => exit::kill_process(task, &signals::bare_info(SIGSEGV, 0)),
    }
}

/// Runs thread number `index` of a running process, on the stack of its block.
///
/// # Safety
/// The image must be loaded and relocated at `base`, with its heap, `length` bytes of an
/// [`Attachment`] and a zeroed block for each thread in their places, and the rest of the engine's
/// areas free. Each thread of the process must call this once.
pub unsafe fn start_attached(base: u64, length: usize, index: usize) -> ! {
    // SAFETY: the caller's promise.
    let mut task = unsafe {
        let mailbox = stacks::mailbox_around(base + STACKS.start + index as u64 * BLOCK);
        if index == 0 {
            let bytes = core::slice::from_raw_parts((base + ATTACHMENT) as *const u8, length);
            let (mut attachment, _) =
                wire::decode::<Attachment>(bytes).expect("the injector made it");
            let (channel, layout) =
                (Fd(attachment.channel), Layout { low: attachment.low, high: base });
            take_over::complete_handoff(&mut attachment, &channel);
            let (capabilities, vdso) = (attachment.capabilities, attachment.stubs.vdso.start.0);
            let stacks = Stacks::new(layout.in_high(STACKS), attachment.threads.len());
            let host = Host { layout, capabilities, vdso, kernels: &[] };
            let mut task = create_task(&host, &attachment.handoff, stacks, mailbox);
            take_over::main_thread(&mut task, attachment, channel);
            task
        } else {
            take_over::other_thread(mailbox, index)
        }
    };
    task.thread.mailbox.set_mask(task.thread.mask);
    main_loop::run(&mut task)
}
