//! The translator: turns a path of guest code inside one page into a *fragment* in the code cache.
//!
//! It works in two steps. `plan` decodes the path and decides where to count and to test the budget;
//! `fragment` then writes the code. Instructions are copied as they are, and the flags are never
//! saved: our own sequences leave them alone, or stand where they are dead.

mod branches;
mod checks;
mod copy;
mod counting;
mod coverage;
mod forms;
mod fragment;
mod item;
mod loops;
mod operands;
mod plan;
mod probes;
mod segments;
mod shared;
mod transfers;
mod usage;
mod writer;

use alloc::collections::BTreeSet;
use alloc::vec::Vec;

use iced_x86::Instruction;
use pinball_guest::GuestAddr;

use self::plan::{Constraints, Plan};
pub(crate) use self::segments::max_overshoot;
use self::usage::Usage;
use self::writer::{Target, Writer};
use crate::cache::{CodeCache, EntryKind, Exit, Mode};
use crate::cpuid;
use crate::estimates::Estimates;
use crate::features::Features;
use crate::layout::Layout;
use crate::memory::{Denied, Memory};
use crate::observe::Observer;
use crate::sampler::Sampler;
use crate::stop::Stop;

/// The code that the translator makes of the guest's code at one address, for people to read.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Listing {
    /// The address after the last guest instruction in it.
    pub guest_end: GuestAddr,
    /// Where the translation lies.
    pub host: u64,
    /// Its bytes, without the stubs that leave it.
    pub code: Vec<u8>,
    /// The host address at which each guest instruction's code starts, in order.
    pub sites: Vec<(u64, GuestAddr)>,
}

/// Makes translations, and holds the settings that shape them.
pub struct Translator {
    /// Whether `pause` leads to [`Stop::Spinning`], or costs nothing. Set it before the first run.
    pub reports_spinning: bool,
    /// Features whose first use gives a [`Remark`](crate::Remark). Set it before the first run.
    pub unused_features: Features,
    /// Whether the x87's transcendentals are [`Stop::Unrepeatable`]. Set it before the first run.
    pub stops_at_transcendentals: bool,
    /// The tables that `rcpps` and its kin answer from, if not the host's. Set it before the first run.
    pub estimates: Option<Estimates>,
    /// Flush the cache when it is set.
    pub sampler: Option<Sampler>,
    pub(crate) breakpoints: BTreeSet<GuestAddr>,
    /// The instructions that have used shadowed memory.
    pub(crate) sharing: BTreeSet<GuestAddr>,
    target: Target,
    /// The plan of the latest fragment. Its buffers are used again.
    plan: Plan,
}

impl Translator {
    pub(crate) fn new(layout: Layout) -> Self {
        Self {
            reports_spinning: true,
            unused_features: Features::default(),
            stops_at_transcendentals: false,
            estimates: None,
            sampler: None,
            breakpoints: BTreeSet::new(),
            sharing: BTreeSet::new(),
            target: Target {
                layout,
                has_bmi2: cpuid::host_has_bmi2(),
                has_fast_loop: cpuid::vendor() == "AuthenticAMD",
                marks_all: false,
            },
            plan: Plan::new(),
        }
    }

    /// Translates the code at `pc`, and returns its entry. The cache must have room.
    pub(crate) fn translate(
        &mut self,
        (pc, kind): (GuestAddr, EntryKind),
        memory: &mut Memory,
        cache: &mut CodeCache,
        observer: &mut Observer,
    ) -> Result<u32, Stop> {
        let (kind, mode) = kind.split();
        let (code, next_page) = memory.fetch(pc).map_err(Stop::fetching)?;
        let bounds = match observer.traces_transfers && !kind.is_single() {
            true => observer.functions.at(pc).ok_or(Stop::NeedsFunctions(pc.page_start()))?,
            false => GuestAddr::NULL..GuestAddr::MAX,
        };
        let constraints = Constraints {
            breakpoints: &self.breakpoints,
            sharing: &self.sharing,
            sampler: self.sampler.as_ref(),
            mode,
            counts_pauses: self.reports_spinning && mode == Mode::Plain,
            counts_blocks: observer.counts_blocks(),
            observes_memory: observer.observes_memory(),
            profile: observer.profile_at(pc),
            bounds,
            unused_features: self.unused_features,
            stepped_features: self.stepped_features(),
        };
        self.plan.make(pc, kind, code, cache, &constraints);
        if let (true, Err(Denied::Hidden(address))) = (self.plan.ran_out, next_page) {
            return Err(Stop::Hidden(address));
        }
        let mut writer = Writer::new(cache, observer, &self.plan, code, self.target);
        let entry = fragment::emit_fragment(&mut writer);
        cache.publish_view();

        let pages = &[pc.page_start(), pc.page_end()][..1 + usize::from(self.plan.straddles())];
        if !kind.is_single() {
            pages.iter().for_each(|&page| memory.protect_code(page));
        } else if pages.iter().any(|&page| memory.is_writable(page)) {
            // The instruction may be the one that writes to its own page. So that page stays
            // writable, and the translation is used only once.
            cache.close_entry(entry);
        }
        Ok(entry)
    }

    pub(crate) fn can_translate_for_lanes(&self) -> bool {
        self.target.has_bmi2
    }

    pub(crate) fn usage_of(&mut self, instruction: &Instruction) -> Option<Usage> {
        Usage::of(instruction, &mut self.plan.factory)
    }

    /// The groups of instructions that always run alone.
    pub(crate) fn stepped_features(&self) -> Features {
        let logged = if self.stops_at_transcendentals { Features::TRANSCENDENTALS.0 } else { 0 };
        Features(logged | self.estimates.as_ref().map_or(0, |_| Features::ESTIMATES.0))
    }

    /// Emits the stub for a side exit that leaves `block`, and returns the stub's own exit.
    pub(crate) fn translate_side_exit(
        &self,
        exit: Exit,
        block: u32,
        cache: &mut CodeCache,
        observer: &mut Observer,
    ) -> u32 {
        let mut writer = Writer::new(cache, observer, &self.plan, &[], self.target);
        counting::emit_side_exit(&mut writer, exit, block)
    }

    /// Translates the code at `pc` into an empty cache, unless that code cannot be fetched.
    pub(crate) fn list(
        &mut self,
        pc: GuestAddr,
        memory: &mut Memory,
        cache: &mut CodeCache,
        observer: &mut Observer,
    ) -> Option<Listing> {
        let (start, host) = (cache.code.len(), cache.code.here().into());
        self.target.marks_all = true;
        let entry = self.translate((pc, EntryKind::USUAL), memory, cache, observer);
        self.target.marks_all = false;
        entry.ok()?;
        let sites = cache.sites.iter();
        let sites = sites.map(|it| (it.host.into(), pc.page_start() + it.offset.into())).collect();
        Some(Listing { guest_end: self.plan.end, host, code: cache.code[start..].into(), sites })
    }
}
