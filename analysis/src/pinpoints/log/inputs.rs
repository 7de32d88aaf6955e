//! `inputs.json`: the state of all that a logged run depended on, to tell later if it has changed.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, fmt};

use pinball_format::{FileName, Pinball, Problem};
use serde::{Deserialize, Serialize};

use super::paths::{Use, absolute, used_by};

/// A larger file counts as changed when its time does.
const MOST_HASHED_BYTES: u64 = 4 << 30;
/// How the variables begin that steer a program's threads, libraries or allocator. Most others
/// differ between any two logins, so they count only if the command names them.
const STEERING_VARIABLES: [&str; 9] =
    ["OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "LD_", "GLIBC_TUNABLES", "MALLOC_", "LC_ALL"];

/// Why a log no longer stands for its command.
#[derive(Debug)]
pub enum Change {
    File(PathBuf),
    Pipe(PathBuf),
    Variable(String),
    /// `PATH` leads to another file.
    Program,
}

impl fmt::Display for Change {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::File(path) => write!(out, "{} has changed", path.display()),
            Self::Pipe(path) => write!(out, "{} is a pipe, and may have changed", path.display()),
            Self::Variable(name) => write!(out, "the variable {name} has changed"),
            Self::Program => write!(out, "PATH leads to another program"),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Inputs {
    /// The id of the log.
    pinball: String,
    /// The file that the command's first word stood for.
    program: Option<Name>,
    /// A hash of each value, since a value may be a secret that the user would not look for here.
    variables: BTreeMap<String, String>,
    files: Vec<(Name, State)>,
}

/// A path, which JSON can hold as text only if it is UTF-8.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Name {
    Text(String),
    Bytes(Vec<u8>),
}

/// Seconds and nanoseconds.
type Time = (i64, i64);

#[derive(PartialEq, Serialize, Deserialize)]
enum State {
    Absent,
    /// With no `hash`, its size and time of modification stand for it.
    File {
        size: u64,
        modified: Time,
        changed: Time,
        hash: Option<String>,
    },
    /// With a hash of its names, if they matter.
    Directory(Option<String>),
    /// A pipe or a socket that the run has read.
    Pipe,
    /// Anything else, such as a terminal.
    Special {
        is_device: bool,
    },
}

impl Inputs {
    /// The present state of what `log` depended on. `results` is the pipeline's own directory.
    pub fn of(log: &Pinball, command: &[OsString], results: &Path) -> Result<Self, Problem> {
        let results = absolute(results);
        let state = |(path, how): (PathBuf, Use)| {
            // Interpreters list the directory that the user works in, and saves results to.
            let is_at_hand = || {
                let dir = absolute(&path);
                results.starts_with(&dir) || absolute("").starts_with(&dir)
            };
            let state = State::of(&path, how == Use::Read && !(path.is_dir() && is_at_hand()));
            (Name::from(path), state)
        };
        Ok(Self {
            pinball: log.manifest().id.clone(),
            program: find_program(command),
            variables: variables(command),
            files: used_by(log, &results)?.into_iter().map(state).collect(),
        })
    }

    pub fn are_of(&self, log: &Pinball) -> bool {
        self.pinball == log.manifest().id
    }

    pub fn first_change(&self, command: &[OsString]) -> Option<Change> {
        let now = variables(command);
        let mut names = now.keys().chain(self.variables.keys());
        let variable = names.find(|&name| now.get(name) != self.variables.get(name));
        let file = || self.files.iter().find_map(|(name, state)| state.change(name.to_path()));
        (variable.cloned().map(Change::Variable))
            .or_else(file)
            .or_else(|| (self.program != find_program(command)).then_some(Change::Program))
    }

    /// For a log whose `inputs.json` is lost: the first file that is younger than the log.
    pub fn first_newer_than(log: &Pinball, results: &Path) -> Option<Change> {
        let logged = log.path().join(FileName::Manifest.to_string()).metadata().ok()?;
        let is_newer = |it: Metadata| it.is_file() && times(&it).1 > times(&logged).0;
        let mut paths = used_by(log, results).ok()?.into_keys();
        paths.find(|path| path.metadata().is_ok_and(is_newer)).map(Change::File)
    }
}

/// When a file's contents were last said to change, and when anything about it really did.
fn times(status: &Metadata) -> (Time, Time) {
    ((status.mtime(), status.mtime_nsec()), (status.ctime(), status.ctime_nsec()))
}

impl State {
    fn of(path: &Path, with_contents: bool) -> Self {
        let Ok(status) = path.metadata() else { return Self::Absent };
        let (kind, size, (modified, changed)) = (status.file_type(), status.len(), times(&status));
        if kind.is_file() {
            let hash = (with_contents && size <= MOST_HASHED_BYTES).then(|| hash_file(path));
            Self::File { size, modified, changed, hash: hash.flatten() }
        } else if kind.is_dir() {
            Self::Directory(with_contents.then(|| hash_names(path)))
        } else if with_contents && (kind.is_fifo() || kind.is_socket()) {
            Self::Pipe
        } else {
            Self::Special { is_device: kind.is_char_device() }
        }
    }

    /// A file is hashed again only if it has the same size and has been touched.
    fn change(&self, path: PathBuf) -> Option<Change> {
        let is_same = match (self, path.metadata()) {
            (Self::Pipe, _) => return Some(Change::Pipe(path)),
            (Self::File { size, modified, changed, hash }, Ok(now)) if now.is_file() => {
                let has_same_contents = || match hash {
                    Some(_) => *hash == hash_file(&path),
                    None => *modified == times(&now).0,
                };
                *size == now.len() && (times(&now) == (*modified, *changed) || has_same_contents())
            }
            (Self::Directory(names), _) => *self == Self::of(&path, names.is_some()),
            _ => *self == Self::of(&path, false),
        };
        (!is_same).then_some(Change::File(path))
    }
}

fn hash_file(path: &Path) -> Option<String> {
    Some(blake3::Hasher::new().update_reader(File::open(path).ok()?).ok()?.finalize().to_string())
}

fn hash_names(dir: &Path) -> String {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.map(|entry| entry.file_name().into_vec()));
    names.sort_unstable();
    blake3::hash(&names.join(&0)).to_string()
}

fn find_program(command: &[OsString]) -> Option<Name> {
    let name = command.first().filter(|name| !name.as_bytes().contains(&b'/'))?;
    let search = env::var_os("PATH")?;
    let found = env::split_paths(&search).map(|dir| dir.join(name)).find(|path| path.is_file())?;
    Some(found.canonicalize().ok()?.into())
}

fn variables(command: &[OsString]) -> BTreeMap<String, String> {
    let line = command.join(" ".as_ref()).to_string_lossy().replace("${", "$");
    let is_in_name = |character: char| character.is_ascii_alphanumeric() || character == '_';
    let named = line.split('$').skip(1).filter_map(|rest| rest.split(|it| !is_in_name(it)).next());
    let named = Vec::from_iter(named);
    let hashed = env::vars_os().filter_map(|(name, value)| {
        Some((name.into_string().ok()?, blake3::hash(value.as_bytes()).to_string()))
    });
    let matters = |name: &str| {
        named.contains(&name) || STEERING_VARIABLES.iter().any(|start| name.starts_with(start))
    };
    hashed.filter(|(name, _)| matters(name)).collect()
}

impl From<PathBuf> for Name {
    fn from(path: PathBuf) -> Self {
        let text = path.into_os_string().into_string();
        text.map_or_else(|bytes| Self::Bytes(bytes.into_vec()), Self::Text)
    }
}

impl Name {
    fn to_path(&self) -> PathBuf {
        match self {
            Self::Text(text) => text.into(),
            Self::Bytes(bytes) => OsString::from_vec(bytes.clone()).into(),
        }
    }
}
