//! Events and small pinballs for the tests.
#![allow(dead_code, reason = "each test file uses a part")]

use std::path::Path;

use pinball_format::event::*;
use pinball_format::{Compression, Exit, Header, Manifest, WriteOptions, Writer};

pub const FILE: ObjectId = ObjectId(7);

pub fn task(process: u32) -> Task {
    Task { process, thread: 0 }
}

pub fn start(process: u32, count: u64, forked: bool) -> Kind<'static> {
    Kind::Start(Start { task: task(process), tid: 1, count, forked, chain: 0, components: 3 })
}

pub fn map(start: u64, object: Option<ObjectId>) -> Kind<'static> {
    let source = object.map(|object| Source { object, offset: 0 });
    Kind::Map { range: Span { start, length: PAGE }, protection: 5, source, name: b"" }
}

pub fn syscall() -> Kind<'static> {
    let outcome = Outcome::Returned { result: 0, r11: 0 };
    Kind::Syscall(Syscall { number: 39, arity: 0, arguments: [0; 6], path: b"", outcome })
}

pub fn create(dir: &Path, compression: Compression) -> Writer {
    let header = Header { command: vec!["guest".into()], ..Header::default() };
    Writer::create(dir, header, WriteOptions { compression, ..WriteOptions::default() }).unwrap()
}

pub fn log(writer: &mut Writer, stream: u32, events: &[(u64, Kind)]) {
    for &(ran, kind) in events {
        writer.append(stream, &Event { ran, at_call: false, digest: None, kind }).unwrap();
    }
}

/// A parent that maps a file, forks, and exits 3.
pub fn sample(dir: &Path, compression: Compression) -> Manifest {
    let mut writer = create(dir, compression);
    writer.describe_object(FILE, b"/guest", 300).unwrap();
    writer.store_piece(FILE, 0, &b"code".repeat(75)).unwrap();
    let fork = Kind::Fork { process: 2 };
    log(&mut writer, 0, &[(0, start(0, 0, false)), (0, map(0x1000, Some(FILE))), (5, fork)]);
    writer.flush().unwrap();
    log(&mut writer, 0, &[(0, syscall()), (4, Kind::End(Ending::Code(3)))]);
    log(&mut writer, 2, &[(0, start(2, 0, true)), (7, Kind::End(Ending::Code(0)))]);
    writer.finish(Some(Exit::Code(3))).unwrap()
}
