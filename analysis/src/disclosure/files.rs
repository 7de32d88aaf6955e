//! The files whose contents a pinball holds.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use pinball_format::PageStore;
use pinball_format::event::{Kind, Outcome, Syscall};
use rangemap::RangeMap;
use serde::Serialize;

use super::credentials;
use crate::descriptors::{Descriptors, as_path, source_of};

/// Where `stat` and `statx` have a file's size.
const STAT_SIZE: usize = 48;
const STATX_SIZE: usize = 40;

#[derive(Default, Serialize)]
pub struct File {
    pub path: String,
    /// Those that the pinball holds. What was read twice counts twice, up to the size.
    pub bytes: u64,
    /// Of the whole file, if the pinball shows it.
    pub size: Option<u64>,
    pub mapped: bool,
    /// Its name looks like one, or it holds a private key.
    pub credential: bool,
}

pub struct Files<'a> {
    pub other_bytes: u64,
    pages: &'a PageStore,
    all: BTreeMap<PathBuf, File>,
    /// The data files in memory, whose pages are logged when they are used. It is not kept for each
    /// process, since a child has its parent's.
    mappings: RangeMap<u64, PathBuf>,
    /// The file that the call in progress has mapped.
    mapped: Option<PathBuf>,
    /// The paths by which mapped files were opened, each with the real one.
    links: BTreeMap<PathBuf, PathBuf>,
    loaded: BTreeSet<(PathBuf, u128)>,
    /// What the call in progress has written: its first bytes, and whether a key is among the rest.
    written: Vec<u8>,
    has_key: bool,
}

impl<'a> Files<'a> {
    pub fn new(pages: &'a PageStore) -> Self {
        let (all, mappings, mapped, links, loaded, written) = Default::default();
        Self {
            other_bytes: 0,
            pages,
            all,
            mappings,
            mapped,
            links,
            loaded,
            written,
            has_key: false,
        }
    }

    pub fn follow(&mut self, descriptors: &Descriptors, kind: &Kind) {
        match *kind {
            Kind::Map { range, .. } if range.range().is_empty() => {}
            Kind::Map { range, name: name @ [b'/', ..], .. } => {
                self.all.entry(as_path(name).into()).or_default().mapped = true;
                self.mappings.insert(range.range(), as_path(name).into());
                self.mapped = Some(as_path(name).into());
            }
            Kind::Map { range, .. } => self.mappings.remove(range.range()),
            Kind::Load { range, source } => {
                let path = self
                    .mappings
                    .get(&range.start)
                    .filter(|&it| self.loaded.insert((it.clone(), source.object.0)));
                if let Some(file) = path.and_then(|it| self.all.get_mut(it)) {
                    file.bytes = file.bytes.saturating_add(range.length);
                }
            }
            Kind::Write { address, data } => {
                // A shared mapping is logged as it is read.
                if let Some(file) = self.mappings.get(&address).and_then(|it| self.all.get_mut(it))
                {
                    file.bytes = file.bytes.saturating_add(data.len() as u64);
                }
                self.written = data[..data.len().min(STAT_SIZE + 8)].into();
                self.has_key |= credentials::holds_private_key(data);
            }
            Kind::Syscall(ref call) => {
                self.call(descriptors, call);
                (self.has_key, self.mapped) = (false, None);
            }
            _ => {}
        }
    }

    fn call(&mut self, descriptors: &Descriptors, call: &Syscall) {
        let Outcome::Returned { result: result @ 0.., .. } = call.outcome else { return };
        let size_at = match call.number as i64 {
            libc::SYS_fstat | libc::SYS_newfstatat => STAT_SIZE,
            libc::SYS_statx => STATX_SIZE,
            libc::SYS_mmap => {
                let opened = source_of(call).and_then(|it| descriptors.path_of(it));
                return self.links.extend(opened.zip(self.mapped.take()).filter(|it| it.0 != it.1));
            }
            _ => {
                return source_of(call)
                    .into_iter()
                    .for_each(|it| self.read(descriptors.path_of(it), result as u64));
            }
        };
        let size = self
            .written
            .get(size_at..)
            .and_then(|it| it.first_chunk())
            .map(|&it| u64::from_le_bytes(it));
        if let Some(path) =
            descriptors.path_of(call.arguments[0] as i32).filter(|_| call.path.is_empty())
        {
            let file = self.all.entry(path).or_default();
            // The files of `/proc` claim to be empty.
            file.size = file.size.max(size.filter(|&it| it > 0));
        }
    }

    fn read(&mut self, path: Option<PathBuf>, bytes: u64) {
        let Some(file) = path.map(|it| self.all.entry(it).or_default()) else {
            return self.other_bytes = self.other_bytes.saturating_add(bytes);
        };
        (file.bytes, file.credential) =
            (file.bytes.saturating_add(bytes), file.credential || self.has_key);
    }

    pub fn finish(mut self) -> Vec<File> {
        for (link, real) in self.links {
            let Some(read) = self.all.remove(&link) else { continue };
            let file = self.all.entry(real).or_default();
            (file.bytes, file.size) = (file.bytes.max(read.bytes), file.size.max(read.size));
            file.mapped |= read.mapped;
            file.credential |= read.credential || credentials::is_path(&link.to_string_lossy());
        }
        for (id, object) in self.pages.objects().filter(|it| it.1.path.starts_with(b"/")) {
            let file = self.all.entry(as_path(&object.path).into()).or_default();
            let stored = self.pages.pieces(id).fold(0, |sum: u64, it| sum.saturating_add(it.1));
            (file.bytes, file.size, file.mapped) =
                (file.bytes.max(stored), Some(object.size), true);
        }
        let held = self.all.into_iter().filter(|(_, file)| file.bytes > 0 || file.mapped);
        let named = held.map(|(path, file)| {
            let (path, bytes) =
                (path.to_string_lossy(), file.bytes.min(file.size.unwrap_or(u64::MAX)));
            File {
                credential: file.credential || credentials::is_path(&path),
                path: path.into(),
                bytes,
                ..file
            }
        });
        named.collect()
    }
}
