//! Emits one planned fragment, segment by segment, from the pieces in the neighbouring modules.

use super::branches::{emit_head, emit_transfer};
use super::checks::emit_check;
use super::copy::emit_copy;
use super::counting::emit_count;
use super::probes::{observe, open_block};
use super::segments::Segment;
use super::shared::emit_shared;
use super::transfers::{record_branch, record_fall_through};
use super::writer::Writer;
use crate::cache::{EntryKind, Fixup};
use crate::classify::{Addresses, Class};
use crate::emit::JMP;
use crate::features::Features;

/// Returns the entry for the plan's own address and kind.
pub(super) fn emit_fragment(writer: &mut Writer) -> u32 {
    let plan = writer.plan;
    let first_entry = writer.cache.entries.len() as u32;
    writer.cache.open_fragment(plan.pc, plan.kind, plan.straddles());
    emit_head(writer);
    for segment in &plan.segments {
        emit_segment(writer, segment);
    }
    if let Some(state) = plan.converts_to {
        writer.convert_to(state);
    }
    if let Some(reason) = plan.ending {
        writer.leave_by(JMP, plan.end, reason);
    }
    writer.resolve_branches();
    first_entry
}

fn emit_segment(writer: &mut Writer, segment: &Segment) {
    let items = &writer.plan.items[segment.items.clone()];
    let pc = items[0].instruction.pc();
    if items[0].is_label {
        writer.add_entry(pc, EntryKind(writer.state.0));
        writer.features = Features::default();
    }
    let checks = &writer.plan.checks;
    let first_check = checks.partition_point(|check| check.item < segment.items.start);
    let mut checks = checks[first_check..].iter().peekable();
    let mut observed = open_block(writer, segment);
    for (index, item) in segment.items.clone().zip(items) {
        if segment.count_before == Some(index) {
            // Registers are freed first: nothing may come between the budget test, which clobbers
            // the flags, and the instruction that overwrites them.
            writer.free_registers(index);
            emit_count(writer, segment, index);
        }
        while let Some(check) = checks.next_if(|check| check.item == index) {
            emit_check(writer, check);
        }
        writer.free_some(index, item.named);
        if let Some(block) = &mut observed {
            observe(writer, block, index);
            if writer.observer.traces_transfers {
                record_branch(writer, index);
            }
            writer.free_registers(index);
        }
        let needs_more = item.features.0 & !writer.features.0 != 0 && !writer.plan.kind.is_single();
        let start = writer.out().here();
        writer.mark_if(writer.target.marks_all | needs_more | !item.is_harmless, item, Fixup::None);
        match item.class {
            Class::Plain => match item.shared {
                Some(usage) => emit_shared(writer, item, usage, emit_copy),
                None => emit_copy(writer, item),
            },
            _ => emit_transfer(writer, item, segment.ends_group()),
        }
        if needs_more {
            writer.cache.feature_sites.add(&writer.cache.code, start, item.features);
            writer.features.0 |= item.features.0;
        }
        writer.is_r10_at_home &= !item.writes_r10;
        writer.pending += 1;
    }
    if observed.is_some() {
        record_fall_through(writer, &items[items.len() - 1]);
    }
}
