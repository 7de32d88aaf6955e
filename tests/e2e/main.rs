//! End-to-end tests, told through the real binary.

mod attaching;
mod containment;
mod debug;
mod divergence;
mod endings;
mod guests;
mod importing;
mod pinpoints;
mod profile;
mod recording;
mod regions;
mod snippets;
mod stored;
mod support;
mod trace;
mod translator;
mod unstored;
