//! Gives a running sandbox the events and pages that it needs, and passes on what it reports.
//!
//! The sandbox can open no file, so all that it knows of the pinball goes through here.

use std::os::fd::AsFd;

use pinball_format::event::Source;
use pinball_format::{Problem, wire};
use pinball_protocol::{Halt, MOST_BYTES_AT_ONCE, Reply, Request};

use super::{Listener, Session, SliceCounts, out_of_turn};
use crate::Error;
use crate::sandbox::Sandbox;

/// Gives some encoded events at each call, and none at their end.
pub(super) type OtherEvents<'a> = &'a mut dyn FnMut() -> Result<Vec<u8>, Problem>;

impl Session {
    /// Answers the sandbox's needs until it halts. `other` gives events in place of the stream's.
    pub(super) fn serve(
        &mut self,
        listener: &mut dyn Listener,
        mut other: Option<OtherEvents>,
    ) -> Result<Halt, Error> {
        let Self { recording, sandbox: Sandbox { sender, receiver, .. }, events, .. } = self;
        loop {
            match receiver.receive()? {
                Reply::Halted(halt) => return Ok(halt),
                Reply::Output(output, data) => listener.output(output, data)?,
                Reply::Trace(words) => listener.trace(receiver.trace(words)?)?,
                Reply::Event(at, bytes) => {
                    listener.event(at, &wire::decode(bytes).map_err(Error::sandbox)?.0)?
                }
                Reply::NeedFunctions(page) => {
                    let bounds = listener.function_bounds(page).into_iter();
                    let words = Vec::from_iter(bounds.map(u64::to_le_bytes));
                    sender.send(&Request::Supply(words.as_flattened()), None)?;
                }
                Reply::Probe(task, count, registers) => listener.probe(task, count, &registers)?,
                Reply::Sample(task, sample) => listener.sample(task, sample),
                Reply::LastName(task, name) => listener.last_name(task, name),
                Reply::Counts(count, packed) => listener.slice(count, SliceCounts::new(packed))?,
                Reply::Progress(process, count) => listener.progress(process, count)?,
                Reply::NeedEvents if let Some(other) = &mut other => {
                    sender.send(&Request::Supply(&other()?), None)?
                }
                Reply::NeedEvents => {
                    let frame = events.next_frame().or_else(|problem| {
                        if recording.partial { Ok(None) } else { Err(problem) }
                    })?;
                    sender.send(&Request::Supply(frame.unwrap_or_default()), None)?;
                    // The sandbox is busy for a while, perhaps on another core.
                    events.read_ahead();
                }
                Reply::NeedLeftOut => sender.send(&Request::Supply(&recording.left_out()), None)?,
                Reply::NeedObject(id) => {
                    let object = recording.object(id)?;
                    let size = object.size.to_le_bytes();
                    sender.send(&Request::Supply(&size), Some(object.file.as_fd()))?;
                }
                Reply::NeedBytes(Source { object, offset }, length) => {
                    let pages = recording.pinball().pages()?;
                    let mut bytes = vec![0; MOST_BYTES_AT_ONCE.min(length as usize)];
                    if !pages.covers(object, offset, bytes.len() as u64) {
                        return Err(recording.not_stored(object));
                    }
                    pages.read(object, offset, &mut bytes)?;
                    sender.send(&Request::Supply(&bytes), None)?;
                }
                _ => return out_of_turn(),
            }
        }
    }
}
