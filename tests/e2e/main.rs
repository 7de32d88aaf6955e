//! End-to-end tests, told through the real binary.

mod guests;
mod pinpoints;
mod regions;
mod snippets;
mod support;
