//! The JSON trace events that Perfetto and Chrome read. An instruction appears as a nanosecond.

use std::io::{self, Write};

use pinball_format::text::escape;
use serde_json::json;

use crate::profile::Timeline;

const PROCESS: u64 = 1;

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1000.0
}

pub fn write(out: &mut impl Write, command: &str, timeline: &Timeline) -> io::Result<()> {
    let process = json!({"ph": "M", "pid": PROCESS, "name": "process_name", "args": {"name": escape(command)}});
    write!(out, "{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{process}")?;
    let mut event = |event: serde_json::Value| write!(out, ",\n{event}");
    for track in &timeline.tracks {
        let (tid, name) = (PROCESS + u64::from(track.thread), json!({"name": escape(&track.name)}));
        event(json!({"ph": "M", "pid": PROCESS, "tid": tid, "name": "thread_name", "args": name}))?;
        for slice in &track.slices {
            event(json!({
                "ph": "X", "pid": PROCESS, "tid": tid, "name": escape(&slice.name), "cat": slice.category,
                "ts": microseconds(slice.start), "dur": microseconds(slice.end - slice.start),
            }))?;
        }
    }
    for counter in &timeline.counters {
        for &(moment, bytes) in &counter.values {
            let (ts, name) = (microseconds(moment), counter.name);
            event(
                json!({"ph": "C", "pid": PROCESS, "name": name, "ts": ts, "args": {"bytes": bytes}}),
            )?;
        }
    }
    writeln!(out, "\n]}}")
}
