//! A pinball that was altered, checksums and all, never replays as if it were right.

use pinball_format::event::{Event, Kind, Topic};
use pinball_format::{Header, Pinball, WriteOptions, Writer};

use crate::support::Scratch;

/// Copies `run` to `altered`, with correct checksums.
pub fn alter(
    scratch: &Scratch,
    header: impl Fn(&mut Header),
    event: impl for<'a> Fn(Event<'a>) -> Event<'a>,
) {
    let source = Pinball::open(&scratch.path("run")).unwrap();
    let (mut new_header, pages) = (source.header().clone(), source.pages().unwrap());
    header(&mut new_header);
    let mut writer =
        Writer::create(&scratch.path("altered"), new_header, WriteOptions::default()).unwrap();
    for (id, object) in pages.objects() {
        writer.describe_object(id, &object.path, object.size).unwrap();
        pages.pieces(id).for_each(|(offset, _)| {
            writer.store_piece(id, offset, &pages.read_piece(id, offset).unwrap()).unwrap()
        });
    }
    let mut events = source.events(0).unwrap();
    while let Some(next) = events.next_event().unwrap() {
        writer.append(0, &event(next)).unwrap();
    }
    assert!(writer.finish(source.manifest().exit).unwrap().complete);
}

fn record_dice(scratch: &Scratch) {
    let source = r#"#include "guest.h"
        int main(void) { char dice[13]; SAY("before"); fill_random(dice, 13); CHECK(write(1, dice, 13) == 13); }"#;
    scratch.record(&[&scratch.compile("dice", "-O1 -static", source)]).assert_exit(0);
}

#[test]
fn altered_input_stops_the_replay_before_any_wrong_output() {
    let scratch = Scratch::new();
    record_dice(&scratch);
    alter(
        &scratch,
        |_| {},
        |event| match event.kind {
            Kind::Write { address, data } if data.len() == 13 => {
                Event { kind: Kind::Write { address, data: b"loaded dice!!" }, ..event }
            }
            _ => event,
        },
    );
    scratch.pinball(&["verify", "altered"]).assert_exit(0);
    let replay = scratch.pinball(&["replay", "altered"]).assert_exit(1);
    assert_eq!(replay.stdout(), "before\n");
    replay
        .assert_says("process 0, thread 0, at count")
        .assert_says("write")
        .assert_says("expected 0x");
    let report =
        scratch.pinball(&["verify", "altered", "--replay", "--json"]).assert_exit(1).json();
    assert_eq!(report["problems"][0]["code"], "diverged");
}

#[test]
fn a_cpu_that_lacks_a_feature_is_refused_before_the_start() {
    let scratch = Scratch::new();
    record_dice(&scratch);
    // Format 1 does not say which features ran.
    let as_in_format_1 = |header: &mut Header| {
        header.cpu.needed = None;
        header.cpu.features.push("avx9000".into());
    };
    alter(&scratch, as_in_format_1, |event| event);
    let replay = scratch
        .pinball(&["replay", "altered"])
        .assert_exit(2)
        .assert_says("avx9000")
        .assert_says("--cpu");
    assert_eq!(replay.stdout(), "");
}

#[test]
fn another_vendor_is_warned_of_results_that_format_1_did_not_keep() {
    let scratch = Scratch::new();
    record_dice(&scratch);
    let note = Kind::Note { topic: Topic::VendorSpecific, text: "rcpps" };
    alter(
        &scratch,
        |header| header.cpu.vendor = "CentaurHauls".into(),
        |event| match event.kind {
            Kind::Written(_) => Event { kind: note, ..event },
            _ => event,
        },
    );
    scratch.pinball(&["replay", "altered"]).assert_exit(0).assert_says("rcpps");
}

#[test]
fn a_pinball_replays_in_other_surroundings() {
    let script = "$PINBALL record --cpu x86-64-v2 -o run -- date +%N > recorded; chmod -R a-w run; ulimit -s 2000
        env -i $PINBALL replay run | cmp - recorded; status=$?; chmod -R u+w run; exit $status";
    Scratch::new().shell(script).assert_exit(0);
}
