//! What one stream's events add up to, and whether they are in a possible order.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::MAX_COMMAND_BYTES;
use super::lanes::LaneSummary;
use super::ranges::{Mark, RangeHistory};
use crate::event::{
    Assignment, Ending, Event, Kind, MAX_EVENT_DATA, OutputData, PAGE, REGISTER_NAMES, Span, Start,
    Task,
};
use crate::index::{Contents, Place};
use crate::limits::{MAX_PROCESSES, MAX_RANGES, MAX_TASKS};
use crate::tracker::Tracker;

/// Why an event cannot stand where it does. It continues "the event ...".
pub type Disorder = &'static str;

/// What a process did in one stream. For a forked child, that is no more than being born.
#[derive(Default)]
pub struct Member {
    pub parent: Option<u32>,
    pub forked: bool,
    pub first_count: u64,
    pub threads: u64,
    pub syscalls: u64,
    pub ending: Option<Ending>,
    /// The last `Exec` that this stream saw it make or inherit.
    pub command: Option<Arc<[u8]>>,
    /// When a child parted from this address space.
    pub left: Option<Mark>,
}

pub struct StreamSummary {
    pub owner: u32,
    pub start: Option<Start>,
    pub tracker: Tracker,
    pub members: BTreeMap<u32, Member>,
    pub ranges: RangeHistory,
    pub(super) lanes: LaneSummary,
    pub ended: bool,
    /// It has an `Origin`.
    pub is_root: bool,
    /// How many events have come.
    pub events: u64,
    /// What has come since this was last taken.
    pub contents: Contents,
    last_child: u32,
    /// How many events had come after the last checkpoint.
    last_checkpoint: Option<u64>,
    live: BTreeSet<Task>,
    current_can_run: bool,
    last_output: Option<(Task, u64)>,
}

fn require(holds: bool, otherwise: Disorder) -> Result<(), Disorder> {
    holds.then_some(()).ok_or(otherwise)
}

impl StreamSummary {
    pub fn new(owner: u32) -> Self {
        Self {
            owner,
            start: None,
            tracker: Tracker::default(),
            members: BTreeMap::new(),
            ranges: RangeHistory::default(),
            lanes: LaneSummary::default(),
            ended: false,
            is_root: false,
            events: 0,
            contents: Contents::default(),
            last_child: 0,
            last_checkpoint: None,
            live: BTreeSet::new(),
            current_can_run: false,
            last_output: None,
        }
    }

    /// Takes in the next event, unless it cannot be the next.
    #[inline(always)]
    pub fn follow(&mut self, event: &Event) -> Result<(), Disorder> {
        self.events += 1;
        let runs = event.ran != 0 || event.kind.completes_instruction();
        require(self.current_can_run || !runs, "runs a thread that is not alive")?;
        let reached = self.tracker.count().checked_add(event.ran);
        require(reached.is_some_and(|count| count < u64::MAX), "takes the count past 64 bits")?;
        let opens = matches!(event.kind, Kind::Start(_));
        require(opens || self.start.is_some(), "comes before the start")?;
        let may_trail = matches!(event.kind, Kind::Note { .. } | Kind::Death(_));
        require(may_trail || !self.ended, "comes after the end")?;
        check_fields(&event.kind)?;
        match event.kind {
            Kind::Syscall(_) => self.current().syscalls += 1,
            Kind::Write { .. } => {}
            Kind::Commit { .. } => self.lanes.commit(self.tracker.task(), event.ran),
            ref rarer => self.apply(rarer)?,
        }
        self.tracker.follow(event);
        Ok(())
    }

    fn apply(&mut self, kind: &Kind) -> Result<(), Disorder> {
        let current = self.tracker.task();
        self.contents.add(kind);
        match *kind {
            Kind::Checkpoint => self.last_checkpoint = Some(self.events),
            Kind::Start(start) => self.open(start)?,
            Kind::Origin { parent, command } => {
                require(self.events == 2, "is an origin that does not follow the start")?;
                require(
                    parent.is_none_or(|it| it < self.owner),
                    "numbers a process before its parent",
                )?;
                self.is_root = true;
                self.current().parent = parent;
                self.current().command = (!command.is_empty()).then(|| shorten(command));
            }
            Kind::Exec { command, .. } => {
                self.current().command = Some(shorten(command));
                self.live.retain(|&task| task == current);
            }
            Kind::Birth { task, count, .. } => self.bear(task, count)?,
            Kind::Switch(task) | Kind::UncheckedSwitch(task) => self.switch(task)?,
            Kind::Stretch => {
                require(self.current_can_run, "runs a thread that is not alive")?;
                self.lanes.begin(current)
            }
            Kind::Handover { address, code } => self.lanes.hand_over(address, code),
            Kind::Death(task) => self.remove_task(task)?,
            Kind::Fork { process } => {
                let left = Some(self.ranges.mark());
                let child = self.adopt(process)?;
                (child.forked, child.threads, child.left) = (true, 1, left);
            }
            Kind::Unborn { process } => {
                let forked = self.members.get(&process).is_some_and(|child| child.forked);
                require(forked, "takes back a fork that was not made")?;
                self.members.remove(&process);
            }
            Kind::End(ending) => {
                require(self.current().ending.is_none(), "ends a process twice")?;
                self.current().ending = Some(ending);
                self.current_can_run = false;
                self.ended = current.process == self.owner;
            }
            Kind::Map { range, .. } | Kind::Inherited(range) => self.map(range)?,
            Kind::Move { range, to } => self.map(Span { start: to, ..range })?,
            Kind::Output { sequence, .. } => {
                let last = self.last_output.replace((current, sequence));
                let falls = last.is_some_and(|(task, last)| task == current && last > sequence);
                require(!falls, "is an output that should have come earlier")?;
            }
            _ => {}
        }
        Ok(())
    }

    fn current(&mut self) -> &mut Member {
        self.members.entry(self.tracker.task().process).or_default()
    }

    fn open(&mut self, start: Start) -> Result<(), Disorder> {
        require(self.start.is_none(), "starts the stream again")?;
        require(start.task.process == self.owner, "starts another process's stream")?;
        let owner = Member { first_count: start.count, threads: 1, ..Member::default() };
        self.members.insert(self.owner, owner);
        self.live.insert(start.task);
        self.start = Some(start);
        self.current_can_run = true;
        Ok(())
    }

    /// Adds a child of the current process.
    fn adopt(&mut self, process: u32) -> Result<&mut Member, Disorder> {
        let parent = self.tracker.task().process;
        require(!self.members.contains_key(&process), "makes a process twice")?;
        require(process > parent, "numbers a process before its parent")?;
        require(self.members.len() < MAX_PROCESSES, "passes the limit on processes")?;
        let command = self.current().command.clone();
        (self.last_child, self.contents.births) = (self.last_child.max(process), true);
        let child = Member { parent: Some(parent), command, ..Member::default() };
        Ok(self.members.entry(process).or_insert(child))
    }

    fn bear(&mut self, task: Task, count: u64) -> Result<(), Disorder> {
        require(!self.live.contains(&task), "makes a thread twice")?;
        require(self.live.len() < MAX_TASKS, "passes the limit on threads")?;
        let member = match self.members.get_mut(&task.process) {
            Some(member) => member,
            None => {
                let child = self.adopt(task.process)?;
                child.first_count = count;
                child
            }
        };
        require(member.left.is_none(), "makes a thread in a process that is elsewhere")?;
        member.threads += 1;
        self.live.insert(task);
        Ok(())
    }

    fn switch(&mut self, task: Task) -> Result<(), Disorder> {
        let alive = self.live.contains(&task);
        // With no thread of the owner left, only this leads back to it for its `End`.
        let to_end = task.process == self.owner && self.live_task(self.owner).is_none();
        require(alive || to_end, "switches to a thread that is not alive")?;
        let ended = self.members.get(&task.process).is_some_and(|member| member.ending.is_some());
        self.current_can_run = alive && !ended;
        Ok(())
    }

    fn remove_task(&mut self, task: Task) -> Result<(), Disorder> {
        require(self.live.remove(&task), "ends a thread that is not alive")?;
        self.current_can_run &= task != self.tracker.task();
        if task.process != self.owner && self.live_task(task.process).is_none() {
            self.members.entry(task.process).or_default().left = Some(self.ranges.mark());
        }
        Ok(())
    }

    fn map(&mut self, range: Span) -> Result<(), Disorder> {
        check_pages(range)?;
        require(self.ranges.all().len() < MAX_RANGES, "passes the limit on address ranges")?;
        self.ranges.insert(range.range());
        Ok(())
    }

    fn live_task(&self, process: u32) -> Option<Task> {
        let first = self.live.range(Task { process, thread: 0 }..).next();
        first.copied().filter(|task| task.process == process)
    }

    /// Where the stream stands; `None` while a `vfork` child lives in it.
    pub fn place(&self) -> Option<Place> {
        let (current, count) = (self.tracker.task(), self.tracker.count());
        let tasks = [self.live.first(), self.live.last(), self.start.and(Some(&current))];
        tasks.into_iter().flatten().all(|task| task.process == self.owner).then_some(Place {
            events: self.events,
            thread: current.thread,
            count,
            last_child: self.last_child,
            is_checkpoint: self.is_at_checkpoint(),
        })
    }

    pub fn is_at_checkpoint(&self) -> bool {
        self.last_checkpoint == Some(self.events)
    }

    /// The events that close a stream whose process has logged no end.
    pub fn epitaph(&self, ending: Ending) -> Vec<Kind<'static>> {
        let Some(start) = self.start.filter(|_| !self.ended) else { return Vec::new() };
        if self.current_can_run && self.tracker.task().process == self.owner {
            return vec![Kind::End(ending)];
        }
        let last = self.live_task(self.owner).unwrap_or(start.task);
        vec![Kind::Switch(last), Kind::End(ending)]
    }
}

fn shorten(command: &[u8]) -> Arc<[u8]> {
    command[..command.len().min(MAX_COMMAND_BYTES + 1)].into()
}

fn check_span(span: Span) -> Result<(), Disorder> {
    require(span.start.checked_add(span.length).is_some(), "has a range that wraps round")
}

fn check_pages(span: Span) -> Result<(), Disorder> {
    require((span.start | span.length).is_multiple_of(PAGE), "has a range of broken pages")?;
    check_span(span)
}

fn check_assignment(assignment: &Assignment) -> Result<(), Disorder> {
    require(usize::from(assignment.register) < REGISTER_NAMES.len(), "sets an unknown register")
}

/// What must hold of an event wherever it stands.
#[inline(always)]
fn check_fields(kind: &Kind) -> Result<(), Disorder> {
    match *kind {
        Kind::Syscall(call) => require(call.arity <= 6, "has more than six arguments"),
        Kind::Register(assignment) => check_assignment(&assignment),
        Kind::Instruction { results, .. } => {
            results.iter().flatten().try_for_each(check_assignment)
        }
        Kind::Transcendental { results, .. } => {
            require(matches!(results.len(), 10 | 20), "has neither one result nor two")
        }
        Kind::Write { address, data } => {
            require(data.len() <= MAX_EVENT_DATA, "carries too many bytes")?;
            check_span(Span { start: address, length: data.len() as u64 })
        }
        Kind::Unmap(range)
        | Kind::Discard(range)
        | Kind::Protect { range, .. }
        | Kind::Move { range, .. } => check_pages(range),
        Kind::Load { range, .. } => check_span(range),
        Kind::Copy { range, from } => {
            require(range.length <= MAX_EVENT_DATA as u64, "copies too many bytes")?;
            check_span(range).and(check_span(Span { start: from, ..range }))
        }
        Kind::Output { data: OutputData::Scattered(pairs), .. } => {
            require(pairs.len().is_multiple_of(16), "has a broken list of ranges")
        }
        _ => Ok(()),
    }
}
