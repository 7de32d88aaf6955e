//! Every system call is a row: what the kernel writes, and whether the call may block. Sizes are
//! those of the kernel's types. A call with no row is denied.

pub mod denied;
mod files;
pub mod ioctl;
mod network;
mod process;

use pinball_engine::sys::{Errno, Sysno};

use crate::calls::{Call, Reply};
use crate::task::Task;

/// How many bytes the kernel writes through a pointer. Arguments are numbered from 0.
#[derive(Clone, Copy)]
pub enum Len {
    Fixed(u32),
    /// An argument times a size, plus a size.
    Counted(u8, u32, u32),
    /// The result times a size plus a size, and no more than if the result were this argument.
    Returned(u8, u32, u32),
    /// As many as the `socklen_t` that this argument points to says, before and after.
    Stated(u8),
    /// An `fd_set` for as many descriptors as the first argument says.
    DescriptorSet,
    /// The result, spread over an array of `iovec` whose length is the next argument.
    Scattered,
}

pub const fn size<T>() -> Len {
    Len::Fixed(size_of::<T>() as u32)
}

pub const fn returned(most: u8) -> Len {
    Len::Returned(most, 1, 0)
}

pub const INT: Len = Len::Fixed(4);
pub const WORD: Len = Len::Fixed(8);
/// A `timespec` or `timeval`.
pub const TIME: Len = Len::Fixed(16);

#[derive(Clone, Copy)]
pub struct Output {
    pub argument: u8,
    pub length: Len,
    /// It may be written although the call fails.
    pub always: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Blocks {
    Never,
    /// Unless its descriptor is for a regular file.
    OnStreams,
    Perhaps,
}

pub type Handler = fn(&mut Task, &Call) -> Reply;

#[derive(Clone, Copy)]
pub struct Row {
    pub number: Sysno,
    pub arity: u8,
    pub handler: Handler,
    pub blocks: Blocks,
    /// The first argument is a descriptor.
    pub on_descriptor: bool,
    /// The argument that is the descriptor of a file that the call changes.
    pub changes: Option<u8>,
    /// The argument that is a path worth showing.
    pub path: Option<u8>,
    /// The pointer and the length of an input that can be longer than a page, and the bytes of a
    /// header that the length leaves out.
    pub input: Option<(u8, u8, u8)>,
    /// As bits: the arguments that name a futex, which the kernel need not read.
    pub futexes: u8,
    /// The argument that is an array of `iovec` to read, whose length is the next argument.
    pub gathers: Option<u8>,
    /// The argument that points to a signal mask for the time of the call.
    pub mask: Option<u8>,
    pub outputs: [Option<Output>; 4],
    pub denial: Option<(Errno, &'static str)>,
}

pub const fn row(number: Sysno, arity: u8) -> Row {
    Row {
        number,
        arity,
        handler: Task::perform,
        blocks: Blocks::Never,
        on_descriptor: false,
        changes: None,
        path: None,
        input: None,
        futexes: 0,
        gathers: None,
        mask: None,
        outputs: [None; 4],
        denial: None,
    }
}

impl Row {
    pub const fn by(self, handler: Handler) -> Self {
        Self { handler, ..self }
    }

    pub const fn may_block(self) -> Self {
        Self { blocks: Blocks::Perhaps, ..self }
    }

    pub const fn fd(self) -> Self {
        Self { on_descriptor: true, ..self }
    }

    pub const fn stream(self) -> Self {
        Self { blocks: Blocks::OnStreams, ..self.fd() }
    }

    pub const fn changes(self, argument: u8) -> Self {
        Self { changes: Some(argument), ..self }
    }

    pub const fn path(self, argument: u8) -> Self {
        Self { path: Some(argument), ..self }
    }

    pub const fn reads(self, pointer: u8, length: u8) -> Self {
        self.reads_with_header(pointer, length, 0)
    }

    pub const fn reads_with_header(self, pointer: u8, length: u8, header: u8) -> Self {
        Self { input: Some((pointer, length, header)), ..self }
    }

    pub const fn futex(self, argument: u8) -> Self {
        Self { futexes: self.futexes | 1 << argument, ..self }
    }

    pub const fn gathers(self, argument: u8) -> Self {
        Self { gathers: Some(argument), ..self }
    }

    pub const fn masks(self, argument: u8) -> Self {
        Self { mask: Some(argument), ..self.may_block() }
    }

    pub const fn writes(self, argument: u8, length: Len) -> Self {
        self.with(Output { argument, length, always: false })
    }

    pub const fn always_writes(self, argument: u8, length: Len) -> Self {
        self.with(Output { argument, length, always: true })
    }

    /// A socket address, whose length is behind the next argument.
    pub const fn writes_sized(self, argument: u8) -> Self {
        self.writes(argument, Len::Stated(argument + 1)).always_writes(argument + 1, INT)
    }

    const fn with(mut self, output: Output) -> Self {
        let mut free = 0;
        while self.outputs[free].is_some() {
            free += 1;
        }
        self.outputs[free] = Some(output);
        self
    }

    pub const fn deny(self, errno: Errno, why: &'static str) -> Self {
        Self { denial: Some((errno, why)), ..self }
    }
}

const NUMBERS: usize = 512;

static BY_NUMBER: [Option<&Row>; NUMBERS] = {
    let families = [files::ROWS, network::ROWS, process::ROWS, denied::ROWS];
    let (mut table, mut family) = ([None; NUMBERS], 0);
    while family < families.len() {
        let mut index = 0;
        while index < families[family].len() {
            let row = &families[family][index];
            assert!(table[row.number as usize].is_none(), "a call has two rows");
            table[row.number as usize] = Some(row);
            index += 1;
        }
        family += 1;
    }
    table
};

/// The kernel looks at the low half of `rax` only.
#[inline]
pub fn find(number: u64) -> Option<&'static Row> {
    *BY_NUMBER.get(number as u32 as usize)?
}
