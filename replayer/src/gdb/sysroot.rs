//! Copies of the program and its libraries, written out of the page store for a debugger to read.
//!
//! Their names and contents are a stranger's. So each copy lies inside our directory, whatever its
//! name, and none lies where gdb would look for a script to run.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};

use pinball_format::event::ObjectId;
use pinball_symbols::{DebugFile, link_name};

use super::directory::Directory;
use super::elf;
use crate::{Error, Recording};

pub struct Sysroot {
    directory: Directory,
    written: HashMap<PathBuf, ObjectId>,
    /// The debugger looks up the guest's own paths in [`Self::root`]. Otherwise it is given ours.
    pub is_known: bool,
}

/// A guest's path, made absolute and safe in a file's name, in XML and on gdb's command line.
pub fn tame(name: &[u8]) -> PathBuf {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/.-_+".contains(byte);
    let name: Vec<_> = name.iter().map(|byte| if is_plain(byte) { *byte } else { b'_' }).collect();
    let parts = Path::new(OsStr::from_bytes(&name)).components().filter_map(|part| match part {
        // gdb runs `LIBRARY-gdb.py`, and such scripts import more from `share` beside the library.
        Component::Normal(part) if part == "share" => Some("share_".into()),
        // A copy must not be written through one of our links to debug files.
        Component::Normal(part) if part == ".debug" => Some("_debug".into()),
        Component::Normal(part) => Some(part.to_string_lossy().replace("-gdb.", "_gdb.")),
        _ => None,
    });
    ["/".into()].into_iter().chain(parts).collect()
}

impl Sysroot {
    pub fn create() -> Result<Self, Error> {
        let directory = Directory::create().map_err(Error::scratch)?;
        Ok(Self { directory, written: HashMap::new(), is_known: false })
    }

    /// The directory around the root, for the server's other files.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn root(&self) -> PathBuf {
        self.directory().join("root")
    }

    /// Where the copy of a [`tame`] path lies.
    pub fn copy_of(&self, path: &Path) -> PathBuf {
        self.root().join(path.strip_prefix("/").unwrap_or(path))
    }

    /// The name by which the debugger finds the copy of a [`tame`] path.
    pub fn name_of(&self, path: &Path) -> PathBuf {
        if self.is_known { path.into() } else { self.copy_of(path) }
    }

    /// Whether `path` is one of the copies.
    pub fn has_copy(&self, path: &Path) -> bool {
        self.written.contains_key(path)
    }

    /// Makes the copy of a [`tame`] path hold `object`.
    pub fn write(
        &mut self,
        recording: &Recording,
        object: ObjectId,
        path: &Path,
    ) -> Result<(), Error> {
        let copy = self.copy_of(path);
        if self.written.insert(copy.clone(), object) == Some(object) {
            return Ok(());
        }
        // gdb may still have an earlier file of this name open.
        let _ = fs::remove_file(&copy);
        let (mut bytes, pages) =
            (recording.image(object).unwrap_or_default(), recording.pinball().pages()?);
        elf::sanitise(&mut bytes, |offset, length| pages.covers(object, offset, length));
        let parent = copy.parent().map_or(Ok(()), fs::create_dir_all);
        parent.and_then(|()| fs::write(&copy, &bytes)).map_err(Error::scratch)?;
        // gdb looks for a debug file beside the copy. The real one may lie beside the original.
        let original = pages.object(object).map(|it| Path::new(OsStr::from_bytes(&it.path)));
        let name = link_name(&bytes).filter(|name| tame(name.as_bytes()).file_name() == Some(name));
        if let Some((name, original)) = name.zip(original)
            && let Some(found) = DebugFile::linked(original, &bytes)
        {
            let hidden = copy.with_file_name(".debug");
            // Without the link, gdb has fewer names.
            let _ =
                fs::create_dir_all(&hidden).and_then(|()| symlink(found.path, hidden.join(name)));
        }
        Ok(())
    }

    /// Gives the copy of `object` at `path` another [`tame`] name, unless that is taken.
    pub fn link(&mut self, object: ObjectId, path: &Path, name: &Path) {
        let (copy, link) = (self.copy_of(path), self.copy_of(name));
        if !self.has_copy(&link)
            && link.parent().map_or(Ok(()), fs::create_dir_all).is_ok()
            && symlink(copy, &link).is_ok()
        {
            self.written.insert(link, object);
        }
    }

    /// Returns a directory in which gdb finds, for each copy, the script that `installed` has for
    /// the original. Such scripts hold the pretty printers of this machine's libraries.
    pub fn link_scripts(&self, installed: &Path) -> std::io::Result<PathBuf> {
        let (scripts, root) = (self.directory().join("scripts"), self.root());
        fs::create_dir_all(root.join("usr"))?;
        symlink("/usr/share", root.join("usr/share"))?;
        let root = root.canonicalize()?;
        let link = scripts.join(root.strip_prefix("/").unwrap_or(&root));
        link.parent().map_or(Ok(()), fs::create_dir_all)?;
        symlink(installed, link).map(|()| scripts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_strangers_path_stays_in_the_root_and_is_no_script() {
        assert_eq!(tame(b"../a b/../\"c\n"), Path::new("/a_b/_c_"));
        assert_eq!(tame(b"/usr/share/gcc/x.so-gdb.py"), Path::new("/usr/share_/gcc/x.so_gdb.py"));
    }
}
