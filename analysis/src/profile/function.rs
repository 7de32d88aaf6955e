//! The call graph of a profile: functions, their source lines and their calls.

use std::collections::BTreeMap;

/// A place in the source. The default stands for one that is not known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Line {
    pub file: String,
    pub number: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Function {
    pub name: String,
    pub image: String,
    /// It stands for inlined copies, whose instructions and calls belong to their callers.
    pub is_inlined: bool,
    /// The line of its first instruction.
    pub entry: Line,
    /// Its own instructions.
    pub lines: BTreeMap<Line, u64>,
    pub calls: Vec<Calls>,
}

/// All calls from one line to one function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Calls {
    pub from: Line,
    /// An index into the profile's functions.
    pub callee: usize,
    pub count: u64,
    /// The instructions of the callee and of all that it called.
    pub instructions: u64,
}
