//! On a host that lacks or forbids a system call, `pinball` does without it or names it.

use crate::support::{Ran, Scratch};

/// Runs a script on a host that denies calls, as the arguments of `deny_calls.c` say.
fn denying(scratch: &Scratch, calls: &str, script: &str) -> Ran {
    scratch.compile("deny", "-O1", include_str!("programs/deny_calls.c"));
    std::fs::write(scratch.path("script"), script).unwrap();
    scratch.shell(&format!("ulimit -c 0; ./deny {calls} sh -e script; exit $?"))
}

#[test]
fn the_calls_of_linux_4_18_are_enough() {
    let script =
        "$PINBALL record -o run --timeout 200 -- sh -c 'seq 99999 | xz -T2 | xz -d | tail -1'
        $PINBALL verify run >&2
        $PINBALL replay run
        $PINBALL slice run --start 1M --length 1M -o cut >&2
        $PINBALL verify --replay cut >&2";
    // `rseq` is the last call that it has.
    let ran = denying(&Scratch::new(), "335 999 any 38", script).assert_exit(0);
    assert_eq!(ran.stdout(), "99999\n99999\n");
}

#[test]
fn a_host_that_forbids_setting_gs_is_done_without_or_named() {
    const HWCAP2_FSGSBASE: u64 = 2;
    let script = "$PINBALL record -o run echo it; $PINBALL replay run";
    let ran = denying(&Scratch::new(), "158 158 0x1001 1", script);
    // SAFETY: it only reads the auxiliary vector.
    match unsafe { nix::libc::getauxval(nix::libc::AT_HWCAP2) } & HWCAP2_FSGSBASE {
        0 => _ = ran.assert_exit(125).assert_says("ARCH_SET_GS"),
        _ => assert_eq!(ran.assert_exit(0).stdout(), "it\nit\n"),
    }
}

#[test]
fn a_program_that_is_killed_before_it_starts_gives_its_signal() {
    let scratch = Scratch::new();
    // Only the first process calls `execveat`.
    let recorded = denying(&scratch, "322 322 any kill", "$PINBALL record -o run true");
    recorded.assert_exit(128 + 31).assert_says("killed by SIGSYS before its first instruction");
    assert!(!scratch.path("run").exists());
}

#[test]
fn a_fork_with_no_descriptor_left_never_spoils_the_pinball() {
    let scratch = Scratch::new();
    let source = r#"#include "guest.h"
        int main(void) {
            while (dup(0) >= 0) {}
            pid_t child = fork();
            if (child) SAY("%d", child > 0 ? 0 : errno);
        }"#;
    scratch.compile("full", "-O1", source);
    for (limit, output) in [("-Sn", "0\n"), ("-n", "11\n")] {
        let record = format!("ulimit {limit} 64; $PINBALL record --force -o run ./full");
        assert_eq!(scratch.shell(&record).assert_exit(0).stdout(), output);
        scratch.pinball(&["verify", "--replay", "run"]).assert_exit(0);
    }
}
