//! The pages are left in Cargo's `tmp` directory, to be looked at in a browser.

use std::path::Path;
use std::rc::Rc;

use pinball_analysis::callers::{CallStack, Caller};
use pinball_analysis::estimate::{Misses, Sample, estimate};
use pinball_analysis::pages::report::Report;
use pinball_analysis::pages::{profile, suite};
use pinball_analysis::profile::formats::callgrind;
use pinball_analysis::profile::{Axis, CallTree, Calls, Function, Graph, Line, Measure, Timeline};
use pinball_analysis::summary::{MemberSummary, Phase, Region, Status, Summary};
use pinball_format::Exit;

const MARKUP: &str = "\"'></script><img src=x onerror=alert(1)>";

fn keep(name: &str, write: impl FnOnce(&mut Vec<u8>) -> std::io::Result<()>) -> String {
    let mut bytes = Vec::new();
    write(&mut bytes).unwrap();
    std::fs::write(Path::new(env!("CARGO_TARGET_TMPDIR")).join(name), &bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}

fn functions() -> Vec<Function> {
    let line = |file: &str, number| Line { file: file.into(), number };
    let function = |name: &str, own| Function {
        name: name.into(),
        image: "a.out".into(),
        is_inlined: false,
        entry: line("a.c", 1),
        lines: [(line("a.c", 2), own)].into(),
        calls: vec![],
    };
    let mut main = function("main", 10);
    main.calls.push(Calls { from: line("b.h", 7), callee: 1, count: 3, instructions: 30 });
    vec![main, function("f<int>\n", 30), function(MARKUP, 60)]
}

#[test]
fn the_report_shows_regions_and_keeps_a_guests_text_as_text() {
    let labels: Vec<_> = (0..5000).map(|slice| [0, 1, 1, 2, 1][slice / 250 % 5]).collect();
    let region = |(id, start, weight)| Region {
        path: format!("regions/{id}"),
        start,
        length: 1000,
        warmup: 1000,
        weight,
        multiplier: None,
        trace: None,
        traces: vec![],
    };
    let misses = |cache| Misses { instructions: 1000, cache, branch: 0 };
    let summary = Summary {
        process: Some(0),
        warnings: vec![MARKUP.into()],
        check: estimate(
            &[misses(10), misses(30)],
            &[Sample { weight: 1.0, slice: 0, misses: misses(21) }],
            0,
        ),
        exit: Some(Exit::Code(1)),
        instructions: 5_000_000,
        phases: vec![Phase {
            name: "slice".into(),
            status: Status::Failed,
            reason: Some(MARKUP.into()),
            seconds: Some(2.5),
            disk_full: false,
        }],
        regions: [(1, 100_000, 0.2), (2, 1_600_000, 0.6), (3, 4_600_000, 0.2)].map(region).into(),
    };
    let report = Report {
        command: MARKUP,
        summary: &summary,
        slice_size: 1000,
        labels: &labels,
        bounds: &Vec::from_iter((0..=labels.len() as u64).map(|slice| slice * 1000)),
        has_traces: true,
    };
    let page = keep("report.html", |out| report.write(out));
    assert!(!page.contains("<img") && page.contains("&lt;img"));
    assert!(page.contains("regions/2: slice 1600") && page.contains(">5.00%<"));
    assert!(page.contains("champsim\npinball combine") && !page.contains("\\n"));
    let member = MemberSummary { path: MARKUP.into(), failure: Some(MARKUP.into()), summary };
    let page = keep("suite.html", |out| suite::write(out, &[member]));
    assert!(!page.contains("<img") && page.contains(">2.5 s<") && page.contains(">5,000,000<"));
}

fn flame_graph(name: &str, tree: &CallTree) -> String {
    let graph = Graph::of_tree(Measure::Instructions, tree, 0, |index| {
        let Function { name: function, image, .. } = functions().remove(index);
        CallStack(vec![Rc::new(Caller { function, image, ..Caller::default() })])
    });
    let timeline = Timeline { axis: Axis::Count, tracks: vec![], counters: vec![] };
    keep(name, |out| profile::write(out, MARKUP, &timeline, &[graph], &[]))
}

#[test]
fn a_frame_is_as_wide_as_all_that_it_calls() {
    let mut tree = CallTree::default();
    let main = tree.callee(CallTree::ROOT, 0);
    tree.add(main, 10);
    for (function, instructions) in [(1, 10), (2, 60), (1, 20)] {
        let node = tree.callee(main, function);
        tree.add(node, instructions);
    }
    let page = flame_graph("flames.html", &tree);
    assert!(page.contains("main in a.out: 100 instructions"));
    assert!(page.contains("data-start=\"60\" data-size=\"30\"") && !page.contains("<img"));
}

#[test]
fn deep_recursion_makes_a_page_of_bounded_size() {
    let mut tree = CallTree::default();
    let deepest = (0..200_000).fold(CallTree::ROOT, |node, _| tree.callee(node, 0));
    tree.add(deepest, 1);
    assert!(flame_graph("deep.html", &tree).len() < 200_000);
}

#[test]
fn callgrind_gets_own_costs_and_calls() {
    let text = keep("callgrind.out", |out| callgrind::write(out, "./a.out", &functions()));
    let main =
        "fn=(1) main\n2 10\nfi=(2) b.h\ncob=(1)\ncfi=(1)\ncfn=(2) f<int>\\n\ncalls=3 1\n7 30\n";
    assert!(text.contains(main) && text.ends_with("totals: 100\n"), "{text}");
}
