//! Events as people and scripts read them.

use std::fmt;

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Value, json};
use syscalls::Errno;
use syscalls::x86_64::Sysno;

use crate::event::{
    Assignment, Event, Kind, Outcome, OutputData, REGISTER_NAMES, Registers, Source, Span,
    Standard, Syscall, Task, Topic,
};
use crate::manifest::Exit;
use crate::text::escape;
use crate::tracker::Tracker;

/// How much of a write's data is shown.
const PREVIEW_BYTES: usize = 32;
const MAX_ERRNO: i64 = 4095;

type Fields = Vec<(&'static str, Value)>;

/// One event with its place: a line of `dump`, as text (escaped) or as JSON.
pub struct Description {
    /// The task that it applies to.
    pub task: Task,
    /// Its process's count once it has happened.
    pub count: u64,
    kind: &'static str,
    fields: Fields,
}

impl Description {
    /// Describes the next event of a stream, and moves `tracker` past it.
    pub fn next(tracker: &mut Tracker, event: &Event) -> Self {
        let before = tracker.task();
        tracker.follow(event);
        let task = if event.kind.switches_to().is_some() { before } else { tracker.task() };
        let (kind, mut fields) = describe(&event.kind);
        fields.extend(event.digest.map(|digest| ("digest", hex(digest))));
        Self { task, count: tracker.count_of(task.process).unwrap_or(0), kind, fields }
    }

    fn field(&self, key: &str) -> Option<&Value> {
        self.fields.iter().find(|(name, _)| *name == key).map(|(_, value)| value)
    }

    fn call_as_text(&self) -> String {
        let show = |key| self.field(key).map(plain);
        let arguments = self.field("arguments").and_then(Value::as_array);
        let arguments: Vec<_> = arguments.into_iter().flatten().map(plain).collect();
        let result = match self.field("result").and_then(Value::as_i64) {
            // Such a result is an address.
            Some(result @ 0x1_0000_0000..) => Some(format!("{result:#x}")),
            _ => show("result"),
        };
        let mut text = format!(" {}({})", show("name").unwrap_or_default(), arguments.join(", "));
        text.extend(self.field("path").map(|path| format!(" {path}")));
        text.extend(result.map(|result| format!(" = {result}")));
        text.extend(show("errno").or(show("outcome")).map(|word| format!(" {word}")));
        text
    }
}

impl Serialize for Description {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("process", &self.task.process)?;
        map.serialize_entry("thread", &self.task.thread)?;
        map.serialize_entry("count", &self.count)?;
        map.serialize_entry("kind", self.kind)?;
        self.fields.iter().try_for_each(|(key, value)| map.serialize_entry(key, value))?;
        map.end()
    }
}

impl fmt::Display for Description {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let shown = self.fields.iter().filter(|(key, value)| *key != "digest" && *value != "");
        let details = match self.kind {
            "syscall" | "waiting" => self.call_as_text(),
            _ => shown.map(|(key, value)| format!(" {key}={}", plain(value))).collect(),
        };
        let Task { process, thread } = self.task;
        write!(out, "{process}.{thread} {:>12} {}{}", self.count, self.kind, escape(details))
    }
}

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn hex(value: u64) -> Value {
    format!("{value:#x}").into()
}

fn text(bytes: &[u8]) -> Value {
    String::from_utf8_lossy(bytes).into()
}

fn span(range: Span, more: impl IntoIterator<Item = (&'static str, Value)>) -> Fields {
    [("address", hex(range.start)), ("length", range.length.into())]
        .into_iter()
        .chain(more)
        .collect()
}

fn source(source: Source) -> [(&'static str, Value); 2] {
    [("object", format!("{:032x}", source.object.0).into()), ("offset", hex(source.offset))]
}

fn protection(bits: u8) -> (&'static str, Value) {
    let letter = |(bit, letter)| if bits >> bit & 1 == 1 { letter } else { '-' };
    ("protection", "rwx".char_indices().map(letter).collect::<String>().into())
}

fn other_task(task: Task) -> (&'static str, Value) {
    ("task", json!({"process": task.process, "thread": task.thread}))
}

fn assignments(all: impl IntoIterator<Item = Assignment>) -> (&'static str, Value) {
    let name = |register| *REGISTER_NAMES.get(usize::from(register)).unwrap_or(&"unknown");
    ("registers", all.into_iter().map(|it| (name(it.register), hex(it.value))).collect())
}

fn registers(registers: Registers) -> (&'static str, Value) {
    assignments((0..).zip(registers.0).map(|(register, value)| Assignment { register, value }))
}

/// The word for a topic in reports.
pub fn topic_name(topic: Topic) -> &'static str {
    match topic {
        Topic::Denied => "denied",
        Topic::Native => "native",
        Topic::VendorSpecific => "vendor-specific",
        Topic::Lost => "lost",
        Topic::Slow => "slow",
    }
}

/// The name of a system call, or `unknown`.
pub fn syscall_name(number: u64) -> &'static str {
    usize::try_from(number).ok().and_then(Sysno::new).map_or("unknown", |call| call.name())
}

fn call_fields(number: u64, arguments: &[u64]) -> Fields {
    vec![
        ("name", syscall_name(number).into()),
        ("number", (number as i64).into()),
        ("arguments", arguments.iter().copied().map(hex).collect()),
    ]
}

fn syscall(call: &Syscall) -> Fields {
    let mut fields = call_fields(call.number, &call.arguments[..call.arity.min(6).into()]);
    fields.extend((!call.path.is_empty()).then(|| ("path", text(call.path))));
    match call.outcome {
        Outcome::Returned { result, .. } => {
            fields.push(("result", result.into()));
            let errno = (-MAX_ERRNO..0).contains(&result).then(|| Errno::new(-result as i32));
            fields.extend(errno.and_then(|errno| errno.name()).map(|name| ("errno", name.into())));
        }
        Outcome::Restarted { .. } => fields.push(("outcome", "restarted".into())),
        Outcome::Replaced => fields.push(("outcome", "set-registers".into())),
        Outcome::Exited => fields.push(("outcome", "exited".into())),
    }
    fields
}

fn output(sequence: u64, stream: Standard, data: OutputData) -> Fields {
    let name = if stream == Standard::Out { "stdout" } else { "stderr" };
    let place = match data {
        OutputData::Memory(range) => span(range, []),
        OutputData::Scattered(pairs) => vec![("ranges", (pairs.len() / 16).into())],
        OutputData::Inline(bytes) => vec![("length", bytes.len().into())],
    };
    [vec![("stream", name.into()), ("sequence", sequence.into())], place].concat()
}

fn words(command: &[u8]) -> (&'static str, Value) {
    let words = command.strip_suffix(&[0]).unwrap_or(command).split(|&byte| byte == 0);
    ("command", words.map(text).collect())
}

fn describe(kind: &Kind) -> (&'static str, Fields) {
    match *kind {
        Kind::Start(it) => ("start", vec![("tid", it.tid.into()), ("forked", it.forked.into())]),
        Kind::Ready => ("ready", Vec::new()),
        Kind::Exec { path, command } => ("exec", vec![("path", text(path)), words(command)]),
        Kind::Origin { parent, command } => {
            ("origin", vec![("parent", parent.into()), words(command)])
        }
        Kind::Inherited(range) => ("inherited", span(range, [])),
        Kind::Birth { task, tid, .. } => ("birth", vec![other_task(task), ("tid", tid.into())]),
        Kind::Switch(task) | Kind::UncheckedSwitch(task) => ("switch", vec![other_task(task)]),
        Kind::Death(task) => ("death", vec![other_task(task)]),
        Kind::Fork { process } => ("fork", vec![("child", process.into())]),
        Kind::Unborn { process } => ("unborn", vec![("child", process.into())]),
        Kind::End(ending) => ("end", vec![("exit", json!(Exit::of(ending)))]),
        Kind::Registers(all) => ("registers", vec![registers(all)]),
        Kind::Register(one) => ("registers", vec![assignments([one])]),
        Kind::Vectors(it) => {
            ("vectors", vec![("fcw", hex(it.fcw.into())), ("mxcsr", hex(it.mxcsr.into()))])
        }
        Kind::Map { range, protection: bits, source: from, name } => {
            let more = [protection(bits), ("name", text(name))].into_iter();
            ("map", span(range, more.chain(from.into_iter().flat_map(source))))
        }
        Kind::Unmap(range) => ("unmap", span(range, [])),
        Kind::Protect { range, protection: bits } => ("protect", span(range, [protection(bits)])),
        Kind::Move { range, to } => ("move", span(range, [("to", hex(to))])),
        Kind::Discard(range) => ("discard", span(range, [])),
        Kind::Write { address, data } => {
            let preview: String =
                data.iter().take(PREVIEW_BYTES).map(|it| format!("{it:02x}")).collect();
            let range = Span { start: address, length: data.len() as u64 };
            ("write", span(range, [("first_bytes", preview.into())]))
        }
        Kind::Load { range, source: from } => ("load", span(range, source(from))),
        Kind::Copy { range, from } => ("copy", span(range, [("from", hex(from))])),
        Kind::Syscall(ref call) => ("syscall", syscall(call)),
        Kind::Waiting(call) => ("waiting", call_fields(call.number, &call.arguments)),
        Kind::Instruction { name, results, .. } => {
            ("instruction", vec![("name", name.into()), assignments(results.into_iter().flatten())])
        }
        Kind::Transcendental { fsw, results, .. } => {
            let digits: String = results.iter().rev().map(|it| format!("{it:02x}")).collect();
            ("transcendental", vec![("fsw", hex(fsw.into())), ("results", digits.into())])
        }
        Kind::PartialRepeat { remaining } => ("partial-repeat", vec![("left", remaining.into())]),
        Kind::Signal { number, code, fault } => {
            let known = [("number", number.into()), ("code", code.into())].into_iter();
            ("signal", known.chain(fault.map(|address| ("address", hex(address)))).collect())
        }
        Kind::Output { sequence, stream, data } => ("output", output(sequence, stream, data)),
        Kind::Written(length) => ("written", vec![("length", length.into())]),
        Kind::Chain(_) => ("chain", Vec::new()),
        Kind::Progress => ("progress", Vec::new()),
        Kind::Stretch => ("stretch", Vec::new()),
        Kind::Commit { .. } => ("commit", Vec::new()),
        Kind::Handover { address, code } => {
            ("handover", vec![("address", hex(address)), ("code", hex(code))])
        }
        Kind::Checkpoint => ("checkpoint", Vec::new()),
        Kind::Name { task, name } => ("name", vec![other_task(task), ("name", text(name))]),
        Kind::Note { topic, text } => {
            ("note", vec![("topic", topic_name(topic).into()), ("text", text.into())])
        }
    }
}
