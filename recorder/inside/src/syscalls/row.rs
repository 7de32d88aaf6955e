//! The words in which the table describes a system call: what the kernel reads and writes, and
//! whether the call may block. Sizes are those of the kernel's types.

use alloc::vec::Vec;

use linux_raw_sys::general::pollfd;
use pinball_engine::sys::{Errno, Sysno};
use pinball_guest::GuestAddr;

use super::reply::Reply;
use crate::state::Task;

/// One call that the guest makes.
pub struct Call {
    /// All of `rax`.
    pub number: u64,
    pub row: &'static Row,
    pub arguments: [u64; 6],
    /// The row's path; empty if it has none, or that cannot be read.
    pub path: Vec<u8>,
}

impl Call {
    #[inline]
    pub fn address(&self, argument: usize) -> GuestAddr {
        GuestAddr(self.arguments[argument])
    }

    #[inline]
    pub fn fd(&self, argument: usize) -> i32 {
        self.arguments[argument] as i32
    }

    /// The arguments, with 0 for the registers that the call does not use.
    #[inline]
    pub fn used_arguments(&self) -> [u64; 6] {
        core::array::from_fn(|at| if at < self.row.arity.into() { self.arguments[at] } else { 0 })
    }
}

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
    /// The `revents` of each `pollfd`, in an array whose length is the next argument.
    Polled,
    /// The result, spread over an array of `iovec` whose length is the next argument.
    Scattered,
}

impl Len {
    /// The most that may be written through argument `at`. `stated` reads a `socklen_t`.
    #[inline]
    pub fn capacity(
        self,
        at: usize,
        given: &[u64; 6],
        stated: impl FnOnce(GuestAddr) -> u32,
    ) -> u64 {
        let int = |at: usize| u64::from(given[at] as u32);
        match self {
            Self::Fixed(size) => size.into(),
            Self::Returned(most, 1, extra) => given[usize::from(most)].saturating_add(extra.into()),
            Self::Counted(count, each, extra) | Self::Returned(count, each, extra) => {
                int(count.into()) * u64::from(each) + u64::from(extra)
            }
            Self::Stated(length) => stated(GuestAddr(given[usize::from(length)])).into(),
            Self::DescriptorSet => int(0).div_ceil(64) * 8,
            Self::Polled => int(at + 1) * size_of::<pollfd>() as u64,
            Self::Scattered => 0,
        }
    }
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
    /// It may wait for the server of a file system, or for a socket that lingers.
    Seldom,
    /// It does so too, unless its descriptor is for something other than a regular file.
    OnStreams,
    Perhaps,
}

pub type Handler = fn(&mut Task, &Call) -> Reply;

#[derive(Clone, Copy)]
pub struct Row {
    pub number: Sysno,
    pub arity: u8,
    /// `None` if the row says all that there is to say.
    pub handler: Option<Handler>,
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
    /// The argument with the flags of a receive, which can discard the data that it counts.
    pub receive_flags: Option<u8>,
    outputs: [Option<Output>; 4],
    pub denial: Option<(Errno, &'static str)>,
}

pub const fn row(number: Sysno, arity: u8) -> Row {
    Row {
        number,
        arity,
        handler: None,
        blocks: Blocks::Never,
        on_descriptor: false,
        changes: None,
        path: None,
        input: None,
        futexes: 0,
        gathers: None,
        mask: None,
        receive_flags: None,
        outputs: [None; 4],
        denial: None,
    }
}

impl Row {
    pub const fn by(self, handler: Handler) -> Self {
        Self { handler: Some(handler), ..self }
    }

    #[inline]
    pub fn outputs(&self) -> impl Iterator<Item = &Output> {
        self.outputs.iter().map_while(Option::as_ref)
    }

    pub const fn receives(self, flags: u8) -> Self {
        Self { receive_flags: Some(flags), ..self }
    }

    pub const fn may_block(self) -> Self {
        Self { blocks: Blocks::Perhaps, ..self }
    }

    pub const fn on_file(self) -> Self {
        if matches!(self.blocks, Blocks::Never) {
            Self { blocks: Blocks::Seldom, ..self }
        } else {
            self
        }
    }

    /// No other thread may run between the call and what its handler does next.
    pub const fn never_blocks(self) -> Self {
        Self { blocks: Blocks::Never, ..self }
    }

    pub const fn fd(self) -> Self {
        Self { on_descriptor: true, ..self.on_file() }
    }

    pub const fn stream(self) -> Self {
        Self { blocks: Blocks::OnStreams, ..self.fd() }
    }

    pub const fn changes(self, argument: u8) -> Self {
        Self { changes: Some(argument), ..self }
    }

    pub const fn path(self, argument: u8) -> Self {
        Self { path: Some(argument), ..self.on_file() }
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
