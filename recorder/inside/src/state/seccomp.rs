//! The seccomp filters of the guest's threads. Real filters would bind our own calls too, so we keep
//! them and run them ourselves.

use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;

use linux_raw_sys::ptrace::SECCOMP_RET_ACTION_FULL;

use super::bpf::{Input, Program};

struct Filter {
    program: Program,
    earlier: Filters,
}

/// What binds one thread. It only ever grows, and threads share the filters that they inherit.
#[derive(Clone, Default)]
pub struct Filters(Option<Rc<Filter>>);

impl Filters {
    /// From the words of each program, oldest first.
    pub fn from_words(programs: &[Vec<u64>]) -> Self {
        programs.iter().cloned().filter_map(Program::new).fold(Self::default(), Self::with)
    }

    pub fn to_words(&self) -> Vec<Vec<u64>> {
        let newest_first: Vec<_> = self.iter().map(|it| it.program.words().to_vec()).collect();
        newest_first.into_iter().rev().collect()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn with(self, program: Program) -> Self {
        Self(Some(Rc::new(Filter { program, earlier: self })))
    }

    fn iter(&self) -> impl Iterator<Item = &Rc<Filter>> {
        core::iter::successors(self.0.as_ref(), |filter| filter.earlier.0.as_ref())
    }

    fn includes(&self, filter: &Rc<Filter>) -> bool {
        self.iter().any(|each| Rc::ptr_eq(each, filter))
    }

    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        self.iter().map(|filter| filter.program.words().len())
    }

    /// The harshest verdict, and of equal ones the newest filter's.
    pub fn judge(&self, input: &Input) -> Option<u32> {
        let verdicts = self.iter().map(|filter| filter.program.run(input));
        verdicts.min_by_key(|verdict| (verdict & SECCOMP_RET_ACTION_FULL) as i32)
    }
}

/// What a process needs for `SECCOMP_FILTER_FLAG_TSYNC`, by which a thread binds all the others.
#[derive(Clone, Default)]
pub struct SharedFilters {
    /// Each thread takes these on at its next call.
    pub for_all: Filters,
    /// The thread that shared them could gain no privileges, and so now none can.
    pub spreads_no_new_privileges: bool,
    /// The filters that a thread has added for itself, with its id.
    private: Vec<(u32, Weak<Filter>)>,
}

impl SharedFilters {
    pub fn note_private(&mut self, tid: u32, filters: &Filters) {
        self.private.extend(filters.0.iter().map(|newest| (tid, Rc::downgrade(newest))));
    }

    /// A thread that has a filter which is not among these.
    pub fn diverging_from(&self, filters: &Filters) -> Option<u32> {
        let diverges = |filter: &Weak<_>| filter.upgrade().is_some_and(|it| !filters.includes(&it));
        self.private.iter().find(|(_, filter)| diverges(filter)).map(|&(tid, _)| tid)
    }

    /// Whether a thread with these filters has yet to take on [`Self::for_all`].
    pub fn is_ahead_of(&self, filters: &Filters) -> bool {
        self.for_all.0.as_ref().is_some_and(|newest| !filters.includes(newest))
    }
}
