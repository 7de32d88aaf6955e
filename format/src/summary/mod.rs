//! What a pinball's events add up to. The writer puts it in the manifest, `verify` works it out
//! again, and a reader falls back on it when the recording never ended.

mod lanes;
mod notes;
mod ranges;
mod stream;

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;

pub use self::notes::Notes;
use self::stream::Member;
pub use self::stream::StreamSummary;
use crate::event::Ending;
use crate::manifest::{Exit, Manifest, Process};

const SIGKILL: u8 = 9;
pub const KILLED: Ending = Ending::Signal(SIGKILL);
const MAX_COMMAND_BYTES: usize = 4096;
/// With very many processes, their commands are cut shorter still to share this.
const ALL_COMMANDS_BYTES: usize = 64 << 20;

/// The streams of a pinball, joined.
pub struct Summary {
    streams: BTreeMap<u32, StreamSummary>,
    /// For each child, the stream in which it was born.
    born_in: BTreeMap<u32, u32>,
}

impl Summary {
    pub fn join(streams: impl IntoIterator<Item = StreamSummary>) -> Self {
        let started = streams.into_iter().filter(|stream| stream.start.is_some());
        let streams: BTreeMap<_, _> = started.map(|stream| (stream.owner, stream)).collect();
        let mut born_in = BTreeMap::new();
        for (&owner, stream) in &streams {
            let children = stream.members.keys().filter(|&&process| process != owner);
            born_in.extend(children.map(|&child| (child, owner)));
        }
        Self { streams, born_in }
    }

    /// A root has none, even if an event shows it: what followed that is gone.
    fn birth(&self, process: u32) -> Option<(&StreamSummary, &Member)> {
        let is_root = self.streams.get(&process).is_some_and(|own| own.is_root);
        let stream = &self.streams[self.born_in.get(&process).filter(|_| !is_root)?];
        Some((stream, &stream.members[&process]))
    }

    /// Every process. The header's command is the first one's until it executes another program. Unless the
    /// recording is `finished`, a child that has left no trace may yet be alive.
    pub fn processes(&self, manifest: &Manifest, finished: bool) -> Vec<Process> {
        let Manifest { ref header, exit, .. } = *manifest;
        let indices = self.streams.keys().chain(self.born_in.keys());
        let mut all: BTreeMap<_, _> = indices.map(|&index| (index, Process::default())).collect();
        if all.is_empty() && exit == Some(Exit::Signal(SIGKILL)) {
            all.insert(0, Process::default());
        }
        let command_bytes = MAX_COMMAND_BYTES.min(ALL_COMMANDS_BYTES / all.len().max(1));
        let first_command: Vec<u8> =
            header.command.iter().flat_map(|argument| argument.bytes().chain([0])).collect();
        let vanished = if manifest.leaves_children_out() { Ending::Unrecorded } else { KILLED };
        let mut first_commands = BTreeMap::new();
        for (&index, process) in &mut all {
            *process = self.process(index);
            if finished && !process.has_stream {
                process.ending.get_or_insert(vanished);
            }
            let inherited = self.birth(index).and_then(|(stream, member)| {
                member.command.as_deref().or_else(|| first_commands.get(&stream.owner).copied())
            });
            let inherited = inherited.unwrap_or(&first_command);
            first_commands.insert(index, inherited);
            let own =
                self.streams.get(&index).and_then(|own| own.members[&index].command.as_deref());
            process.command = split_command(own.unwrap_or(inherited), command_bytes);
        }
        all.into_values().collect()
    }

    fn process(&self, index: u32) -> Process {
        let mut process = Process { index, threads: 1, ..Process::default() };
        let (birth, own) = (self.birth(index), self.streams.get(&index));
        if let Some((stream, member)) = birth {
            (process.parent, process.born_in) = (member.parent, Some(stream.owner));
            process.forked = member.forked;
        }
        if let Some(start) = own.and_then(|own| own.start) {
            (process.has_stream, process.forked) = (true, start.forked);
        }
        process.parallelism = own.and_then(|own| own.lanes.parallelism());
        if let Some(root) = own.filter(|own| own.is_root) {
            let is_listed =
                |it: &u32| self.streams.contains_key(it) || self.born_in.contains_key(it);
            (process.is_root, process.parent) =
                (true, root.members[&index].parent.filter(is_listed));
        }
        let as_vfork_child = birth.filter(|(_, member)| !member.forked);
        let lives = as_vfork_child.into_iter().chain(own.map(|own| (own, &own.members[&index])));
        for (life, (stream, member)) in lives.enumerate() {
            if life == 0 {
                process.first_count = member.first_count;
            }
            process.instructions = stream.tracker.count_of(index).unwrap_or(member.first_count);
            process.threads += member.threads - 1;
            process.syscalls += member.syscalls;
            process.ending = member.ending;
        }
        process
    }

    /// Every range that a process ever mapped or inherited.
    pub fn address_ranges(&self, process: u32) -> Vec<Range<u64>> {
        let own = self.streams.get(&process);
        let mut ranges = own.map_or_else(RangeSet::new, |own| own.ranges.all().clone());
        // Each step goes to a lower number, so the walk ends.
        let mut heir = process;
        while let Some((stream, member)) = self.birth(heir) {
            match member.left {
                Some(mark) => ranges.extend(stream.ranges.until(mark).iter().cloned()),
                None => ranges.extend(stream.ranges.all().iter().cloned()),
            }
            if !stream.start.is_some_and(|start| start.forked) {
                break;
            }
            heir = stream.owner;
        }
        ranges.into_iter().collect()
    }

    /// Streams that do not fit the others, each with a sentence that continues its name.
    pub fn misfits(&self) -> impl Iterator<Item = (u32, &'static str)> {
        self.streams.values().filter_map(|stream| {
            let birth = self.birth(stream.owner).map(|(_, member)| member);
            let claimed_twice =
                |&process: &u32| process != stream.owner && self.born_in[&process] != stream.owner;
            let what = if !stream.ended {
                "stops before its process has ended"
            } else if !stream.is_root
                && stream.start?.forked != birth.is_some_and(|member| member.forked)
            {
                "and its parent's stream disagree about its fork"
            } else if birth.is_some_and(|member| member.ending.is_some()) {
                "is of a process that had already ended"
            } else if stream.members.keys().any(claimed_twice) {
                "makes a process that another stream makes too"
            } else {
                return None;
            };
            Some((stream.owner, what))
        })
    }
}

/// Whether a status can belong to a process whose log ends like this.
pub fn status_fits(exit: Option<Exit>, first: &Process) -> bool {
    // SIGKILL can land between the logging of an exit and the exit itself.
    exit == first.exit()
        || exit == Some(Exit::Signal(SIGKILL))
        || first.ending == Some(Ending::Unrecorded)
}

fn split_command(command: &[u8], limit: usize) -> Vec<String> {
    let kept = &command[..command.len().min(limit)];
    let arguments = kept.split_inclusive(|&byte| byte == 0).map(|argument| {
        String::from_utf8_lossy(argument.strip_suffix(&[0]).unwrap_or(argument)).into_owned()
    });
    arguments.chain((kept.len() < command.len()).then(|| "...".to_owned())).collect()
}
