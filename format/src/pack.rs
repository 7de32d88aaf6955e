//! Writes a pinball's files as one tar archive. They are compressed already.

use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

use crate::name::FileName;
use crate::read::files::Files;

/// The members lie in `folder`, so that `tar xf` gives a pinball.
pub fn write(files: &Files, names: &[FileName], folder: &Path, out: impl Write) -> io::Result<()> {
    let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |it| it.as_secs());
    let header = |kind, mode, size| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(size);
        header.set_mtime(now);
        header.set_uid(0);
        header.set_gid(0);
        header
    };
    let mut archive = tar::Builder::new(out);
    archive.append_data(&mut header(tar::EntryType::Directory, 0o700, 0), folder, io::empty())?;
    for &name in names {
        let member = files.open(name).map_err(io::Error::other)?;
        let mut header = header(tar::EntryType::Regular, 0o600, member.size);
        archive.append_data(&mut header, folder.join(name.to_string()), member.reader())?;
    }
    archive.finish()
}
