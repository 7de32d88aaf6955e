//! Runs a guest. Internal to `pinball`.
#![no_std]
