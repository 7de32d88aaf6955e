//! The files that a debugger can read through `vFile`: the process's own in `/proc`, and the copies
//! in the sysroot. No other file of this machine is served.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use pinball_format::text::escape;

use super::connection::PACKET_BYTES;
use super::inferior::Inferior;
use super::packet::number;
use super::sysroot::{Sysroot, tame};
use crate::{Error, Mapping};

const NO_SUCH_FILE: &[u8] = b"F-1,2";
const MOST_OPEN: usize = 4096;

enum Open {
    Text(Vec<u8>),
    Copy(std::fs::File),
}

#[derive(Default)]
pub struct HostIo {
    open: BTreeMap<u64, Open>,
}

impl HostIo {
    pub fn answer(
        &mut self,
        (operation, arguments): (&str, &str),
        inferior: &mut Inferior,
        sysroot: &Sysroot,
    ) -> Result<Vec<u8>, Error> {
        let first = arguments.split(',').next().unwrap_or_default();
        let path = String::from_utf8_lossy(&hex::decode(first).unwrap_or_default()).into_owned();
        let numbers = Vec::from_iter(arguments.split(',').filter_map(number));
        let with_data = |data: &[u8]| [format!("F{:x};", data.len()).as_bytes(), data].concat();
        let answer = match (operation, &numbers[..]) {
            ("setfs", _) => Some(b"F0".into()),
            ("open", _) if self.open.len() < MOST_OPEN => {
                open(&path, inferior, sysroot)?.map(|file| {
                    let fd = self.open.last_key_value().map_or(3, |(last, _)| last + 1);
                    self.open.insert(fd, file);
                    format!("F{fd:x}").into()
                })
            }
            ("close", [fd]) => self.open.remove(fd).map(|_| b"F0".into()),
            ("pread", &[fd, length, offset]) => {
                let length = (length as usize).min(PACKET_BYTES / 2 - 16);
                self.open
                    .get(&fd)
                    .and_then(|file| file.read(offset, length))
                    .map(|it| with_data(&it))
            }
            ("fstat", [fd]) => self.open.get(fd).map(|file| with_data(&file.status())),
            ("readlink", _) => {
                let program = inferior
                    .modules
                    .program()
                    .filter(|_| proc_name(&path, inferior) == Some("exe"));
                program.map(|path| with_data(path.as_os_str().as_encoded_bytes()))
            }
            ("open" | "close" | "pread" | "fstat", _) => None,
            _ => Some(Vec::new()),
        };
        Ok(answer.unwrap_or(NO_SUCH_FILE.into()))
    }
}

impl Open {
    fn read(&self, offset: u64, length: usize) -> Option<Vec<u8>> {
        match self {
            Self::Text(text) => {
                Some(text.iter().skip(offset as usize).take(length).copied().collect())
            }
            Self::Copy(file) => {
                let mut bytes = vec![0; length];
                let length = std::os::unix::fs::FileExt::read_at(file, &mut bytes, offset).ok()?;
                Some(bytes[..length].into())
            }
        }
    }

    /// The protocol's `struct stat`, which is big-endian: a regular file, and its size.
    fn status(&self) -> [u8; 64] {
        let size = match self {
            Self::Text(text) => text.len() as u64,
            Self::Copy(file) => file.metadata().map_or(0, |it| it.len()),
        };
        let mut status = [0; 64];
        status[8..12].copy_from_slice(&0o100400u32.to_be_bytes());
        status[28..36].copy_from_slice(&size.to_be_bytes());
        status
    }
}

/// The last part of a path in the process's directory in `/proc`.
fn proc_name<'a>(path: &'a str, inferior: &Inferior) -> Option<&'a str> {
    path.strip_prefix(&format!("/proc/{}/", inferior.pid))?.rsplit('/').next()
}

fn open(path: &str, inferior: &mut Inferior, sysroot: &Sysroot) -> Result<Option<Open>, Error> {
    let name = proc_name(path, inferior);
    let session = inferior.session();
    Ok(match name {
        Some("maps") => Some(Open::Text(maps(&session.mappings()?).into())),
        Some("cmdline") => {
            let listed = session.recording().pinball().manifest().process(session.process());
            listed.map(|it| {
                Open::Text(
                    it.command
                        .iter()
                        .flat_map(|word| escape(word).into_bytes().into_iter().chain([0]))
                        .collect(),
                )
            })
        }
        _ => {
            // gdb asks for the loader by the name that the program gives it.
            let names = [PathBuf::from(path), sysroot.copy_of(&tame(path.as_bytes()))];
            let copy = names.into_iter().find(|path| sysroot.has_copy(path));
            copy.and_then(|path| std::fs::File::open(path).ok()).map(Open::Copy)
        }
    })
}

fn maps(mappings: &[Mapping]) -> String {
    let mut text = String::new();
    for Mapping { range, protection, source, name } in mappings {
        let right = |(bit, letter)| if protection >> bit & 1 != 0 { letter } else { '-' };
        let rights = String::from_iter("rwx".chars().enumerate().map(right));
        let (range, name) = (range.range(), escape(name));
        // gdb takes a mapping with an inode for a file's.
        let (offset, inode) = source.map_or((0, 0), |it| (it.offset, it.object.0 as u32 | 1));
        let _ = writeln!(
            text,
            "{:x}-{:x} {rights}p {offset:08x} 00:00 {inode} {name}",
            range.start, range.end
        );
    }
    text
}
