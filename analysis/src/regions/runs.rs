//! How often each piece of code has run.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

/// A shorter list is not worth sorting.
const LEAST_MERGED: usize = 1 << 17;

/// The runs of ranges of offsets, by image. Much is added and little is asked, so it has no index.
#[derive(Default)]
pub(crate) struct Runs(FxHashMap<Arc<str>, Stretches>);

#[derive(Default)]
struct Stretches {
    /// The ranges may overlap, or come several times.
    list: Vec<(Range<u64>, u64)>,
    /// Its length when equal ranges were last merged.
    merged: usize,
}

impl Runs {
    pub fn at(&self, image: &str, offset: u64) -> u64 {
        let stretches = self.0.get(image).into_iter().flat_map(|it| &it.list);
        let holding = stretches.filter(|(stretch, _)| stretch.contains(&offset));
        holding.map(|&(_, runs)| runs).fold(0, u64::saturating_add)
    }

    pub fn add(&mut self, image: &Arc<str>, more: impl IntoIterator<Item = (Range<u64>, u64)>) {
        let Stretches { list, merged } = self.0.entry(Arc::clone(image)).or_default();
        list.extend(more);
        if list.len() > LEAST_MERGED.max(2 * *merged) {
            list.sort_unstable_by_key(|(stretch, _)| (stretch.start, stretch.end));
            list.dedup_by(|(stretch, runs), (kept, total)| {
                let is_same = stretch == kept;
                *total = total.saturating_add(if is_same { *runs } else { 0 });
                is_same
            });
            *merged = list.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_that_comes_again_and_again_keeps_its_count_in_little_room() {
        let (mut runs, image) = (Runs::default(), Arc::from("a"));
        (0..300_000).for_each(|_| runs.add(&image, [(0..8, 1), (4..8, 2)]));
        let counts = [3, 4, 8].map(|offset| runs.at("a", offset));
        assert_eq!((counts, runs.at("b", 4)), ([300_000, 900_000, 0], 0));
        assert!(runs.0[&image].list.len() <= LEAST_MERGED);
    }
}
