//! Finds out what a path would run, with the checks that `execve` makes.

use alloc::format;
use alloc::vec::Vec;

use linux_raw_sys::general as k;
use pinball_engine::sys::{self, Errno};
use pinball_link::Refusal;

use super::elf::{Elf, NOT_A_PROGRAM};
use super::privileges::Credentials;
use super::{binfmt, busy};
use crate::host::files::{self, CWD, Fd};
use crate::host::hidden;
use crate::host::limits::RaisedLimits;

/// As much of a script as the kernel reads, and as many scripts as it follows.
const FIRST_BYTES: usize = 256;
const MOST_SCRIPTS: usize = 5;
const ST_NOEXEC: u64 = 8;

fn failed(errno: Errno) -> Refusal {
    Refusal::Errno(errno.into_raw())
}

fn in_interpreter(refusal: Refusal) -> Refusal {
    if let Refusal::Errno(errno) = refusal { Refusal::Interpreter(errno) } else { refusal }
}

fn read(fd: &Fd, offset: u64, length: usize) -> Vec<u8> {
    let mut bytes = alloc::vec![0; length];
    let got = sys::read_at(fd.0, &mut bytes, offset).unwrap_or(0);
    bytes.truncate(got);
    bytes
}

/// An ELF file that is open.
pub struct Program {
    pub fd: Fd,
    pub elf: Elf,
}

impl Program {
    pub fn read(fd: Fd) -> Result<Self, Refusal> {
        Elf::parse(|offset, length| read(&fd, offset, length)).map(|elf| Self { fd, elf })
    }

    /// The dynamic loader that it names.
    pub fn interpreter(&self) -> Result<Option<Self>, Refusal> {
        let Some((offset, size)) = self.elf.interpreter_path() else { return Ok(None) };
        let bytes = read(&self.fd, offset, size.min(k::PATH_MAX.into()) as usize);
        let path = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        let opened = ExecPath::relative(path).open();
        opened.and_then(|(fd, _)| Self::read(fd)).map(Some).map_err(in_interpreter)
    }
}

/// A path as `execveat` takes it.
pub struct ExecPath<'a> {
    pub directory: i32,
    pub path: &'a [u8],
    pub flags: u32,
}

impl<'a> ExecPath<'a> {
    pub fn relative(path: &'a [u8]) -> Self {
        Self { directory: CWD, path, flags: 0 }
    }

    fn is_by_descriptor(&self) -> bool {
        self.directory != CWD && !self.path.starts_with(b"/")
    }

    /// The name that a script's interpreter and the auxiliary vector get.
    pub fn shown(&self) -> Vec<u8> {
        if !self.is_by_descriptor() {
            return self.path.into();
        }
        let slash = if self.path.is_empty() { "" } else { "/" };
        [format!("/dev/fd/{}{slash}", self.directory).as_bytes(), self.path].concat()
    }

    fn open(&self) -> Result<(Fd, k::stat), Refusal> {
        let (_raised, directory) = (RaisedLimits::new(), self.directory);
        let (path, flags) = match self.path.is_empty() && self.flags & k::AT_EMPTY_PATH != 0 {
            true => {
                (files::status(directory).map(|_| files::link_to(directory)).map_err(failed)?, 0)
            }
            false => (files::c_string(self.path), self.flags & k::AT_SYMLINK_NOFOLLOW),
        };
        let status = files::status_at(directory, &path, flags).map_err(failed)?;
        match status.st_mode & k::S_IFMT {
            k::S_IFREG => files::check_access(directory, &path, k::X_OK),
            k::S_IFLNK => Err(Errno::ELOOP),
            _ => Err(Errno::EACCES),
        }
        .map_err(failed)?;
        let fd = files::open(directory, &path, k::O_RDONLY).map_err(|errno| match errno {
            Errno::EACCES => Refusal::Unreadable,
            _ => failed(errno),
        })?;
        if files::mount_flags(fd.0) & ST_NOEXEC != 0 {
            return Err(failed(Errno::EACCES));
        } else if busy::is_open_for_writing(fd.0) {
            return Err(failed(Errno::ETXTBSY));
        }
        Ok((hidden::duplicate(fd.0).map_err(failed)?, status))
    }

    /// Follows `#!` lines and the rules of `binfmt_misc`, which add to `arguments`. `substitute` may name the descriptor of another
    /// file for one that is found.
    pub fn resolve(
        &self,
        arguments: &mut Vec<Vec<u8>>,
        substitute: impl Fn(&k::stat) -> Option<i32>,
    ) -> Result<Program, Refusal> {
        let (mut opened, mut name) = (self.open()?, self.shown());
        for _ in 0..=MOST_SCRIPTS {
            if let Some(directory) = substitute(&opened.1) {
                opened = ExecPath { directory, path: b"", flags: k::AT_EMPTY_PATH }.open()?;
            }
            let start = read(&opened.0, 0, FIRST_BYTES);
            let (mut words, replaced) = match parse_shebang(&start)? {
                Some(words) => (words, ..1),
                None => match Program::read(opened.0) {
                    Ok(program) => {
                        Credentials::for_program(program.fd.0).map_err(|_| Refusal::Privileged)?;
                        return Ok(program);
                    }
                    Err(refusal) => {
                        let rule = binfmt::find(&name, &start).ok_or(refusal)?;
                        (alloc::vec![rule.interpreter], ..usize::from(!rule.keeps_first_argument))
                    }
                },
            };
            // The interpreter could not open the script by that name.
            if self.is_by_descriptor()
                && files::fcntl(self.directory, files::Fcntl::GetFd, 0) == Ok(1)
            {
                return Err(failed(Errno::ENOENT));
            }
            opened = ExecPath::relative(&words[0]).open().map_err(in_interpreter)?;
            words.push(core::mem::take(&mut name));
            name.clone_from(&words[0]);
            arguments.splice(replaced, words);
        }
        Err(failed(Errno::ELOOP))
    }
}

/// The interpreter of a script, and its one argument if it has any. `None` if it is no script.
fn parse_shebang(start: &[u8]) -> Result<Option<Vec<Vec<u8>>>, Refusal> {
    let Some(rest) = start.strip_prefix(b"#!") else { return Ok(None) };
    let line = rest.split(|&byte| byte == b'\n' || byte == 0).next().unwrap_or_default();
    let words: Vec<_> = trim(line).splitn(2, is_blank).map(|word| trim(word).to_vec()).collect();
    if words[0].is_empty() { Err(NOT_A_PROGRAM) } else { Ok(Some(words)) }
}

fn is_blank(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

fn trim(text: &[u8]) -> &[u8] {
    let start = text.iter().position(|byte| !is_blank(byte)).unwrap_or(text.len());
    &text[start..text.iter().rposition(|byte| !is_blank(byte)).map_or(start, |last| last + 1)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_after_a_scripts_interpreter_is_one_argument() {
        let words = parse_shebang(b"#! /bin/env\t-S a  b \nrest").unwrap().unwrap();
        assert_eq!(words, [&b"/bin/env"[..], b"-S a  b"]);
        assert_eq!(parse_shebang(b"#!/bin/sh\r\n"), Ok(Some(vec![b"/bin/sh\r".into()])));
        assert_eq!(parse_shebang(b"#! \n"), Err(NOT_A_PROGRAM));
        assert_eq!(parse_shebang(b"\x7fELF"), Ok(None));
    }
}
