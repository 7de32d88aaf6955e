//! Reads the loader's own list of libraries, as a gdb without an XML parser does.

use pinball_guest::{GuestAddr, PAGE};

use crate::Session;

const DT_NULL: u64 = 0;
const DT_DEBUG: u64 = 21;
/// The offset of `r_map` in `r_debug`.
const FIRST: u64 = 8;
/// A spoilt list may have no end.
const MOST_ENTRIES: usize = 1 << 14;

/// The address of each library's dynamic section, and the name under which it was loaded. `dynamic` is
/// the program's section. The list ends where its memory cannot be read.
pub fn libraries(session: &mut Session, dynamic: GuestAddr) -> Vec<(GuestAddr, Vec<u8>)> {
    let (mut found, mut entry) = (Vec::new(), first_entry(session, dynamic).unwrap_or(0));
    while found.len() < MOST_ENTRIES
        && let Some([_bias, name, dynamic, next]) = words(session, entry)
    {
        let mut text = vec![0; PAGE as usize];
        // What cannot be read stays zero, and so ends the name.
        let _ = session.read_memory(GuestAddr(name), &mut text);
        text.truncate(memchr::memchr(0, &text).unwrap_or(0));
        found.push((GuestAddr(dynamic), text));
        entry = next;
    }
    found
}

fn first_entry(session: &mut Session, dynamic: GuestAddr) -> Option<u64> {
    let addresses = (0..MOST_ENTRIES as u64).map(|index| dynamic.0.wrapping_add(16 * index));
    let tags = addresses.map_while(|address| words(session, address));
    let [_, debug] = tags.take_while(|it| it[0] != DT_NULL).find(|it| it[0] == DT_DEBUG)?;
    words(session, debug.wrapping_add(FIRST)).map(|[first]| first)
}

fn words<const N: usize>(session: &mut Session, address: u64) -> Option<[u64; N]> {
    let mut bytes = [[0; 8]; N];
    let length = session.read_memory(GuestAddr(address), bytes.as_flattened_mut()).ok()?;
    (length == 8 * N).then(|| bytes.map(u64::from_le_bytes))
}
