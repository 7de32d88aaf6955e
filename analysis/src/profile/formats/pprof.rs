//! pprof's protocol buffer. The numbers of the fields are those of its `profile.proto`.

use std::io::{self, Write};

use flate2::write::GzEncoder;
use pinball_format::text::escape;
use rustc_hash::FxHashMap;

use crate::callers::Caller;
use crate::profile::{Graph, Measure};

/// The fields of one message.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    fn number(self, field: u64, value: u64) -> Self {
        self.varint(field << 3).varint(value)
    }

    fn bytes(self, field: u64, bytes: &[u8]) -> Self {
        let mut message = self.varint(field << 3 | 2).varint(bytes.len() as u64);
        message.0.extend(bytes);
        message
    }

    fn numbers(self, field: u64, values: impl Iterator<Item = u64>) -> Self {
        self.bytes(field, &values.fold(Self::default(), Self::varint).0)
    }
}

/// Writes the fields of a `Profile`, in any order.
struct Writer<'a, W> {
    out: W,
    strings: FxHashMap<&'a str, u64>,
    mappings: FxHashMap<&'a str, u64>,
    locations: u64,
}

impl<'a, W: Write> Writer<'a, W> {
    fn field(&mut self, field: u64, bytes: &[u8]) -> io::Result<()> {
        self.out.write_all(&Message::default().bytes(field, bytes).0)
    }

    fn string(&mut self, text: &'a str) -> io::Result<u64> {
        let next = self.strings.len() as u64;
        let number = *self.strings.entry(text).or_insert(next);
        if number == next {
            self.field(6, escape(text).as_bytes())?;
        }
        Ok(number)
    }

    fn mapping(&mut self, image: &'a str) -> io::Result<u64> {
        let next = self.mappings.len() as u64 + 1;
        let id = *self.mappings.entry(image).or_insert(next);
        if id == next {
            // It has functions, files, lines and inlined frames, so pprof looks for no binary.
            let mapping = Message::default().number(1, id).number(5, self.string(image)?);
            self.field(3, &(7..=10).fold(mapping, |it, flag| it.number(flag, 1)).0)?;
        }
        Ok(id)
    }

    /// Writes a frame as a function and a location of the same id.
    fn location(&mut self, frame: &'a Caller) -> io::Result<u64> {
        self.locations += 1;
        let (id, mapping) = (self.locations, self.mapping(&frame.image)?);
        let (name, file) = (self.string(&frame.function)?, frame.file.as_deref().unwrap_or(""));
        let function = Message::default().number(1, id).number(2, name).number(3, name);
        let function = function.number(4, self.string(file)?);
        self.field(5, &function.0)?;
        let line = Message::default().number(1, id).number(2, frame.line.unwrap_or(0).into());
        self.field(4, &Message::default().number(1, id).number(2, mapping).bytes(4, &line.0).0)?;
        Ok(id)
    }

    fn profile(&mut self, graphs: &'a [Graph]) -> io::Result<()> {
        self.string("")?;
        // pprof takes the first mapping for the program.
        let own = graphs.iter().flat_map(|it| &it.frames).filter(|it| !it.is_runtime());
        if let Some(frame) = own.min_by_key(|it| it.function != "main") {
            self.mapping(&frame.image)?;
        }
        for (column, graph) in graphs.iter().enumerate() {
            let (kind, unit) = sample_type(graph.measure);
            let (kind, unit) = (self.string(kind)?, self.string(unit)?);
            self.field(1, &Message::default().number(1, kind).number(2, unit).0)?;
            if column == 0 {
                self.out.write_all(&Message::default().number(14, kind).0)?;
            }
            let ids = graph.frames.iter().map(|frame| self.location(frame));
            let ids = ids.collect::<io::Result<Vec<_>>>()?;
            for (stack, weight) in graph.stacks() {
                let values = (0..graphs.len()).map(|it| if it == column { weight } else { 0 });
                let sample = Message::default().numbers(1, stack.iter().map(|&frame| ids[frame]));
                self.field(2, &sample.numbers(2, values).0)?;
            }
        }
        Ok(())
    }
}

/// A name and a unit, as Go's own profiles have them where they have the measure.
fn sample_type(measure: Measure) -> (&'static str, &'static str) {
    match measure {
        Measure::Nanoseconds => ("cpu", "nanoseconds"),
        Measure::Instructions => ("instructions", "count"),
        Measure::AllocatedBytes => ("alloc_space", "bytes"),
        Measure::Allocations => ("alloc_objects", "count"),
        Measure::LeakedBytes => ("leaked_space", "bytes"),
        Measure::ReachableBytes => ("reachable_space", "bytes"),
        Measure::Waiting => ("waiting", "count"),
        Measure::Waits => ("contentions", "count"),
    }
}

/// Each graph is one type of sample, and the first is the default. pprof's files are compressed
/// with gzip whatever their names, so this does that unless `out` compresses.
pub fn write(out: &mut impl Write, out_compresses: bool, graphs: &[Graph]) -> io::Result<()> {
    if !out_compresses {
        let mut encoder = GzEncoder::new(out, flate2::Compression::fast());
        write_plain(&mut encoder, graphs)?;
        return encoder.try_finish();
    }
    write_plain(out, graphs)
}

fn write_plain(out: impl Write, graphs: &[Graph]) -> io::Result<()> {
    let (strings, mappings) = Default::default();
    Writer { out, strings, mappings, locations: 0 }.profile(graphs)
}
