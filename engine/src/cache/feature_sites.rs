//! Where translated code needs optional features of the CPU.
//!
//! A pinball lists the features that its program used, which the translator notices one by one. An
//! adopted snapshot was translated in a run that may have used others. So each instruction in it
//! that needs a feature which is still unused is made to fault, until that feature has been used.

use zerocopy::FromBytes;

use crate::emit::{Emitter, Host};
use crate::features::Features;
use crate::table::Table;

const HLT: u8 = 0xf4;

/// An instruction that needs a feature which the straight code before it does not.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub(crate) struct FeatureSite {
    features: u64,
    host: Host,
    /// The first byte of its translation.
    byte: u8,
}

/// All such instructions, in the order of their host addresses.
pub(crate) struct FeatureSites(pub(super) Table<FeatureSite>);

impl FeatureSites {
    /// Lists an instruction whose translation has just been written at `host`.
    pub fn add(&mut self, code: &Emitter, host: Host, features: Features) {
        self.0.push(FeatureSite { features: features.0, host, byte: code.byte_at(host) });
    }

    /// Makes those fault that need one of `unused`, and no others.
    pub fn trap(&self, code: &mut Emitter, unused: Features) {
        for site in self.0.iter() {
            let byte = if unused.meets(Features(site.features)) { HLT } else { site.byte };
            // Adopted code is mapped copy-on-write, so a needless write would copy a page of it.
            if code.byte_at(site.host) != byte {
                code.patch(site.host, &[byte]);
            }
        }
    }

    pub fn is_trap(&self, code: &Emitter, host: Host) -> bool {
        self.0.binary_search_by_key(&host, |site| site.host).is_ok() && code.byte_at(host) == HLT
    }
}
