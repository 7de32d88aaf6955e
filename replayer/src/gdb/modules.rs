//! The program and the libraries that a process has mapped, as a debugger wants to be told of them.
//!
//! gdb would take all this from the loader's lists in memory. Here it comes from the mappings, since
//! a region may lack the loader's pages.

use std::collections::HashMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use pinball_engine::memory::EXECUTE;
use pinball_format::event::ObjectId;
use pinball_guest::GuestAddr;

use super::elf::{Headers, Tls};
use super::link_map;
use super::sysroot::{Sysroot, tame};
use crate::history::Program;
use crate::{Error, Mapping, Session};

const AT_PHDR: u64 = 3;
const AT_PHENT: u64 = 4;
const AT_PHNUM: u64 = 5;
const AT_BASE: u64 = 7;
const AT_ENTRY: u64 = 9;
/// More than the kernel lets the arguments' and the environment's pointers take.
const MOST_POINTERS: usize = 8 << 20;

/// An ELF file whose code is mapped.
#[derive(Clone)]
struct Module {
    object: ObjectId,
    headers: Rc<Headers>,
    path: PathBuf,
    /// What turns the linker's addresses into the guest's.
    bias: u64,
}

impl Module {
    fn address(&self, linked: u64) -> GuestAddr {
        GuestAddr(self.bias.wrapping_add(linked))
    }

    /// Stands in for the address of its `link_map`, by which gdb names it.
    fn handle(&self) -> GuestAddr {
        self.address(self.headers.dynamic.max(1))
    }
}

#[derive(Default)]
pub struct Modules {
    /// `None` for an object that is not ELF.
    headers: HashMap<ObjectId, Option<Rc<Headers>>>,
    program: Option<Module>,
    libraries: Vec<Module>,
    /// The auxiliary vector.
    pub auxv: Vec<u8>,
}

impl Modules {
    /// `session` must stand at the first count of `program`.
    pub fn new(
        session: &mut Session,
        program: &Program,
        sysroot: &mut Sysroot,
    ) -> Result<Self, Error> {
        let mut modules = Self::default();
        let mapped = modules.mapped(session)?;
        let executed = program.path.as_deref().map(tame);
        let rank = |it: &&Module| (Some(&it.path) != executed.as_ref(), !it.headers.is_program);
        if let Some(main) = mapped.iter().min_by_key(rank) {
            sysroot.write(session.recording(), main.object, &main.path)?;
            let others = || mapped.iter().filter(|it| it.object != main.object);
            let is_loader = |it: &&Module| {
                it.path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("ld-"))
            };
            let loader = others().find(is_loader).or(others().next());
            if let Some((loader, name)) = loader.zip(main.headers.interpreter.as_deref()) {
                sysroot.write(session.recording(), loader.object, &tame(name))?;
            }
            let real = executed.map(|_| auxv_on_stack(session)).transpose()?.flatten();
            modules.auxv = real.unwrap_or_else(|| made_up_auxv(main, loader));
            modules.program = Some(main.clone());
        }
        modules.update(session, sysroot)?;
        Ok(modules)
    }

    /// The [`tame`] path of the program.
    pub fn program(&self) -> Option<&Path> {
        self.program.as_ref().map(|it| it.path.as_path())
    }

    /// Whether the program asks for the pretty printers of Rust.
    pub fn is_rust(&self) -> bool {
        self.program.as_ref().is_some_and(|it| it.headers.is_rust)
    }

    /// Lists the libraries that are mapped now, and says whether that is news.
    pub fn update(&mut self, session: &mut Session, sysroot: &mut Sysroot) -> Result<bool, Error> {
        let key = |it: &Module| (it.object, it.bias);
        let mut libraries = self.mapped(session)?;
        libraries.retain(|it| self.program.as_ref().map(key) != Some(key(it)));
        for library in &libraries {
            sysroot.write(session.recording(), library.object, &library.path)?;
        }
        let earlier = std::mem::replace(&mut self.libraries, libraries);
        Ok(!earlier.iter().map(key).eq(self.libraries.iter().map(key)))
    }

    /// Lets a gdb that reads the loader's list find each library under the name that it has there.
    pub fn link_loaded_names(&self, session: &mut Session, sysroot: &mut Sysroot) {
        let Some(program) = &self.program else { return };
        for (dynamic, name) in link_map::libraries(session, program.handle()) {
            if let Some(library) = self.libraries.iter().find(|it| it.handle() == dynamic) {
                sysroot.link(library.object, &library.path, &tame(&name));
            }
        }
    }

    /// The document of `qXfer:libraries-svr4`. gdb needs the program's handle for its thread-local
    /// variables; lldb would take it for the address of the loader's list.
    pub fn list(&self, sysroot: &Sysroot, is_for_gdb: bool) -> String {
        let main = self.program.as_ref().filter(|_| is_for_gdb).map(Module::handle);
        let main = main.map_or(String::new(), |handle| format!(r#" main-lm="{handle}""#));
        let mut list = format!(r#"<library-list-svr4 version="1.0"{main}>"#);
        for library @ Module { path, bias, headers, .. } in &self.libraries {
            let (name, handle) = (sysroot.name_of(path), library.handle());
            // The guest's part of it is tame, but our directory's may not be.
            let (name, dynamic) = (name.to_string_lossy(), library.address(headers.dynamic));
            let name = html_escape::encode_double_quoted_attribute(&name);
            let _ = write!(
                list,
                r#"<library name="{name}" lm="{handle}" l_addr="{bias:#x}" l_ld="{dynamic}" lmid="0x0"/>"#
            );
        }
        list + "</library-list-svr4>"
    }

    /// Where a module's thread-local storage lies for the thread with this thread pointer; `None`
    /// if that thread has none yet.
    pub fn thread_local(
        &self,
        session: &mut Session,
        handle: GuestAddr,
        pointer: GuestAddr,
    ) -> Option<GuestAddr> {
        let mut word = |address| {
            let mut bytes = [0; 8];
            (session.read_memory(address, &mut bytes).ok()? == 8).then(|| u64::from_le_bytes(bytes))
        };
        let all = || self.program.iter().chain(&self.libraries);
        // A debugger that reads the loader's lists itself gives a real `link_map`, or 0 for a static program.
        let module = all().find(|it| it.handle() == handle || handle == GuestAddr::NULL);
        let module =
            module.or_else(|| word(handle).and_then(|bias| all().find(|it| it.bias == bias)))?;
        let pointer = Some(pointer).filter(|&it| it != GuestAddr::NULL)?;
        match module.headers.tls? {
            Tls::Below(size) => Some(pointer.wrapping_sub(size)),
            Tls::Offset(slot, added) => {
                let offset = word(module.address(slot)).filter(|&it| it != 0)?;
                Some(pointer.wrapping_add(offset).wrapping_sub(added))
            }
            Tls::Module(slot) => {
                let (index, vector) =
                    (word(module.address(slot))?, GuestAddr(word(pointer.wrapping_add(8))?));
                // musl has one word for each module, after their number; glibc has two.
                let is_musl = all().any(|it| it.path.to_string_lossy().contains("musl"));
                let (size, length_at) =
                    if is_musl { (8, vector) } else { (16, vector.wrapping_sub(16)) };
                (1..=word(length_at)?).contains(&index).then_some(())?;
                let block = word(vector.wrapping_add(index.wrapping_mul(size)))?;
                (block != 0 && block != u64::MAX).then_some(GuestAddr(block))
            }
        }
    }

    fn mapped(&mut self, session: &mut Session) -> Result<Vec<Module>, Error> {
        let mut modules = Vec::<Module>::new();
        for Mapping { range, protection, source, name } in session.mappings()? {
            let Some(source) = source.filter(|_| protection & EXECUTE != 0) else { continue };
            let object = source.object;
            let read = || Headers::read(&session.recording().image(object)?).map(Rc::new);
            let Some(headers) = self.headers.entry(object).or_insert_with(read).clone() else {
                continue;
            };
            let Some(&(_, shift)) = headers.code.iter().find(|it| it.0.contains(&source.offset))
            else {
                continue;
            };
            let bias = range.start.wrapping_sub(source.offset).wrapping_sub(shift);
            // Without `/proc`, the recorder could not learn a file's name.
            let path = Some(tame(&name)).filter(|path| path.parent().is_some());
            let path = path.unwrap_or_else(|| format!("/unnamed-{:08x}", object.0 as u32).into());
            if !modules.iter().any(|it| (it.object, it.bias) == (object, bias)) {
                modules.push(Module { object, headers, path, bias });
            }
        }
        Ok(modules)
    }
}

/// A new program's stack holds its arguments, its environment and then the vector.
fn auxv_on_stack(session: &mut Session) -> Result<Option<Vec<u8>>, Error> {
    let top = session.position().map_or(GuestAddr::NULL, |halt| halt.registers.sp());
    let mut stack = vec![0; MOST_POINTERS];
    let length = session.read_memory(top, &mut stack)?;
    let words = stack[..length].as_chunks::<8>().0.get(1..).unwrap_or_default();
    let pairs =
        words.splitn(3, |word| *word == [0; 8]).nth(2).unwrap_or_default().as_chunks::<2>().0;
    let end = pairs.iter().position(|[kind, _]| *kind == [0; 8]);
    Ok(end.map(|end| pairs[..=end].as_flattened().as_flattened().into()))
}

/// The entries by which gdb finds the program and its loader, where the real vector is not at hand.
fn made_up_auxv(program: &Module, loader: Option<&Module>) -> Vec<u8> {
    let headers = &program.headers;
    let vector = [
        [AT_PHDR, program.address(headers.table).0],
        [AT_PHENT, 56],
        [AT_PHNUM, headers.segments],
        [AT_BASE, loader.map_or(0, |it| it.bias)],
        [AT_ENTRY, program.address(headers.entry).0],
        [0, 0],
    ];
    // Without a table in memory, gdb goes by the entry alone.
    let words = vector[if headers.table == 0 { 3 } else { 0 }..].as_flattened();
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}
