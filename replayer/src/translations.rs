//! Passes translations from one sandbox of a replay to the next that runs the same program.
//!
//! The first gets those that a recording has left in the user's cache. A replay never writes there,
//! since its pinball may be a stranger's.

use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pinball_cache::{Cache, Kind};
use pinball_engine::cpuid::Level;
use pinball_engine::layout::Layout;
use pinball_engine::{Provenance, Snapshot};
use pinball_format::Manifest;

use crate::sealed::{memory_file, seal};

/// The bytes of snapshots that are kept, in all.
const MOST_BYTES: u64 = 256 << 20;

/// The translations that some process of a program has left.
#[derive(Clone)]
pub struct Saved {
    pub file: Arc<File>,
    pub provenance: Provenance,
    /// The bytes of its code; 0 if any other snapshot would be better.
    pub code_bytes: u64,
    pub size: u64,
}

/// The snapshots of one replay, by the path of their program.
pub struct Translations {
    layout: Layout,
    /// `None` if the cache can have nothing for this pinball.
    level: Option<Level>,
    is_tree: bool,
    saved: Mutex<HashMap<Vec<u8>, Option<Saved>>>,
}

impl Translations {
    pub fn new(manifest: &Manifest, layout: Layout) -> Self {
        let header = &manifest.header;
        let level =
            Level::all().find(|it| it.name() == header.cpu.level && header.chaos_seed.is_none());
        Self { layout, level, is_tree: manifest.processes.len() > 2, saved: Mutex::default() }
    }

    fn saved(&self) -> MutexGuard<'_, HashMap<Vec<u8>, Option<Saved>>> {
        self.saved.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn find(&self, program: &[u8]) -> Option<Saved> {
        let mut all = self.saved();
        if let Some(known) = all.get_mut(program) {
            // From the second process on, it pays to have a snapshot with this replay's tags.
            known
                .iter_mut()
                .filter(|it| it.provenance == Provenance::EarlierRun)
                .for_each(|it| it.code_bytes = 0);
            return known.clone();
        }
        let cached = (total_size(&all) < MOST_BYTES).then(|| self.load(program)).flatten();
        all.insert(program.into(), cached.clone());
        cached
    }

    fn load(&self, program: &[u8]) -> Option<Saved> {
        let key = pinball_images::cache_key(Snapshot::key(program, self.layout, self.level?));
        let file = memory_file("pinball-translations").ok()?;
        let size = Cache::of_user(false)?.copy(Kind::Translations, key, |_| Some(&file))?;
        seal(&file).ok()?;
        Some(Saved {
            file: file.into(),
            provenance: Provenance::EarlierRun,
            code_bytes: size,
            size,
        })
    }

    /// Whether to keep this much code for the program.
    pub fn wants(&self, program: &[u8], code_bytes: u64) -> bool {
        let all = self.saved();
        let known = all.get(program).and_then(Option::as_ref).map_or(0, |it| it.code_bytes);
        self.is_tree && Snapshot::is_worthwhile(code_bytes, known) && total_size(&all) < MOST_BYTES
    }

    pub fn keep(&self, program: &[u8], saved: Saved) {
        self.saved().insert(program.into(), Some(saved));
    }
}

fn total_size(all: &HashMap<Vec<u8>, Option<Saved>>) -> u64 {
    all.values().flatten().map(|it| it.size).sum()
}
