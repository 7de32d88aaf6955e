//! Region pinballs from llvm-exegesis snippets.
//!
//! The snippet becomes a program that sets up its memory and registers. That is recorded, and the
//! set-up and the exit are sliced off.

mod annotations;
mod assemble;
mod error;
mod fault;
mod program;
mod registers;
mod source;

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use pinball_capture::{Capturer, Level};
use pinball_files::{Limits, read_text};
use pinball_format::event::{Event, Kind, PAGE};
use pinball_format::{Destination, Manifest, WriteOptions};
use pinball_guest::registers::RDI;
use pinball_replayer::slice::{self, SliceError};
use pinball_replayer::{
    Error, Goal, Halt, Listener, Moment, Observation, Point, Recording, Session,
};

use self::annotations::{Annotations, Memory, overlaps};
use self::assemble::{Code, assemble};
use self::error::Mistake;
pub use self::error::SnippetError;
use self::fault::Signal;
pub use self::fault::{Fault, Place, annotations_for};
use self::program::{EXIT, EXIT_INSTRUCTIONS, Layout};

const MOST_CODE_BYTES: u64 = 256 << 20;
const MOST_MISSING_PAGES: usize = 1000;

pub struct Options<'a> {
    pub repeat: u64,
    pub map_missing: bool,
    /// `vm.mmap_min_addr`
    pub lowest_address: u64,
    pub write: WriteOptions,
    pub capturer: Capturer<'a>,
}

pub struct Outcome {
    pub manifest: Manifest,
    /// The snippet's own that completed.
    pub instructions: u64,
    pub fault: Option<Fault>,
    /// What `map_missing` mapped.
    pub added: Vec<Range<u64>>,
    pub warnings: Vec<String>,
}

/// Runs the snippet in `file`, and writes its pinball to `dir`, whether or not it faults.
pub fn run(file: &Path, dir: &Path, options: &Options) -> Result<Outcome, SnippetError> {
    let text = read_text(file, Limits::SMALL)?;
    let lines = source::split(&text);
    let annotations = Annotations::parse(&lines, options.lowest_address)?;
    let noted = annotations.warnings.iter().map(|(line, why)| format!("line {line}: {why}"));
    let mut warnings = Vec::from_iter(noted);
    let scratch = Destination::reserve(dir, options.write.force).and_then(|it| it.scratch());
    let scratch = scratch.map_err(SliceError::from)?;
    let lines = Vec::from_iter(lines.iter().map(|line| line.code.as_str()));
    let code = assemble(&(lines.join("\n") + "\n"), scratch.path())?;
    if code.bytes.is_empty() {
        return Err(Mistake::Empty.into());
    } else if (code.bytes.len() as u64).saturating_mul(options.repeat) > MOST_CODE_BYTES {
        return Err(Mistake::TooLong.into());
    }
    let snippet = Snippet { lines, code, annotations, options, scratch: scratch.path() };
    let (mut added, mut pages) = (Vec::new(), 0);
    let run = loop {
        let run = snippet.run_with(&added)?;
        match run
            .fault
            .as_ref()
            .and_then(|fault| fault.missing_page)
            .filter(|_| options.map_missing)
        {
            Some(page) if pages < MOST_MISSING_PAGES => add_page(&mut added, page),
            Some(_) => {
                warnings.push(format!("--map-missing stops at its limit of {pages} pages"));
                break run;
            }
            None => break run,
        }
        pages += 1;
    };
    // A region cannot be empty, so one that faults at once keeps the jump to the snippet.
    let start = Point::Count(run.counts.start - u64::from(run.counts.is_empty()));
    let instructions = run.counts.end - run.counts.start;
    let options = slice::Options { fat: true, write: options.write, origin: "snippet" };
    let manifest =
        slice::slice(&run.recording, 0, (&start, instructions.max(1), 0), dir, options, &mut ())?;
    Ok(Outcome { manifest, instructions, fault: run.fault, added, warnings })
}

fn add_page(ranges: &mut Vec<Range<u64>>, page: u64) {
    match ranges.iter_mut().find(|range| range.end == page || range.start == page + PAGE) {
        Some(range) => *range = range.start.min(page)..range.end.max(page + PAGE),
        None => ranges.push(page..page + PAGE),
    }
}

struct Snippet<'a> {
    /// Without their comments.
    lines: Vec<&'a str>,
    code: Code,
    annotations: Annotations,
    options: &'a Options<'a>,
    scratch: &'a Path,
}

struct Run {
    recording: Arc<Recording>,
    /// Those of the snippet itself.
    counts: Range<u64>,
    fault: Option<Fault>,
}

/// Keeps the last signal.
struct Signals(Option<(u8, i32, Option<u64>)>);

impl Listener for Signals {
    fn event(&mut self, _: Moment, event: &Event) -> Result<(), Error> {
        if let Kind::Signal { number, code, fault } = event.kind {
            self.0 = Some((number, code, fault));
        }
        Ok(())
    }
}

impl Snippet<'_> {
    fn run_with(&self, added: &[Range<u64>]) -> Result<Run, SnippetError> {
        let mut annotations = self.annotations.clone();
        annotations.memories.extend(added.iter().map(|&Range { start, end }| Memory {
            name: format!("at{start:x}"),
            size: end - start,
            pattern: vec![0],
            addresses: vec![start],
        }));
        let layout = Layout::new(&annotations, self.code.bytes.len() as u64 * self.options.repeat);
        let (program, whole) = (self.scratch.join("snippet"), self.scratch.join("whole"));
        let code = self.build(&annotations, &layout, &program)?;
        self.options.capturer.record(&[program.into()], Level::Native, &whole)?;
        let recording = Recording::open(&whole, false)?;
        let mut session = Session::open(&recording, 0)?;
        let mut signals = Signals(None);
        session.observe(Observation { events: true, ..Observation::default() })?;
        let first = Point::Address { address: layout.snippet.start, nth: 1 };
        let start = match first.reach(&mut session, &mut signals) {
            // An instruction that faults has not run.
            Err(Error::NoSuchPoint(_)) => match session.position() {
                Some(end) if end.registers.pc().0 == layout.snippet.start => end.count.0,
                _ => return Err(failed_set_up(&session, &annotations).into()),
            },
            reached => reached?.count.0,
        };
        let Halt { count, registers, .. } = session.run(Goal::default(), &mut signals)?;
        let rip = registers.pc().0;
        let fault = signals.0.map(|(number, kind, address)| {
            let own = [("its code", code), ("the stack", layout.stack.clone())];
            let scratch = layout.scratch.clone().map(|range| ("the scratch memory", range));
            let mappings = annotations.views().chain(own).chain(scratch);
            let signal = Signal { number, code: kind, address, rip };
            Fault::new(signal, self.place(signal, &layout), mappings, self.options.lowest_address)
        });
        let has_finished = fault.is_none() && rip == layout.entry();
        let end = count.0.saturating_sub(if has_finished { EXIT_INSTRUCTIONS } else { 0 });
        Ok(Run { recording, counts: start..end.max(start), fault })
    }

    /// Writes the program, and returns the addresses of its code.
    fn build(
        &self,
        annotations: &Annotations,
        layout: &Layout,
        path: &Path,
    ) -> Result<Range<u64>, SnippetError> {
        let set_up = assemble(&program::set_up(annotations, layout), self.scratch);
        // A line of the set-up is none of the user's.
        let set_up = set_up.map_err(|error| match error {
            SnippetError::Wrong(_, mistake) => mistake.into(),
            other => other,
        })?;
        let mut code = self.code.bytes.repeat(self.options.repeat as usize);
        code.extend(EXIT.iter().chain(&set_up.bytes));
        let range =
            layout.snippet.start..layout.snippet.start + (code.len() as u64).next_multiple_of(PAGE);
        if let Some((name, _)) = annotations.views().find(|(_, view)| overlaps(view, &range)) {
            return Err(Mistake::CodeOverlaps(name.into()).into());
        }
        let _ = fs::remove_file(path);
        let created = File::options().write(true).create_new(true).mode(0o700).open(path);
        let written =
            created.and_then(|mut file| file.write_all(&program::executable(&code, layout)));
        written.map_err(Mistake::Scratch)?;
        Ok(range)
    }

    fn place(&self, signal: Signal, layout: &Layout) -> Option<Place> {
        const SIGTRAP: u8 = 5;
        // A trap comes after its instruction.
        let rip = signal.rip.wrapping_sub((signal.number == SIGTRAP).into());
        let offset = layout.snippet.contains(&rip).then(|| rip - layout.snippet.start)?;
        let length = self.code.bytes.len() as u64;
        let line = self.code.line_at(offset % length)?;
        let text = self.lines.get(line.checked_sub(1)?)?.replace('\t', " ");
        Some(Place { line, text, pass: offset / length + 1 })
    }
}

/// The set-up stops at a refused `mmap` with that call's address in `rdi`.
fn failed_set_up(session: &Session, annotations: &Annotations) -> Mistake {
    let address = session.position().map_or(0, |halt| halt.registers.0[RDI]);
    match annotations.views().find(|(_, view)| view.start == address) {
        Some((name, _)) => Mistake::Unmappable { name: name.into(), address },
        None => Mistake::RegisterRefused,
    }
}
