//! Work on many items, a few at a time.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// The result for each item, in their order.
pub fn in_parallel<I: Sync, T: Send>(
    items: &[I],
    jobs: usize,
    work: impl Fn(&I) -> T + Sync,
) -> Vec<T> {
    let next = AtomicUsize::new(0);
    let take = || {
        let index = next.fetch_add(1, Ordering::Relaxed);
        Some((index, work(items.get(index)?)))
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let spawn = |_| scope.spawn(|| Vec::from_iter(std::iter::from_fn(take)));
        let workers = Vec::from_iter((0..jobs.min(items.len())).map(spawn));
        let joined = workers.into_iter().map(|worker| worker.join());
        joined.flat_map(|done| done.unwrap_or_else(|it| std::panic::resume_unwind(it))).collect()
    });
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}
