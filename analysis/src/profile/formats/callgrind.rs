//! The callgrind format, which KCachegrind and `callgrind_annotate` read.

use std::collections::HashMap;
use std::io::{self, Write};

use pinball_format::text::escape;

use crate::profile::{Calls, Function};

pub fn write(out: &mut impl Write, command: &str, functions: &[Function]) -> io::Result<()> {
    let total: u64 = functions.iter().flat_map(|function| function.lines.values()).sum();
    writeln!(
        out,
        "# callgrind format\nversion: 1\ncreator: pinball\ncmd: {}\npositions: line\n\
         events: Ir\nsummary: {total}",
        escape(command)
    )?;
    let mut writer = Writer::default();
    let mut compiled = functions.iter().filter(|function| !function.is_inlined);
    compiled.try_for_each(|function| writer.function(out, function, functions))?;
    writeln!(out, "\ntotals: {total}")
}

/// Gives each name a number, as the format allows. A name that begins with `(1)` is then safe too.
#[derive(Default)]
struct Names<'a>(HashMap<&'a str, usize>);

impl<'a> Names<'a> {
    fn refer(&mut self, name: &'a str) -> String {
        let name = if name.trim().is_empty() { "???" } else { name };
        let next = self.0.len() + 1;
        match *self.0.entry(name).or_insert(next) {
            number if number == next => format!("({number}) {}", escape(name)),
            number => format!("({number})"),
        }
    }
}

#[derive(Default)]
struct Writer<'a> {
    images: Names<'a>,
    files: Names<'a>,
    functions: Names<'a>,
    /// The file that line numbers refer to.
    file: &'a str,
}

impl<'a> Writer<'a> {
    fn function(
        &mut self,
        out: &mut impl Write,
        function: &'a Function,
        all: &'a [Function],
    ) -> io::Result<()> {
        self.file = &function.entry.file;
        let (image, file) = (self.images.refer(&function.image), self.files.refer(self.file));
        writeln!(out, "\nob={image}\nfl={file}\nfn={}", self.functions.refer(&function.name))?;
        for (line, instructions) in &function.lines {
            self.enter_file(out, &line.file)?;
            writeln!(out, "{} {instructions}", line.number)?;
        }
        function.calls.iter().try_for_each(|calls| self.calls(out, calls, &all[calls.callee]))
    }

    fn calls(
        &mut self,
        out: &mut impl Write,
        calls: &'a Calls,
        to: &'a Function,
    ) -> io::Result<()> {
        self.enter_file(out, &calls.from.file)?;
        let (image, file) = (self.images.refer(&to.image), self.files.refer(&to.entry.file));
        writeln!(out, "cob={image}\ncfi={file}\ncfn={}", self.functions.refer(&to.name))?;
        writeln!(out, "calls={} {}", calls.count, to.entry.number)?;
        writeln!(out, "{} {}", calls.from.number, calls.instructions)
    }

    /// Inlined code comes from other files than its function.
    fn enter_file(&mut self, out: &mut impl Write, file: &'a str) -> io::Result<()> {
        if std::mem::replace(&mut self.file, file) != file {
            writeln!(out, "fi={}", self.files.refer(file))?;
        }
        Ok(())
    }
}
