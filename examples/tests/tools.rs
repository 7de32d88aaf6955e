//! Each example, on a guest whose answers are known. `PINBALL` names the binary that records it.

use std::path::Path;
use std::process::Command;

fn output(command: &mut Command) -> String {
    let ran = command.output().unwrap();
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    String::from_utf8(ran.stdout).unwrap()
}

fn run(tool: &str, arguments: &[&str]) -> String {
    let guest = Path::new(env!("CARGO_TARGET_TMPDIR")).join(Path::new(tool).file_name().unwrap());
    let (pinball, dir) = (std::env::var_os("PINBALL").unwrap(), guest.with_extension("pinball"));
    output(Command::new("gcc").args(["-nostdlib", "-static", "tests/guest.s", "-o"]).arg(&guest));
    output(Command::new(pinball).args(["record", "--force", "-o"]).arg(&dir).arg("--").arg(guest));
    output(Command::new(tool).arg(dir).args(arguments))
}

#[test]
fn the_mix_counts_every_instruction() {
    let expected = "2056 mov\n2050 jne\n2050 sub\n1 call\n1 lea\n1 ret\n1 syscall\n";
    assert_eq!(run(env!("CARGO_BIN_EXE_instruction_mix"), &[]), expected);
}

#[test]
fn a_walk_over_twice_the_cache_always_misses() {
    assert_eq!(run(env!("CARGO_BIN_EXE_cache"), &[]), "1 hits, 2049 misses\n");
}

#[test]
fn a_function_of_one_byte_can_be_probed() {
    let expected = "count 6156, thread 0: tiny(3, 4) = 7\n";
    assert_eq!(run(env!("CARGO_BIN_EXE_probe"), &["tiny"]), expected);
}
