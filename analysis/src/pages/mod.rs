//! HTML pages that need no other file.

pub mod flame_graph;
mod html;
pub mod report;
pub mod suite;
pub mod tables;
