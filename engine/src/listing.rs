//! A translation, for people to read.

use alloc::vec::Vec;

use crate::Machine;
use crate::cache::Way;
use crate::layout::page_of;

/// The code that the translator makes of the guest's code at one address.
pub struct Listing {
    /// The address after the last guest instruction in it.
    pub guest_end: u64,
    /// Where the translation lies.
    pub host: u64,
    /// Its bytes, without the stubs that leave it.
    pub code: Vec<u8>,
    /// The host and guest addresses at which a fault would be the guest instruction's, in order.
    pub sites: Vec<(u64, u64)>,
}

impl Machine {
    /// Forgets all translations and translates the code at `rip`, unless that cannot be fetched.
    pub fn list_translation(&mut self) -> Option<Listing> {
        self.flush();
        let (start, first_site) = (self.cache.code.len(), self.cache.sites.len());
        let host = self.cache.code.here().into();
        self.target.marks_all = true;
        let entry = self.entry(Way::USUAL);
        self.target.marks_all = false;
        entry.ok()?;
        let (page, sites) = (page_of(self.plan.pc), self.cache.sites[first_site..].iter());
        let sites = sites.map(|site| (site.host.into(), page + u64::from(site.offset))).collect();
        Some(Listing {
            guest_end: self.plan.end,
            host,
            code: self.cache.code[start..].into(),
            sites,
        })
    }
}
