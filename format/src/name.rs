//! The names of a pinball's files.

use std::fmt;

/// A file of a pinball. No other name is ever opened, so none leads out of the directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileName {
    /// `manifest.json`
    Manifest,
    /// `manifest.next`: holds the space for the final manifest, and then becomes it.
    NextManifest,
    /// `pages`
    Pages,
    /// `N.events`
    Events(u32),
    /// `N.address`
    Address(u32),
    /// `N.checkpoints`
    Checkpoints(u32),
    /// `N.K.segment`, in a spool
    Segment(u32, u32),
    /// `K.object`, in a spool
    Object(u32),
}

impl FileName {
    /// The file that has exactly this name.
    pub fn parse(name: &str) -> Option<Self> {
        let file = match name.split_once('.') {
            None => Self::Pages,
            Some((_, "json")) => Self::Manifest,
            Some((_, "next")) => Self::NextManifest,
            Some((number, "events")) => Self::Events(number.parse().ok()?),
            Some((number, "checkpoints")) => Self::Checkpoints(number.parse().ok()?),
            Some((number, "object")) => Self::Object(number.parse().ok()?),
            Some((stream, rest)) if let Some(number) = rest.strip_suffix(".segment") => {
                Self::Segment(stream.parse().ok()?, number.parse().ok()?)
            }
            Some((number, _)) => Self::Address(number.parse().ok()?),
        };
        (file.to_string() == name).then_some(file)
    }

    /// Whether it is part of a spool.
    pub(crate) fn is_spooled(&self) -> bool {
        matches!(self, Self::Segment(..) | Self::Object(_))
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Manifest => out.write_str("manifest.json"),
            Self::NextManifest => out.write_str("manifest.next"),
            Self::Pages => out.write_str("pages"),
            Self::Events(stream) => write!(out, "{stream}.events"),
            Self::Address(process) => write!(out, "{process}.address"),
            Self::Checkpoints(stream) => write!(out, "{stream}.checkpoints"),
            Self::Segment(stream, number) => write!(out, "{stream}.{number}.segment"),
            Self::Object(number) => write!(out, "{number}.object"),
        }
    }
}
