//! The `pinball` command.

fn main() {}
