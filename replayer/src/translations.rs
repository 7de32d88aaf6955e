//! Passes translations from one sandbox of a replay to the next that runs the same program.
//!
//! The first gets those that a recording has left in the user's cache. A replay never writes there,
//! since its pinball may be a stranger's.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pinball_cache::{Cache, Kind};
use pinball_engine::cpuid::Level;
use pinball_engine::layout::Layout;
use pinball_engine::{PageTag, Provenance, Snapshot};
use pinball_format::Manifest;

use crate::sealed::{memory_file, seal};

/// The bytes of snapshots that are kept, in all.
const MOST_BYTES: u64 = 256 << 20;

/// The translations that some process of a program has left.
#[derive(Clone)]
pub struct Saved {
    pub file: Arc<File>,
    pub provenance: Provenance,
    /// What the first process has found out about the pages of a snapshot from the cache.
    pub tags: Vec<PageTag>,
    /// The bytes of its code; 0 if any snapshot that has grown from it would be better.
    pub code_bytes: u64,
    pub size: u64,
}

/// The snapshots of one replay, by the path of their program.
pub struct Translations {
    layout: Layout,
    /// `None` if the cache can have nothing for this pinball.
    level: Option<Level>,
    is_tree: bool,
    /// The processes after which none has a command of the same name.
    last_of_their_kind: HashSet<u32>,
    saved: Mutex<HashMap<Vec<u8>, Option<Saved>>>,
}

impl Translations {
    pub fn new(manifest: &Manifest, layout: Layout) -> Self {
        let header = &manifest.header;
        let level =
            Level::all().find(|it| it.name() == header.cpu.level && header.chaos_seed.is_none());
        let by_name = manifest.processes.iter().map(|it| (it.command.first(), it.index));
        let last_of_their_kind = HashMap::<_, _>::from_iter(by_name).into_values().collect();
        let is_tree = manifest.processes.len() > 2;
        Self { layout, level, is_tree, last_of_their_kind, saved: Mutex::default() }
    }

    /// Whether another process is likely to run the program with which this one ends.
    pub fn has_taker_after(&self, process: u32) -> bool {
        !self.last_of_their_kind.contains(&process)
    }

    fn saved(&self) -> MutexGuard<'_, HashMap<Vec<u8>, Option<Saved>>> {
        self.saved.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn find(&self, program: &[u8]) -> Option<Saved> {
        let mut all = self.saved();
        if let Some(known) = all.get(program) {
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
            tags: Vec::new(),
            code_bytes: 0,
            size,
        })
    }

    /// Whether to keep this much code for the program.
    pub fn wants(&self, program: &[u8], code_bytes: u64) -> bool {
        let all = self.saved();
        let known = all.get(program).and_then(Option::as_ref).map_or(0, |it| it.code_bytes);
        self.is_tree && Snapshot::is_worthwhile(code_bytes, known) && total_size(&all) < MOST_BYTES
    }

    /// Whether later processes of the program would have to hash all its pages.
    pub fn wants_tags(&self, program: &[u8]) -> bool {
        let lacks_tags = |it: &Saved| it.provenance == Provenance::EarlierRun && it.tags.is_empty();
        self.is_tree && self.saved().get(program).and_then(Option::as_ref).is_some_and(lacks_tags)
    }

    pub fn keep_tags(&self, program: &[u8], tags: Vec<PageTag>) {
        if let Some(Some(saved)) = self.saved().get_mut(program) {
            saved.tags = tags;
        }
    }

    pub fn keep(&self, program: &[u8], saved: Saved) {
        self.saved().insert(program.into(), Some(saved));
    }
}

fn total_size(all: &HashMap<Vec<u8>, Option<Saved>>) -> u64 {
    all.values().flatten().map(|it| it.size).sum()
}
