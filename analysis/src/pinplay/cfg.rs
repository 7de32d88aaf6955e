//! PinPoints' `.cfg` files: Python INI with one section, `[Parameters]`.

use std::collections::BTreeMap;
use std::path::Path;

use pinball_format::units::parse_count;

use crate::InputError;
use crate::input::read_text;
use crate::simpoint::{Clusters, K_LIMIT};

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

/// What a configuration asks for. `None` leaves it to the command line or the default.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    /// `PROGRAM.INPUT`: one component of a path, to name this run's directory.
    pub name: String,
    /// A line for `/bin/sh -c`.
    pub command: String,
    pub slice_size: Option<u64>,
    pub warmup: Option<u64>,
    pub clusters: Option<Clusters>,
    pub coverage: Option<f64>,
    pub seed: Option<u64>,
    /// A line for each thing that is not honoured. Show them to the user.
    pub notes: Vec<String>,
}

struct Entry<'a> {
    file: &'a Path,
    line: usize,
    value: String,
}

type Entries<'a> = BTreeMap<String, Entry<'a>>;

/// Reads `file` over `defaults`, which for PinPoints is `tracing.cfg` where that exists.
pub fn read(file: &Path, defaults: Option<&Path>) -> Result<Config, InputError> {
    let mut entries = Entries::new();
    for file in defaults.into_iter().chain([file]) {
        parse(file, &read_text(file)?, &mut entries)?;
    }
    entries.retain(|_, entry| !entry.value.is_empty());
    let required = |key: &str| {
        let message = format!("it has no {key}; add a line '{key}: ...' under [Parameters]");
        entries.get(key).ok_or_else(|| InputError::whole(file, message))
    };
    let name = |key| required(key).and_then(|entry| entry.convert(key, path_component));
    let mut config = Config {
        name: format!("{}.{}", name("program_name")?, name("input_name")?),
        command: unquoted(&required("command")?.value).into(),
        ..Config::default()
    };
    // In the order of the alphabet, `simpoint_options` comes after the keys that it replaces.
    for (key, entry) in &entries {
        let unhonoured = entry.convert(key, |value| config.set(key, value))?;
        let (file, line) = (entry.file.display(), entry.line);
        let note = |what| format!("{file}, line {line}: {what} is not honoured");
        config.notes.extend(unhonoured.into_iter().map(note));
    }
    Ok(config)
}

impl Entry<'_> {
    /// Converts the value, less its quotes and any comment after it.
    fn convert<T>(
        &self,
        key: &str,
        convert: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<T, InputError> {
        let comment = [" #", "\t#", " ;", "\t;"].iter().filter_map(|mark| self.value.find(mark));
        let value = unquoted(self.value[..comment.min().unwrap_or(self.value.len())].trim());
        convert(value)
            .map_err(|why| InputError::at(self.file, self.line, format!("{key} '{value}': {why}")))
    }
}

impl Config {
    /// Returns what it does not honour.
    fn set(&mut self, key: &str, value: &str) -> Result<Vec<String>, String> {
        let lower = value.to_ascii_lowercase();
        match (key, lower.as_str()) {
            ("program_name" | "input_name" | "command", _) => {}
            ("mode", "st" | "mt" | "mp" | "mp_mt") => {}
            ("mode", "mpi" | "mpi_mt") => {
                return Err("no MPI launcher is added; put mpirun in command and use mp".into());
            }
            ("mode", _) => return Err("unknown; use st, mt, mp or mp_mt".into()),
            ("slice_size", _) => match count(value)? {
                0 => return Err("a slice cannot be empty; give at least 1".into()),
                size => self.slice_size = Some(size),
            },
            ("warmup_length", _) => self.warmup = Some(count(value)?),
            ("maxk", _) => self.clusters = Some(Clusters::AtMost(cluster_count(value)?)),
            ("cutoff", _) => self.coverage = Some(share(value)?),
            ("simpoint_options", _) => return self.set_simpoint_options(&lower),
            // These ask for nothing, which is what they get.
            ("prolog_length" | "epilog_length", "0") | ("debug" | "verbose", "false") => {}
            _ => return Ok(vec![format!("the key {key}")]),
        }
        Ok(Vec::new())
    }

    fn set_simpoint_options(&mut self, options: &str) -> Result<Vec<String>, String> {
        (self.clusters, self.coverage) = (None, None);
        let mut unhonoured = Vec::new();
        let mut words = options.split_whitespace().peekable();
        while let Some(option) = words.next() {
            match (option, words.next_if(|word| !word.starts_with('-')).unwrap_or("")) {
                ("-k", "search") | ("-dim", "15") => {}
                ("-maxk", k) => self.clusters = Some(Clusters::AtMost(cluster_count(k)?)),
                ("-k", k) => self.clusters = Some(Clusters::Exactly(cluster_count(k)?)),
                ("-coveragepct", value) => self.coverage = Some(share(value)?),
                ("-seedkm", seed) => self.seed = Some(count(seed)?),
                _ => unhonoured.push(format!("{option} in simpoint_options")),
            }
        }
        Ok(unhonoured)
    }
}

fn parse<'a>(file: &'a Path, text: &str, entries: &mut Entries<'a>) -> Result<(), InputError> {
    let is_header = |line: &str| line.trim_start().starts_with('[');
    let (mut section, mut previous) = (None::<String>, None::<(String, usize)>);
    let has_header = text.lines().any(is_header);
    for (raw, line) in text.lines().zip(1..) {
        let (text, indent) = (raw.trim(), raw.len() - raw.trim_start().len());
        let pair = text.split_once([':', '=']);
        let pair = pair.map(|(key, value)| (key.trim().to_ascii_lowercase(), value.trim()));
        let is_key = pair.as_ref().is_some_and(|(key, _)| HONOURED.contains(&key.as_str()));
        let continued = previous.as_ref().filter(|(_, depth)| indent > *depth && !is_key);
        if text.is_empty() || text.starts_with(['#', ';']) {
            continue;
        } else if let Some(entry) = continued.and_then(|(key, _)| entries.get_mut(key)) {
            entry.value = format!("{} {text}", entry.value.trim_end_matches('\\')).trim().into();
        } else if is_header(text) {
            let name = text[1..].split(']').next().unwrap_or("");
            (section, previous) = (Some(name.trim().to_ascii_lowercase()), None);
        } else if let Some((key, value)) = pair {
            let key = match section.as_deref() {
                None | Some("parameters" | "default") => key,
                Some(other) => format!("{key} of [{other}]"),
            };
            previous = Some((key.clone(), indent));
            entries.insert(key, Entry { file, line, value: value.into() });
        } else if section.is_some() || !has_header {
            let message = format!("'{text:.60}' is not 'key: value'; begin a comment with #");
            return Err(InputError::at(file, line, message));
        }
    }
    Ok(())
}

/// Drops double quotes that enclose the whole value, but not those of `"a" "b"`.
fn unquoted(value: &str) -> &str {
    let inner = value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    inner.filter(|inner| !inner.replace("\\\"", "").contains('"')).unwrap_or(value)
}

fn path_component(name: &str) -> Result<String, String> {
    if name.contains(['/', '\0']) || name.chars().all(|character| character == '.') {
        return Err("it names a directory; give a plain name with no /".into());
    }
    Ok(name.into())
}

fn count(text: &str) -> Result<u64, String> {
    parse_count(text).map_err(|error| error.to_string())
}

fn cluster_count(text: &str) -> Result<usize, String> {
    let k = text.parse().ok().filter(|k| (1..=K_LIMIT).contains(k));
    k.ok_or_else(|| format!("not a number of clusters; give one from 1 to {K_LIMIT}"))
}

fn share(text: &str) -> Result<f64, String> {
    let share = text.replace(',', ".").parse().ok().filter(|&share| share > 0.0 && share <= 1.0);
    share.ok_or_else(|| "not a share; give one above 0 and up to 1, like 0.95".into())
}
