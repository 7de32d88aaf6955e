//! Branch profiles: how often each branch is taken, as learnt from the blocks' counts.
//!
//! A page that runs much is translated again along its likely paths, with one counter for many
//! blocks. A profile affects only the speed, never the counts.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use pinball_guest::GuestAddr;

/// Translating a block again costs about as much as this many needless counts.
const COUNTS_PER_BLOCK: u64 = 4000;

/// How often the conditional branches of one page were taken, in 255ths, by the address after each.
/// In rising order.
pub(crate) struct BranchProfile(Vec<(GuestAddr, u8)>);

impl BranchProfile {
    pub fn odds_of_taking(&self, after: GuestAddr) -> Option<u8> {
        self.0.binary_search_by_key(&after, |it| it.0).ok().map(|at| self.0[at].1)
    }
}

/// How one translation of a branch has gone.
pub(super) struct Outcomes {
    /// The address after the branch.
    pub after: GuestAddr,
    pub runs: u64,
    pub taken: u64,
}

#[derive(Default)]
struct Page {
    address: GuestAddr,
    /// Every block that was ever translated from it.
    blocks: Vec<u32>,
    /// The counts since its last layout that a new layout might save.
    heat: u64,
    layouts: u32,
    profile: Option<BranchProfile>,
}

/// The pages that have counted blocks.
#[derive(Default)]
pub(super) struct Pages {
    all: Vec<Page>,
    indexes: BTreeMap<GuestAddr, usize>,
    latest: usize,
}

impl Pages {
    /// An index that no page has.
    pub const NONE: u32 = u32::MAX;

    pub fn index_of(&mut self, pc: GuestAddr) -> u32 {
        // Blocks come a fragment at a time.
        if self.all.get(self.latest).is_none_or(|page| page.address != pc.page_start()) {
            self.latest = *self.indexes.entry(pc.page_start()).or_insert_with(|| {
                self.all.push(Page { address: pc.page_start(), ..Page::default() });
                self.all.len() - 1
            });
        }
        self.latest as u32
    }

    pub fn add_block(&mut self, id: u32, pc: GuestAddr) {
        let index = self.index_of(pc);
        self.all[index as usize].blocks.push(id);
    }

    #[inline]
    pub fn warm(&mut self, index: u32, counts: u64) {
        if let Some(page) = self.all.get_mut(index as usize) {
            page.heat += counts;
        }
    }

    pub fn profile_at(&self, pc: GuestAddr) -> Option<&BranchProfile> {
        self.all[*self.indexes.get(&pc.page_start())?].profile.as_ref()
    }

    /// Works out the odds of the pages that are due for a new layout, and returns their addresses.
    /// Each layout of a page waits longer than the last, so there are few.
    pub fn take_due(&mut self, outcomes: impl Fn(u32) -> Option<Outcomes>) -> Vec<GuestAddr> {
        let is_due = |page: &&mut Page| {
            page.heat >> (2 * page.layouts) > COUNTS_PER_BLOCK * page.blocks.len() as u64
        };
        let learn = |page: &mut Page| {
            let mut all = Vec::from_iter(page.blocks.iter().filter_map(|&id| outcomes(id)));
            all.sort_unstable_by_key(|it| it.after);
            let profile = all.chunk_by(|one, next| one.after == next.after).map(|same| {
                let sum = |of: fn(&Outcomes) -> u64| u128::from(same.iter().map(of).sum::<u64>());
                (same[0].after, (255 * sum(|it| it.taken) / sum(|it| it.runs)) as u8)
            });
            (page.profile, page.heat) = (Some(BranchProfile(profile.collect())), 0);
            page.layouts += 1;
            page.address
        };
        self.all.iter_mut().filter(is_due).map(learn).collect()
    }
}
