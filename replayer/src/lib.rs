//! Replays a pinball in sandboxed children. Internal to `pinball`.
//!
//! [`replay_all`] replays every process. A [`Session`] replays one, and can stop, look and fork.
//! Above it stand [`tool`], [`slice`] and [`history`], which goes backwards; [`gdb`] serves that.
#![deny(missing_docs)]

mod backtrace;
mod channel;
mod choice;
mod clock;
mod diversion;
mod error;
mod filter;
mod gate;
pub mod gdb;
pub mod history;
mod mark;
mod output;
mod point;
mod recording;
mod sandbox;
mod sealed;
mod session;
pub mod slice;
mod stream;
mod symbols;
mod terminal;
pub mod tool;
mod translations;
mod tree;
mod unpacked;
mod waiting;

pub use pinball_guest::{Count, GuestAddr};
pub use pinball_protocol::condition::Condition;
pub use pinball_protocol::{
    Blocks, Goal, Halt, Mapping, Misses, Moment, Observation, Output, Reason, Reuse,
    SAMPLE_MICROSECONDS, Sample, Thread, Touches, Translation, Watchpoint,
};

pub use pinball_symbols::Frame;

pub use self::backtrace::backtrace;
pub use self::choice::{ChoiceError, ProcessChoice};
pub use self::clock::ThreadClock;
pub use self::error::{Divergence, Error};
pub use self::mark::Mark;
pub use self::output::Sink;
pub use self::point::{Point, PointError};
pub use self::recording::Recording;
pub use self::session::{Listener, ReadError, Session, SliceCounts};
pub use self::symbols::{Symbols, describe as describe_code};
pub use self::terminal::TerminalFilter;
pub use self::tree::{default_jobs, replay_all, replay_one};
pub use self::waiting::Client;
