//! A replay shows its pinball to no other user, leaves nothing behind, and cannot type.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::time::Duration;

use crate::support::{PINBALL, Scratch};

/// Starts `replay --gdb 0`, and returns it with its port.
fn serve(scratch: &Scratch) -> (Child, u16) {
    let mut server = scratch.command(PINBALL);
    server.args(["replay", "run", "--gdb", "0"]).env("TMPDIR", scratch.path("tmp"));
    let mut server = server.stderr(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(server.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    let port = line.trim().rsplit(':').next().unwrap().parse().expect(&line);
    (server, port)
}

fn recorded() -> Scratch {
    let scratch = Scratch::new();
    scratch.record(&["true"]).assert_exit(0);
    std::fs::create_dir(scratch.path("tmp")).unwrap();
    scratch
}

#[test]
fn a_port_serves_only_its_own_user() {
    let scratch = recorded();
    let (mut server, port) = serve(&scratch);
    if scratch.path("run").metadata().unwrap().uid() == 0 {
        let script = format!(
            "exec 3<>/dev/tcp/127.0.0.1/{port} && echo in; echo '+$?#3f' >&3; head -c 3 <&3"
        );
        let mut stranger = scratch.command("bash");
        let ran = stranger.args(["-c", &script]).current_dir("/").uid(65534).output().unwrap();
        assert_eq!(ran.stdout, b"in\n");
    } else {
        eprintln!("skipped the other user: only root can become one");
    }
    let (mut own, mut answer) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), [0; 3]);
    own.write_all(b"+$?#3f").and_then(|()| own.read_exact(&mut answer)).unwrap();
    assert_eq!(&answer, b"+$T");
    drop(own);
    assert!(server.wait().unwrap().success());
}

#[test]
fn the_unpacked_files_are_private_and_go_even_if_the_server_is_killed() {
    let scratch = recorded();
    let (mut server, _) = serve(&scratch);
    let directory = scratch.path("tmp").read_dir().unwrap().next().unwrap().unwrap().path();
    assert_eq!(directory.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    server.kill().and_then(|()| server.wait()).unwrap();
    let is_gone = |_| {
        std::thread::sleep(Duration::from_millis(10));
        !directory.exists()
    };
    assert!((0..30_000).any(is_gone));
}

#[test]
fn a_terminal_gets_no_queries_and_a_pipe_gets_every_byte() {
    let scratch = Scratch::new();
    let script = r"printf 'a\033['; printf '6n\033[1mb'; printf 'c\033]11;?\007d' >&2";
    scratch.round_trip(&["sh", "-c", script], 0);
    let on_terminal = "import os, pty; pty.spawn([os.environ['PINBALL'], 'replay', 'run'])";
    assert_eq!(scratch.run("python3", &["-c", on_terminal]).stdout(), "a\x1b[1mbcd");
}

#[test]
fn a_process_tree_replays_in_a_container_that_has_a_seccomp_listener() {
    let scratch = Scratch::new();
    let source = r#"#include "guest.h"
        #include <linux/filter.h>
        #include <linux/seccomp.h>
        #include <sys/prctl.h>
        #include <sys/syscall.h>
        int main(int count, char **command) {
            struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
            struct sock_fprog program = {1, &allow};
            prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            dup(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program));
            execv(command[1], command + 1);
        }"#;
    let container = scratch.compile("container", "", source);
    scratch.record(&["sh", "-c", "(echo 1; (echo 2)); (echo 3); :"]).assert_exit(0);
    let replayed = scratch.run(&container, &[PINBALL, "replay", "run"]).assert_exit(0);
    assert_eq!(replayed.stdout(), "1\n2\n3\n");
}

#[test]
fn a_replay_passes_a_soft_limit_and_names_a_hard_one() {
    let scratch = recorded();
    let replay_under = |limit| scratch.shell(&format!("ulimit {limit}; {PINBALL} replay run"));
    replay_under("-S -v 4000000").assert_exit(0);
    replay_under("-v 4000000").assert_exit(1).assert_says("raise `ulimit -v`");
    replay_under("-n 9").assert_exit(1).assert_says("`ulimit -n`");
}
