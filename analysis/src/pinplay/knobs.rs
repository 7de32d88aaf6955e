//! Rewrites a command line of PinPlay or SDE as our own commands.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use pinball_capture::Level;
use pinball_format::units::parse_count;

use super::control::{Control, Place, Range};
pub use super::error::KnobError;

/// Switches whose effect we always have.
const ALWAYS_ON: [&str; 8] = [
    "xyzzy",
    "mt",
    "syminfo",
    "pages_early",
    "mp_mode",
    "follow_execv",
    "replay:addr_trans",
    "regions:overlap-ok",
];

/// The values of `--cpu`, with SDE's names for them.
const CHIPS: [(Level, &[&str]); 17] = [
    (Level::V2, &["nhm"]),
    (Level::Silvermont, &["slm"]),
    (Level::Goldmont, &["glm", "glp"]),
    (Level::Westmere, &["wsm"]),
    (Level::SandyBridge, &["snb"]),
    (Level::IvyBridge, &["ivb"]),
    (Level::Haswell, &["hsw"]),
    (Level::Broadwell, &["bdw"]),
    (Level::Skylake, &["skl"]),
    (Level::AlderLake, &["adl", "rpl", "mtl"]),
    (Level::SkylakeServer, &["skx"]),
    (Level::CascadeLake, &["clx"]),
    (Level::CooperLake, &["cpx"]),
    (Level::CannonLake, &["cnl"]),
    (Level::IceLake, &["icl", "icx"]),
    (Level::TigerLake, &["tgl"]),
    (Level::SapphireRapids, &["spr", "emr", "gnr"]),
];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Translation {
    /// The arguments of each `pinball` command to run, in order.
    pub commands: Vec<Vec<OsString>>,
    /// The directory to make first, as PinPlay does for its basename.
    pub directory: Option<PathBuf>,
    /// A line for each knob that is not honoured. Show them to the user.
    pub notes: Vec<String>,
}

/// Whether `args`, which lack the program's own name, begin with a knob.
pub fn begins_with_knob(args: &[OsString]) -> bool {
    let first = args.first().map_or(&[][..], |first| first.as_encoded_bytes());
    first.starts_with(b"-") && !first.starts_with(b"--") && !matches!(first, b"-" | b"-h" | b"-V")
}

pub fn translate(args: &[OsString]) -> Result<Translation, KnobError> {
    let split = args.iter().position(|arg| arg == "--").unwrap_or(args.len());
    // SDE passes the word after each -p on to Pin, and we stand for both.
    let is_prefix = |word: &&OsString| ["-p", "-p32", "-p64"].iter().any(|prefix| word == prefix);
    let mut words = args[..split].iter().filter(|word| !is_prefix(word)).peekable();
    let mut knobs = Knobs::default();
    while let Some(word) = words.next() {
        let word = word.to_string_lossy();
        let Some(name) = word.strip_prefix('-') else {
            return Err(KnobError::NotAKnob(word.into()));
        };
        let value = words.next_if(|value| !value.as_encoded_bytes().starts_with(b"-"));
        knobs.set(name, value).map_err(|error| {
            let value = value.map(|value| format!(" {}", value.display())).unwrap_or_default();
            KnobError::In(format!("{word}{value}"), error.into())
        })?;
    }
    knobs.finish(args.get(split + 1..).unwrap_or(&[]))
}

#[derive(Default)]
struct Knobs {
    log: bool,
    replay: bool,
    log_name: Option<OsString>,
    replay_name: Option<OsString>,
    with_pid: bool,
    fat: bool,
    force: bool,
    compression: Option<&'static str>,
    cpu: Option<&'static str>,
    control: Control,
    regions: Option<OsString>,
    warmup: Option<u64>,
    notes: Vec<String>,
}

impl Knobs {
    fn set(&mut self, name: &str, value: Option<&OsString>) -> Result<(), KnobError> {
        let path = || value.cloned().ok_or(KnobError::NoValue);
        let text = || path().map(|value| value.to_string_lossy().into_owned());
        // Pin spells the logger's knobs with `log:`, and SDE spells some without.
        match name.strip_prefix("log:").unwrap_or(name) {
            "t" | "t64" => check_tool(&path()?)?,
            "log" => self.log = switch(value)?,
            "replay" => self.replay = switch(value)?,
            "basename" => self.log_name = Some(path()?),
            "replay:basename" => self.replay_name = Some(path()?),
            "pid" if name == "pid" => return Err(KnobError::Attach),
            "pid" => self.with_pid = switch(value)?,
            "fat" | "whole_image" => self.fat |= switch(value)?,
            "-force" => self.force = switch(value)?,
            "compressed" => self.set_compression(&text()?)?,
            "skip" => self.control.skip(&text()?)?,
            "length" => self.control.length(&text()?)?,
            "start_address" => self.control.start_at(Place::address(&text()?))?,
            "start_ssc_mark" => self.control.start_at(Place::mark(&text()?))?,
            "stop_address" => self.control.stop_at(Place::address(&text()?))?,
            "stop_ssc_mark" => self.control.stop_at(Place::mark(&text()?))?,
            "control" => self.notes.extend(self.control.chain(&text()?)?),
            "regions:in" | "pcregions:in" => self.regions = Some(path()?),
            "regions:warmup" => self.warmup = Some(parse_count(&text()?)?),
            "bbprofile" => return Err(KnobError::BlockProfile),
            "reserve_memory" => drop(path()?),
            "regions:prolog" | "regions:epilog" if text()? == "0" => {}
            "replay:playout" | "pcregions:merge_warmup" if switch(value)? => {}
            always if ALWAYS_ON.contains(&always) => drop(switch(value)?),
            other => match CHIPS.iter().find(|(_, chips)| chips.contains(&other)) {
                Some((level, _)) => self.cpu = switch(value)?.then_some(level.name()),
                None => self.notes.push(format!("the knob -{name} is not honoured")),
            },
        }
        Ok(())
    }

    fn set_compression(&mut self, name: &str) -> Result<(), KnobError> {
        self.compression = Some(match name.to_ascii_lowercase().as_str() {
            "bzip2" => "bzip2",
            "none" | "0" => "none",
            "zstd" => "zstd",
            "gzip" => {
                self.notes.push("-log:compressed gzip is not honoured: zstd is used".into());
                "zstd"
            }
            _ => return Err(KnobError::UnknownCompression),
        });
        Ok(())
    }

    fn finish(mut self, program: &[OsString]) -> Result<Translation, KnobError> {
        let range = self.control.range()?;
        let has_range = range != Range::default();
        if has_range && self.regions.is_some() {
            return Err(KnobError::RegionsAndRange);
        }
        let name = self.log_name.clone().unwrap_or("log".into());
        let source = self.replay_name.clone().unwrap_or("log".into());
        let cuts = self.log && (self.replay || self.regions.is_some());
        let records = self.log && !self.replay;
        self.note_unless(cuts, self.warmup.is_some(), "-regions:warmup");
        self.note_unless(cuts || !has_range, self.fat, "-log:fat");
        self.note_unless(records, self.compression.is_some(), "-log:compressed");
        self.note_unless(records, self.cpu.is_some(), "the choice of a chip");
        self.note_unless(records, self.force, "--force");
        self.note_unless(records && !cuts, self.with_pid, "-log:pid");
        self.note_unless(self.log, self.log_name.is_some(), "-log:basename");
        self.note_unless(self.log, has_range || self.regions.is_some(), "the choice of a region");
        self.note_unless(self.replay, self.replay_name.is_some(), "-replay:basename");
        let directory = Path::new(&name).parent().filter(|_| self.log).map(Path::to_owned);
        let commands = match (self.log, self.replay) {
            (false, false) => return Err(KnobError::NoAction),
            (false, true) => vec![vec!["replay".into(), source]],
            (true, true) => vec![self.slice(source, name, range)?],
            (true, false) if cuts => vec![
                self.record(name.clone(), Range::default(), program)?,
                self.slice(name.clone(), suffixed(name, ".pp"), range)?,
            ],
            (true, false) if self.with_pid => {
                vec![self.record(suffixed(name, "_%p"), range, program)?]
            }
            (true, false) => vec![self.record(name, range, program)?],
        };
        Ok(Translation { commands, directory, notes: self.notes })
    }

    fn note_unless(&mut self, applies: bool, given: bool, what: &str) {
        if given && !applies {
            self.notes.push(format!("{what} is not honoured with these other knobs"));
        }
    }

    fn record(
        &self,
        output: OsString,
        Range { start, length, end }: Range,
        program: &[OsString],
    ) -> Result<Vec<OsString>, KnobError> {
        if program.is_empty() {
            return Err(KnobError::NoProgram);
        }
        let mut args = vec!["record".into(), "-o".into(), output];
        args.extend(self.force.then(|| "--force".into()));
        push_option(&mut args, "--compress", self.compression);
        push_option(&mut args, "--cpu", self.cpu);
        push_option(&mut args, "--start", start);
        push_option(&mut args, "--length", length.map(|length| length.to_string()));
        push_option(&mut args, "--end", end);
        args.push("--".into());
        args.extend_from_slice(program);
        Ok(args)
    }

    fn slice(
        &self,
        source: OsString,
        output: OsString,
        Range { start, length, end }: Range,
    ) -> Result<Vec<OsString>, KnobError> {
        let mut args = vec!["slice".into(), source, "-o".into(), output];
        push_option(&mut args, "--regions", self.regions.as_ref());
        if self.regions.is_none() {
            if length.is_none() && end.is_none() {
                return Err(KnobError::NoEnd);
            }
            push_option(&mut args, "--start", start.or(Some("0".into())));
            push_option(&mut args, "--length", length.map(|length| length.to_string()));
            push_option(&mut args, "--end", end);
        }
        push_option(&mut args, "--warmup", self.warmup.map(|warmup| warmup.to_string()));
        args.extend(self.fat.then(|| "--fat".into()));
        Ok(args)
    }
}

fn push_option(args: &mut Vec<OsString>, flag: &str, value: Option<impl Into<OsString>>) {
    args.extend(value.into_iter().flat_map(|value| [flag.into(), value.into()]));
}

fn suffixed(mut name: OsString, suffix: &str) -> OsString {
    name.push(suffix);
    name
}

fn switch(value: Option<&OsString>) -> Result<bool, KnobError> {
    match value.map(|value| value.as_encoded_bytes()) {
        None | Some(b"1") => Ok(true),
        Some(b"0") => Ok(false),
        Some(_) => Err(KnobError::NotASwitch),
    }
}

fn check_tool(tool: &OsStr) -> Result<(), KnobError> {
    match Path::new(tool).file_name().and_then(OsStr::to_str) {
        Some("pinplay-driver.so" | "sde-pinplay-driver.so" | "pcregions_control.so") => Ok(()),
        _ => Err(KnobError::OtherTool),
    }
}
