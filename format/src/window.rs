//! Makes pinballs from the [spool](crate::spool) of a `record --last` that still runs, or was cut off.

use std::io::{self, BufWriter, Seek};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, thread};

use crate::manifest::Manifest;
use crate::pack;
use crate::problem::{Code, OpenError, Problem};
use crate::read::files::Files;
use crate::read::spool::SpoolReader;
use crate::write::{Scratch, WriteError, WriteOptions, Writer, is_being_written, parent_of};

/// A recorder brings all that has happened to its spool within this time.
const LATENCY: Duration = Duration::from_millis(750);

/// Why a window was not saved.
#[derive(Debug, thiserror::Error)]
pub enum SaveError {
    /// There is nothing to read.
    #[error(transparent)]
    Open(#[from] OpenError),
    /// The new pinball could not be written.
    #[error(transparent)]
    Write(#[from] WriteError),
    /// The source is some other pinball.
    #[error("{0} is not a recording that `record --last` is still making; use or copy it as it is")]
    NoWindow(PathBuf),
}

/// Copies the window in `dir`, up to this moment, into a complete pinball. The recording goes on.
pub fn save(dir: &Path, output: &Path, force: bool) -> Result<Manifest, SaveError> {
    let source = replacement_of(dir).unwrap_or(dir.into());
    let files = Files::at(&source)?;
    let damaged = |problem: Problem| match files.are_pinball() {
        true => OpenError::Damaged { path: dir.into(), problem },
        false => OpenError::NotAPinball { path: dir.into(), reason: problem.message },
    };
    let open =
        || SpoolReader::open(&files).map_err(damaged)?.ok_or(SaveError::NoWindow(dir.into()));
    // It keeps the spool from being deleted, if the program ends while we wait.
    let mut spool = open()?;
    let mut writer =
        Writer::create(output, spool.manifest.header.clone(), WriteOptions::derived(force))?;
    if is_being_written(&source) {
        thread::sleep(LATENCY);
        spool.refresh().map_err(damaged)?;
    }
    writer.copy_window(&spool, true);
    Ok(writer.finish(spool.manifest.exit)?)
}

/// The spool that `record --force` is making beside the pinball `dir`, if there is one.
fn replacement_of(dir: &Path) -> Option<PathBuf> {
    let dir = dir.canonicalize().ok()?;
    let siblings = fs::read_dir(parent_of(&dir)).ok()?.flatten().map(|entry| entry.path());
    siblings.filter(|it| Scratch::is_for(it, &dir) && is_being_written(it)).find(|it| {
        Files::Directory(it.clone()).manifest().is_ok_and(|manifest| manifest.is_spool())
    })
}

/// The window as an unfinished pinball, in a file without a name; `None` if it is a spool no more.
pub(crate) fn snapshot(files: &Files) -> Result<Option<Files>, Problem> {
    let Some(spool) = SpoolReader::open(files)? else { return Ok(None) };
    let place = env::temp_dir();
    let copy = || {
        let scratch = Scratch::beside(&place.join("pinball-window"))?;
        let dir = scratch.path().join("window");
        let header = spool.manifest.header.clone();
        let mut writer =
            Writer::create(&dir, header, WriteOptions::default()).map_err(io::Error::other)?;
        writer.copy_window(&spool, false);
        writer.leave_unfinished(&spool.manifest)?;
        let (copy, mut file) = (Files::Directory(dir), tempfile::tempfile()?);
        let mut out = BufWriter::new(&file);
        pack::write(&copy, &copy.list()?, Path::new("window"), &mut out)?;
        out.into_inner()?;
        file.rewind()?;
        Files::in_archive(file, &place).map_err(io::Error::other)
    };
    copy().map(Some).map_err(|error: io::Error| Problem {
        remedy: "make room there, or set TMPDIR",
        ..Problem::new(
            Code::Unreadable,
            "the window",
            format!("cannot be copied to {}: {error}", place.display()),
        )
    })
}
