//! End-to-end tests, told through the real binary.

mod attaching;
mod containment;
mod debug;
mod debug_commands;
mod divergence;
mod endings;
mod exporting;
mod guests;
mod importing;
mod outputs;
mod parallel;
mod pinpoints;
mod points;
mod profile;
mod recording;
mod regions;
mod simulators;
mod snippets;
mod stored;
mod suites;
mod support;
mod trace;
mod translator;
mod true_data;
mod unstored;
mod until_failure;
