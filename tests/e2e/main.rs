//! End-to-end tests, told through the real binary.

mod divergence;
mod endings;
mod guests;
mod pinpoints;
mod recording;
mod regions;
mod snippets;
mod stored;
mod support;
mod translator;
