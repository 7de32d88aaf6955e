//! `import`'s replay, which finds what PinPlay does not store.

use crate::support::Scratch;

#[test]
fn an_import_has_its_output_and_status() {
    let scratch = Scratch::new();
    // mov $1,%eax; mov %eax,%edi; syscall; mov $231,%eax; mov $7,%edi; syscall; and "hi\n".
    let code = *b"\xb8\x01\0\0\0\x89\xc7\x0f\x05\xb8\xe7\0\0\0\xbf\x07\0\0\0\x0f\x05hi\n";
    let word = |bytes: &[u8; 8]| format!("{:#x}\n", u64::from_le_bytes(*bytes));
    let words = String::from_iter(code.as_chunks().0.iter().map(word));
    let global = "fat: 1\narch: x86_64\nnum_static_threads: 1\nnum_dynamic_threads: 1\n\
                  log format version: 2.11\nnum_reg_descs: 4\nRAX 1 8\nRDX 2 8\nRIP 3 8\nRSI 4 8\n";
    for (ending, text) in [
        ("global.log", global),
        ("address", "0x10000 0x11000 text 0\n"),
        ("text", &format!("/0x10000 0 0\n{words}:509\n")),
        ("0.reg", "ic ;0 3\n2 03\n3 000001\n4 150001\nsc ;3 2\n1 03\n3 090001\nend_marker 6\n"),
        ("0.sel", "end_marker 6\n"),
        ("0.result", "num_syscalls: 2\ninscount: 6\nip_type:last_pc: 0x10013\n"),
    ] {
        std::fs::write(scratch.path(&format!("log.{ending}")), text).unwrap();
    }
    scratch.pinball(&["import", "log", "-o", "run"]).assert_exit(0);
    assert_eq!(scratch.pinball(&["replay", "run"]).assert_exit(0).stdout(), "hi\n");
    let end = scratch.pinball(&["replay", "run", "--json"]).json();
    assert_eq!((&end["count"], &end["exit"]["code"]), (&6.into(), &7.into()));
}
