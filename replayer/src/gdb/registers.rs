//! The registers as gdb wants them: a description, and their bytes in the same order.

use std::fmt::Write;
use std::ops::Range;

use pinball_format::event::{REGISTER_NAMES, Registers, Vectors};
use pinball_guest::registers::{FS_BASE, GS_BASE, RFLAGS};
use pinball_protocol::condition::GDB_REGISTERS;

const AVX: u64 = 1 << 2;
const AVX512: u64 = 7 << 5;
const FLAGS: [(&str, u8); 9] = [
    ("CF", 0),
    ("PF", 2),
    ("AF", 4),
    ("ZF", 6),
    ("SF", 7),
    ("TF", 8),
    ("IF", 9),
    ("DF", 10),
    ("OF", 11),
];
const VECTOR: &str = r#"<vector id="v4f" type="ieee_single" count="4"/>
<vector id="v2d" type="ieee_double" count="2"/><vector id="v16i8" type="int8" count="16"/>
<vector id="v8i16" type="int16" count="8"/><vector id="v4i32" type="int32" count="4"/>
<vector id="v2i64" type="int64" count="2"/><vector id="v2ui128" type="uint128" count="2"/>
<union id="vec128"><field name="v4_float" type="v4f"/><field name="v2_double" type="v2d"/>
<field name="v16_int8" type="v16i8"/><field name="v8_int16" type="v8i16"/>
<field name="v4_int32" type="v4i32"/><field name="v2_int64" type="v2i64"/>
<field name="uint128" type="uint128"/></union>"#;

/// A thread's registers. One walk makes both the description and the bytes, so they cannot disagree.
#[derive(Default)]
pub struct RegisterFile {
    /// Each feature's name and its document. Delve finds only registers that are included so.
    features: Vec<(&'static str, String)>,
    /// The text of the feature that is being described.
    xml: String,
    pub bytes: Vec<u8>,
    /// By gdb's number: each register's name, and its place in `bytes`.
    pub registers: Vec<(String, Range<usize>)>,
    /// The bytes that a debugger expects if it cannot read the description.
    pub basic_length: usize,
}

impl RegisterFile {
    pub fn new(general: &Registers, vectors: &Vectors, components: u64) -> Self {
        let mut file = Self::default();
        file.feature("core", |file| {
            file.general(general);
            file.x87(vectors);
        });
        file.feature("sse", |file| {
            file.xml += VECTOR;
            file.bank(("xmm", 0..16, ""), "vec128", 16, vectors.xmm.chunks(16));
            file.number("mxcsr", "int", 4, vectors.mxcsr.into());
        });
        file.feature("linux", |file| file.number("orig_rax", "int", 8, u64::MAX));
        file.feature("segments", |file| {
            [FS_BASE, GS_BASE]
                .into_iter()
                .for_each(|it| file.number(REGISTER_NAMES[it], "int", 8, general.0[it]));
        });
        file.basic_length = file.bytes.len();
        if components & AVX != 0 {
            let halves = vectors.ymm_high.chunks(16);
            file.feature("avx", |file| file.bank(("ymm", 0..16, "h"), "uint128", 16, halves));
        }
        if components & AVX512 == AVX512 {
            file.feature("avx512", |file| file.avx512(vectors));
        }
        file
    }

    /// The document with this name: `target.xml`, or one that it includes.
    pub fn description(&self, annex: &str) -> String {
        if let Some((_, xml)) = self.features.iter().find(|(name, _)| *name == annex) {
            return xml.clone();
        }
        let includes =
            self.features.iter().map(|(name, _)| format!(r#"<xi:include href="{name}"/>"#));
        format!(
            r#"<?xml version="1.0"?><!DOCTYPE target SYSTEM "gdb-target.dtd"><target version="1.0"><architecture>i386:x86-64</architecture><osabi>GNU/Linux</osabi>{}</target>"#,
            String::from_iter(includes)
        )
    }

    fn feature(&mut self, name: &'static str, fill: impl FnOnce(&mut Self)) {
        let _ = write!(self.xml, "<feature name=\"org.gnu.gdb.i386.{name}\">");
        fill(self);
        self.features.push((name, std::mem::take(&mut self.xml) + "</feature>"));
    }

    fn add(&mut self, name: &str, kind: &str, size: usize, bytes: &[u8]) {
        let _ = write!(self.xml, "<reg name=\"{name}\" bitsize=\"{}\" type=\"{kind}\"/>", 8 * size);
        self.registers.push((name.into(), self.bytes.len()..self.bytes.len() + size));
        self.bytes.extend(bytes.iter().chain(std::iter::repeat(&0)).take(size));
    }

    fn number(&mut self, name: &str, kind: &str, size: usize, value: u64) {
        self.add(name, kind, size, &value.to_le_bytes());
    }

    fn bank<'a>(
        &mut self,
        (prefix, numbers, suffix): (&str, Range<usize>, &str),
        kind: &str,
        size: usize,
        mut values: impl Iterator<Item = &'a [u8]>,
    ) {
        for number in numbers {
            let name = format!("{prefix}{number}{suffix}");
            self.add(&name, kind, size, values.next().unwrap_or_default());
        }
    }

    fn general(&mut self, Registers(values): &Registers) {
        self.xml += "<flags id=\"i386_eflags\" size=\"4\">";
        for (name, bit) in FLAGS {
            let _ = write!(self.xml, "<field name=\"{name}\" start=\"{bit}\" end=\"{bit}\"/>");
        }
        self.xml += "</flags>";
        for (name, value) in GDB_REGISTERS
            .into_iter()
            .filter(|&index| index != RFLAGS)
            .map(|index| (REGISTER_NAMES[index], values[index]))
        {
            let kind = match name {
                "rip" => "code_ptr",
                "rsp" | "rbp" => "data_ptr",
                _ => "int64",
            };
            self.number(name, kind, 8, value);
        }
        self.number("eflags", "i386_eflags", 4, values[RFLAGS]);
        for (name, value) in
            [("cs", 0x33), ("ss", 0x2b), ("ds", 0), ("es", 0), ("fs", 0), ("gs", 0)]
        {
            self.number(name, "int32", 4, value);
        }
    }

    fn x87(&mut self, vectors: &Vectors) {
        self.bank(("st", 0..8, ""), "i387_ext", 10, vectors.x87.chunks(16));
        let empty = (0..8).filter(|index| vectors.ftw >> index & 1 == 0);
        let tags = empty.map(|index| 3 << (2 * index)).sum();
        let mut values = [vectors.fcw.into(), vectors.fsw.into(), tags].into_iter();
        for name in ["fctrl", "fstat", "ftag", "fiseg", "fioff", "foseg", "fooff", "fop"] {
            self.number(name, "int", 4, values.next().unwrap_or(0));
        }
    }

    fn avx512(&mut self, vectors: &Vectors) {
        let extra =
            |from| vectors.zmm_extra.chunks(64).map(move |it| it.get(from..).unwrap_or_default());
        self.xml += VECTOR;
        self.bank(("xmm", 16..32, ""), "vec128", 16, extra(0));
        self.bank(("ymm", 16..32, "h"), "uint128", 16, extra(16));
        self.bank(("k", 0..8, ""), "uint64", 8, vectors.masks.chunks(8));
        self.bank(("zmm", 0..16, "h"), "v2ui128", 32, vectors.zmm_high.chunks(32));
        self.bank(("zmm", 16..32, "h"), "v2ui128", 32, extra(32));
    }
}
