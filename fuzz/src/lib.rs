//! What the fuzz targets share.

use std::path::{Path, PathBuf};

use pinball_format::describe::Description;
use pinball_format::event::{Event, Kind, Start, Task};
use pinball_format::{Header, Pinball, Tracker, WriteOptions, Writer};
use tempfile::TempDir;

/// A new pinball whose first stream has started.
pub fn begin() -> (TempDir, PathBuf, Writer) {
    let root = tempfile::tempdir().unwrap();
    let dir = root.path().join("p");
    let mut writer = Writer::create(&dir, Header::default(), WriteOptions::default()).unwrap();
    let start =
        Start { task: Task::default(), tid: 1, count: 0, forked: false, chain: 0, components: 3 };
    let kind = Kind::Start(start);
    writer.append(0, &Event { ran: 0, at_call: false, digest: None, kind }).unwrap();
    (root, dir, writer)
}

/// Reads a pinball in every way that a command does.
pub fn read_all(dir: &Path) {
    let _ = pinball_format::verify(dir);
    let Ok(pinball) = Pinball::open(dir) else { return };
    for process in &pinball.manifest().processes {
        let _ = pinball.address_ranges(process.index);
        let Ok(mut events) = pinball.events(process.index) else { continue };
        let mut tracker = Tracker::default();
        while let Ok(Some(event)) = events.next_event() {
            assert!(
                !Description::next(&mut tracker, &event).to_string().contains(char::is_control)
            );
        }
    }
    let Ok(pages) = pinball.pages() else { return };
    for (id, _) in pages.objects() {
        for (offset, _) in pages.pieces(id) {
            let _ = pages.read(id, offset.saturating_sub(3), &mut [0; 64]);
        }
    }
}
