use std::fs::{self, File};
use std::io::{Read, Write};

use iced_x86::{Decoder, InstructionInfoFactory};
use pinball_analysis::trace::champsim::{Access, Template};
use pinball_analysis::trace::{Compression, Sink};

const IP: u64 = 0x1000;

fn records(code: &[u8], accesses: &[(u64, bool)], next_ip: u64) -> Vec<u8> {
    let instruction = Decoder::with_ip(64, code, IP, 0).decode();
    assert_eq!(instruction.len(), code.len());
    let accesses: Vec<_> =
        accesses.iter().map(|&(address, is_write)| Access { address, is_write }).collect();
    let mut out = Vec::new();
    Template::new(&instruction, &mut InstructionInfoFactory::new())
        .append(&accesses, next_ip, &mut out);
    out
}

/// ChampSim's rules; the first that fits wins.
fn classify(record: &[u8]) -> &'static str {
    let (written, read) = (&record[10..12], &record[12..16]);
    let [sp, flags, ip] = [6, 25, 26].map(|register| read.contains(&register));
    let other = read.iter().any(|register| ![0, 6, 25, 26].contains(register));
    let writes_sp = written.contains(&6);
    match () {
        _ if !written.contains(&26) => "none",
        _ if !sp && !flags && !other => "jump",
        _ if other && !sp && !ip && !flags => "indirect jump",
        _ if ip && (flags || other) && !sp && !writes_sp => "conditional",
        _ if sp && ip && !flags && !other && writes_sp => "call",
        _ if sp && ip && other && !flags && writes_sp => "indirect call",
        _ if sp && !ip && writes_sp => "return",
        _ => "other",
    }
}

#[test]
fn every_kind_of_branch_is_classified_rightly() {
    let cases: [(&str, &[u8], &str); 20] = [
        ("jmp .+4", b"\xeb\x02", "jump"),
        ("jmp *%rax", b"\xff\xe0", "indirect jump"),
        ("jmp *%rsp", b"\xff\xe4", "indirect jump"),
        ("jmp *0(%rip)", b"\xff\x25\0\0\0\0", "indirect jump"),
        ("jmp *8(%rsp)", b"\xff\x64\x24\x08", "indirect jump"),
        ("jne", b"\x75\x02", "conditional"),
        ("jrcxz", b"\xe3\x02", "conditional"),
        ("loop", b"\xe2\x02", "conditional"),
        ("loope", b"\xe1\x02", "conditional"),
        ("call", b"\xe8\0\0\0\0", "call"),
        ("call *0(%rip)", b"\xff\x15\0\0\0\0", "indirect call"),
        ("call *8(%rsp)", b"\xff\x54\x24\x08", "indirect call"),
        ("call *(%rax,%rbx)", b"\xff\x14\x18", "indirect call"),
        ("call *%fs:16", b"\x64\xff\x14\x25\x10\0\0\0", "indirect call"),
        ("repz ret", b"\xf3\xc3", "return"),
        ("ret $8", b"\xc2\x08\0", "return"),
        ("syscall", b"\x0f\x05", "none"),
        ("int3", b"\xcc", "none"),
        ("rep movsb", b"\xf3\xa4", "none"),
        ("lea 0(%rip), %rax", b"\x48\x8d\x05\0\0\0\0", "none"),
    ];
    for (text, code, kind) in cases {
        let record = records(code, &[], 0);
        assert_eq!((classify(&record), record[8] == 1), (kind, kind != "none"), "{text}");
    }
}

#[test]
fn a_conditional_branch_is_taken_when_it_reaches_its_target() {
    assert_eq!([IP + 4, IP + 2].map(|next| records(b"\x75\x02", &[], next)[9]), [1, 0]);
}

#[test]
fn a_record_has_pins_registers_and_its_addresses_in_place() {
    let record = records(b"\x44\x00\x07", &[(0x11, false), (0x11, true)], 0); // add %r8b, (%rdi)
    assert_eq!(record[..16], [0, 0x10, 0, 0, 0, 0, 0, 0, 0, 0, 25, 0, 3, 11, 0, 0]);
    assert_eq!([16, 24, 32, 40].map(|offset| record[offset]), [0x11, 0, 0x11, 0]);
}

#[test]
fn a_rep_has_a_record_for_each_repetition() {
    let movs = records(b"\xf3\xa4", &[(1, false), (11, true), (2, false), (12, true)], 0);
    assert_eq!(movs.chunks(64).map(|r| (r[32], r[16])).collect::<Vec<_>>(), [(1, 11), (2, 12)]);
    assert_eq!(records(b"\xf3\xaa", &[(1, true), (2, true), (3, true)], 0).len(), 3 * 64);
    assert_eq!(records(b"\xf3\xa4", &[], 0).len(), 64);
}

/// These decoders, like ChampSim's, stop at the end of the first stream.
#[test]
fn compressed_output_is_one_stream() {
    let dir = tempfile::tempdir().unwrap();
    // Runs of four bytes are what bzip2's first pass makes longer.
    let long: Vec<u8> =
        (0..2_200_000u32).map(|n| ((n / 4).wrapping_mul(n / 4096 + 1)) as u8).collect();
    for ending in ["xz", "gz", "bz2", "zst", "raw"] {
        for data in [&long[..], &[]] {
            let path = dir.path().join("trace").with_extension(ending);
            let mut sink = Sink::new(File::create(&path).unwrap(), Compression::of(&path)).unwrap();
            data.chunks(100_001).for_each(|part| sink.write_all(part).unwrap());
            sink.finish().unwrap();
            let stored = &fs::read(&path).unwrap()[..];
            let mut decoder: Box<dyn Read> = match ending {
                "xz" => Box::new(liblzma::read::XzDecoder::new(stored)),
                "gz" => Box::new(flate2::read::GzDecoder::new(stored)),
                "bz2" => Box::new(bzip2::read::BzDecoder::new(stored)),
                "zst" => Box::new(zstd::Decoder::new(stored).unwrap()),
                _ => Box::new(stored),
            };
            let mut decoded = Vec::new();
            decoder.read_to_end(&mut decoded).unwrap();
            assert!(decoded == data, "{ending}, {} bytes", data.len());
        }
    }
}

#[test]
fn a_full_disk_is_an_error() {
    for compression in [Compression::None, Compression::Xz, Compression::Zstd] {
        let mut sink = Sink::new(File::create("/dev/full").unwrap(), compression).unwrap();
        assert!(sink.write_all(b"record").and_then(|()| sink.finish()).is_err());
    }
}
