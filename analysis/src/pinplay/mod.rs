//! PinPlay's command lines and PinPoints' configuration files, in our terms.
//!
//! Whatever is not honoured is named in a note, and whatever would change the result is refused.

pub mod cfg;
mod control;
mod error;
mod ini;
pub mod knobs;
