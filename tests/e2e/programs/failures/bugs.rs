//! Each case has one bug, in a function of the module `culprit`. The first argument names the case.

use std::hint::black_box;
use std::sync::{Barrier, Mutex};

struct Node(&'static u64);

mod culprit {
    use super::*;

    #[inline(never)]
    pub fn frees(node: Box<Node>) {
        drop(black_box(node));
        black_box(());
    }

    #[inline(never)]
    pub fn opens() {
        std::fs::File::open("missing.cfg").unwrap();
    }

    #[inline(never)]
    pub fn recurses(depth: u64) -> u64 {
        if black_box(depth) == u64::MAX { 0 } else { black_box(recurses(depth + 1)) + 1 }
    }

    #[inline(never)]
    pub fn locks(first: &Mutex<()>, second: &Mutex<()>, both: &Barrier) {
        let _first = first.lock();
        both.wait();
        let _second = second.lock();
    }
}

fn main() {
    match &*std::env::args().nth(1).unwrap() {
        "freed" => {
            let node = Box::new(Node(&7));
            let pointer = black_box(&raw const *node);
            culprit::frees(node);
            // This is the bug's other half.
            black_box(*unsafe { pointer.read_volatile() }.0);
        }
        "panic" => culprit::opens(),
        "depth" => _ = culprit::recurses(0),
        _ => {
            let (one, other, both) = (Mutex::new(()), Mutex::new(()), Barrier::new(2));
            std::thread::scope(|scope| {
                scope.spawn(|| culprit::locks(&one, &other, &both));
                culprit::locks(&other, &one, &both);
            });
        }
    }
}
