//! HTML pages that need no other file.

mod flame_graph;
mod html;
pub mod profile;
pub mod report;
pub mod suite;
mod timeline;
