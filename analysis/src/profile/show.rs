//! The views as tables, for a terminal or a page.

use std::cmp::Reverse;

use pinball_format::units::{show_count, show_size};

use super::hotspots::Hotspots;
use super::memory::{Memory, Site};
use super::report::Table;
use super::threads::{CELLS, Lock, Threads};
use crate::abbreviation::abbreviate;
use crate::callers::{CallStack, NAME_WIDTH};

/// The lines of each stack in the row of a lock.
const LOCK_STACK_LINES: usize = 4;
const MOST_THREADS_NAMED: usize = 8;

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

fn stack(first: String, callers: &CallStack) -> Vec<String> {
    [first].into_iter().chain(callers.lines()).collect()
}

pub fn hotspots(report: &Hotspots) -> Vec<Table> {
    let share = |own: u64| percent(own as f64 / report.instructions.max(1) as f64);
    let time = |share| if report.is_ranked_by_time() { percent(share) } else { "-".into() };
    let functions = report.functions.iter().map(|it| {
        let [own, total, calls] = [it.own, it.total, it.calls].map(show_count);
        let figures =
            vec![time(it.self_time), time(it.total_time), own, share(it.own), total, calls];
        let image = if it.image.is_empty() { String::new() } else { format!(" ({})", it.image) };
        (figures, vec![format!("{}{image}", abbreviate(&it.name, NAME_WIDTH))])
    });
    let mut lines: Vec<_> = report
        .functions
        .iter()
        .flat_map(|it| it.lines.iter().map(move |line| (it, line)))
        .collect();
    lines.sort_by_key(|(_, line)| report.rank_of(line.self_time, line.own));
    let by_line = match lines.is_empty() {
        true => "No source line is known; compile with -g.",
        false => "By source line:",
    };
    let lines = lines.into_iter().map(|(function, it)| {
        let figures = vec![time(it.self_time), show_count(it.own), share(it.own)];
        let function = abbreviate(&function.name, NAME_WIDTH / 2);
        (figures, vec![format!("{}:{} ({function})", it.file, it.line)])
    });
    let [instructions, samples] = [report.instructions, report.samples].map(show_count);
    let caption = match report.is_ranked_by_time() {
        true => format!("{samples} samples of time and {instructions} instructions, by function:"),
        false => {
            format!("{instructions} instructions, by function (too few samples to show time):")
        }
    };
    vec![
        Table {
            caption,
            columns: &["time", "with calls", "self", "share", "total", "calls", "function"],
            rows: functions.collect(),
        },
        Table {
            caption: by_line.into(),
            columns: &["time", "self", "share", "line"],
            rows: lines.collect(),
        },
    ]
}

pub fn memory(report: &Memory) -> Vec<Table> {
    let peaks = report.sites.iter().map(|it| {
        let totals = &it.totals;
        let [peak, in_all] = [totals.peak_bytes, totals.allocated_bytes].map(show_size);
        (vec![peak, show_count(totals.allocations), in_all], stack(it.allocator.clone(), &it.stack))
    });
    let remaining = |caption, figures: fn(&Site) -> (u64, u64)| {
        let mut sites = Vec::from_iter(report.sites.iter().filter(|it| figures(it).1 > 0));
        sites.sort_by_key(|it| Reverse(figures(it)));
        let row = |it: &Site| {
            let (bytes, blocks) = figures(it);
            (vec![show_size(bytes), show_count(blocks)], stack(it.allocator.clone(), &it.stack))
        };
        let rows = sites.into_iter().map(row).collect();
        Table { caption, columns: &["bytes", "blocks", "stack"], rows }
    };
    let (all, heap) = (&report.totals, &report.heap);
    let [peak, heap_peak, lost, reachable] =
        [all.peak_bytes, heap.peak_bytes, all.leaked_bytes, all.reachable_bytes].map(show_size);
    let [allocations, on_heap] = [all.allocations, heap.allocations].map(show_count);
    vec![
        Table {
            caption: format!(
                "{allocations} allocations, with a peak of {peak}. On the heap alone: {on_heap}, and {heap_peak}."
            ),
            columns: &["peak", "allocations", "in all", "stack"],
            rows: peaks.collect(),
        },
        remaining(format!("{lost} lost: nothing points to it at the end."), |it| {
            (it.totals.leaked_bytes, it.totals.leaked_blocks)
        }),
        remaining(format!("{reachable} still reachable at the end."), |it| {
            (it.totals.reachable_bytes, it.totals.reachable_blocks)
        }),
    ]
}

/// `threads 1, 2 and 5 more`
fn some_threads(threads: &[u32]) -> String {
    let named = Vec::from_iter(threads.iter().take(MOST_THREADS_NAMED).map(u32::to_string));
    match threads.len() {
        1 => format!("thread {}", named[0]),
        all if all == named.len() => format!("threads {}", named.join(", ")),
        all => format!("threads {} and {} more", named.join(", "), all - named.len()),
    }
}

fn lock_row(lock: &Lock) -> (Vec<String>, Vec<String>) {
    let mut lines = vec![match &lock.name {
        Some(name) => format!("{name} at {}", lock.address),
        None => lock.address.clone(),
    }];
    for (users, verb) in [(&lock.waiters, "waited"), (&lock.holders, "held it, and let go")] {
        if let Some(worst) = users.first() {
            lines.push(format!("{} {verb} in", some_threads(&worst.threads)));
            let stack = worst.stack.lines().into_iter().take(LOCK_STACK_LINES);
            lines.extend(stack.map(|line| format!("  {line}")));
        }
    }
    (vec![show_count(lock.instructions), show_count(lock.waits)], lines)
}

pub fn threads(report: &Threads) -> Vec<Table> {
    let cell = report.counts.end.saturating_sub(report.counts.start).div_ceil(CELLS as u64);
    let mark = |pair: &[u64]| {
        let eighths = (4 * pair.iter().sum::<u64>()).div_ceil(cell.max(1)).min(8);
        ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][eighths as usize]
    };
    let mut busiest = Vec::from_iter(&report.threads);
    busiest.sort_by_key(|it| Reverse(it.instructions));
    let threads = busiest.into_iter().map(|it| {
        let [instructions, turns] = [it.instructions, it.turns].map(show_count);
        let figures = vec![it.thread.to_string(), it.name.clone(), instructions, turns];
        (figures, vec![it.timeline.chunks(2).map(mark).collect()])
    });
    let idle = report.idle.iter().map(|it| {
        let figures = vec![show_count(it.instructions), show_count(it.waits)];
        (figures, stack(some_threads(&it.threads), &it.stack))
    });
    let caption = match report.locks.is_empty() {
        true => "No thread slept on a lock.",
        false => "Locks, by the instructions that other threads ran while one waited:",
    };
    let mut tables = vec![
        Table {
            caption: caption.into(),
            columns: &["waiting", "waits", "lock"],
            rows: report.locks.iter().map(lock_row).collect(),
        },
        Table {
            caption: "Threads, with their share of each part of the run:".into(),
            columns: &["thread", "name", "instructions", "turns", "timeline"],
            rows: threads.collect(),
        },
    ];
    tables.extend((!report.idle.is_empty()).then(|| Table {
        caption: "Idle waits, for a condition or for a thread's end:".into(),
        columns: &["waiting", "waits", "stack"],
        rows: idle.collect(),
    }));
    tables
}
