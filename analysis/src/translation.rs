//! A block's original and translated code, side by side.

use std::io::{self, Write};

use iced_x86::{Decoder, DecoderOptions, Formatter, Instruction};
use pinball_replayer::{Error, GuestAddr, Session, Translation};

/// More guest code than one translation takes.
const MOST_BYTES: u64 = 1 << 16;

/// Lists the code at which `session` stands, as translated for what it observes.
pub fn write(session: &mut Session, out: &mut impl Write) -> Result<(), Error> {
    let start = session.position().map_or(0, |halt| halt.registers.pc().0);
    let translation = session.translation()?.ok_or_else(|| {
        Error::NoSuchPoint(format!("no code can run at {start:#x}; give an earlier point"))
    })?;
    let mut code = vec![0; translation.guest_end.0.wrapping_sub(start).min(MOST_BYTES) as usize];
    session.read_memory(GuestAddr(start), &mut code)?;
    side_by_side(&decode(&code, start), &translation, out).map_err(Error::Output)
}

fn decode(code: &[u8], address: u64) -> Vec<Instruction> {
    Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter().collect()
}

/// Puts each original instruction beside the translated one that stands for it: the one that the
/// fault table maps to it, an identical copy or, for a conditional branch, the next of its kind.
fn side_by_side(
    original: &[Instruction],
    Translation { host, code, sites, .. }: &Translation,
    out: &mut impl Write,
) -> io::Result<()> {
    let mut formatter = crate::disassembly::formatter();
    let mut show = |instruction: &Instruction| {
        let mut text = format!("{:#x}  ", instruction.ip());
        formatter.format(instruction, &mut text);
        text
    };
    let mut row = |left: &str, right: &str| writeln!(out, "{left:56} | {right}");
    row("original", "translated")?;
    let mut original = original.iter().peekable();
    for translated in decode(code, *host) {
        let site =
            sites.iter().find(|(host, _)| *host == translated.ip()).map(|&(_, guest)| guest.0);
        while let Some(passed) = original.next_if(|it| site.is_some_and(|site| it.ip() < site)) {
            row(&show(passed), "")?;
        }
        let beside = original.next_if(|it| {
            let is_same_branch =
                it.is_jcc_short_or_near() && it.mnemonic() == translated.mnemonic();
            site == Some(it.ip()) || **it == translated || is_same_branch
        });
        row(&beside.map(&mut show).unwrap_or_default(), &show(&translated))?;
    }
    original.try_for_each(|rest| row(&show(rest), ""))
}
