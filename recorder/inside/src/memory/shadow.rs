//! Makes the shadows of memory that others write, keeps them up to date, and logs each difference.

use core::arch::x86_64::{_mm_cmpeq_epi8, _mm_loadu_si128, _mm_movemask_epi8};
use core::ops::Range;

use pinball_engine::Machine;
use pinball_engine::memory::{Denied, Shadow};
use pinball_engine::sys::{self, Errno};
use pinball_guest::{GuestAddr, GuestRange, PAGE, overlap};
use pinball_link::FileSlot;

use super::alias::{Alias, Reservation, read_into};
use super::guest::Guest;
use super::read_ahead::LINE;
use crate::host::procfs::Pagemap;

/// Differences in neighbouring blocks of this size make one event, which costs less than two.
const BLOCK: usize = 32;

/// Zeros for the shadow of a range.
pub(super) fn allocate(guest: &mut Guest, range: &Range<GuestAddr>) -> sys::Result<Reservation> {
    let mut copy = guest.shadow_pool.reserve_or_grow(&mut guest.map, range.length())?;
    copy.map(range.length(), sys::READ_WRITE, sys::FRESH, None).map(|()| copy)
}

/// Tells the engine of a shadow.
///
/// # Safety
/// The range must be mapped and hidden, and `alias` be its alias.
pub(super) unsafe fn install(
    guest: &mut Guest,
    range: Range<GuestAddr>,
    alias: Alias,
    copy: Reservation,
) {
    // The new mapping may be one through which code can be changed.
    guest.machine.memory.stop_running(&GuestAddr::USER);
    if let Some(mapping) = guest.map.get(range.start) {
        guest.shadowed_files.insert(FileSlot::of(mapping.file), range.start);
    }
    let shadow = Shadow { real: alias.distance(), copy: copy.into_alias(range.start).distance() };
    // SAFETY: the caller's promise, and the copy stays reserved until the engine releases it.
    unsafe { guest.machine.memory.shadows.insert(range, shadow) };
}

/// Starts to shadow the guest's private pages. They hold zeros where they have not been written,
/// unless they are a mapping of an object.
///
/// # Safety
/// `alias` must be the alias of the range.
pub(super) unsafe fn convert(
    guest: &mut Guest,
    range: &Range<GuestAddr>,
    alias: Alias,
    is_object: bool,
) -> sys::Result<()> {
    let (copy, mut bytes) = (allocate(guest, range)?, [0; PAGE as usize]);
    let (to, memory) = (Alias::between(range.start, copy.range().start), &mut guest.machine.memory);
    let used =
        if is_object { [range.clone()].into() } else { Pagemap::open().written(range.clone()) };
    for page in used.iter().flat_map(|run| run.steps(PAGE)) {
        let has_contents = memory.peek(page, &mut bytes).is_ok() && bytes != [0; PAGE as usize];
        // SAFETY: the copy has just been mapped for these addresses.
        if has_contents && !unsafe { to.write(page, &bytes) } {
            return Err(Errno::ENOMEM);
        }
    }
    memory.release_code(range);
    memory.set_hidden(range, true)?;
    // Pages that are locked only stay in memory.
    let _ = memory.discard(range);
    // SAFETY: the caller's promise.
    unsafe { install(guest, range.clone(), alias, copy) };
    Ok(())
}

/// Frees the shadows of what has been unmapped.
pub(super) fn free_released(guest: &mut Guest) {
    for copy in guest.machine.memory.shadows.take_released() {
        // SAFETY: it was reserved there, and the engine has let go of it.
        unsafe { guest.shadow_pool.release(copy) };
    }
}

/// Brings the shadowed parts of `range` up to date, as far as their file goes.
pub fn refresh(guest: &mut Guest, range: &Range<GuestAddr>) -> Result<(), Denied> {
    let mut rest = range.clone();
    while !rest.is_empty() {
        let Some((part, shadow)) = guest.machine.memory.shadows.parts(&rest).next() else { break };
        let chunk = overlap(&part, &part.start.page());
        rest.start = chunk.end;
        match chunk.length() <= 4 * LINE {
            true => refresh_chunk::<{ 4 * LINE as usize }>(guest, &chunk, shadow),
            false => refresh_chunk::<{ PAGE as usize }>(guest, &chunk, shadow),
        }?;
    }
    Ok(())
}

/// The chunk lies in one page, and has at most `N` bytes.
#[inline(never)]
fn refresh_chunk<const N: usize>(
    guest: &mut Guest,
    chunk: &Range<GuestAddr>,
    shadow: Shadow,
) -> Result<(), Denied> {
    let real = &mut [0; N][..chunk.length() as usize];
    if read_into(chunk.start.0.wrapping_add(shadow.real), real) < real.len() {
        return Err(Denied::PastEnd(chunk.start));
    }
    let Guest { machine: Machine { memory, cpu, .. }, log, may_have_news, .. } = guest;
    let mut log_changes = |own: &[u8]| {
        let runs = differing_runs(real, own);
        let runs =
            runs.inspect(|run| log.write(cpu, chunk.start + run.start as u64, &real[run.clone()]));
        let has_changed = runs.count() != 0;
        *may_have_news |= has_changed;
        has_changed
    };
    if let Some(own) = memory.plain_shadow(chunk) {
        if log_changes(own) {
            own.copy_from_slice(real);
        }
        return Ok(());
    }
    let own = &mut [0; N][..real.len()];
    memory.peek(chunk.start, own)?;
    if !are_equal(real, own) {
        memory.poke(chunk.start, real)?;
        log_changes(own);
    }
    Ok(())
}

/// Refreshes what an instruction is about to read, and what is likely to be read with it.
pub fn refresh_around(guest: &mut Guest, read: &Range<GuestAddr>) {
    let cpu = &guest.machine.cpu;
    let around = guest.read_ahead.widen(read, (cpu.registers.pc(), cpu.count));
    // Past the end of its file, the instruction finds a fault for itself.
    let _ = refresh(guest, &around);
}

/// This form is compiled to vector code, unlike a call of our `memcmp`.
fn are_equal(one: &[u8], other: &[u8]) -> bool {
    one.iter().zip(other).fold(0, |bits, (one, other)| bits | one ^ other) == 0
}

/// Runs that hold every byte in which two slices differ.
pub fn differing_runs<'a>(
    one: &'a [u8],
    other: &'a [u8],
) -> impl Iterator<Item = Range<usize>> + use<'a> {
    let mut next = 0;
    core::iter::from_fn(move || {
        let first = next_block(one, other, next, |bytes| bytes != 0)?;
        next = next_block(one, other, first, |bytes| bytes == 0).unwrap_or(one.len());
        let last = (next - 1) / BLOCK * BLOCK;
        let start = first + differing_bytes(one, other, first).trailing_zeros() as usize;
        Some(start..last + BLOCK - differing_bytes(one, other, last).leading_zeros() as usize)
    })
}

/// The offset of the first block, from `start` on, whose [`differing_bytes`] pass a test.
#[inline(always)]
fn next_block(one: &[u8], other: &[u8], start: usize, test: impl Fn(u32) -> bool) -> Option<usize> {
    (start..one.len()).step_by(BLOCK).find(|&at| test(differing_bytes(one, other, at)))
}

/// A bit for each byte of the block at `start`. This is most of the cost of a refresh.
#[inline(always)]
fn differing_bytes(one: &[u8], other: &[u8], start: usize) -> u32 {
    let (one, other) = (&one[start..], &other[start..]);
    let (Some(one), Some(other)) = (one.first_chunk::<BLOCK>(), other.first_chunk::<BLOCK>())
    else {
        return one.iter().zip(other).rfold(0, |bits, (a, b)| bits << 1 | u32::from(a != b));
    };
    // SAFETY: each load lies inside its block, and every x86-64 has SSE2.
    let [low, high] = [0, 16].map(|at| unsafe {
        let [one, other] = [one, other].map(|it| _mm_loadu_si128(it[at..].as_ptr().cast()));
        _mm_movemask_epi8(_mm_cmpeq_epi8(one, other)) as u32
    });
    !(high << 16 | low)
}

/// Whether a page lies inside its file, and the guest's page has the same contents.
pub fn matches_alias(guest: &Guest, page: GuestAddr, alias: Alias) -> bool {
    let (mut real, mut own) = ([0u8; PAGE as usize], [0u8; PAGE as usize]);
    read_into(alias.of(page), &mut real) == real.len()
        && guest.machine.memory.peek(page, &mut own).is_ok()
        && are_equal(&real, &own)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn runs_hold_every_difference_and_only_short_gaps(changed in prop::collection::btree_set(0..600usize, 0..20)) {
            let new: Vec<u8> = (0..600).map(|at| changed.contains(&at).into()).collect();
            let runs: Vec<_> = differing_runs(&new, &[0; 600]).collect();
            let changed = Vec::from_iter(changed);
            let groups = changed.chunk_by(|one, next| next / BLOCK - one / BLOCK <= 1);
            assert_eq!(runs, groups.map(|it| it[0]..it[it.len() - 1] + 1).collect::<Vec<_>>());
        }
    }
}
