//! A pinball as one file.

use crate::debug::{assert_in_order, debug};
use crate::support::Scratch;

fn packed() -> Scratch {
    let scratch = Scratch::new();
    scratch.record(&["sh", "-c", "echo one; /bin/echo two; exit 3"]).assert_exit(3);
    scratch.pinball(&["pack", "run", "-o", "one.tar"]).assert_exit(0);
    scratch
}

#[test]
fn every_command_reads_a_packed_pinball_in_place() {
    let scratch = packed();
    let info = scratch.pinball(&["info", "run", "--json"]).json();
    scratch.shell("rm -r run").assert_exit(0);
    assert_eq!(scratch.pinball(&["info", "one.tar", "--json"]).json(), info);
    assert_eq!(scratch.pinball(&["replay", "one.tar"]).assert_exit(0).stdout(), "one\ntwo\n");
    for command in [
        "verify one.tar --replay --expect-exit 3",
        "dump one.tar",
        "slice one.tar --start 100 --length 100 -o region",
        "profile one.tar --view hotspots",
        "trace one.tar --format instructions --length 10 -o trace",
    ] {
        scratch.shell(&format!("$PINBALL {command}")).assert_exit(0);
    }
    assert_in_order(&debug(&scratch, &["one.tar"], &["b write", "c"]), &["Breakpoint 1, "]);
    assert_eq!(scratch.shell("stat -c %a one.tar").stdout(), "600\n");
    let by_tar = "tar xf one.tar && $PINBALL verify one && tar cf own.tar -C one . && $PINBALL verify own.tar";
    scratch.shell(by_tar).assert_exit(0);
}

#[test]
fn a_packed_pinball_is_replaced_only_when_that_is_asked_for() {
    let scratch = packed();
    scratch.pinball(&["pack", "run", "-o", "one.tar"]).assert_exit(2).assert_says("--force");
    scratch
        .pinball(&["bbv", "one.tar", "-o", "one.tar"])
        .assert_exit(2)
        .assert_says("is a pinball");
    scratch.pinball(&["pack", "run", "-o", "one.tar", "--force"]).assert_exit(0);
    scratch.shell("echo mine > notes; $PINBALL pack run -o notes --force").assert_exit(2);
    scratch.pinball(&["pack", "run", "-o", "one.tar.gz"]).assert_exit(2).assert_says(".tar");
}

#[test]
fn a_damaged_or_hostile_archive_is_refused_by_name() {
    let scratch = packed();
    let overwrite =
        |at| format!("cp one.tar bad.tar; echo damage | dd of=bad.tar bs=1 seek={at} conv=notrunc");
    for (make, words) in [
        ("head -c 100000 one.tar > bad.tar", "breaks off at byte 100000"),
        ("head -c -100 one.tar > bad.tar", "breaks off"),
        (&overwrite(520), "damaged header at byte 512"),
        (&overwrite(100_000), "pages does not match its hash"),
        ("tar cf bad.tar run --transform s,run/pages,../pages, -P", "../pages, which leads out"),
        ("ln -s one.tar link; tar cf bad.tar run link", "link, which is not a regular file"),
        ("tar cf bad.tar run; tar rf bad.tar run/pages", "run/pages, which it has had before"),
        ("cp -r run other; tar cf bad.tar run other", "a second pinball"),
    ] {
        scratch.shell(make).assert_exit(0);
        scratch.pinball(&["replay", "bad.tar"]).assert_exit(1).assert_says(words);
        scratch.pinball(&["verify", "bad.tar"]).assert_exit(1);
    }
    scratch.shell("gzip one.tar; $PINBALL replay one.tar.gz").assert_exit(2).assert_says("unpack");
}
