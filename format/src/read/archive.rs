//! A packed pinball: a tar archive, whose members are read where they lie.
//!
//! Nothing is ever unpacked, so a member's name leads nowhere. One that `tar` would unpack to a
//! dangerous place is refused all the same, since a user may trust an archive that we have accepted.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use tar::EntryType;

use crate::limits::MAX_FILES;
use crate::name::FileName;
use crate::problem::{Code, Problem};

const BLOCK: u64 = 512;
/// Where a header says that it is one.
const MAGIC_AT: u64 = 257;
const REMEDY: &str = "copy the file again from its source, or pack the pinball again";

/// Where each of a pinball's files lies.
pub type Members = BTreeMap<FileName, Range<u64>>;

pub fn is_archive(file: &File) -> bool {
    let mut magic = [0; 5];
    file.read_exact_at(&mut magic, MAGIC_AT).is_ok() && magic == *b"ustar"
}

/// `path` is only for messages.
pub fn index(file: &File, path: &Path) -> Result<Members, Problem> {
    let name = path.file_name().unwrap_or_default().display();
    members(file)
        .map_err(|(code, what)| Problem { remedy: REMEDY, ..Problem::new(code, name, what) })
}

fn members(file: &File) -> Result<Members, (Code, String)> {
    let unreadable = |error: io::Error| (Code::Unreadable, format!("cannot be read: {error}"));
    let size = file.metadata().map_err(unreadable)?.len();
    let cut_short = || (Code::Truncated, format!("is an archive that breaks off at byte {size}"));
    let (mut members, mut folder, mut end) = (Members::new(), None::<PathBuf>, 0);
    let mut archive = tar::Archive::new(file);
    for (number, entry) in archive.entries_with_seek().map_err(unreadable)?.enumerate() {
        let entry = entry.map_err(|_| match end + BLOCK > size {
            true => cut_short(),
            false => {
                (Code::Malformed, format!("is an archive with a damaged header at byte {end}"))
            }
        })?;
        let start = entry.raw_file_position();
        let bytes = start
            ..start.checked_add(entry.size()).filter(|&it| it <= size).ok_or_else(cut_short)?;
        end = bytes.end.next_multiple_of(BLOCK);
        let path = entry.path().map_err(unreadable)?;
        let refuse = |code, why| {
            Err((code, format!("has the member {:.200}, which {why}", path.display().to_string())))
        };
        if number >= MAX_FILES {
            return refuse(Code::OverLimit, "is one more than a pinball can have");
        } else if path
            .components()
            .any(|it| !matches!(it, Component::Normal(_) | Component::CurDir))
        {
            return refuse(Code::Malformed, "leads out of the archive");
        }
        match entry.header().entry_type() {
            EntryType::Regular => {}
            EntryType::Directory | EntryType::XGlobalHeader => continue,
            _ => return refuse(Code::NotAFile, "is not a regular file"),
        }
        let Some(name) = path.file_name().and_then(|it| FileName::parse(it.to_str()?)) else {
            continue;
        };
        let parent = path.parent().unwrap_or(&path);
        if folder.get_or_insert_with(|| parent.into()) != parent {
            return refuse(Code::ForeignFile, "is of a second pinball");
        } else if members.insert(name, bytes).is_some() {
            return refuse(Code::Malformed, "it has had before");
        }
    }
    let mut trailer = [0; 2 * BLOCK as usize];
    file.read_exact_at(&mut trailer, end).map_err(|_| cut_short())?;
    match trailer.iter().all(|&byte| byte == 0) {
        true => Ok(members),
        false => Err((Code::Malformed, format!("is an archive with a damaged end at byte {end}"))),
    }
}
