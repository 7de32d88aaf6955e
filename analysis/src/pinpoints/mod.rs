//! From a command line to weighted regions, in steps that can be resumed.
//!
//! [`run`] decides which steps are due. Each step has a module, and the directory remembers what
//! is done. The summary and the report are true at every moment, even if the job is killed.

mod check;
mod context;
mod directory;
mod error;
mod log;
mod pipeline;
mod sampling;
mod settings;
mod slicing;
mod step;
mod threads;
mod traces;
mod warmup;

pub use self::error::DirectoryError;
pub use self::pipeline::run;
pub use self::settings::{Command, Method, Observer, Settings, Source};
pub use self::step::{RESULTS, RESUME, Step, WHOLE};
