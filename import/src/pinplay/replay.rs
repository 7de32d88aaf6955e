//! The second pass of an import: a replay of a first draft tells what PinPlay leaves out.

use std::path::Path;

use pinball_format::event::{Registers, Task};
use pinball_format::{Destination, Manifest, WriteOptions};
use pinball_replayer::{Count, GuestAddr, Recording, Session};

use super::calls::Probe;
use super::convert::import;
use super::error::{ImportError, ProbeError};
use super::log::Log;

/// Writes `log` as a region pinball with its system calls, output and exit status.
pub fn import_by_replay(
    log: &Log,
    dir: &Path,
    options: WriteOptions,
) -> Result<Manifest, ImportError> {
    let scratch = Destination::reserve(dir, options.force)?.scratch()?;
    let draft = scratch.path().join("draft");
    import(log, &draft, options, None)?;
    let session = Recording::open(&draft, false).and_then(|it| Session::open(&it, 0));
    import(log, dir, options, Some(&mut session.map_err(ProbeError::from)?))
}

impl Probe for Session {
    fn registers_at(&mut self, count: u64, thread: u32) -> Result<Registers, ProbeError> {
        self.run_to(Count(count), &mut ())?;
        let found = self.threads()?.into_iter().find(|it| it.task == Task { process: 0, thread });
        found.map(|it| it.registers).ok_or(ProbeError::NoThread { thread, count })
    }

    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), ProbeError> {
        let length = self.read_memory(GuestAddr(address), into)?;
        (length == into.len()).then_some(()).ok_or(ProbeError::NoMemory(address))
    }
}
