//! A direct-mapped cache of the call tree's lookups, since most calls repeat.

use super::places::Place;

/// What a call from one stack and place to one function leads to.
#[derive(Clone, Copy, Default)]
pub struct Link {
    pub function: u32,
    /// Where it was called from.
    pub site: Place,
    pub node: u32,
    pub edge: u32,
}

/// The caller's node, and the addresses of both ends.
pub type Call = (u32, u64, u64);

/// The last link for each hash of a call.
pub struct Recent {
    /// Each entry has the `epoch` in which it was stored; older entries are invalid.
    links: Vec<(Call, u64, Link)>,
    epoch: u64,
}

impl Default for Recent {
    fn default() -> Self {
        Self { links: vec![Default::default(); 1 << Self::BITS], epoch: 1 }
    }
}

impl Recent {
    const BITS: u32 = 14;

    #[inline]
    fn index((node, from, to): Call) -> usize {
        let mixed = from ^ to << 16 ^ u64::from(node) << 36;
        (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - Self::BITS)) as usize
    }

    #[inline]
    pub fn get(&self, call: Call) -> Option<Link> {
        let (known, epoch, link) = self.links[Self::index(call)];
        ((known, epoch) == (call, self.epoch)).then_some(link)
    }

    pub fn put(&mut self, call: Call, link: Link) {
        self.links[Self::index(call)] = (call, self.epoch, link);
    }

    pub fn forget(&mut self) {
        self.epoch += 1;
    }
}
