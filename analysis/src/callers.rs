//! Call stacks as reports show them: with names, source lines and inlined calls.

use std::fmt::{self, Display};
use std::rc::Rc;

use pinball_replayer::tool::Guest;
use serde::{Serialize, Serializer};

use crate::abbreviation::abbreviate;
use crate::allocators;

/// The characters of a function's name in a table or a stack.
pub const NAME_WIDTH: usize = 80;
/// The name of all code that no file holds, such as a JIT compiler's.
pub const GENERATED: &str = "[generated]";

/// The runtimes of the languages, by how their files' names begin.
const RUNTIME_IMAGES: [&str; 10] = [
    "libc.so",
    "libc-",
    "libpthread",
    "ld-linux",
    "ld-musl",
    "libstdc++",
    "libc++",
    "libgcc_s",
    "libgomp",
    "libgfortran",
];
/// The sources of those that are compiled into a program.
const RUNTIME_SOURCES: [&str; 6] =
    ["/usr/include/", "/include/c++/", "/usr/lib/gcc/", "/rustc/", "/rustlib/src/", "/rust/deps/"];
const RUNTIME_SCOPES: [&str; 7] =
    ["std::", "core::", "alloc::", "__rustc::", "__gnu_cxx::", "__libc_", "__pthread_"];

/// One frame of a call stack.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Caller {
    pub function: String,
    pub image: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The compiler has put its code inside the next frame's.
    pub inlined: bool,
}

impl Caller {
    /// The calls inlined at an address, the innermost first, and then the function that holds them.
    pub fn at(guest: &Guest, address: u64) -> Vec<Self> {
        let Some(symbol) = guest.symbol(address) else {
            return vec![Self { function: GENERATED.into(), ..Self::default() }];
        };
        let frame = |function, line: Option<(&str, u32)>, inlined| Self {
            function,
            image: symbol.image().into(),
            file: line.map(|(file, _)| file.into()),
            line: line.map(|(_, number)| number),
            inlined,
        };
        let (mut frames, mut line) = (Vec::new(), symbol.line());
        for (function, call) in symbol.inlined() {
            frames.push(frame(function, std::mem::replace(&mut line, call), true));
        }
        frames.push(frame(symbol.function().into(), line, false));
        frames
    }

    /// Whether it belongs to the C library or to a language's standard library.
    pub fn is_runtime(&self) -> bool {
        let is_source = |file: &String| RUNTIME_SOURCES.iter().any(|it| file.contains(it));
        RUNTIME_IMAGES.iter().any(|it| self.image.starts_with(it))
            || self.file.as_ref().is_some_and(is_source)
            || RUNTIME_SCOPES.iter().any(|it| self.function.starts_with(it))
            || self.function == "_start"
    }
}

impl Display for Caller {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let function = abbreviate(&self.function, NAME_WIDTH);
        let inlined = if self.inlined { ", inlined" } else { "" };
        let is_offset = function.strip_prefix(&self.image).is_some_and(|it| it.starts_with('+'));
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(out, "{function} ({file}:{line}{inlined})"),
            _ if self.image.is_empty() || is_offset => function.fmt(out),
            _ => write!(out, "{function} ({}{inlined})", self.image),
        }
    }
}

/// Frames, the innermost first. Many stacks of a report share each frame.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct CallStack(pub Vec<Rc<Caller>>);

impl CallStack {
    pub fn functions(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|frame| frame.function.as_str())
    }

    /// A line for each of the program's own frames. Of a stretch of the runtime's frames, it keeps
    /// the one that the program has called, and an allocator's. So the start of the thread is left out.
    pub fn lines(&self) -> Vec<String> {
        let is_all_runtime = self.0.iter().all(|frame| frame.is_runtime());
        let is_own = |index| self.0.get(index).is_some_and(|it: &Rc<Caller>| !it.is_runtime());
        let is_first =
            |it: &str| it.starts_with("std::rt::lang_start") || it.starts_with("__libc_start");
        let first = self.functions().position(is_first).filter(|_| !is_all_runtime);
        let main = self.functions().position(|it| it == "main").map(|main| main + 1);
        let end = first.into_iter().chain(main).min().unwrap_or(self.0.len());
        let allocator = self.0.iter().rposition(|it| allocators::role_of(&it.function).is_some());
        let shown = (0..end)
            .filter(|&it| is_all_runtime || is_own(it) || is_own(it + 1) || allocator == Some(it));
        shown.map(|index| self.0[index].to_string()).collect()
    }
}

impl Serialize for CallStack {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(Rc::as_ref))
    }
}
