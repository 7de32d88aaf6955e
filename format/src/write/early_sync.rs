//! Syncs files while they grow, so that the last sync has little to wait for.

use std::fs::File;
use std::io;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{Builder, JoinHandle};

/// The thread that does so. It ends when this is dropped.
pub struct EarlySync {
    requests: SyncSender<File>,
    thread: JoinHandle<io::Result<()>>,
}

impl EarlySync {
    pub fn start() -> io::Result<Self> {
        let (requests, requested) = sync_channel(1);
        let sync_each = move || requested.into_iter().try_for_each(|file: File| file.sync_data());
        Ok(Self { requests, thread: Builder::new().spawn(sync_each)? })
    }

    /// Does nothing if another request is still waiting.
    pub fn request(&self, file: File) {
        let _ = self.requests.try_send(file);
    }

    /// The kernel reports a failed write to one sync only, so the result must not be dropped.
    pub fn finish(self) -> io::Result<()> {
        drop(self.requests);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_sync_is_reported_at_the_end() {
        for (file, can_sync) in [(tempfile::tempfile(), true), (File::open("/dev/null"), false)] {
            let early_sync = EarlySync::start().unwrap();
            early_sync.request(file.unwrap());
            assert_eq!(early_sync.finish().is_ok(), can_sync);
        }
    }
}
