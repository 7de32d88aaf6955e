//! The translator against the CPU, and exact stops.

use crate::support::Scratch;

#[test]
fn random_code_ends_as_it_does_on_the_cpu() {
    let scratch = Scratch::new();
    let guest = scratch.guest("differential/random_code.c");
    for arguments in [&["1"][..], &["2"], &["3"], &["4", "shared"], &["5", "shared"]] {
        let native = scratch.run(&guest, arguments).assert_exit(0).stdout();
        let translated = scratch.round_trip(&[&[&*guest], arguments].concat(), 0);
        assert_eq!(native.lines().count(), 800);
        assert_eq!(
            native.lines().zip(translated.lines()).find(|(cpu, ours)| cpu != ours),
            None,
            "{arguments:?}"
        );
    }
}

#[test]
fn a_replay_stops_at_any_count_with_the_registers_of_that_moment() {
    let scratch = Scratch::new();
    // Each turn of the loop has six instructions, and the first of them adds 1 to rax.
    let source = r#"__asm__(".globl _start; _start: xor %eax, %eax; 1: inc %rax; call 2f; jmp 3f;"
        "2: ret; 3: cmp $1000000, %rax; jne 1b; mov $60, %eax; xor %edi, %edi; syscall");"#;
    scratch.record(&[&scratch.compile("count", "-nostdlib -static", source)]).assert_exit(0);
    for count in (0..14u64).chain([4_700, 4_951, 4_952, 4_953, 1_234_567, 6_000_001]) {
        let report = scratch
            .pinball(&["replay", "run", "--json", "--stop-at", &count.to_string()])
            .assert_exit(0)
            .json();
        assert_eq!(report["count"], count);
        assert_eq!(report["registers"]["rax"], format!("{:#x}", (count + 4) / 6), "at {count}");
    }
    assert_eq!(scratch.pinball(&["info", "run", "--json"]).json()["instructions"], 6_000_004);
    scratch.pinball(&["replay", "run", "--stop-at", "7M"]).assert_exit(2);
}

#[test]
fn a_guest_outlives_the_code_cache() {
    let scratch = Scratch::new();
    // 25 million instructions of fresh code need more than the cache's tables hold.
    let source = r#"#include "guest.h"
        int main(void) {
            enum { SIZE = 1 << 20 };
            uint8_t *code = map(SIZE + PAGE, RW, MAP_PRIVATE, -1);
            uint64_t sum = 0;
            for (int round = 0; round < 24; round++) {
                CHECK(mprotect(code, SIZE + PAGE, RW) == 0);
                memset(code, 0xf5, SIZE);
                emit_return(code + SIZE, round);
                CHECK(mprotect(code, SIZE + PAGE, RX) == 0);
                sum += call_code(code);
            }
            SAY("%lu", sum);
        }"#;
    assert_eq!(scratch.round_trip(&[&scratch.compile("fresh", "-O1", source)], 0), "276\n");
}

#[test]
fn the_trap_flag_stops_after_each_instruction() {
    let scratch = Scratch::new();
    let source = r#"#include "guest.h"
        static int traps;
        HANDLER(count) { if (++traps == 3) SAVED(EFL) &= ~TF; }
        int main(void) {
            on_signal(SIGTRAP, count, 0);
            __asm__ volatile("pushfq; orq $0x100, (%%rsp); popfq; nop; jmp 1f; 1: nop; nop" ::: "memory");
            SAY("%d", traps);
        }"#;
    assert_eq!(scratch.round_trip(&[&scratch.compile("trap", "-O1", source)], 0), "3\n");
}

#[test]
fn a_pinball_lists_the_hidden_features_that_ran_and_no_others() {
    if !is_x86_feature_detected!("avx2") || !is_x86_feature_detected!("bmi2") {
        return eprintln!("skipped: this CPU lacks AVX2 or BMI2");
    }
    let scratch = Scratch::new();
    // `pdep` is translated with the code before it, but never runs. The threads keep a value in the
    // upper half of a register while they take turns, and while a handler of SIGTRAP runs.
    let source = r#"#include "guest.h"
        #include <pthread.h>
        static void *keep(void *value) {
            __asm__ volatile("test %0, %0; jnz 1f; pdep %0, %0, %0; 1: vmovq %0, %%xmm7;"
                "vpbroadcastq %%xmm7, %%ymm7; int3; mov $30000000, %%ecx; 2: dec %%ecx; jnz 2b;"
                "vextracti128 $1, %%ymm7, %%xmm7; vmovq %%xmm7, %0" : "+r"(value) :: "rcx", "xmm7");
            return value;
        }
        HANDLER(nothing) {}
        int main(void) {
            pthread_t other;
            void *theirs;
            on_signal(SIGTRAP, nothing, 0);
            pthread_create(&other, 0, keep, (void *)7);
            void *ours = keep((void *)5);
            pthread_join(other, &theirs);
            SAY("%ld %ld", (long)ours, (long)theirs);
        }"#;
    let guest = scratch.compile("wide", "-O1 -pthread", source);
    let features = |command: &str| {
        let record = ["record", "--force", "--cpu", "x86-64-v2", "-o", "run", "--", command];
        scratch.pinball(&record).assert_exit(0);
        let manifest = std::fs::read(scratch.path("run/manifest.json")).unwrap();
        let manifest: serde_json::Value = serde_json::from_slice(&manifest).unwrap();
        manifest["header"]["cpu"]["features"].as_array().unwrap().clone()
    };
    let shown = features("true");
    assert!(!shown.contains(&"avx".into()) && !shown.contains(&"bmi1".into()), "{shown:?}");
    assert_eq!(features(&guest)[shown.len()..], ["avx", "avx2"]);
    assert_eq!(scratch.pinball(&["replay", "run"]).assert_exit(0).stdout(), "5 7\n");
}

#[test]
fn the_recorder_knows_every_call_of_the_kernel() {
    const NO_CALL: i32 = 1000;
    let scratch = Scratch::new();
    // Each call is made in a child of its own, without privileges, and with arguments that are
    // neither addresses, descriptors, ids nor flags.
    let source = r#"#include "guest.h"
        #include <sys/syscall.h>
        #include <sys/wait.h>
        int main(int count, char **numbers) {
            for (int at = 1; at < count; at++) {
                long bad = 0x8000000080000000 | 0x70f0f0f0, number = atol(numbers[at]);
                if (fork() == 0) {
                    if (getuid() == 0) CHECK(setresgid(65534, 65534, 65534) == 0 && setresuid(65534, 65534, 65534) == 0);
                    if (number == SYS_pause) ualarm(1000, 0);
                    syscall(number, bad, bad, bad, bad, bad, bad);
                    _exit(0);
                }
                wait(0);
            }
        }"#;
    // `sync` takes no arguments, and would write all of the machine's files.
    let calls = syscalls::Sysno::iter().filter(|&call| call != syscalls::Sysno::sync);
    let numbers =
        Vec::from_iter(calls.map(|call| call.id()).chain([NO_CALL]).map(|it| it.to_string()));
    let guest = scratch.compile("calls", "-static", source);
    scratch
        .record(&Vec::from_iter([&guest].into_iter().chain(&numbers).map(String::as_str)))
        .assert_exit(0);
    let info = scratch.pinball(&["info", "run", "--json"]).json();
    let notes = info["notes"].as_array().unwrap().iter().map(|note| note["text"].as_str().unwrap());
    let unknown = notes.filter_map(|text| text.strip_prefix("system call ")?.split(' ').next());
    assert_eq!(Vec::from_iter(unknown), [NO_CALL.to_string()]);
}
