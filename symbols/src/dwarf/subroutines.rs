//! Lists the functions that DWARF describes, with the inlined copies that no symbol names.

use std::collections::HashMap;
use std::rc::Rc;

use gimli::{AttributeValue, DebuggingInformationEntry, Dwarf, Reader, UnitRef};

/// A longer chain of references is taken for a cycle.
const MOST_REFERENCES: usize = 8;

/// Where a function, or an inlined copy of it, begins, or has a label.
pub struct Subroutine {
    /// Mangled if DWARF has that form, and else with its scopes.
    pub name: Rc<str>,
    pub address: u64,
    pub is_inlined: bool,
    pub label: Option<Rc<str>>,
}

/// An entry of `.debug_info`: whether it is in the supplementary file, and its offset.
type Key = (bool, usize);

/// What one entry says about a function or a label. The entry that it refers to may say more.
#[derive(Default)]
struct Declaration {
    name: Option<Rc<str>>,
    origin: Option<Key>,
    line: Option<u64>,
    /// The compiler's own, or a wrapper that asks not to be seen, as those of `_FORTIFY_SOURCE` do.
    is_artificial: bool,
}

/// Code of a function.
struct Instance {
    function: Key,
    address: u64,
    /// If it is inlined: the function that it is in, and the line of the call.
    call: Option<(Option<Key>, Option<u64>)>,
}

#[derive(Default)]
struct Index {
    declarations: HashMap<Key, Declaration>,
    instances: Vec<Instance>,
    /// Each has its function, its own entry and its address.
    labels: Vec<(Key, Key, u64)>,
}

pub fn read<R: Reader<Offset = usize>>(dwarf: &Dwarf<R>) -> Vec<Subroutine> {
    let mut index = Index::default();
    for (is_shared, dwarf) in [(false, dwarf)].into_iter().chain(dwarf.sup().map(|it| (true, it))) {
        let mut headers = dwarf.units();
        while let Ok(Some(header)) = headers.next() {
            if let Ok(unit) = dwarf.unit(header) {
                index.add_unit(unit.unit_ref(dwarf), is_shared);
            }
        }
    }
    let labels = index.labels.iter().filter_map(|&(function, label, address)| {
        let (name, label) = (index.name(function)?.clone(), Some(index.name(label)?.clone()));
        Some(Subroutine { name, address, is_inlined: true, label })
    });
    index.instances.iter().filter_map(|it| index.subroutine(it)).chain(labels).collect()
}

impl Index {
    fn add_unit<R: Reader<Offset = usize>>(
        &mut self,
        unit: UnitRef<R>,
        is_shared: bool,
    ) -> Option<()> {
        let base = unit.header.debug_info_offset()?.0;
        let key_of = |value| match value {
            AttributeValue::UnitRef(offset) => Some((is_shared, base.checked_add(offset.0)?)),
            AttributeValue::DebugInfoRef(offset) => Some((is_shared, offset.0)),
            AttributeValue::DebugInfoRefSup(offset) => Some((true, offset.0)),
            _ => None,
        };
        // The named scopes and the functions around the present entry, each with its depth.
        let (mut scopes, mut callers) = (Vec::<(isize, String)>::new(), Vec::<(isize, Key)>::new());
        let mut entries = unit.entries();
        while let Some(entry) = entries.next_dfs().ok()? {
            while scopes.pop_if(|(depth, _)| *depth >= entry.depth()).is_some() {}
            while callers.pop_if(|(depth, _)| *depth >= entry.depth()).is_some() {}
            let text = |name| {
                Some(
                    unit.attr_string(entry.attr_value(name)?)
                        .ok()?
                        .to_string_lossy()
                        .ok()?
                        .into_owned(),
                )
            };
            let number = |name| entry.attr_value(name)?.udata_value();
            let origin = || entry.attr_value(gimli::DW_AT_abstract_origin).and_then(key_of);
            match entry.tag() {
                gimli::DW_TAG_namespace
                | gimli::DW_TAG_module
                | gimli::DW_TAG_class_type
                | gimli::DW_TAG_structure_type
                | gimli::DW_TAG_union_type
                | gimli::DW_TAG_enumeration_type
                    if entry.has_children() =>
                {
                    scopes.extend(text(gimli::DW_AT_name).map(|name| (entry.depth(), name + "::")));
                }
                gimli::DW_TAG_subprogram => {
                    let key = (is_shared, base + entry.offset().0);
                    let scoped = |name: String| {
                        String::from_iter(scopes.iter().map(|it| it.1.as_str())) + &name
                    };
                    let mangled = text(gimli::DW_AT_linkage_name)
                        .filter(|it| it.starts_with("_Z") || it.starts_with("_R"));
                    let declaration = Declaration {
                        name: mangled.or_else(|| text(gimli::DW_AT_name).map(scoped)).map(Rc::from),
                        origin: origin().or_else(|| {
                            entry.attr_value(gimli::DW_AT_specification).and_then(key_of)
                        }),
                        line: number(gimli::DW_AT_decl_line),
                        is_artificial: entry.attr_value(gimli::DW_AT_artificial).is_some(),
                    };
                    self.declarations.insert(key, declaration);
                    callers.push((entry.depth(), key));
                    // One with an origin is a clone, a part or a copy out of line: its symbol says which.
                    let address = first_address(unit, entry).filter(|_| origin().is_none());
                    self.instances.extend(address.map(|address| Instance {
                        function: key,
                        address,
                        call: None,
                    }));
                }
                gimli::DW_TAG_inlined_subroutine => {
                    let Some(function) = origin() else { continue };
                    let call =
                        Some((callers.last().map(|it| it.1), number(gimli::DW_AT_call_line)));
                    self.instances.extend(first_address(unit, entry).map(|address| Instance {
                        function,
                        address,
                        call,
                    }));
                    callers.push((entry.depth(), function));
                }
                gimli::DW_TAG_label => {
                    let key = (is_shared, base + entry.offset().0);
                    let (name, origin) = (text(gimli::DW_AT_name).map(Rc::from), origin());
                    self.declarations
                        .insert(key, Declaration { name, origin, ..Declaration::default() });
                    let place = callers.last().zip(first_address(unit, entry));
                    self.labels.extend(place.map(|(function, address)| (function.1, key, address)));
                }
                _ => {}
            }
        }
        Some(())
    }

    /// An entry, and those that it refers to.
    fn chain(&self, key: Key) -> impl Iterator<Item = &Declaration> {
        let next = |it: &&Declaration| self.declarations.get(&it.origin?);
        std::iter::successors(self.declarations.get(&key), next).take(MOST_REFERENCES)
    }

    fn name(&self, key: Key) -> Option<&Rc<str>> {
        self.chain(key).find_map(|it| it.name.as_ref())
    }

    fn subroutine(&self, &Instance { function, address, call }: &Instance) -> Option<Subroutine> {
        let name = self.name(function)?;
        if let Some((caller, line)) = call {
            // GCC describes the rest of a function that it has split as a call of itself, from its heading.
            let is_own_part = caller.and_then(|it| self.name(it)) == Some(name)
                && line == self.chain(function).find_map(|it| it.line);
            let is_wrapper =
                self.chain(function).any(|it| it.is_artificial) && !name.contains("operator");
            (!is_own_part && !is_wrapper).then_some(())?;
        }
        Some(Subroutine { name: Rc::clone(name), address, is_inlined: call.is_some(), label: None })
    }
}

fn first_address<R: Reader>(unit: UnitRef<R>, entry: &DebuggingInformationEntry<R>) -> Option<u64> {
    let address = |name| unit.attr_address(entry.attr_value(name)?).ok()?;
    let first_range = || Some(unit.die_ranges(entry).ok()?.next().ok()??.begin);
    address(gimli::DW_AT_entry_pc).or_else(|| address(gimli::DW_AT_low_pc)).or_else(first_range)
}
