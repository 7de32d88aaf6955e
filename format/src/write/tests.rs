//! Fails every write, sync and rename in turn.

use std::io::ErrorKind;

use super::*;
use crate::event::{Ending, Kind, Start, Task};
use crate::{Code, Exit, verify};

/// Fails operation number `countdown`, and all later ones too if it is `dead`.
struct Failing {
    real: Directory,
    countdown: i32,
    kind: ErrorKind,
    dead: bool,
}

impl Failing {
    fn pass(&mut self) -> io::Result<()> {
        self.countdown -= 1;
        let fails = self.countdown == -1 || (self.dead && self.countdown < 0);
        if fails { Err(self.kind.into()) } else { Ok(()) }
    }
}

impl Disk for Failing {
    fn write(&mut self, file: FileName, position: u64, parts: &[&[u8]]) -> io::Result<()> {
        let bytes = parts.concat();
        self.real.write(file, position, &[&bytes[..bytes.len() / 2]])?;
        self.pass().and_then(|()| self.real.write(file, position, parts))
    }

    fn truncate(&mut self, file: FileName, length: u64) -> io::Result<()> {
        self.pass().and_then(|()| self.real.truncate(file, length))
    }

    fn sync(&mut self, _: &[FileName]) -> io::Result<()> {
        self.pass()
    }

    fn rename(&mut self, from: FileName, to: FileName) -> io::Result<()> {
        self.pass().and_then(|()| self.real.rename(from, to))
    }

    fn delete(&mut self, files: &[FileName], may_wait: bool) -> bool {
        self.real.delete(files, may_wait)
    }

    fn free_space(&self) -> io::Result<u64> {
        self.real.free_space()
    }
}

fn record(mut writer: Writer) -> Result<Manifest, WriteError> {
    let task = Task::default();
    let start = Start { task, tid: 1, count: 0, forked: false, chain: 0, components: 3 };
    let mut results = vec![writer.store_piece(ObjectId(1), 0, b"code")];
    for (ran, kind) in
        [(0, Kind::Start(start)), (5, Kind::Progress), (5, Kind::End(Ending::Code(3)))]
    {
        results.push(writer.append(0, &Event { ran, at_call: false, digest: None, kind }));
        results.push(writer.flush());
    }
    assert!(results.windows(2).all(|pair| pair[0].is_ok() || pair[0] == pair[1]));
    writer.finish(Some(Exit::Code(3)))
}

#[test]
fn each_failed_operation_is_named() {
    for (kind, dead, code) in [
        (ErrorKind::StorageFull, false, Code::DiskFull),
        (ErrorKind::QuotaExceeded, false, Code::DiskFull),
        (ErrorKind::FileTooLarge, false, Code::SizeLimit),
        (ErrorKind::Other, false, Code::WriteFailed),
        (ErrorKind::Other, true, Code::NoExitStatus),
    ] {
        for countdown in 0.. {
            let root = tempfile::tempdir().unwrap();
            let dir = root.path().join("p");
            let disk = |real| Box::new(Failing { real, countdown, kind, dead }) as _;
            let Ok(writer) = Writer::create_on(&dir, Header::default(), Default::default(), disk)
            else {
                assert!(!dir.exists());
                continue;
            };
            let Err(WriteError::Stopped(stop)) = record(writer) else {
                assert!(countdown > 10 && verify(&dir).unwrap().complete);
                break;
            };
            let report = verify(&dir).unwrap();
            assert_eq!(report.instructions, stop.reached);
            // A disk that dies at the very last sync already holds all of a true pinball.
            if !(dead && report.complete && stop.reached == 10) {
                assert_eq!(report.problems.iter().map(|it| it.code).collect::<Vec<_>>(), [code]);
                assert_eq!(report.exit, (!dead).then_some(Exit::Code(3)));
            }
        }
    }
}
