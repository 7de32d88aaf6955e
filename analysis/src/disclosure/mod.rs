//! What a pinball gives away to whoever gets it. It names each input, and keeps no value.

mod credentials;
mod environment;
mod files;
mod peers;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::Path;

use pinball_format::event::Kind;
use pinball_format::text::escape;
use pinball_format::units::show_size;
use pinball_format::{Pinball, Problem};
use serde::Serialize;

use self::environment::Environments;
use self::files::{File, Files};
use self::peers::{Calls, Peer};
use crate::descriptors::for_each_event;

const LINE_WIDTH: usize = 100;

#[derive(Serialize)]
pub struct Disclosure {
    pub environment: Vec<Variable>,
    pub files: Vec<File>,
    pub peers: Vec<Peer>,
    /// Those of the command lines that look like credentials.
    pub arguments: BTreeSet<Argument>,
    /// What was read from pipes, sockets and descriptors that the pinball has no name for.
    pub other_bytes: u64,
    /// What the lists cannot show.
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Variable {
    pub name: String,
    /// Its name or its value looks like one.
    pub credential: bool,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Argument {
    pub process: u32,
    pub position: usize,
}

impl Disclosure {
    /// `path` is where the pinball lies.
    pub fn of(path: &Path, pinball: &Pinball) -> Result<Self, Problem> {
        let (pages, manifest) = (pinball.pages()?, pinball.manifest());
        let (mut environments, mut files) = (Environments::new(pages), Files::new(pages));
        let (mut calls, mut arguments, mut notes) = (Calls::default(), BTreeSet::new(), Vec::new());
        let mut check = |process, command: Vec<&[u8]>| {
            arguments.extend(
                credentials::among(&command).map(|position| Argument { process, position }),
            );
        };
        let read = for_each_event(pinball, |at, descriptors, kind| {
            environments.follow(kind);
            files.follow(descriptors, kind);
            match *kind {
                Kind::Syscall(ref call) => calls.note(at.task().process, at.count(), call),
                Kind::Exec { command, .. } => {
                    check(at.task().process, command.split(|&it| it == 0).collect())
                }
                _ => {}
            }
        });
        for process in manifest.processes.iter().filter(|it| it.parent.is_none()) {
            check(process.index, process.command.iter().map(|it| it.as_bytes()).collect());
        }
        notes.extend(
            read.err()
                .map(|problem| format!("the lists end where the pinball is damaged: {problem}")),
        );
        if environments.has_snapshot {
            notes.push("it starts with the memory of a running process, which may hold anything that this had read before".into());
        }
        let peers = calls.resolve(path).unwrap_or_else(|error| {
            notes.push(format!(
                "its network peers are not listed, since that takes a replay: {error}"
            ));
            Vec::new()
        });
        let variable = |(name, credential)| Variable { name, credential };
        let names: BTreeMap<String, bool> = environments.names;
        let (environment, other_bytes) =
            (names.into_iter().map(variable).collect(), files.other_bytes);
        Ok(Self { environment, files: files.finish(), peers, arguments, other_bytes, notes })
    }

    /// The credentials come last, where a long list leaves them on the screen.
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        write!(out, "Environment variables ({}):", self.environment.len())?;
        let mut column = LINE_WIDTH;
        for name in self.environment.iter().map(|it| escape(&it.name)) {
            if column + name.len() >= LINE_WIDTH {
                column = 1;
                write!(out, "\n ")?;
            }
            column += name.len() + 1;
            write!(out, " {name}")?;
        }
        writeln!(
            out,
            "\n\nFiles ({}):\n{:>12}{:>12}  use     path",
            self.files.len(),
            "held",
            "size"
        )?;
        for file in &self.files {
            let (held, size) = (show_size(file.bytes), file.size.map_or("-".into(), show_size));
            let how = if file.mapped { "mapped" } else { "read" };
            writeln!(out, "{held:>12}{size:>12}  {how:6}  {}", escape(&file.path))?;
        }
        writeln!(
            out,
            "{:>12}{:12}  read    pipes, sockets and the like",
            show_size(self.other_bytes),
            ""
        )?;
        writeln!(out, "\nNetwork peers ({}):", self.peers.len())?;
        for Peer { address, direction, calls } in &self.peers {
            writeln!(out, "  {direction:4} {} ({calls})", escape(address))?;
        }
        let variables = self
            .environment
            .iter()
            .filter(|it| it.credential)
            .map(|it| format!("the variable {}", it.name));
        let files =
            self.files.iter().filter(|it| it.credential).map(|it| format!("the file {}", it.path));
        let arguments = self
            .arguments
            .iter()
            .map(|it| format!("argument {} of process {}", it.position, it.process));
        let flagged = Vec::from_iter(variables.chain(files).chain(arguments));
        writeln!(out, "\nWhat looks like a credential ({}):", flagged.len())?;
        flagged.iter().try_for_each(|it| writeln!(out, "  {}", escape(it)))?;
        self.notes.iter().try_for_each(|it| writeln!(out, "\nNote: {}.", escape(it)))
    }
}
