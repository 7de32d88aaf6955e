//! Unrolls the short loops of a planned fragment.

use alloc::vec::Vec;

use super::item::{Item, MAX_FRAGMENT};
use crate::classify::{Addresses, Class};

/// A loop is copied until it has about this many instructions.
const UNROLLED_LENGTH: usize = 40;
/// The same where blocks are counted. It is more, since raising a counter in memory takes some
/// eight cycles.
const UNROLLED_GUIDED_LENGTH: usize = 128;
const MOST_COPIES: usize = 4;
/// A loop that repeats at least this often, in 255ths, gets twice as many copies.
const LONG_LOOP: u8 = 240;

/// The start of the short, straight loop that the item at `last` closes.
fn loop_head(items: &[Item], last: usize) -> Option<usize> {
    let closing @ Item { class: Class::Branch, goes_back: true, .. } = &items[last] else {
        return None;
    };
    let ends_search = |it: &Item| {
        it.is_label
            || it.shared.is_some()
            || !(it.is_followed || matches!(it.class, Class::Plain | Class::Branch))
    };
    let head = items[..=last].iter().rposition(ends_search)?;
    let Item { instruction: first, class, shared, .. } = &items[head];
    (*class == Class::Plain && shared.is_none() && Some(first.pc()) == closing.exit())
        .then_some(head)
}

/// Copies the body of each short loop. In a tight loop the budget test would cost as much as the
/// work; the copies share one test, and save taken branches too.
pub(super) fn unroll(items: &mut Vec<Item>, is_guided: bool) {
    let length = if is_guided { UNROLLED_GUIDED_LENGTH } else { UNROLLED_LENGTH };
    for last in (0..items.len()).rev() {
        let Some(head) = loop_head(items, last) else { continue };
        let is_long = items[last].exit_odds >= Some(LONG_LOOP);
        let most = if is_long { 2 * MOST_COPIES } else { MOST_COPIES };
        let copies = (length / (last + 1 - head)).min(most);
        if copies < 2 || items.len() + (copies - 1) * (last + 1 - head) > 2 * MAX_FRAGMENT {
            continue;
        }
        items.get_mut(last + 1).into_iter().for_each(|after| after.is_label = true);
        let mut body = items[head..=last].to_vec();
        body[0].is_label = false;
        body[last - head].invert();
        body[last - head].goes_back = false;
        items[head].is_label = false;
        items.splice(head..head, body.iter().cycle().take(body.len() * (copies - 1)).copied());
        items[head].is_label = true;
    }
}
