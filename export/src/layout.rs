//! The addresses of the runtime's parts in an exported executable.

use pinball_guest::PAGE;

/// Far from where Linux, the sanitizers and Go put anything.
pub const BASE: u64 = 0x2000_0000_0000;
pub const CODE: u64 = BASE + PAGE;
/// Where a stub jumps to.
pub const STOP: u64 = CODE + 64;
pub const VARIABLES: u64 = CODE + PAGE;
pub const DATA: u64 = VARIABLES + PAGE;
