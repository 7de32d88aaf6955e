//! What outsiders and the caller do to a recorded program reaches it as it would natively, and what
//! `verify` calls complete replays.

use crate::support::Scratch;

/// Builds `libv.so` in two versions, and a program that waits in a loop until its function changes.
fn library_and_user(scratch: &Scratch) {
    for (name, value) in [("libv.so", 1), ("newer.so", 2)] {
        let source =
            format!("const volatile int value = {value}; int version(void) {{ return value; }}");
        scratch.compile(name, "-shared -fPIC -nostdlib -Wl,-Bsymbolic", &source);
    }
    let source = r#"#include "guest.h"
        int version(void);
        int main(int count, char **arguments) {
            int first = version();
            char token;
            create_file("started", 0);
            if (count > 1) CHECK(read(0, &token, 1) == 1 && version() == 2);
            while (version() == first) {}
            SAY("%d then %d", first, version());
        }"#;
    scratch.compile("user", "-O1 -L. -lv -Wl,-z,now,-rpath,.", source);
}

#[test]
fn a_library_that_an_outsider_overwrites_is_seen_and_replays() {
    let overwrite = "until [ -e started ]; do sleep 0.01; done; dd if=newer.so of=libv.so conv=notrunc status=none; echo";
    for argument in ["", "waits"] {
        let scratch = Scratch::new();
        library_and_user(&scratch);
        let script = format!("({overwrite}) | $PINBALL record -o run -- ./user {argument}");
        assert_eq!(scratch.shell(&script).assert_exit(0).stdout(), "1 then 2\n");
        scratch.pinball(&["verify", "run"]).assert_exit(0);
        assert_eq!(scratch.pinball(&["replay", "run"]).assert_exit(0).stdout(), "1 then 2\n");
    }
}

#[test]
fn a_program_that_an_outsider_overwrites_runs_on_as_it_was() {
    let scratch = Scratch::new();
    let script = "cp /bin/dash shell
        (until [ -e started ]; do sleep 0.01; done; cp /bin/cat shell; echo go) |
            $PINBALL record -o run -- ./shell -c ': > started; read word; echo $word $((6 * 7))'";
    assert_eq!(scratch.shell(script).assert_exit(0).stdout(), "go 42\n");
    assert_eq!(scratch.pinball(&["replay", "run"]).assert_exit(0).stdout(), "go 42\n");
}

#[test]
fn a_mapped_file_shows_each_write_of_an_outsider_at_once() {
    let source = r#"#include "guest.h"
        int main(int count, char **arguments) {
            volatile uint8_t *data = map(64 * PAGE, PROT_READ, count > 1 ? MAP_SHARED : MAP_PRIVATE, open("data", O_RDONLY));
            hash_bytes((void *)data, 64 * PAGE);
            for (char wanted = 0; write(1, "\n", 1) == 1 && read(0, &wanted, 1) == 1;)
                CHECK(data[40 * PAGE] == wanted);
        }"#;
    let writer = "import os, subprocess, sys, time
with open('data', 'wb') as file: file.write(bytes(64 << 12)); file.flush(); os.fsync(file.fileno())
time.sleep(0.05)
reader = subprocess.Popen(sys.argv[1:], stdin=-1, stdout=-1, bufsize=0)
for value in range(1, 100):
    assert reader.stdout.read(1)
    with open('data', 'r+b') as file: file.seek(40 << 12); file.write(bytes([value]))
    reader.stdin.write(bytes([value]))
reader.stdin.close()
sys.exit(reader.wait())";
    let scratch = Scratch::new();
    let reader = scratch.compile("reader", "-O1", source);
    for shared in [&[][..], &["shared"]] {
        let record = [crate::support::PINBALL, "record", "--force", "-o", "run", "--", &reader];
        scratch.run("python3", &[&["-c", writer], &record[..], shared].concat()).assert_exit(0);
        scratch.pinball(&["verify", "run", "--replay"]).assert_exit(0);
    }
}

#[test]
fn a_closed_descriptor_is_closed_for_the_program() {
    let scratch = Scratch::new();
    let source = r#"#include "guest.h"
        int main(void) {
            CHECK(write(1, "x", 1) == -1 && errno == EBADF && fcntl(0, F_GETFD) == -1);
            CHECK(create_file("first", 0) == 0 && create_file("second", 0) == 1);
            SAY("this is no output");
        }"#;
    let guest = scratch.compile("closed", "", source);
    scratch.shell(&format!("$PINBALL record -o run -- {guest} <&- >&-")).assert_exit(0);
    assert_eq!(scratch.pinball(&["replay", "run"]).assert_exit(0).stdout(), "");
}

#[test]
fn root_stays_in_the_recording_whatever_ids_a_program_sets() {
    if !nix::unistd::geteuid().is_root() {
        return eprintln!("skipped: it needs root");
    }
    let scratch = Scratch::new();
    scratch.shell("cp /usr/bin/id who; chown 12:34 who; chmod ug+s who").assert_exit(0);
    let script = "./who -u; ./who -g; ./who -ur; su nobody -s /bin/sh -c 'id -un'";
    let native = scratch.shell(script).assert_exit(0).stdout();
    assert_eq!(scratch.round_trip(&["sh", "-c", script], 0), native);
}
