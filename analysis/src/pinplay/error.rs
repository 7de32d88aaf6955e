//! Why a command line of PinPlay's cannot be run.

use pinball_format::units::UnitError;

#[derive(Debug, thiserror::Error)]
pub enum KnobError {
    /// Any other error, with the knob and the value that it is about.
    #[error("{0}: {1}")]
    In(String, Box<KnobError>),
    #[error(transparent)]
    Count(#[from] UnitError),
    #[error("'{0}' is not a knob; put -- before the program")]
    NotAKnob(String),
    #[error("it needs a value; give one after it")]
    NoValue,
    #[error("a switch takes only 0 or 1; put -- before the program")]
    NotASwitch,
    #[error("Pin tools cannot be loaded; only pinplay-driver.so is built in")]
    OtherTool,
    #[error("use `pinball record --attach PID`")]
    Attach,
    #[error("use `pinball bbv` on the pinball instead")]
    BlockProfile,
    #[error("unknown compression; use bzip2, zstd or none")]
    UnknownCompression,
    #[error("'{0}' is not EVENT:ALARM:VALUE; try start:icount:1000")]
    NotAnAlarm(String),
    #[error("only one start is supported; put it first")]
    LateStart,
    #[error("the alarm {0} is not supported; use icount, address, enter_func or ssc")]
    UnknownAlarm(String),
    #[error(
        "a stop's runs can be counted only from the start; chain them, as in -control start:...,stop:..."
    )]
    StopCountedFromZero,
    #[error("the event {0} is not supported; use start or stop")]
    UnknownEvent(String),
    #[error("the option {0} is not supported; leave it out")]
    UnknownOption(String),
    #[error("it is a second start or stop; for many regions use -regions:in")]
    SecondBound,
    #[error("stop:icount:{0} does not come after the start; use -log:length N")]
    StopBeforeStart(u64),
    #[error("-regions:in cannot go with another start or stop; give one")]
    RegionsAndRange,
    #[error("neither -log nor -replay is given; add one")]
    NoAction,
    #[error("there is no program to log; end with -- PROGRAM [ARGS...]")]
    NoProgram,
    #[error("the region has no end; add -log:length or -regions:in")]
    NoEnd,
}
