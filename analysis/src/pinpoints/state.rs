//! The steps, the files that each makes, and the record of which are done.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use pinball_format::{Pinball, check_files};
use serde::{Deserialize, Serialize};

use super::{Source, Why};
use crate::estimate::Estimate;
use crate::simpoint::Selection;
use crate::summary::Region;

pub const WHOLE: &str = "whole";
pub const VECTORS: &str = "pinpoints.bb";
pub const SIMPOINTS: &str = "pinpoints.simpoints";
pub const WEIGHTS: &str = "pinpoints.weights";
pub const BY_COUNT: &str = "pinpoints.csv";
pub const BY_ADDRESS: &str = "pinpoints.pc.csv";
pub const REGIONS: &str = "regions";
pub const TRACES: &str = "traces";
pub const TRACE_ENDING: &str = ".champsim.xz";
pub const TRACE_TABLE: &str = "traces.csv";
pub const SIMULATE: &str = "simulate.sh";
pub const MISSES: &str = "misses.csv";
pub const REPORT: &str = "report.html";
const STATE: &str = "resume.json";
const LOCK: &str = ".lock";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Step {
    Log,
    Verify,
    Profile,
    Cluster,
    Slice,
    VerifyRegions,
    Trace,
    Check,
}

impl Step {
    pub const ALL: [Self; 8] = {
        use Step::*;
        [Log, Verify, Profile, Cluster, Slice, VerifyRegions, Trace, Check]
    };

    pub fn name(self) -> &'static str {
        match self {
            Self::Log => "log",
            Self::Verify => "verify",
            Self::Profile => "profile",
            Self::Cluster => "cluster",
            Self::Slice => "slice",
            Self::VerifyRegions => "verify-regions",
            Self::Trace => "trace",
            Self::Check => "check",
        }
    }

    /// Its plain files.
    fn files(self) -> &'static [&'static str] {
        match self {
            Self::Profile => &[VECTORS],
            Self::Cluster => &[SIMPOINTS, WEIGHTS, BY_COUNT],
            Self::Slice => &[BY_ADDRESS],
            Self::Trace => &[TRACE_TABLE, SIMULATE],
            Self::Check => &[MISSES],
            Self::Log | Self::Verify | Self::VerifyRegions => &[],
        }
    }

    /// Whether `later` must be taken again after this one.
    fn outdates(self, later: Self) -> bool {
        later == self || later > self && self <= Self::Slice
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    /// The options of each step that is done.
    done: BTreeMap<Step, String>,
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

pub fn unwritable(path: &Path, error: io::Error) -> Why {
    format!("cannot write {}: {error}; make room, or choose another place with -o", path.display())
}

impl Directory {
    pub fn claim(path: &Path, source: &Source) -> Result<Self, Why> {
        fs::create_dir_all(path).map_err(|error| unwritable(path, error))?;
        refuse_foreign_files(path, source)?;
        let lock = File::create(path.join(LOCK)).map_err(|error| unwritable(path, error))?;
        // Some shared file systems have no locks, and a run must work there too.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let path = path.display();
            return Err(format!("another `pinball pinpoints` is using {path}; wait for it to end"));
        }
        // A record that cannot be read only means that all is done again.
        let state = fs::read(path.join(STATE)).ok().and_then(|it| serde_json::from_slice(&it).ok());
        let directory = Self { path: path.into(), state: state.unwrap_or_default(), _lock: lock };
        directory.write_json(STATE, &directory.state)?;
        Ok(directory)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Whether a step was done with these options, and its results are still there.
    pub fn holds(&self, step: Step, options: &str) -> bool {
        let exists = |name: &str| self.path(name).is_file();
        let is_intact = |name: &str| {
            Pinball::open(&self.path(name))
                .is_ok_and(|it| it.manifest().complete && check_files(&it).is_empty())
        };
        let mut regions = self.state.regions.iter();
        self.state.done.get(&step).is_some_and(|done| done == options)
            && step.files().iter().all(|name| exists(name))
            && match step {
                Step::Log => is_intact(WHOLE),
                Step::Slice => regions.all(|region| is_intact(&region.path)),
                Step::Trace => regions.all(|region| region.trace.as_deref().is_some_and(exists)),
                _ => true,
            }
    }

    pub fn commit(&mut self, step: Step, options: String) -> Result<(), Why> {
        self.state.done.insert(step, options);
        self.write_json(STATE, &self.state)
    }

    /// Removes the results of a step, and those that were made from them.
    pub fn discard(&mut self, step: Step) -> Result<(), Why> {
        self.state.done.retain(|&done, _| !step.outdates(done));
        self.write_json(STATE, &self.state)?;
        let mut outdated = Step::ALL.into_iter().filter(|&later| step.outdates(later));
        outdated.try_for_each(|step| self.remove(step)).map_err(|it| unwritable(&self.path, it))
    }

    fn remove(&mut self, step: Step) -> io::Result<()> {
        match step {
            Step::Cluster => self.state.selection = None,
            Step::Slice => {
                self.state.regions.clear();
                numbered(&self.path(REGIONS), "").try_for_each(fs::remove_dir_all)?;
            }
            Step::Trace => {
                self.state.regions.iter_mut().for_each(|region| region.trace = None);
                numbered(&self.path(TRACES), TRACE_ENDING).try_for_each(fs::remove_file)?;
            }
            Step::Check => self.state.check = None,
            _ => {}
        }
        let files = step.files().iter().map(|name| self.path(name));
        files.filter(|file| file.exists()).try_for_each(fs::remove_file)
    }

    pub fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.path(name)).ok()
    }

    /// Replaces a file in one step, so that a job that is killed leaves the old one.
    pub fn write(
        &self,
        name: &str,
        fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
    ) -> Result<(), Why> {
        let (path, draft) = (self.path(name), self.path(".draft"));
        let written = File::create(&draft).map(BufWriter::new).and_then(|mut out| {
            fill(&mut out).and_then(|()| out.flush()).and_then(|()| fs::rename(&draft, &path))
        });
        written.map_err(|error| unwritable(&path, error))
    }

    pub fn write_json(&self, name: &str, value: &impl Serialize) -> Result<(), Why> {
        self.write(name, |out| {
            serde_json::to_writer_pretty(&mut *out, value)?;
            writeln!(out)
        })
    }
}

/// The entries of `dir` whose names are a number and `ending`.
fn numbered(dir: &Path, ending: &'static str) -> impl Iterator<Item = PathBuf> + use<> {
    let is_ours = move |path: &PathBuf| {
        let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(ending));
        stem.is_some_and(|stem| stem.parse::<u64>().is_ok())
    };
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).filter(is_ours)
}

/// Nothing is replaced that an earlier run did not make, nor the pinball that this one reads.
fn refuse_foreign_files(dir: &Path, source: &Source) -> Result<(), Why> {
    let mut names = vec![REGIONS, TRACES, REPORT, crate::summary::FILE_NAME];
    names.extend(Step::ALL.into_iter().flat_map(Step::files));
    match source {
        Source::Command(..) => names.push(WHOLE),
        Source::Pinball(path) => {
            let both = path.canonicalize().ok().zip(dir.join(REGIONS).canonicalize().ok());
            if both.is_some_and(|(source, regions)| source.starts_with(regions)) {
                return Err(format!("{} would be replaced; choose another -o", path.display()));
            }
        }
    }
    match names.into_iter().map(|name| dir.join(name)).find(|path| path.exists()) {
        Some(path) if !dir.join(STATE).exists() => Err(format!(
            "{} exists and is not from `pinball pinpoints`; choose another directory with -o",
            path.display()
        )),
        _ => Ok(()),
    }
}
