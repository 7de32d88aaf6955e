//! PinPlay's command lines and PinPoints' configuration files, in our terms.

pub mod cfg;
mod control;
pub mod knobs;
