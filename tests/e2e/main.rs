//! End-to-end tests, told through the real binary.

mod guests;
mod support;
