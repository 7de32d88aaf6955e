//! Finds out what a path would run, with the checks that `execve` makes.

use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general as k;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64};
use pinball_engine::layout::{PAGE, USER_END, pages_of};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_link::Refusal;

use crate::descriptors::duplicate_high;
use crate::kernel::{self, Fd};
use crate::limits::Lifted;

/// As much of a script as the kernel reads, and as many as it follows.
const FIRST_BYTES: usize = 256;
const MOST_SCRIPTS: usize = 5;
const NOT_A_PROGRAM: Refusal = Refusal::Errno(linux_raw_sys::errno::ENOEXEC as i32);

fn failed(errno: Errno) -> Refusal {
    Refusal::Errno(errno.into_raw())
}

fn in_interpreter(refusal: Refusal) -> Refusal {
    if let Refusal::Errno(errno) = refusal { Refusal::Interpreter(errno) } else { refusal }
}

/// An x86-64 ELF file that can be loaded.
pub struct Elf {
    pub fd: Fd,
    pub header: FileHeader64<LE>,
    pub segments: Vec<ProgramHeader64<LE>>,
}

impl Elf {
    pub fn read(fd: Fd) -> Result<Self, Refusal> {
        let bytes = read(&fd, 0, size_of::<FileHeader64<LE>>())?;
        let (&header, _) =
            object::pod::from_bytes::<FileHeader64<LE>>(&bytes).map_err(|()| NOT_A_PROGRAM)?;
        let (machine, count) = (header.e_machine.get(LE), usize::from(header.e_phnum.get(LE)));
        if header.e_ident.magic != elf::ELFMAG {
            return Err(NOT_A_PROGRAM);
        } else if machine != elf::EM_X86_64 && machine != elf::EM_386 {
            return Err(Refusal::Foreign);
        } else if machine == elf::EM_386 || header.e_ident.class != elf::ELFCLASS64 {
            return Err(Refusal::Narrow);
        }
        let bytes = read(&fd, header.e_phoff.get(LE), count * size_of::<ProgramHeader64<LE>>())?;
        let segments =
            object::pod::slice_from_bytes(&bytes, count).map_err(|()| NOT_A_PROGRAM)?.0.to_vec();
        let program = Self { fd, header, segments };
        let is_sound = |segment: &ProgramHeader64<LE>| {
            let (address, size) = (segment.p_vaddr.get(LE), segment.p_memsz.get(LE));
            address.saturating_add(size) <= USER_END
                && segment.p_filesz.get(LE) <= size
                && address % PAGE == segment.p_offset.get(LE) % PAGE
        };
        let is_runnable = [elf::ET_EXEC, elf::ET_DYN].contains(&header.e_type.get(LE));
        if is_runnable && !program.span().is_empty() && program.loads().all(is_sound) {
            Ok(program)
        } else {
            Err(NOT_A_PROGRAM)
        }
    }

    pub fn loads(&self) -> impl Iterator<Item = &ProgramHeader64<LE>> {
        self.segments
            .iter()
            .filter(|it| it.p_type.get(LE) == elf::PT_LOAD && it.p_memsz.get(LE) != 0)
    }

    pub fn is_fixed(&self) -> bool {
        self.header.e_type.get(LE) == elf::ET_EXEC
    }

    /// The pages of each segment, before any shift.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.loads().map(|it| {
            pages_of(&(it.p_vaddr.get(LE)..it.p_vaddr.get(LE).saturating_add(it.p_memsz.get(LE))))
        })
    }

    pub fn span(&self) -> Range<u64> {
        self.ranges()
            .reduce(|all, next| all.start.min(next.start)..all.end.max(next.end))
            .unwrap_or(0..0)
    }

    /// The dynamic loader that it names.
    pub fn interpreter(&self) -> Result<Option<Self>, Refusal> {
        let Some(named) = self.segments.iter().find(|it| it.p_type.get(LE) == elf::PT_INTERP)
        else {
            return Ok(None);
        };
        let bytes = read(
            &self.fd,
            named.p_offset.get(LE),
            named.p_filesz.get(LE).min(k::PATH_MAX.into()) as usize,
        )?;
        let path = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        open_executable(kernel::HERE, path, 0)
            .and_then(|(fd, _)| Self::read(fd))
            .map(Some)
            .map_err(in_interpreter)
    }
}

fn read(fd: &Fd, offset: u64, length: usize) -> Result<Vec<u8>, Refusal> {
    let mut bytes = alloc::vec![0; length];
    let got = sys::read_at(fd.0, &mut bytes, offset).map_err(|_| NOT_A_PROGRAM)?;
    bytes.truncate(got);
    Ok(bytes)
}

fn open_executable(directory: i32, path: &[u8], flags: u32) -> Result<(Fd, k::stat), Refusal> {
    const EXECUTE: u64 = 1;
    let _lifted = Lifted::new();
    let is_itself = path.is_empty() && flags & k::AT_EMPTY_PATH != 0;
    let path = if is_itself { kernel::link_to(directory) } else { kernel::text(path) };
    let status = kernel::status_at(
        directory,
        &path,
        if is_itself { 0 } else { flags & k::AT_SYMLINK_NOFOLLOW },
    )
    .map_err(failed)?;
    if !kernel::is_regular(&status) {
        return Err(failed(if status.st_mode & k::S_IFMT == k::S_IFLNK {
            Errno::ELOOP
        } else {
            Errno::EACCES
        }));
    }
    kernel::plain(Sysno::faccessat, [directory as u64, sys::input(&*path), EXECUTE])
        .map_err(failed)?;
    let fd = kernel::open(directory, &path, k::O_RDONLY).map_err(|errno| {
        if errno == Errno::EACCES { Refusal::Unreadable } else { failed(errno) }
    })?;
    Ok((duplicate_high(fd.0).map_err(failed)?, status))
}

/// A path as `execveat` takes it.
pub struct Named<'a> {
    pub directory: i32,
    pub path: &'a [u8],
    pub flags: u32,
}

impl Named<'_> {
    /// The name that a script's interpreter and the auxiliary vector get.
    pub fn shown(&self) -> Vec<u8> {
        if self.directory == kernel::HERE || self.path.starts_with(b"/") {
            return self.path.into();
        }
        let slash = if self.path.is_empty() { "" } else { "/" };
        [alloc::format!("/dev/fd/{}{slash}", self.directory).as_bytes(), self.path].concat()
    }
}

/// Follows `#!` lines, which add to `arguments`. `substitute` may name another file for one found.
pub fn resolve(
    named: &Named,
    arguments: &mut Vec<Vec<u8>>,
    substitute: impl Fn(&k::stat) -> Option<i32>,
) -> Result<Elf, Refusal> {
    let (mut opened, mut name) =
        (open_executable(named.directory, named.path, named.flags)?, named.shown());
    for _ in 0..=MOST_SCRIPTS {
        if let Some(other) = substitute(&opened.1) {
            opened = open_executable(other, b"", k::AT_EMPTY_PATH)?;
        }
        let (fd, status) = opened;
        let head = read(&fd, 0, FIRST_BYTES)?;
        let Some(line) = head
            .strip_prefix(b"#!")
            .and_then(|rest| rest.split(|&byte| byte == b'\n' || byte == 0).next())
        else {
            let program = Elf::read(fd)?;
            let sets_group = status.st_mode & (k::S_ISGID | k::S_IXGRP) == k::S_ISGID | k::S_IXGRP;
            return if status.st_mode & k::S_ISUID != 0 || sets_group {
                Err(Refusal::Privileged)
            } else {
                Ok(program)
            };
        };
        let mut words = trim(line).splitn(2, is_blank).map(|word| trim(word).to_vec());
        let interpreter = words.next().filter(|it| !it.is_empty()).ok_or(NOT_A_PROGRAM)?;
        arguments.splice(..1, core::iter::once(interpreter.clone()).chain(words).chain([name]));
        (opened, name) =
            (open_executable(kernel::HERE, &interpreter, 0).map_err(in_interpreter)?, interpreter);
    }
    Err(failed(Errno::ELOOP))
}

fn is_blank(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

fn trim(text: &[u8]) -> &[u8] {
    let start = text.iter().position(|byte| !is_blank(byte)).unwrap_or(text.len());
    &text[start..text.iter().rposition(|byte| !is_blank(byte)).map_or(start, |last| last + 1)]
}
