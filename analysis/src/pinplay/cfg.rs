//! PinPoints' `.cfg` files: what each key asks for, and which of several files are workloads.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use pinball_files::{InputError, is_same_file};
use pinball_format::parent_of;
use pinball_format::units::{UnitError, parse_count};

use super::ini::{Entries, without_comment};
use crate::simpoint::{Clusters, K_LIMIT};

/// PinPoints reads this before any other configuration.
const DEFAULTS_FILE: &str = "tracing.cfg";
const HONOURED: [&str; 9] = [
    "program_name",
    "input_name",
    "command",
    "mode",
    "slice_size",
    "maxk",
    "cutoff",
    "warmup_length",
    "simpoint_options",
];

#[derive(Debug, thiserror::Error)]
enum ConfigError {
    #[error("it has no {0}; add a line '{0}: ...' under [Parameters]")]
    Missing(&'static str),
    #[error("{key} '{value:.200}': {cause}")]
    Value { key: String, value: String, cause: ValueError },
    #[error("it is the second file for {0}; change its program_name or input_name")]
    SameName(String),
}

#[derive(Debug, thiserror::Error)]
enum ValueError {
    #[error(transparent)]
    Count(#[from] UnitError),
    #[error("no MPI launcher is added; put mpirun in command and use mp")]
    Mpi,
    #[error("unknown; use st, mt, mp or mp_mt")]
    UnknownMode,
    #[error("a slice cannot be empty; give at least 1")]
    EmptySlice,
    #[error("it names a directory; give a plain name with no /")]
    NotAName,
    #[error("not a number of clusters; give one from 1 to {K_LIMIT}")]
    NotAClusterCount,
    #[error("not a share; give one above 0 and up to 1, like 0.95")]
    NotAShare,
}

/// What a configuration asks for. `None` leaves it to the command line or the default.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    /// The workload's own file last, after those that it is read over.
    pub files: Vec<PathBuf>,
    /// `PROGRAM.INPUT`: one component of a path, to name this run's directory.
    pub name: String,
    /// A line for `/bin/sh -c`.
    pub command: String,
    /// Where the command runs, unless that is the current directory.
    pub directory: Option<PathBuf>,
    pub slice_size: Option<u64>,
    pub warmup: Option<u64>,
    pub clusters: Option<Clusters>,
    pub coverage: Option<f64>,
    pub seed: Option<u64>,
    /// A line for each thing that is not honoured. Show them to the user.
    pub notes: Vec<String>,
}

/// The workloads among `files`. A `tracing.cfg` is none unless it is the only kind given: it holds
/// defaults, for the files beside it if there are any, and else for all.
pub fn read_all(files: &[PathBuf]) -> Result<Vec<Config>, InputError> {
    let (mut listed, mut workloads): (Vec<&PathBuf>, Vec<&PathBuf>) =
        files.iter().partition(|file| file.ends_with(DEFAULTS_FILE));
    if workloads.is_empty() {
        // One further up holds the defaults of those below it.
        let is_above = |file: &&PathBuf| {
            files.iter().any(|it| it != *file && it.starts_with(file.with_file_name("")))
        };
        (listed, workloads) = files.iter().partition(is_above);
    }
    let beside = |file: &Path| file.with_file_name(DEFAULTS_FILE);
    listed.retain(|defaults| !workloads.iter().any(|file| is_same_file(&beside(file), defaults)));
    let mut names = BTreeSet::new();
    let each = |file: &&PathBuf| {
        let mut layers =
            Vec::from_iter(Some(PathBuf::from(DEFAULTS_FILE)).filter(|it| it.exists()));
        layers.extend(listed.iter().map(|&defaults| defaults.clone()));
        layers.extend(Some(beside(file)).filter(|it| it.exists()));
        layers.push(file.into());
        layers.dedup_by(|later, earlier| is_same_file(later, earlier));
        let config = read(layers)?;
        match names.insert(config.name.clone()) {
            true => Ok(config),
            false => Err(InputError::whole(file, ConfigError::SameName(config.name))),
        }
    };
    workloads.iter().map(each).collect()
}

/// Reads each of `files` over those before it. There is at least one.
pub fn read(files: Vec<PathBuf>) -> Result<Config, InputError> {
    let mut entries = Entries::default();
    files.iter().try_for_each(|file| entries.read(file, &HONOURED))?;
    let own = files.last().map_or(Path::new(""), PathBuf::as_path);
    for key in ["program_name", "input_name", "command"] {
        if entries.0.get(key).is_none_or(|entry| entry.value.is_empty()) {
            return Err(InputError::whole(own, ConfigError::Missing(key)));
        }
    }
    let (mut config, mut named, mut notes) = (Config::default(), Vec::new(), Vec::new());
    // In the order of the alphabet, `input_name` comes before `program_name`, and
    // `simpoint_options` after the keys that it replaces.
    for (key, entry) in entries.0.iter().filter(|(_, entry)| !entry.value.is_empty()) {
        let is_honoured = HONOURED.contains(&key.as_str());
        let value =
            if is_honoured { entries.expand(entry, &mut named)? } else { entry.value.clone() };
        let value = unquoted(if key == "command" { &value } else { without_comment(&value) });
        let unhonoured = config.set(key, value).map_err(|cause| {
            let error = ConfigError::Value { key: key.clone(), value: value.into(), cause };
            InputError::at(entry.file, entry.line, error)
        })?;
        let (file, line) = (entry.file.display(), entry.line);
        let note = |what| (key, format!("{file}, line {line}: {what} is not honoured"));
        notes.extend(unhonoured.into_iter().map(note));
    }
    // A key that only lends its value to others has had its effect.
    notes.retain(|(key, _)| HONOURED.contains(&key.as_str()) || !named.contains(key));
    config.notes = notes.into_iter().map(|(_, note)| note).collect();
    config.directory = directory_for(&config.command, parent_of(own));
    config.files.clone_from(&files);
    Ok(config)
}

impl Config {
    /// The program and arguments that run the command in its directory.
    pub fn words(&self) -> Vec<OsString> {
        let mut line = Vec::new();
        if let Some(directory) = &self.directory {
            let quoted = shlex::bytes::try_quote(directory.as_os_str().as_encoded_bytes());
            line = [b"cd ", &*quoted.expect("a path has no NUL"), b" || exit 127; "].concat();
        }
        line.extend(self.command.bytes());
        vec!["/bin/sh".into(), "-c".into(), OsString::from_vec(line)]
    }

    /// Returns what it does not honour.
    fn set(&mut self, key: &str, value: &str) -> Result<Vec<String>, ValueError> {
        let lower = value.to_ascii_lowercase();
        match (key, lower.as_str()) {
            ("command", _) => self.command = value.into(),
            ("input_name", _) => self.name = path_component(value)?.into(),
            ("program_name", _) => self.name = format!("{}.{}", path_component(value)?, self.name),
            ("mode", "st" | "mt" | "mp" | "mp_mt") => {}
            ("mode", "mpi" | "mpi_mt") => return Err(ValueError::Mpi),
            ("mode", _) => return Err(ValueError::UnknownMode),
            ("slice_size", _) => match parse_count(value)? {
                0 => return Err(ValueError::EmptySlice),
                size => self.slice_size = Some(size),
            },
            ("warmup_length", _) => self.warmup = Some(parse_count(value)?),
            ("maxk", _) => self.clusters = Some(Clusters::AtMost(cluster_count(value)?)),
            ("cutoff", _) => self.coverage = Some(share(value)?),
            ("simpoint_options", _) => return self.set_simpoint_options(&lower),
            // These ask for nothing, which is what they get.
            ("prolog_length" | "epilog_length", "0") | ("debug" | "verbose", "false") => {}
            _ => return Ok(vec![format!("the key {key:.80}")]),
        }
        Ok(Vec::new())
    }

    fn set_simpoint_options(&mut self, options: &str) -> Result<Vec<String>, ValueError> {
        (self.clusters, self.coverage) = (None, None);
        let mut unhonoured = Vec::new();
        let mut words = options.split_whitespace().peekable();
        while let Some(option) = words.next() {
            match (option, words.next_if(|word| !word.starts_with('-')).unwrap_or("")) {
                ("-k", "search") | ("-dim", "15") => {}
                ("-maxk", k) => self.clusters = Some(Clusters::AtMost(cluster_count(k)?)),
                ("-k", k) => self.clusters = Some(Clusters::Exactly(cluster_count(k)?)),
                ("-coveragepct", value) => self.coverage = Some(share(value)?),
                ("-seedkm", seed) => self.seed = Some(parse_count(seed)?),
                _ => unhonoured.push(format!("{option} in simpoint_options")),
            }
        }
        Ok(unhonoured)
    }
}

/// `dir`, if the command is meant to run there and it is not the current directory: its program
/// lies there or, for one such as `python3`, a file that it names lies only there.
fn directory_for(command: &str, dir: &Path) -> Option<PathBuf> {
    let words = shlex::split(command).filter(|_| !is_same_file(dir, ".".as_ref()))?;
    let mut words = words.iter().map(|word| word.trim_end_matches(';'));
    let program = words.find(|word| !word.contains('=') && *word != "exec")?;
    let lies_in = |dir: &Path, name: &str| !name.starts_with('/') && dir.join(name).is_file();
    let mut follows_redirection = false;
    let mut inputs =
        words.filter(|word| !std::mem::replace(&mut follows_redirection, word.ends_with('>')));
    let lies_only_there = |word: &str| {
        let name = word.trim_start_matches('<');
        lies_in(dir, name) && !Path::new(name).exists()
    };
    let runs_there =
        lies_in(dir, program) || !lies_in(".".as_ref(), program) && inputs.any(lies_only_there);
    dir.canonicalize().ok().filter(|_| runs_there)
}

/// Drops double quotes that enclose the whole value, but not those of `"a" "b"`.
fn unquoted(value: &str) -> &str {
    let inner = value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    inner.filter(|inner| !inner.replace("\\\"", "").contains('"')).unwrap_or(value)
}

fn path_component(name: &str) -> Result<&str, ValueError> {
    let is_path = name.contains(['/', '\0']) || name.chars().all(|character| character == '.');
    if is_path { Err(ValueError::NotAName) } else { Ok(name) }
}

fn cluster_count(text: &str) -> Result<usize, ValueError> {
    text.parse().ok().filter(|k| (1..=K_LIMIT).contains(k)).ok_or(ValueError::NotAClusterCount)
}

fn share(text: &str) -> Result<f64, ValueError> {
    let share = text.replace(',', ".").parse().ok().filter(|&share| share > 0.0 && share <= 1.0);
    share.ok_or(ValueError::NotAShare)
}
