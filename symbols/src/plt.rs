//! Names for the stubs through which an image calls functions that are bound at run time.

use std::collections::{BTreeMap, HashMap};

use object::elf::R_X86_64_IRELATIVE;
use object::{
    Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationFlags, RelocationTarget,
};

use crate::Elf;
use crate::names::{Entry, Symbol, Version};

const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
const BND: [u8; 1] = [0xf2];
/// `jmp *disp32(%rip)`
const JUMP: [u8; 2] = [0xff, 0x25];
const STUB_BYTES: u64 = 16;
const SHORT_STUB_BYTES: usize = 8;

/// The function that each slot of the global offset table is bound to, by the slot's address.
type Slots = BTreeMap<u64, String>;

pub fn stubs(elf: &Elf, symbols: &[Symbol]) -> Vec<Symbol> {
    let slots = slots(elf, symbols);
    let mut stubs = Vec::new();
    for name in [".plt", ".plt.sec", ".plt.got", ".iplt"] {
        let Some(section) = elf.section_by_name(name) else { continue };
        let (start, code) = (section.address(), section.data().unwrap_or(&[]));
        let Some(end) = start.checked_add(code.len() as u64) else { continue };
        let mut found = by_position(elf, name, start, code, &slots);
        for offset in (0..code.len()).step_by(SHORT_STUB_BYTES) {
            let address = start + offset as u64;
            let target = slot_of(&code[offset..], address).and_then(|slot| slots.get(&slot));
            found.extend(target.map(|target| (address, target)));
        }
        let ends = found.keys().copied().skip(1).chain([end]);
        stubs.extend(found.iter().zip(ends).map(|((&address, &target), next)| Symbol {
            name: target.clone(),
            version: Version::Stub,
            entry: Entry { address, is_resolver: false, is_inlined: false },
            size: (next - address).min(STUB_BYTES),
            is_local: true,
        }));
    }
    stubs
}

fn slots(elf: &Elf, symbols: &[Symbol]) -> Slots {
    let mut resolvers: Vec<_> = symbols.iter().filter(|symbol| symbol.entry.is_resolver).collect();
    resolvers.sort_by_key(|symbol| std::cmp::Reverse(symbol.rank()));
    let resolvers: HashMap<_, _> = resolvers.iter().map(|s| (s.entry.address, &s.name)).collect();
    let table = elf.dynamic_symbol_table();
    let named = elf.dynamic_relocations().into_iter().flatten().filter_map(|(slot, relocation)| {
        let name = match (relocation.target(), relocation.flags()) {
            (_, RelocationFlags::Elf { r_type: R_X86_64_IRELATIVE, .. }) => {
                resolvers.get(&(relocation.addend() as u64))?.as_str()
            }
            (RelocationTarget::Symbol(index), _) => {
                table.as_ref()?.symbol_by_index(index).ok()?.name().ok()?
            }
            _ => return None,
        };
        Some((slot, name.to_owned()))
    });
    named.collect()
}

/// The slot that the stub at `address` jumps through.
fn slot_of(stub: &[u8], address: u64) -> Option<u64> {
    let rest = stub.strip_prefix(&ENDBR64).unwrap_or(stub);
    let rest = rest.strip_prefix(&BND).unwrap_or(rest);
    let (displacement, rest) = rest.strip_prefix(&JUMP)?.split_first_chunk()?;
    let next = address.wrapping_add((stub.len() - rest.len()) as u64);
    Some(next.wrapping_add_signed(i32::from_le_bytes(*displacement).into()))
}

/// For stubs whose code was not stored: they lie in the order of their slots, which follow three
/// reserved ones. In `.plt` they come after the stub that calls the dynamic linker.
fn by_position<'a>(
    elf: &Elf,
    section: &str,
    start: u64,
    code: &[u8],
    slots: &'a Slots,
) -> BTreeMap<u64, &'a String> {
    let skipped = match (section, elf.section_by_name(".plt.sec")) {
        (".plt.sec", _) => 0,
        (".plt", None) => 1,
        _ => return BTreeMap::new(),
    };
    let table = elf.section_by_name(".got.plt").or_else(|| elf.section_by_name(".got"));
    let stubs = code.chunks(STUB_BYTES as usize).zip(0..).skip(skipped).zip(3..);
    let holes = stubs.filter(|((stub, _), _)| stub.iter().all(|&byte| byte == 0));
    holes
        .filter_map(|((_, index), slot): ((_, u64), u64)| {
            let slot = table.as_ref()?.address().checked_add(8 * slot)?;
            Some((start + index * STUB_BYTES, slots.get(&slot)?))
        })
        .collect()
}
