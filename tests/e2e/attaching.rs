//! `record --attach`: the pinball replays, and the process goes on as it was.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use nix::libc;

use crate::support::{PINBALL, Ran, Scratch, tests_dir};

#[track_caller]
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "never: {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// A process that prints "ready", and ends with its stdin.
struct Running<'a> {
    scratch: &'a Scratch,
    child: Child,
    pid: String,
}

impl<'a> Running<'a> {
    fn start(scratch: &'a Scratch, command: &[&str]) -> Self {
        let out = File::create(scratch.path("out")).unwrap();
        let mut process = scratch.command(command[0]);
        // Yama would let only its ancestors attach. Without Yama this fails, and is not needed.
        // SAFETY: it is one system call, which writes nothing.
        unsafe {
            process.pre_exec(|| {
                libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY, 0, 0, 0);
                Ok(())
            })
        };
        let child = process.args(&command[1..]).stdin(Stdio::piped()).stdout(out).spawn().unwrap();
        let running = Self { scratch, pid: child.id().to_string(), child };
        eventually("it is ready", || running.printed().contains("ready"));
        running
    }

    /// Runs C statements, and then waits.
    fn after(scratch: &'a Scratch, statements: &str) -> Self {
        let source = format!(
            "#define _GNU_SOURCE\n#include <linux/seccomp.h>\n#include <linux/filter.h>\n\
             #include <sys/mman.h>\n#include <sys/prctl.h>\n#include <sys/ptrace.h>\n\
             #include <linux/perf_event.h>\n#include <linux/userfaultfd.h>\n#include <pthread.h>\n\
             #include <sys/resource.h>\n#include <sys/syscall.h>\n#include <unistd.h>\n\
             int main(void) {{ {statements}; write(1, \"ready\", 5); return read(0, &(char){{0}}, 1); }}"
        );
        Self::start(scratch, &[&scratch.compile("waits", "-w", &source)])
    }

    fn worker(scratch: &'a Scratch, arguments: &[&str]) -> Self {
        let program =
            scratch.compile("worker", "-O1 -g -pthread", include_str!("programs/worker.c"));
        Self::start(scratch, &[&[&*program], arguments].concat())
    }

    fn printed(&self) -> String {
        fs::read_to_string(self.scratch.path("out")).unwrap()
    }

    fn shell(&self, script: &str) -> String {
        self.scratch.shell(&format!("cd /proc/{} && {script}", self.pid)).assert_exit(0).stdout()
    }

    /// What a recording must leave as it was.
    fn state(&self) -> String {
        self.shell("cat maps; ls task fd; grep -e SigIgn -e SigCgt -e SigBlk status")
    }

    fn is_recorded(&self) -> bool {
        self.shell("cat maps").contains("pinball-ring")
    }

    fn signal(&self, name: &str) {
        self.shell(&format!("kill -{name} {}", self.pid));
    }

    fn attach(&self, seconds: &str) -> Ran {
        self.scratch.pinball(&[
            "record",
            "--force",
            "-o",
            "run",
            "--attach",
            &self.pid,
            "--duration",
            seconds,
        ])
    }

    /// Starts a `record` with no duration.
    fn spawn_recorder(&self) -> Child {
        let arguments = ["record", "--force", "-o", "run", "--attach", &self.pid];
        self.scratch.command(PINBALL).args(arguments).stderr(Stdio::piped()).spawn().unwrap()
    }

    fn recorder(&self) -> Child {
        let recorder = self.spawn_recorder();
        eventually("it is recorded", || self.is_recorded());
        recorder
    }

    /// Returns what the replay printed, which is a part of what the process did.
    #[track_caller]
    fn replay(&self) -> String {
        self.scratch.pinball(&["verify", "run"]).assert_exit(0);
        let replayed = self.scratch.pinball(&["replay", "run"]).assert_exit(0).stdout();
        assert!(self.printed().contains(&replayed), "it never printed {replayed}");
        replayed
    }

    #[track_caller]
    fn assert_ends_with(mut self, code: i32) {
        drop(self.child.stdin.take());
        eventually("it ends", || self.child.try_wait().unwrap().is_some());
        assert_eq!(self.child.wait().unwrap().code(), Some(code));
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn ended(recorder: Child) -> Ran {
    Ran(recorder.wait_with_output().unwrap())
}

#[test]
fn a_server_under_load_loses_no_request_over_twenty_attachments() {
    let (scratch, is_over) = (Scratch::new(), AtomicBool::new(false));
    let script = tests_dir().join("e2e/programs/server.py");
    let server = Running::start(&scratch, &["python3", "-u", script.to_str().unwrap()]);
    let port: u16 = server.printed().split_whitespace().nth(1).unwrap().parse().unwrap();
    let client = || {
        for number in (0u64..).take_while(|_| !is_over.load(Relaxed)) {
            let (mut stream, mut answer) =
                (TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
            stream.write_all(format!("GET /{number} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
            stream.read_to_string(&mut answer).unwrap();
            assert!(answer.ends_with(&format!("\r\n\r\n{}", 2 * number)), "{number}: {answer}");
            thread::sleep(Duration::from_millis(1));
        }
    };
    let served = thread::scope(|scope| {
        scope.spawn(client);
        scope.spawn(client);
        let attachments = scope.spawn(|| {
            let once = |_| {
                server.attach("0.15").assert_exit(0);
                server.replay().lines().count()
            };
            (0..20).map(once).sum::<usize>()
        });
        let served = attachments.join();
        is_over.store(true, Relaxed);
        served.unwrap()
    });
    assert!(served > 0, "no request was recorded");
    server.assert_ends_with(0);
}

#[test]
fn blocked_and_busy_threads_are_left_as_they_were() {
    let scratch = Scratch::new();
    let process = Running::worker(&scratch, &["steady"]);
    let before = process.state();
    for _ in 0..5 {
        process.attach("0.1").assert_exit(0);
        assert_eq!(process.state(), before);
        process.replay();
    }
    process.assert_ends_with(0);
}

#[test]
fn threads_and_children_that_are_born_meanwhile_go_on_natively() {
    let scratch = Scratch::new();
    let process = Running::worker(&scratch, &[]);
    for _ in 0..5 {
        process.attach("0.2").assert_exit(0);
        process.replay();
    }
    process.assert_ends_with(0);
}

#[test]
fn its_threads_can_be_recorded_side_by_side() {
    let scratch = Scratch::new();
    let process = Running::worker(&scratch, &[]);
    let options = "--force -o run --duration 0.2 --threads parallel --lanes 3";
    for _ in 0..3 {
        scratch
            .shell(&format!("$PINBALL record {options} --attach {}", process.pid))
            .assert_exit(0);
        process.replay();
    }
    process.assert_ends_with(0);
}

#[test]
fn the_pinball_is_an_ordinary_region() {
    let scratch = Scratch::new();
    let process = Running::worker(&scratch, &["steady"]);
    let recorder = process.recorder();
    let lines = process.printed().len();
    eventually("it prints more", || process.printed().len() > lines + 500);
    scratch.shell(&format!("kill -INT {}", recorder.id())).assert_exit(0);
    ended(recorder).assert_exit(0);
    assert!(process.replay().contains("line "));
    let info = scratch.pinball(&["info", "run", "--json"]).assert_exit(0).json();
    assert_eq!((&info["kind"], &info["processes"][0]["threads"]), (&"region".into(), &12.into()));
    assert_eq!(info["region"]["length"], info["instructions"]);
    let profile = scratch.pinball(&["profile", "run", "--view", "hotspots"]).assert_exit(0);
    assert!(profile.stdout().contains("reads_the_clock"), "{}", profile.stdout());
    let script = "$PINBALL trace run --format instructions --length 1000 -o trace \
        && $PINBALL slice run --start 500 --length 5000 -o part && $PINBALL replay part \
        && $PINBALL debug run -- -batch -ex 'break now' -ex continue -ex backtrace";
    assert!(scratch.shell(script).assert_exit(0).stdout().contains("in work ("));
    process.assert_ends_with(0);
}

#[test]
fn the_process_goes_on_natively_when_record_is_killed() {
    let scratch = Scratch::new();
    let process = Running::worker(&scratch, &["steady"]);
    let before = process.state();
    for delay in [None, Some(2), Some(5), Some(10), Some(20), Some(40)] {
        let mut recorder =
            if delay.is_some() { process.spawn_recorder() } else { process.recorder() };
        thread::sleep(Duration::from_millis(delay.unwrap_or(0)));
        recorder.kill().unwrap();
        // Its stderr ends when all that it started has.
        ended(recorder);
        eventually("it is as it was", || process.state() == before);
    }
    process.assert_ends_with(0);
}

#[test]
fn a_stopped_process_is_recorded_from_where_it_is_continued() {
    let scratch = Scratch::new();
    let counts = "import itertools, select\nprint('ready')\nfor n in itertools.count():\n \
        if select.select([0], [], [], 0.002)[0]: break\n print(n)";
    let process = Running::start(&scratch, &["python3", "-uc", counts]);
    let is_stopped = || process.shell("cat status").contains("\tT (");
    process.signal("STOP");
    eventually("it stops", is_stopped);
    process.attach("0.05").assert_exit(125).assert_says("kill -CONT");
    eventually("it is still stopped", is_stopped);

    let (mut recorder, printed) = (process.spawn_recorder(), process.printed().len());
    recorder.stderr.as_mut().unwrap().read_exact(&mut [0; 20]).unwrap();
    process.signal("CONT");
    eventually("it prints more", || process.printed().len() > printed + 100);
    process.signal("STOP");
    scratch.shell(&format!("kill {}", recorder.id())).assert_exit(0);
    ended(recorder).assert_exit(0).assert_says("leaves it when it is continued");
    process.signal("CONT");
    eventually("the recorder leaves", || !process.is_recorded());
    assert!(process.printed()[printed..].starts_with(&process.replay()));
    process.assert_ends_with(0);
}

#[test]
fn the_end_of_the_process_ends_the_recording_with_its_status() {
    let scratch = Scratch::new();
    let process =
        Running::start(&scratch, &["sh", "-c", "echo ready; read line; echo bye; exit 3"]);
    let recorder = process.recorder();
    process.assert_ends_with(3);
    ended(recorder).assert_exit(3);
    scratch.pinball(&["verify", "run", "--expect-exit", "3"]).assert_exit(0);
    assert_eq!(scratch.pinball(&["replay", "run"]).assert_exit(0).stdout(), "bye\n");
}

#[test]
fn what_cannot_be_recorded_ends_the_recording_and_is_done_natively() {
    let scratch = Scratch::new();
    let probes = "import ctypes, sys; sys.exit(ctypes.CDLL(None).syscall(317, 9999, 0, 0) + 5)";
    let locks = "import ctypes, sys; ctypes.CDLL(None).mlockall(2); sys.exit(4)";
    let exec = "exec sh -c 'grep -q pinball- /proc/$$/maps || exit 4'";
    for (command, named) in [
        (["sh", "-c", &format!("echo ready; read line; {exec}")], "before the execve of"),
        (
            ["python3", "-uc", &format!("print('ready'); open(0).read(); {probes}")],
            "before seccomp",
        ),
        (
            ["python3", "-uc", &format!("print('ready'); open(0).read(); {locks}")],
            "before mlockall",
        ),
    ] {
        let process = Running::start(&scratch, &command);
        let recorder = process.recorder();
        process.assert_ends_with(4);
        ended(recorder).assert_exit(0);
        scratch.pinball(&["verify", "run", "--replay"]).assert_exit(0);
        assert!(scratch.pinball(&["info", "run"]).stdout().contains(named));
    }
}

#[test]
fn a_blocking_transfer_is_not_cut_short() {
    let source = r#"#include "guest.h"
        #include <sys/socket.h>
        enum { SIZE = 3 << 20 };
        static uint8_t sent[SIZE], received[4][SIZE];
        static int ends[4][2];
        THREAD(transfers) {
            struct iovec parts[] = {{sent, 7}, {sent + 7, SIZE - 7}};
            struct msghdr header = {.msg_iov = parts, .msg_iovlen = 2};
            intptr_t way = (intptr_t)arg;
            return (void *)(way == 0 ? write(ends[0][1], sent, SIZE) : way == 1 ? writev(ends[1][1], parts, 2)
                : way == 2 ? sendmsg(ends[2][1], &header, 0) : recv(ends[3][0], received[3], SIZE, MSG_WAITALL));
        }
        int main(void) {
            pthread_t threads[4];
            long done[4] = {0};
            char token;
            fill_random(sent, SIZE);
            for (int way = 0; way < 4; way++) {
                CHECK((way < 2 ? pipe(ends[way]) : socketpair(AF_UNIX, SOCK_STREAM, 0, ends[way])) == 0);
                threads[way] = spawn(transfers, way);
            }
            SAY("ready");
            for (int is_last = 0; !is_last; usleep(1000)) {
                is_last = poll(&(struct pollfd){0, POLLIN}, 1, 20) && read(0, &token, 1) == 0;
                for (int way = 0; way < 4; way++)
                    for (long end = is_last || done[way] + 9000 > SIZE / 2 ? is_last * SIZE : done[way] + 9000; done[way] < end;)
                        done[way] += way < 3 ? read(ends[way][0], received[way] + done[way], end - done[way])
                                             : write(ends[3][1], sent + done[3], end - done[3]);
            }
            for (int way = 0; way < 4; way++)
                CHECK(join(threads[way]) == SIZE && memcmp(received[way], sent, SIZE) == 0);
        }"#;
    let scratch = Scratch::new();
    let process =
        Running::start(&scratch, &[&scratch.compile("transfers", "-O1 -pthread", source)]);
    for _ in 0..2 {
        process.attach("0.3").assert_exit(0);
        process.replay();
    }
    // A refusal that comes after the threads have been stopped must leave them whole too.
    scratch.pinball(&["record", "-o", "run", "--attach", &process.pid]).assert_exit(125);
    process.assert_ends_with(0);
}

#[test]
fn a_private_mapping_follows_its_file_during_and_after_a_recording() {
    let source = r#"#include "guest.h"
        int main(void) {
            volatile char *data = (char *)map(3 * PAGE, RW, MAP_PRIVATE, open("data", O_RDONLY));
            data[2 * PAGE] = 'p';
            SAY("ready");
            for (char wanted; read(0, &wanted, 1) == 1; data[PAGE] = 'q') {
                CHECK(data[0] == wanted && data[2 * PAGE] == 'p' && data[PAGE] == (wanted == 'a' ? 'a' : 'q'));
                SAY("saw %c", wanted);
            }
        }"#;
    let scratch = Scratch::new();
    fs::write(scratch.path("data"), [0; 3 << 12]).unwrap();
    let mut process = Running::start(&scratch, &[&scratch.compile("reader", "-O1", source)]);
    let recorder = process.recorder();
    let mut change = |letter: u8| {
        File::options()
            .write(true)
            .open(scratch.path("data"))
            .unwrap()
            .write_all(&[letter; 3 << 12])
            .unwrap();
        process.child.stdin.as_mut().unwrap().write_all(&[letter]).unwrap();
        eventually("it is seen", || process.printed().contains(&format!("saw {}", letter as char)));
    };
    b"ab".iter().for_each(|&letter| change(letter));
    scratch.shell(&format!("kill -INT {}", recorder.id())).assert_exit(0);
    ended(recorder).assert_exit(0);
    change(b'c');
    assert_eq!(process.replay(), "saw a\nsaw b\n");
    process.assert_ends_with(0);
}

#[test]
fn a_sleep_keeps_its_deadline_and_a_signal_still_ends_it() {
    let scratch = Scratch::new();
    let source = "#include <poll.h>\n#include <signal.h>\n#include <unistd.h>\nvoid rings(int s) {}\n\
        int main(void) { signal(SIGALRM, rings); write(1, \"ready\", 5); alarm(4); \
        if (poll(0, 0, 3000) != 0) return 1; return poll(0, 0, 600000) == -1 ? 0 : 2; }";
    let mut process = Running::start(&scratch, &[&scratch.compile("sleeps", "", source)]);
    // Were the timeout to start again with each recording, the alarm would come first.
    while process.child.try_wait().unwrap().is_none() {
        process.attach("0.1");
    }
    process.assert_ends_with(0);
}

#[test]
fn a_thread_that_slept_through_a_recording_can_be_unwound() {
    let scratch = Scratch::new();
    let source = "#include <pthread.h>\n#include <unistd.h>\nvoid ends(int *status) { _exit(*status); }\n\
        void *sleeps(void *given) { int status __attribute__((cleanup(ends))) = 6; \
        write(1, \"ready\", 5); sleep(600); status = 1; return 0; }\n\
        int main(void) { pthread_t thread; pthread_create(&thread, 0, sleeps, 0); \
        read(0, &(char){0}, 1); pthread_cancel(thread); return pthread_join(thread, 0); }";
    let process =
        Running::start(&scratch, &[&scratch.compile("sleeps", "-fexceptions -pthread", source)]);
    eventually("it sleeps", || process.shell("cat task/*/syscall").contains("\n230 "));
    process.attach("0.05").assert_exit(0);
    process.attach("0.05").assert_exit(0);
    process.assert_ends_with(6);
}

#[test]
fn what_cannot_be_attached_to_is_refused_by_name_and_left_alone() {
    let scratch = Scratch::new();
    for (statements, named) in [
        (
            "prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); prctl(PR_SET_SECCOMP, 2, &(struct sock_fprog)\
             {1, &(struct sock_filter)BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)})",
            "seccomp filter",
        ),
        (
            "mmap((void *)(1 << 20), 2047ul << 20, 0, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0)",
            "254 MB",
        ),
        ("setrlimit(RLIMIT_AS, &(struct rlimit){1 << 30, 1 << 30})", "address space"),
        ("setrlimit(RLIMIT_NOFILE, &(struct rlimit){6, 6})", "--nofile"),
        ("ptrace(PTRACE_TRACEME, 0, 0, 0)", "is tracing it"),
    ] {
        let process = Running::after(&scratch, statements);
        let before = process.state();
        process.attach("1").assert_exit(125).assert_says(named);
        assert_eq!(process.state(), before);
        assert!(!scratch.path("run").exists());
        process.assert_ends_with(0);
    }
    scratch
        .pinball(&["record", "--attach", "2147483647"])
        .assert_exit(125)
        .assert_says("no such process");
}

#[test]
fn what_a_process_uses_is_named_if_this_kernel_has_it() {
    let scratch = Scratch::new();
    let page = "(long)mmap(0, 4096, 3, MAP_PRIVATE | MAP_ANON, -1, 0)";
    let maps = |fd: &str| format!("mmap(0, 4096, 3, MAP_SHARED, {fd}, 0) != MAP_FAILED");
    let counter =
        "syscall(298, &(struct perf_event_attr){1, 64, .exclude_kernel = 1}, 0, -1, -1, 0)";
    let faults = format!(
        "(fd = syscall(323, 1), !ioctl(fd, UFFDIO_API, &(struct uffdio_api){{UFFD_API}})) \
         && !ioctl(fd, UFFDIO_REGISTER, &(struct uffdio_register){{{{{page}, 4096}}, 1}})"
    );
    for (succeeds, named) in [
        ("syscall(425, 1, (char[120]){0}) >= 0".into(), "io_uring"),
        ("!syscall(206, 1, &(long){0})".into(), "kernel AIO"),
        (faults, "userfaultfd"),
        (maps(counter), "perf_event_open"),
        (maps("syscall(447, 0)"), "memfd_secret"),
        (format!("!syscall(462, {page}, 4096L, 0L)"), "sealed memory"),
        (
            format!("!syscall(329, {page}, 4096L, 3L, (fd = syscall(330, 0L, 0L)) < 0 ? 99 : fd)"),
            "keys",
        ),
        ("!mlockall(MCL_FUTURE)".into(), "mlockall"),
    ] {
        let statements = format!("long fd; if ({succeeds}) write(1, \"uses \", 5)");
        let process = Running::after(&scratch, &statements);
        let before = process.state();
        match process.printed().contains("uses") {
            true => process.attach("0.01").assert_exit(125).assert_says(named),
            false => process.attach("0.01").assert_exit(0),
        };
        assert_eq!(process.state(), before, "{named}");
        process.assert_ends_with(0);
    }
}

#[test]
fn what_is_no_whole_64_bit_process_is_refused() {
    let scratch = Scratch::new();
    let refused = |id: &str, named| {
        let arguments = ["record", "--attach", id.trim(), "--duration", "0.01"];
        scratch.pinball(&arguments).assert_exit(125).assert_says(named);
    };
    let waits = "write(1, \"ready\", 5); _exit(read(0, &(char){0}, 1));";
    let source = format!("#include <unistd.h>\nint main(void) {{ {waits} }}");
    let narrow = Running::start(&scratch, &[&scratch.compile("narrow", "-m32", &source)]);
    refused(&narrow.pid, "32-bit");
    narrow.assert_ends_with(0);

    let leaves = format!(
        "void *waits(void *it) {{ {waits} }} pthread_create(&(pthread_t){{0}}, 0, waits, 0); syscall(60, 0)"
    );
    let headless = Running::after(&scratch, &leaves);
    eventually("its main thread ends", || headless.shell("cat status").contains("\tZ ("));
    refused(&headless.pid, "main thread has ended");
    refused(&headless.shell(&format!("ls task | grep -vx {}", headless.pid)), "that is a thread");
    headless.assert_ends_with(0);

    let parent = Running::after(&scratch, "if (vfork()) return 0; dprintf(1, \"%d \", getpid())");
    refused(parent.printed().trim_end_matches("ready"), "vfork child");
    drop(parent);

    scratch
        .shell("exec $PINBALL record --attach $$")
        .assert_exit(125)
        .assert_says("command itself");
}

#[test]
fn a_pinball_in_the_way_and_a_second_recorder_leave_the_process_alone() {
    let scratch = Scratch::new();
    let process = Running::worker(&scratch, &["steady"]);
    let before = process.state();
    scratch
        .pinball(&["record", "-o", "out", "--attach", &process.pid])
        .assert_exit(125)
        .assert_says("exists");
    assert_eq!(process.state(), before);
    let recorder = process.recorder();
    process.attach("1").assert_exit(125).assert_says("recording it already");
    process.assert_ends_with(0);
    ended(recorder).assert_exit(0);
    scratch.pinball(&["verify", "run", "--replay"]).assert_exit(0);
}

#[test]
fn a_window_of_a_running_process_is_kept() {
    let scratch = Scratch::new();
    let script = "print('ready', flush=True)\nwhile True: print(sum(range(10**6)), flush=True)";
    let running = Running::start(&scratch, &["python3", "-c", script]);
    let arguments = ["record", "-o", "run", "--last", "0.2", "--attach", &running.pid];
    let mut recorder = scratch.command(PINBALL).args(arguments).spawn().unwrap();
    eventually("the window has a start", || scratch.path("run/0.0.segment").exists());
    eventually("the window has moved", || !scratch.path("run/0.0.segment").exists());
    running.signal("KILL");
    recorder.wait().unwrap();
    let info = scratch.pinball(&["info", "run", "--json"]).json();
    assert_ne!(info["region"]["start"], 0);
    let end = scratch.pinball(&["replay", "run"]).assert_exit(0).stdout();
    assert!(!end.is_empty() && running.printed().ends_with(&end));
}
