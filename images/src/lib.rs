//! The freestanding programs that share a process with a guest. Internal to `pinball`.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;

use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use object::LittleEndian as LE;
use object::elf::{ET_EXEC, FileHeader64, PF_X, PT_LOAD, ProgramHeader64};
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{Object, ObjectSymbol};

/// An image, as it was linked.
pub struct Image {
    name: &'static str,
    bytes: &'static [u8],
}

/// An image as it lies in memory.
pub struct Loaded {
    /// From its base on, relocated.
    pub bytes: Vec<u8>,
    /// The addresses of its code.
    pub code: Range<u64>,
    /// The address of the function that was asked for.
    pub entry: u64,
}

/// Runs a program and logs it.
pub static RECORDER: Image = Image {
    name: "pinball-recorder",
    bytes: include_bytes!(concat!(env!("OUT_DIR"), "/pinball-recorder-inside")),
};

/// Replays a stream of events.
pub static REPLAYER: Image = Image {
    name: "pinball-replayer",
    bytes: include_bytes!(concat!(env!("OUT_DIR"), "/pinball-replayer-inside")),
};

/// The name under which the cache has the translations that these images make for a key of the engine's.
pub fn cache_key(snapshot_key: u64) -> u128 {
    let build = u64::from_le_bytes(*include_bytes!(concat!(env!("OUT_DIR"), "/build-id")));
    u128::from(build) << 64 | u128::from(snapshot_key)
}

/// Asks for a `memfd` that can be executed where `vm.memfd_noexec` is 1.
const MFD_EXEC: MFdFlags = MFdFlags::from_bits_retain(0x10);

/// What a user can do when the system refuses something that it takes to start an image.
pub fn remedy(error: &io::Error) -> &'static str {
    match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EMFILE) => "raise `ulimit -n`",
        Some(Errno::ENFILE) => "raise fs.file-max",
        Some(Errno::EAGAIN) => "raise `ulimit -u`, or the cgroup's pids.max",
        Some(Errno::EFBIG) => "raise `ulimit -f`: it needs files of a few MB in memory",
        Some(Errno::EACCES) => "it runs from a memfd, so vm.memfd_noexec must be 0 or 1",
        _ => "check `ulimit -a`: it needs a few descriptors, a process, and 6 GB of address space",
    }
}

impl Image {
    /// Does a loader's work, for a process that is not going to execute the image.
    ///
    /// # Panics
    /// If the image has no function of the name `entry`.
    pub fn loaded_at(&self, base: u64, entry: &str) -> Loaded {
        let file = ElfFile64::<LE>::parse(self.bytes).expect("the image is an ELF file");
        let (mut bytes, mut code) = (Vec::new(), 0..0);
        for segment in file.elf_program_headers().iter().filter(|it| it.p_type(LE) == PT_LOAD) {
            let (start, end) = (segment.p_vaddr(LE), segment.p_vaddr(LE) + segment.p_memsz(LE));
            bytes.resize(start as usize, 0);
            bytes.extend(segment.data(LE, self.bytes).expect("the image is whole"));
            bytes.resize(end as usize, 0);
            if segment.p_flags(LE).contains(PF_X) {
                code = base + start..base + end;
            }
        }
        // A static PIE has only relative relocations.
        for (at, relocation) in file.dynamic_relocations().into_iter().flatten() {
            let address = base.wrapping_add_signed(relocation.addend());
            bytes[at as usize..][..8].copy_from_slice(&address.to_le_bytes());
        }
        let entry = file.symbol_by_name(entry).expect("the image has its symbols").address();
        Loaded { bytes, code, entry: base + entry }
    }

    /// A file in memory that the kernel will load at `base`. It is closed on `execve`.
    pub fn placed_at(&self, base: u64) -> io::Result<File> {
        let created = match memfd_create(self.name, MFdFlags::MFD_CLOEXEC | MFD_EXEC) {
            // Before Linux 6.3 there is no such flag, and no need for it.
            Err(Errno::EINVAL) => memfd_create(self.name, MFdFlags::MFD_CLOEXEC),
            other => other,
        };
        let mut file = File::from(created?);
        let (head, rest) = self.bytes.split_at(4096);
        let mut head = head.to_vec();
        fix_address(&mut head, base).expect("the image starts with its ELF and program headers");
        file.write_all(&head)?;
        file.write_all(rest)?;
        Ok(file)
    }
}

/// Makes a position-independent program one with a fixed address. It still relocates itself.
fn fix_address(head: &mut [u8], base: u64) -> Result<(), ()> {
    let (header, rest) = object::pod::from_bytes_mut::<FileHeader64<LE>>(head)?;
    header.e_type.set(LE, ET_EXEC);
    header.e_entry.set(LE, header.e_entry.get(LE) + base);
    let count = header.e_phnum.get(LE).into();
    for segment in object::pod::slice_from_bytes_mut::<ProgramHeader64<LE>>(rest, count)?.0 {
        segment.p_vaddr.set(LE, segment.p_vaddr.get(LE) + base);
    }
    Ok(())
}
