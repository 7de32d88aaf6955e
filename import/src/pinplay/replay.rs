//! The second pass of an import: a replay of a first draft tells what PinPlay leaves out.

use std::path::Path;

use pinball_format::event::{Registers, Task};
use pinball_format::{Manifest, WriteOptions};
use pinball_replayer::slice::scratch_beside;
use pinball_replayer::{Recording, Session};

use super::{ImportError, Log, Probe};

impl Log {
    /// Writes it as a region pinball with its system calls, output and exit status.
    pub fn import_by_replay(
        &self,
        dir: &Path,
        options: WriteOptions,
    ) -> Result<Manifest, ImportError> {
        let scratch = scratch_beside(dir)?;
        let draft = scratch.path().join("draft");
        self.import(&draft, options, None)?;
        let failed = |error: pinball_replayer::Error| ImportError::Replay(error.to_string());
        let recording = Recording::open(&draft, false).map_err(failed)?;
        let mut session = Session::open(&recording, 0).map_err(failed)?;
        self.import(dir, options, Some(&mut session))
    }
}

impl Probe for Session {
    fn registers_at(&mut self, count: u64, thread: u32) -> Result<Registers, String> {
        self.run_to(count, &mut ()).map_err(|error| error.to_string())?;
        let threads = self.threads().map_err(|error| error.to_string())?;
        let found = threads.iter().find(|it| it.task == Task { process: 0, thread });
        found.map(|it| it.registers).ok_or(format!("thread {thread} is not alive at count {count}"))
    }

    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), String> {
        let length = self.read_memory(address, into).map_err(|error| error.to_string())?;
        (length == into.len()).then_some(()).ok_or(format!("it has no memory at {address:#x}"))
    }
}
