//! Finds the branches that stay within a planned fragment, and unrolls its short loops.

use super::plan::{Item, MAX_FRAGMENT, Plan};
use crate::classify::Class;

/// A loop is copied until it has about this many instructions.
const UNROLLED_LENGTH: usize = 40;
/// The same where blocks are counted: a counter in memory takes some eight cycles to rise.
const UNROLLED_STEERED_LENGTH: usize = 128;
const MOST_COPIES: usize = 4;
/// The odds of going round again, in 255ths, from which twice as many copies pay.
const LONG_LOOP: u8 = 240;

impl Plan {
    pub(super) fn position_of(&self, address: u64) -> Option<usize> {
        if self.is_steered {
            self.items.iter().position(|it| it.instruction.ip() == address)
        } else if (self.pc..self.end).contains(&address) {
            self.items.binary_search_by_key(&address, |it| it.instruction.ip()).ok()
        } else {
            None
        }
    }

    pub(super) fn find_labels(&mut self) {
        for index in 0..self.items.len() {
            let item = &self.items[index];
            if let Some(found) = item.exit().and_then(|exit| self.position_of(exit))
                && (!item.rarely_exits() || found <= index && item.exit_odds != Some(0))
            {
                self.items[found].is_label = true;
                self.items[index].goes_back = found <= index;
            }
        }
        if let Some(found) = self.ending.and_then(|_| self.position_of(self.end)) {
            self.items[found].is_label = true;
        }
    }

    /// The start of the short, straight loop that the item at `last` closes.
    fn loop_head(&self, last: usize) -> Option<usize> {
        let closing @ Item { class: Class::Branch, goes_back: true, .. } = &self.items[last] else {
            return None;
        };
        let ends_search = |it: &Item| {
            it.is_label || !(it.is_followed || matches!(it.class, Class::Plain | Class::Branch))
        };
        let head = self.items[..=last].iter().rposition(ends_search)?;
        let Item { instruction: first, class, .. } = &self.items[head];
        (*class == Class::Plain && Some(first.ip()) == closing.exit()).then_some(head)
    }

    /// In a tight loop the budget test would cost as much as the work. Copies share one test, and
    /// save taken branches too.
    pub(super) fn unroll_loops(&mut self) {
        let length = if self.is_steered { UNROLLED_STEERED_LENGTH } else { UNROLLED_LENGTH };
        for last in (0..self.items.len()).rev() {
            let Some(head) = self.loop_head(last) else { continue };
            let is_long = self.items[last].exit_odds >= Some(LONG_LOOP);
            let most = if is_long { 2 * MOST_COPIES } else { MOST_COPIES };
            let copies = (length / (last + 1 - head)).min(most);
            if copies < 2 || self.items.len() + (copies - 1) * (last + 1 - head) > 2 * MAX_FRAGMENT
            {
                continue;
            }
            self.items.get_mut(last + 1).into_iter().for_each(|after| after.is_label = true);
            let mut body = self.items[head..=last].to_vec();
            body[0].is_label = false;
            body[last - head].turn();
            body[last - head].goes_back = false;
            self.items[head].is_label = false;
            self.items
                .splice(head..head, body.iter().cycle().take(body.len() * (copies - 1)).copied());
            self.items[head].is_label = true;
        }
    }
}
