//! `.global.log`: the version, the threads and the table of registers.

use std::collections::BTreeMap;
use std::path::Path;

use pinball_format::{Code, Problem};

use super::lines::{Lines, problem};

const OLDEST: (u32, u32) = (2, 6);
const NEWEST: (u32, u32) = (2, 16);
const MAX_THREADS: usize = 4096;
const MAX_REGISTERS: usize = 4096;
const KEYS: [&str; 6] = [
    "log format version",
    "arch",
    "fat",
    "num_static_threads",
    "num_dynamic_threads",
    "app-command-line",
];

/// A row of the table of registers.
pub struct Described {
    /// In lower case.
    pub name: String,
    pub bytes: usize,
}

pub struct Global {
    file: String,
    pub version: (u32, u32),
    arch: String,
    fat: bool,
    pub threads: usize,
    /// The threads that are alive at the start.
    pub first_threads: usize,
    pub command: Vec<String>,
    pub registers: BTreeMap<u32, Described>,
}

impl Global {
    pub fn read(basename: &Path) -> Result<Self, Problem> {
        let mut lines = Lines::open(basename, ".global.log")?;
        let (mut values, mut registers) = (BTreeMap::new(), BTreeMap::new());
        while lines.advance()? {
            let Some((key, value)) = lines.line().split_once(':') else { continue };
            if key.eq_ignore_ascii_case("num_reg_descs") {
                let count = value.trim().parse().ok().filter(|&count| count <= MAX_REGISTERS);
                let count = count.ok_or_else(|| lines.not("a number of registers"))?;
                registers = read_table(&mut lines, count)?;
            } else if let Some(key) = KEYS.iter().find(|known| known.eq_ignore_ascii_case(key)) {
                values.insert(*key, value.trim().to_owned());
            }
        }
        let lacks = |key| problem(Code::Malformed, &lines.name, format!("has no valid \"{key}\""));
        let text = |key| values.get(key).ok_or_else(|| lacks(key));
        let number = |key| text(key)?.parse::<usize>().map_err(|_| lacks(key));
        let version = text("log format version")?
            .split_once('.')
            .and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()))
            .ok_or_else(|| lacks("log format version"))?;
        let (threads, first_threads) =
            (number("num_static_threads")?, number("num_dynamic_threads")?);
        if threads > MAX_THREADS {
            let what = format!("has {threads} threads, and the limit is {MAX_THREADS}");
            return Err(problem(Code::OverLimit, &lines.name, what));
        }
        if !(1..=threads).contains(&first_threads) {
            return Err(lacks("num_dynamic_threads"));
        }
        let command = values.get("app-command-line").map_or("", String::as_str);
        let command = command.split_whitespace().map(str::to_owned).collect();
        let (arch, fat) = (text("arch")?.to_ascii_lowercase(), number("fat")? != 0);
        Ok(Self {
            file: lines.name,
            version,
            arch,
            fat,
            threads,
            first_threads,
            command,
            registers,
        })
    }

    /// Why we cannot read the other files, if so.
    pub fn refusal(&self) -> Option<Problem> {
        let (major, minor) = self.version;
        let (code, what) = if self.version > NEWEST {
            (Code::NewerFormat, format!("has format {major}.{minor}, which is newer than 2.16"))
        } else if self.version < OLDEST {
            (Code::Unsupported, format!("has format {major}.{minor}, which is older than 2.6"))
        } else if self.arch != "x86_64" {
            (Code::Unsupported, format!("is for {}, not x86_64", self.arch))
        } else if !self.fat {
            (Code::Unsupported, "is of a pinball that is not fat".into())
        } else {
            return None;
        };
        Some(problem(code, &self.file, what))
    }
}

fn read_table(lines: &mut Lines, count: usize) -> Result<BTreeMap<u32, Described>, Problem> {
    let mut table = BTreeMap::new();
    for _ in 0..count {
        lines.expect("its last register")?;
        let row = match lines.fields()[..] {
            [name, number, bytes] if name.len() <= 32 => (number.parse().ok())
                .zip(bytes.parse().ok().filter(|&bytes| bytes <= 1024))
                .map(|(number, bytes)| (number, Described { name: name.to_lowercase(), bytes })),
            _ => None,
        };
        table.extend([row.ok_or_else(|| lines.not("NAME NUMBER BYTES"))?]);
    }
    Ok(table)
}
