//! The control file, which all processes of a recording share with the supervisor.
//!
//! It starts with a [`Control`], which everyone maps. The rest is sparse, and has the parts named here.

use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicI64, AtomicU8, AtomicU32, AtomicU64};

use crate::handoff::Identity;

/// The part through which recorded processes ask things of each other.
pub const EXCHANGE: Range<u64> = Control::SIZE as u64..10 << 20;
/// The part that holds snapshots of translations.
pub const SNAPSHOTS: Range<u64> = EXCHANGE.end..512 << 20;
/// The part that holds [copies](crate::copies) of programs and libraries.
pub const COPIES: Range<u64> = SNAPSHOTS.end..1 << 62;
/// The part whose bytes are only ever locked: one for each program that runs.
pub const RUNNING_PROGRAMS: Range<u64> = COPIES.end..i64::MAX as u64;

/// The start of the control file. Zeros are its first state.
#[repr(C)]
pub struct Control {
    /// The number of the last process that was born.
    pub last_process: AtomicU32,
    /// Nothing more is to be logged.
    pub abandoned: AtomicBool,
    /// No more checkpoints are stored.
    pub refuses_checkpoints: AtomicBool,
    /// The [weight](crate::checkpoint::weight) of the checkpoints that are still to be stored.
    pub waiting_checkpoints: AtomicI64,
    /// Some recorded process has traced another.
    pub has_tracing: AtomicBool,
    /// The ids of the supervisor and of its process group.
    pub supervisor: [AtomicU32; 2],
    /// The sequence number of the next output.
    pub next_output: AtomicU64,
    /// For stdout and stderr: the id of the thread that is writing there, and [`Self::WAITED_FOR`].
    pub output_locks: [AtomicU32; 2],
    /// By signal: the time stamp counter when it last reached the first process.
    pub signalled_at: [AtomicU64; 65],
    /// Rises when a recorded process has written to a file that one has mapped as a library.
    pub library_writes: AtomicU64,
    /// Whether a file has had the symbol of [`Logged::From`](crate::Logged::From).
    pub has_places: AtomicBool,
    /// How often its instruction has been reached, up to the time at which the log began.
    pub hits: AtomicU64,
    /// The bits of the engine's `Features` that a process has used.
    pub used_features: AtomicU64,
    /// The supervisor keeps snapshots for later recordings.
    pub has_cache: AtomicBool,
    /// The bytes of snapshots so far.
    pub snapshot_bytes: AtomicU64,
    /// By program: a [`SnapshotPlace`](crate::SnapshotPlace).
    pub snapshots: Table<199>,
    /// The bytes of [`COPIES`] that have been handed out, and those that have been filled.
    pub(crate) copy_bytes: [AtomicU64; 2],
    /// By file: where its copy starts.
    pub(crate) copies: Table<1021>,
    files: [FileFlags; FileSlot::COUNT],
}

const _: () = assert!(size_of::<Control>() <= Control::SIZE);

impl Control {
    /// Its room in the file.
    pub const SIZE: usize = 32 << 10;
    /// A bit of an output lock.
    pub const WAITED_FOR: u32 = 1 << 31;

    /// What recorded processes have done with a file, or with another that has the same slot.
    pub fn file_flags(&self, file: Identity) -> &FileFlags {
        &self.files[usize::from(FileSlot::of(file).0)]
    }

    /// Must follow each change that a recorded process makes to a file.
    #[inline]
    pub fn note_write(&self, slot: FileSlot) {
        let flags = &self.files[usize::from(slot.0)].0;
        if flags.load(Relaxed) & FileFlags::LIBRARY != 0 {
            flags.fetch_or(FileFlags::WRITTEN, Relaxed);
            self.library_writes.fetch_add(1, Release);
        }
    }
}

/// A hash of a file's identity. Two files with one slot cost some needless checks, and nothing else.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileSlot(u16);

impl FileSlot {
    const COUNT: usize = 8191;

    /// The slot of a file.
    pub fn of((device, inode): Identity) -> Self {
        Self((inode.wrapping_add(device << 7) % Self::COUNT as u64) as u16)
    }
}

/// Facts about the files of one [`FileSlot`]. None is ever taken back.
#[repr(transparent)]
pub struct FileFlags(AtomicU8);

#[expect(missing_docs, reason = "the names say it")]
impl FileFlags {
    const LIBRARY: u8 = 1;
    const WRITTEN: u8 = 2;
    const MAPPED_WRITABLE: u8 = 4;

    pub fn note_mapped_as_library(&self) {
        self.0.fetch_or(Self::LIBRARY, Relaxed);
    }

    pub fn note_mapped_writable(&self) {
        self.0.fetch_or(Self::MAPPED_WRITABLE, Relaxed);
    }

    pub fn is_mapped_writable(&self) -> bool {
        self.0.load(Relaxed) & Self::MAPPED_WRITABLE != 0
    }

    pub fn was_written(&self) -> bool {
        self.0.load(Relaxed) & Self::WRITTEN != 0
    }
}

/// A hash table of words that needs no lock. Entries are never removed.
#[repr(transparent)]
pub struct Table<const N: usize>([[AtomicU64; 2]; N]);

impl<const N: usize> Table<N> {
    /// Each key that has been asked for, with its word.
    pub fn entries(&self) -> impl Iterator<Item = (u64, u64)> {
        self.0
            .iter()
            .map(|[key, word]| (key.load(Relaxed), word.load(Acquire)))
            .filter(|it| it.0 != 0)
    }

    /// The word for a key, which is 0 at first. `None` if the table is full.
    pub fn slot(&self, key: u64) -> Option<&AtomicU64> {
        let key = key.max(1);
        let is_its = |owner: &AtomicU64| {
            owner.compare_exchange(0, key, Relaxed, Relaxed).err().is_none_or(|it| it == key)
        };
        let mut probed = self.0.iter().cycle().skip(key as usize % N).take(N);
        probed.find(|[owner, _]| is_its(owner)).map(|[_, word]| word)
    }
}
