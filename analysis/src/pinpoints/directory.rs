//! The pipeline's directory, and `resume.json`, which says what it already holds.
//!
//! A step is recorded as done only after its files are whole, and is forgotten before they are
//! removed, so a job that is killed at any moment can be resumed. Only our own files are removed.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use pinball_files::{OutputError, OutputFile, create_private_dir, write_file};
use pinball_format::{Pinball, check_files};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::error::DirectoryError;
use super::settings::{Method, Source};
use super::step::{self, Step};
use crate::estimate::Estimate;
use crate::simpoint::{Clusters, Selection};
use crate::summary::{self, Region};
use crate::trace::Format;

const LOCK: &str = ".lock";

/// All that a step's results depend on, besides the results of the steps before it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Key {
    /// The id of the whole pinball.
    Pinball(String),
    Slicing {
        process: u32,
        slice_size: u64,
        #[serde(default)]
        method: Method,
    },
    Clustering {
        clusters: Clusters,
        coverage: f64,
        seed: u64,
    },
    Warmup(Option<u64>),
    Trace(Format),
    Nothing,
}

#[derive(Serialize, Deserialize)]
struct Done {
    key: Key,
    seconds: Option<f64>,
}

/// What `resume.json` holds.
#[derive(Default, Serialize, Deserialize)]
pub struct State {
    done: BTreeMap<Step, Done>,
    /// Where the slices begin and the last one ends, if they differ in length.
    pub uneven_bounds: Option<Vec<u64>>,
    pub selection: Option<Selection>,
    pub regions: Vec<Region>,
    pub check: Option<Estimate>,
}

/// The directory of one run, which no other run uses meanwhile.
pub struct Directory {
    path: PathBuf,
    pub state: State,
    _lock: File,
}

impl Directory {
    pub fn claim(path: &Path, source: &Source) -> Result<Self, DirectoryError> {
        create_private_dir(path)?;
        refuse_foreign_files(path, source)?;
        let lock = File::options().append(true).create(true).mode(0o600).open(path.join(LOCK));
        let lock = lock.map_err(|cause| OutputError::unwritable(path, cause))?;
        // Some shared file systems have no locks, and a run must work there too.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(DirectoryError::InUse(path.into()));
        }
        let mut directory = Self { path: path.into(), state: State::default(), _lock: lock };
        // If it cannot be read, every step but the log is taken again.
        directory.state = directory.read_json(step::RESUME).unwrap_or_default();
        directory.remove_leftovers();
        if !directory.path(step::RESUME).exists() {
            directory.save()?;
        }
        Ok(directory)
    }

    /// Removes the temporary directories that a killed job has left.
    fn remove_leftovers(&self) {
        let is_temporary = |name: &str| {
            name.split_once(".tmp-").is_some_and(|(output, random)| {
                random.len() == 6 && (own_names().any(|own| own == output) || is_numbered(output))
            })
        };
        for dir in [self.path.clone(), self.path(step::REGIONS), self.path(step::TRACES)] {
            // What cannot be removed does no harm.
            entries(&dir, is_temporary).into_iter().for_each(|it| _ = fs::remove_dir_all(it));
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Whether a step was done with this key, and its results are still there.
    pub fn holds(&self, step: Step, key: &Key) -> bool {
        let exists = |name: &str| self.path(name).exists();
        let is_optional =
            |name: &str| name == step::SIMULATE && *key != Key::Trace(Format::Champsim);
        let mut regions = self.state.regions.iter();
        self.state.done.get(&step).is_some_and(|done| done.key == *key)
            && step.files().iter().all(|name| exists(name) || is_optional(name))
            && match step {
                Step::Cluster => self.state.selection.is_some(),
                Step::Slice => regions.all(|region| is_intact(&self.path(&region.path))),
                Step::Trace => regions.flat_map(|region| &region.traces).all(|it| exists(&it.file)),
                _ => true,
            }
    }

    /// How long a step took, if it is done.
    pub fn seconds(&self, step: Step) -> Option<f64> {
        self.state.done.get(&step)?.seconds
    }

    pub fn commit(&mut self, step: Step, key: Key, seconds: f64) -> Result<(), OutputError> {
        self.state.done.insert(step, Done { key, seconds: Some(seconds) });
        self.save()
    }

    fn save(&self) -> Result<(), OutputError> {
        self.write_json(step::RESUME, &self.state)
    }

    /// Removes the results of a step, and those that were made from them.
    pub fn discard(&mut self, step: Step) -> Result<(), OutputError> {
        let before = self.state.done.len();
        self.state.done.retain(|&done, _| !step.outdates(done));
        if self.state.done.len() != before {
            self.save()?;
        }
        let mut outdated = Step::ALL.into_iter().filter(|&other| step.outdates(other));
        let removed = outdated.try_for_each(|step| self.remove(step));
        removed.map_err(|cause| OutputError::unwritable(&self.path, cause))
    }

    fn remove(&mut self, step: Step) -> io::Result<()> {
        match step {
            Step::Profile => self.state.uneven_bounds = None,
            Step::Cluster => self.state.selection = None,
            Step::Slice => {
                self.state.regions.clear();
                let regions = entries(&self.path(step::REGIONS), |it| it.parse::<u64>().is_ok());
                regions.into_iter().try_for_each(fs::remove_dir_all)?;
                self.set_results_aside()?;
            }
            Step::Trace => {
                self.state.regions.iter_mut().for_each(|region| region.set_traces(Vec::new()));
                let is_trace = |name: &str| {
                    is_numbered(name) && step::TRACE_ENDINGS.iter().any(|it| name.ends_with(it))
                };
                for trace in entries(&self.path(step::TRACES), is_trace) {
                    if trace.is_dir() {
                        fs::remove_dir_all(trace)
                    } else {
                        fs::remove_file(trace)
                    }?;
                }
            }
            Step::Check => self.state.check = None,
            _ => {}
        }
        let files = step.files().iter().map(|name| self.path(name));
        files.filter(|file| file.exists()).try_for_each(fs::remove_file)
    }

    /// A simulator's results took hours, but must not be weighted as those of other regions.
    fn set_results_aside(&self) -> io::Result<()> {
        let results = self.path(step::RESULTS);
        let mut names = (1..).map(|number| self.path(&format!("{}.{number}", step::RESULTS)));
        match names.find(|name| !name.exists()) {
            Some(free) if results.exists() => fs::rename(results, free),
            _ => Ok(()),
        }
    }

    pub fn write(
        &self,
        name: &str,
        fill: impl FnOnce(&mut OutputFile) -> io::Result<()>,
    ) -> Result<(), OutputError> {
        write_file(&self.path(name), fill)
    }

    pub fn write_json(&self, name: &str, value: &impl Serialize) -> Result<(), OutputError> {
        self.write(name, |out| {
            serde_json::to_writer_pretty(&mut *out, value)?;
            writeln!(out)
        })
    }

    pub fn read_json<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_reader(io::BufReader::new(File::open(self.path(name)).ok()?)).ok()
    }
}

/// Whether `dir` is a complete pinball whose files are undamaged.
pub fn is_intact(dir: &Path) -> bool {
    Pinball::open(dir).is_ok_and(|it| it.manifest().complete && check_files(&it).is_empty())
}

/// Whether a name is a region's id, with or without endings.
fn is_numbered(name: &str) -> bool {
    name.split('.').next().is_some_and(|id| id.parse::<u64>().is_ok())
}

fn entries(dir: &Path, wanted: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let all = fs::read_dir(dir).into_iter().flatten().flatten();
    all.filter(|it| it.file_name().to_str().is_some_and(&wanted)).map(|it| it.path()).collect()
}

/// What a run may write in its directory.
pub fn own_names() -> impl Iterator<Item = &'static str> {
    let others = [
        step::WHOLE,
        step::OLD_WHOLE,
        step::INPUTS,
        step::REGIONS,
        step::TRACES,
        step::RESULTS,
        step::RESUME,
        summary::FILE_NAME,
        summary::REPORT,
    ];
    Step::ALL.into_iter().flat_map(Step::files).copied().chain(others)
}

/// Nothing is replaced that an earlier run did not make, nor the pinball that this one reads.
fn refuse_foreign_files(dir: &Path, source: &Source) -> Result<(), DirectoryError> {
    if let Source::Pinball(path) = source {
        let both = path.canonicalize().ok().zip(dir.join(step::REGIONS).canonicalize().ok());
        if both.is_some_and(|(source, regions)| source.starts_with(regions)) {
            return Err(DirectoryError::ReplacesSource(path.clone()));
        }
    }
    let is_written = |name: &&str| {
        matches!(source, Source::Command(_)) || ![step::WHOLE, step::OLD_WHOLE].contains(name)
    };
    match own_names().filter(is_written).map(|name| dir.join(name)).find(|path| path.exists()) {
        Some(path) if !dir.join(step::RESUME).exists() => Err(DirectoryError::ForeignFile(path)),
        _ => Ok(()),
    }
}
