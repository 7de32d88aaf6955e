//! The code that goes into the padding at the end of a process's vDSO. Something must run the last
//! instructions after our own memory has gone, so these bytes stay there.

use std::arch::global_asm;
use std::fs::File;
use std::mem::offset_of;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use object::read::elf::{ElfFile64, FileHeader};
use object::{LittleEndian as LE, Object, ObjectSymbol};
use pinball_engine::fault::UserContext;
use pinball_guest::GuestAddr;
use pinball_link::{ATTACHABLE_COMPONENTS, Resume, Stubs};

use super::obstacle::Obstacle;

const ROOM: usize = 224;
/// Where the stubs for functions start, 8 bytes apart, and their names.
const FUNCTIONS_AT: usize = 128;
const FUNCTIONS: [&str; 6] =
    ["clock_gettime", "gettimeofday", "time", "getcpu", "clock_getres", "getrandom"];
/// Where the guest's own call is.
const WAIT_AT: usize = 104;
/// Where the rest of a transfer that was cut short is made.
const TRANSFER_AT: usize = 192;

// See `Stubs` and `Continuation`. The return through the frame is spelt as unwinders expect it. `getrandom`
// answers the question for its state's size as a kernel without that function would.
global_asm!(
    ".pushsection .rodata",
    ".globl pinball_stubs",
    ".hidden pinball_stubs",
    "pinball_stubs:",
    "    syscall",
    "    cmp ebx, {returning}",
    "    je 2f",
    "    mov eax, {set_mask}",
    "    mov edi, {how}",
    "    lea rsi, [rsp + 56 + {mask}]",
    "    xor edx, edx",
    "    mov r10d, 8",
    "    syscall",
    "    cmp ebx, {waiting}",
    "    je 4f",
    "    mov rcx, [rsp + 56 + {vectors}]",
    "    mov eax, {components}",
    "    xrstor64 [rcx]",
    "    add rsp, 56 + {general}",
    "    pop r8; pop r9; pop r10; pop r11; pop r12; pop r13; pop r14; pop r15",
    "    pop rdi; pop rsi; pop rbp; pop rbx; pop rdx; pop rax; pop rcx",
    "    iretq",
    "4:  pop rax; pop rdi; pop rsi; pop rdx; pop r10; pop r8; pop r9",
    ".org pinball_stubs + {wait_at}, 0x90",
    "    syscall",
    "    mov [rsp + {rax}], rax",
    "2:  mov rax, {sigreturn}",
    "    syscall",
    ".org pinball_stubs + {functions_at}, 0xcc",
    "    mov eax, {clock_gettime}; syscall; ret",
    "    mov eax, {gettimeofday}; syscall; ret",
    "    mov eax, {time}; syscall; ret",
    "    mov eax, {getcpu}; syscall; ret",
    "    mov eax, {clock_getres}; syscall; ret",
    "    cmp r8, -1; je 3f",
    "    mov eax, {getrandom}; syscall; ret",
    "3:  mov rax, -{absent}; ret",
    ".org pinball_stubs + {transfer_at}, 0xcc",
    "    syscall",
    "    pop rcx",
    "    test rax, rax; jns 5f",
    "    xor eax, eax",
    "5:  add rax, rcx",
    "    pop rdi; pop rsi; pop rdx; pop r10; popfq; pop rcx; pop rsp",
    "    jmp rcx",
    ".org pinball_stubs + {room}, 0xcc",
    ".popsection",
    returning = const Resume::Sigreturn as u32,
    waiting = const Resume::AfterCall as u32,
    vectors = const offset_of!(UserContext, vectors),
    general = const offset_of!(UserContext, general),
    components = const ATTACHABLE_COMPONENTS,
    set_mask = const libc::SYS_rt_sigprocmask,
    how = const libc::SIG_SETMASK,
    mask = const offset_of!(UserContext, mask),
    rax = const offset_of!(UserContext, general) + 8 * UserContext::RAX,
    sigreturn = const libc::SYS_rt_sigreturn,
    clock_gettime = const libc::SYS_clock_gettime,
    gettimeofday = const libc::SYS_gettimeofday,
    time = const libc::SYS_time,
    getcpu = const libc::SYS_getcpu,
    clock_getres = const libc::SYS_clock_getres,
    getrandom = const libc::SYS_getrandom,
    absent = const libc::ENOSYS,
    wait_at = const WAIT_AT,
    functions_at = const FUNCTIONS_AT,
    transfer_at = const TRANSFER_AT,
    room = const ROOM,
);

unsafe extern "C" {
    #[link_name = "pinball_stubs"]
    safe static CODE: [u8; ROOM];
}

pub struct Vdso {
    pub stubs: Stubs,
    /// Some `syscall` instruction of its own.
    pub syscall: u64,
}

impl Vdso {
    pub fn read(memory: &File, range: Range<u64>) -> Result<Self, Obstacle> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        memory.read_exact_at(&mut bytes, range.start)?;
        Self::parse(&bytes, range.start).ok_or(Obstacle::Lacks("a vDSO with 224 bytes to spare"))
    }

    fn parse(bytes: &[u8], start: u64) -> Option<Self> {
        let (file, used) = (ElfFile64::<LE>::parse(bytes).ok()?, bytes.len().checked_sub(ROOM)?);
        let header = file.elf_header();
        let table_size = u64::from(header.e_shnum(LE)) * u64::from(header.e_shentsize(LE));
        if header.e_shoff(LE) + table_size > used as u64 {
            return None;
        }
        let (start, exit) = (GuestAddr(start), GuestAddr(start + used as u64));
        let redirects = FUNCTIONS.iter().enumerate().filter_map(|(index, name)| {
            let name = format!("__vdso_{name}");
            let symbol = file.dynamic_symbols().find(|symbol| symbol.name() == Ok(&name))?;
            Some((start + symbol.address(), exit + (FUNCTIONS_AT + 8 * index) as u64))
        });
        let (wait, redirects) = (exit + WAIT_AT as u64, redirects.collect());
        let text = file.section_by_name(".text").map(|it| object::ObjectSection::address(&it))?;
        let found = bytes.get(text as usize..)?.windows(2).position(|pair| pair == [0x0f, 0x05])?;
        let stubs =
            Stubs { vdso: start..wait, exit, wait, transfer: exit + TRANSFER_AT as u64, redirects };
        Some(Self { stubs, syscall: start.0 + text + found as u64 })
    }

    pub fn add_stubs(&self, memory: &File) -> Result<(), Obstacle> {
        let written = memory.write_all_at(&CODE, self.stubs.exit.0);
        written.map_err(|_| Obstacle::Lacks("writes to code through /proc/PID/mem"))
    }
}
