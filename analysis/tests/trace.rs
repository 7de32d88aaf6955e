use iced_x86::{Decoder, InstructionInfoFactory};
use pinball_analysis::trace::champsim::{Encoder, Template};
use pinball_analysis::trace::{Access, Encode};

const IP: u64 = 0x1000;

fn records(code: &[u8], accesses: &[(u64, bool)], next_ip: u64) -> Vec<u8> {
    let instruction = Decoder::with_ip(64, code, IP, 0).decode();
    assert_eq!(instruction.len(), code.len());
    let accesses: Vec<_> =
        accesses.iter().map(|&(address, is_write)| Access { address, is_write }).collect();
    let mut out = Vec::new();
    let template = Template::new(&instruction, &mut InstructionInfoFactory::new());
    Encoder::default().append(&template, &accesses, next_ip, &mut out);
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

/// For each instruction, the earlier ones that ChampSim would have it wait for.
fn producers(assembly: &str) -> Vec<Vec<usize>> {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("a.s"), format!(".intel_syntax noprefix\n{assembly}\n"))
        .unwrap();
    let mut build = std::process::Command::new("sh");
    build.args(["-c", "as a.s -o a.o && objcopy -O binary -j .text a.o a"]).current_dir(&dir);
    assert!(build.status().unwrap().success());
    let (code, mut encoder, mut out) =
        (std::fs::read(dir.path().join("a")).unwrap(), Encoder::default(), Vec::new());
    for instruction in Decoder::with_ip(64, &code, IP, 0) {
        let template = Template::new(&instruction, &mut InstructionInfoFactory::new());
        encoder.append(&template, &[], 0, &mut out);
    }
    let mut writers = [None; 256];
    let each = |(index, record): (usize, &[u8])| {
        let named = |slots: &[u8]| {
            Vec::from_iter(
                slots.iter().filter(|it| ![0, 26].contains(it)).map(|&it| usize::from(it)),
            )
        };
        let found = Vec::from_iter(named(&record[12..16]).into_iter().filter_map(|it| writers[it]));
        named(&record[10..12]).into_iter().for_each(|it| writers[it] = Some(index));
        found
    };
    out.chunks(64).enumerate().map(each).collect()
}

/// Whether the last instruction waits for the first, directly or through others.
fn last_waits_for_first(assembly: &str) -> bool {
    let mut waits = vec![true];
    for own in &producers(assembly)[1..] {
        waits.push(own.iter().any(|&producer| waits[producer]));
    }
    waits.pop().unwrap()
}

#[test]
fn every_class_of_instruction_keeps_its_true_dependences() {
    for assembly in [
        // More results than a record has room for.
        "div rbx; mov rsi, [rdx]",
        "div rbx; mov rsi, [rax]",
        "mul rbx; mov rsi, [rax]",
        "mul rbx; mov rsi, [rdx]",
        "mul rbx; mov eax, 1; jo .",
        "xadd rax, rbx; setc cl",
        "cmpxchg16b [rdi]; jnz .",
        "cpuid; add esi, ebx",
        "cpuid; add esi, ecx",
        "cpuid; add esi, edx",
        "rep movsb; add eax, ecx",
        "repe cmpsb; jne .",
        "syscall; test eax, eax",
        "mov rdi, [rbx]; syscall",
        // The old value may survive.
        "mov rax, [rsi]; cmovz rax, rbx",
        "mov rax, [rsi]; cmovz eax, ebx",
        "mov rax, [rsi]; cmovz eax, [rdi + rbx]",
        "mov rax, [rsi]; bsf eax, ebx",
        "mov rax, [rsi]; mov al, 1",
        "mov rax, [rsi]; mov ah, [rdi]",
        "mov rax, [rsi]; mov ax, bx",
        "mov rax, [rsi]; setz al",
        "mov rax, [rsi]; lahf",
        "movaps xmm0, [rsi]; cvtsi2sd xmm0, eax",
        "movaps xmm0, [rsi]; sqrtsd xmm0, xmm1",
        "movaps xmm0, [rsi]; movss xmm0, xmm1",
        "movaps xmm0, [rsi]; movhps xmm0, [rdi]",
        "movaps xmm0, [rsi]; pinsrq xmm0, rax, 1",
        "vmovaps zmm0, [rsi]; vaddps zmm0{k1}, zmm1, zmm2",
        "kmovw k1, eax; vaddps zmm0{k1}{z}, zmm1, zmm2",
        "vmovaps ymm9, [rsi]; vzeroupper; vaddps xmm0, xmm9, xmm2",
        // A flag that passes an instruction by.
        "adc rax, [rsi]; mov eax, 0; dec rcx; inc rdi; jnz .; adc rbx, [rdi]",
        "cmp rax, [rsi]; bt rbx, 1; jz .",
        // The x87 stack.
        "fld qword ptr [rsi]; fstp qword ptr [rdi]",
        "fld qword ptr [rsi]; fld1; fld1; fmul st, st(2)",
        "fld qword ptr [rsi]; fld1; fstp st(0); fsqrt",
        "fld qword ptr [rsi]; ftst; fnstsw ax; sahf; jz .",
        // Addresses.
        "mov rsi, [rdi]; prefetcht0 [rsi]",
        "mov rsi, [rdi]; cmpxchg16b [rbp + rsi]",
        "vmovaps ymm1, [rdi]; vpgatherdd ymm0, [rsi + ymm1 * 4], ymm2",
        "mov rbp, [rdi]; leave; pop rax",
    ] {
        assert!(last_waits_for_first(assembly), "{assembly}");
    }
}

#[test]
fn independent_instructions_stay_independent() {
    for assembly in [
        "mov rax, [rsi]; xor eax, eax",
        "mov rax, [rsi]; mov eax, 1",
        "mov rax, [rsi]; movzx eax, bl",
        "movaps xmm0, [rsi]; pxor xmm0, xmm0",
        "movaps xmm0, [rsi]; movsd xmm0, [rdi]",
        "cmp rax, [rsi]; inc rdi",
        "cmp rax, [rsi]; dec rdi; jnz .",
        "add rax, [rbx]; rep movsb",
        "mul rbx; test esi, esi; jz .",
        "vmovaps ymm1, [rsi]; vzeroupper; vaddps xmm0, xmm0, xmm0",
        "fld qword ptr [rsi]; fld1; fsqrt",
        "mov rax, [rsi]; nop dword ptr [rax]",
    ] {
        assert!(!last_waits_for_first(assembly), "{assembly}");
    }
}
