//! The program and its libraries, written out of the page store for a debugger to read.
//!
//! What gdb would take from the loader's memory comes from the mappings: a region may lack those pages.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use object::LittleEndian as LE;
use object::elf::{FileHeader64, PF_X, PT_DYNAMIC, PT_LOAD, PT_PHDR};
use object::read::elf::{FileHeader, ProgramHeader};
use pinball_format::event::{ObjectId, PAGE};

use super::directory::Directory;
use crate::{Error, Mapping, Session};

const EXECUTE: u8 = 4;
const AT_PHDR: u64 = 3;
const AT_PHENT: u64 = 4;
const AT_PHNUM: u64 = 5;
const AT_BASE: u64 = 7;
const AT_ENTRY: u64 = 9;

/// What an ELF file's headers say, in the addresses of its linker.
#[derive(Default)]
struct Headers {
    /// Each segment of code: its offsets, and what turns an offset into an address.
    code: Vec<(std::ops::Range<u64>, u64)>,
    entry: u64,
    dynamic: u64,
    table: u64,
    segments: u64,
    interpreter: Option<Vec<u8>>,
}

struct Loaded {
    object: ObjectId,
    /// Absolute, and with nothing that leads out of a root.
    path: PathBuf,
    bias: u64,
}

pub struct Files {
    directory: Directory,
    /// `None` for an object that is not ELF.
    headers: HashMap<ObjectId, Option<Headers>>,
    written: HashMap<PathBuf, ObjectId>,
    program: Option<(ObjectId, PathBuf)>,
    has_sysroot: bool,
    pub auxv: Vec<u8>,
    /// The document of `qXfer:libraries-svr4`.
    pub libraries: String,
}

fn read_headers(bytes: &[u8]) -> Option<Headers> {
    let file = FileHeader64::<LE>::parse(bytes).ok()?;
    let segments = file.program_headers(LE, bytes).ok()?;
    let (entry, count) = (file.e_entry(LE), segments.len() as u64);
    let mut headers = Headers { entry, segments: count, ..Headers::default() };
    for segment in segments {
        let (address, (offset, size)) = (segment.p_vaddr(LE), segment.file_range(LE));
        let interpreter = segment.interpreter(LE, bytes).ok().flatten();
        headers.interpreter = headers.interpreter.or(interpreter.map(Vec::from));
        match segment.p_type(LE) {
            PT_LOAD if segment.p_flags(LE).contains(PF_X) => {
                let offsets = offset / PAGE * PAGE..offset.saturating_add(size);
                headers.code.push((offsets, address.wrapping_sub(offset)));
            }
            PT_DYNAMIC => headers.dynamic = address,
            PT_PHDR => headers.table = address,
            _ => {}
        }
    }
    Some(headers)
}

/// A guest's path, with only what is safe in a file's name, in XML and on gdb's command line.
fn tame(name: &[u8]) -> PathBuf {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/.-_+".contains(byte);
    let name: Vec<_> = name.iter().map(|byte| if is_plain(byte) { *byte } else { b'_' }).collect();
    let parts = Path::new(OsStr::from_bytes(&name)).components();
    let parts = parts.filter(|part| matches!(part, Component::Normal(_)));
    [Component::RootDir].into_iter().chain(parts).collect()
}

impl Files {
    pub fn new(session: &mut Session) -> Result<Self, Error> {
        let directory = Directory::create().map_err(Error::scratch)?;
        let (headers, written, program, has_sysroot, auxv, libraries) = Default::default();
        let mut files = Self { directory, headers, written, program, has_sysroot, auxv, libraries };
        let loaded = files.loaded(session)?;
        let is_library = |it: &&Loaded| {
            it.path.file_name().is_some_and(|name| name.to_string_lossy().contains(".so"))
        };
        if let Some(program) = loaded.iter().min_by_key(is_library) {
            files.adopt(session, program, &loaded)?;
        }
        files.update(session)?;
        Ok(files)
    }

    fn adopt(&mut self, session: &Session, program: &Loaded, all: &[Loaded]) -> Result<(), Error> {
        self.program = Some((program.object, self.write(session, program.object, &program.path)?));
        let Some(headers) = &self.headers[&program.object] else { return Ok(()) };
        let is_loader = |it: &&Loaded| {
            it.path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"ld-"))
        };
        let others = || all.iter().filter(|it| it.object != program.object);
        let loader = others().find(is_loader).or(others().next());
        let vector = [
            [AT_PHDR, program.bias.wrapping_add(headers.table)],
            [AT_PHENT, 56],
            [AT_PHNUM, headers.segments],
            [AT_BASE, loader.map_or(0, |it| it.bias)],
            [AT_ENTRY, program.bias.wrapping_add(headers.entry)],
            [0, 0],
        ];
        // Without a table in memory, gdb goes by the entry alone.
        let words = vector[if headers.table == 0 { 3 } else { 0 }..].as_flattened();
        self.auxv = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        if let Some((loader, name)) = loader.zip(headers.interpreter.as_deref().map(tame)) {
            self.write(session, loader.object, &name)?;
        }
        Ok(())
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn program(&self) -> Option<&Path> {
        self.program.as_ref().map(|(_, path)| path.as_path())
    }

    fn root(&self) -> PathBuf {
        self.directory().join("root")
    }

    pub fn use_sysroot(&mut self) -> PathBuf {
        self.libraries = self.libraries.replace(&*self.root().to_string_lossy(), "");
        self.has_sysroot = true;
        self.root()
    }

    /// Lists the libraries that are mapped now, and says whether that is news.
    pub fn update(&mut self, session: &mut Session) -> Result<bool, Error> {
        let mut list = String::from("<library-list-svr4 version=\"1.0\">");
        for Loaded { object, path, bias } in self.loaded(session)? {
            if self.program.as_ref().is_some_and(|(program, _)| *program == object) {
                continue;
            }
            let copy = self.write(session, object, &path)?;
            let name = if self.has_sysroot { &path } else { &copy }.display();
            let dynamic =
                self.headers[&object].as_ref().map_or(0, |it| bias.wrapping_add(it.dynamic));
            list += &format!(
                "<library name=\"{name}\" lm=\"{dynamic:#x}\" l_addr=\"{bias:#x}\" l_ld=\"{dynamic:#x}\" \
                 lmid=\"0x0\"/>"
            );
        }
        list += "</library-list-svr4>";
        Ok(std::mem::replace(&mut self.libraries, list) != self.libraries)
    }

    fn loaded(&mut self, session: &mut Session) -> Result<Vec<Loaded>, Error> {
        let mut loaded = Vec::<Loaded>::new();
        for Mapping { range, protection, source, name } in session.mappings()? {
            let Some(source) = source.filter(|_| protection & EXECUTE != 0) else { continue };
            let (object, path) = (source.object, tame(&name));
            let read = || read_headers(&session.recording().image(object)?);
            let segments = self.headers.entry(object).or_insert_with(read).iter();
            let mut segments = segments.flat_map(|headers| &headers.code);
            if let Some((_, shift)) = segments.find(|(offsets, _)| offsets.contains(&source.offset))
            {
                let bias = range.start.wrapping_sub(source.offset).wrapping_sub(*shift);
                let is_new = !loaded.iter().any(|it| (it.object, it.bias) == (object, bias));
                loaded.extend((is_new && path.parent().is_some()).then_some(Loaded {
                    object,
                    path,
                    bias,
                }));
            }
        }
        Ok(loaded)
    }

    fn write(
        &mut self,
        session: &Session,
        object: ObjectId,
        path: &Path,
    ) -> Result<PathBuf, Error> {
        let copy = self.root().join(path.strip_prefix("/").unwrap_or(path));
        if self.written.insert(copy.clone(), object) != Some(object) {
            // gdb may still have an earlier file of this name open.
            let _ = fs::remove_file(&copy);
            let bytes = session.recording().image(object).unwrap_or_default();
            let parent = copy.parent().map_or(Ok(()), fs::create_dir_all);
            parent.and_then(|()| fs::write(&copy, bytes)).map_err(Error::scratch)?;
        }
        Ok(copy)
    }
}
