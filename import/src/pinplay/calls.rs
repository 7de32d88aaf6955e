//! What PinPlay leaves out and only a replay can tell: which calls were made, what they printed,
//! and the exit status.

use pinball_format::event::{Registers, Span, Standard};

use super::error::ProbeError;

const WRITE: u64 = 1;
const WRITEV: u64 = 20;
const EXIT: u64 = 60;
const EXIT_GROUP: u64 = 231;
const MAX_IOVECS: u64 = 1024;

/// A replay of a first draft of the import. The counts that it is given must never go down.
pub trait Probe {
    /// Runs to `count`, and returns the registers of `thread`, which runs the next instruction.
    /// A switch to it may still be due at that count.
    fn registers_at(&mut self, count: u64, thread: u32) -> Result<Registers, ProbeError>;

    /// Reads guest memory, as it is at the last count given.
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), ProbeError>;
}

/// A system call, as the registers before it give it.
#[derive(Clone, Copy)]
pub struct Call {
    pub number: u64,
    pub arguments: [u64; 6],
}

impl Call {
    pub fn at(probe: &mut dyn Probe, count: u64, thread: u32) -> Result<Self, ProbeError> {
        let Registers([rax, _, rdx, _, _, _, rsi, rdi, r8, r9, r10, ..]) =
            probe.registers_at(count, thread)?;
        Ok(Self { number: rax, arguments: [rdi, rsi, rdx, r10, r8, r9] })
    }

    /// The status of an exit, and whether it is the whole process's.
    pub fn exit(&self) -> Option<(u8, bool)> {
        matches!(self.number, EXIT | EXIT_GROUP)
            .then_some((self.arguments[0] as u8, self.number == EXIT_GROUP))
    }

    /// What went to descriptor 1 or 2, if the call returned `written`.
    pub fn output(
        &self,
        probe: &mut dyn Probe,
        written: u64,
    ) -> Result<Vec<(Standard, Span)>, ProbeError> {
        let [descriptor, address, iovecs, ..] = self.arguments;
        let stream = match descriptor as u32 {
            1 => Standard::Out,
            2 => Standard::Error,
            _ => return Ok(Vec::new()),
        };
        let buffers = match self.number {
            WRITE => vec![[address, written]],
            WRITEV if iovecs <= MAX_IOVECS => read_iovecs(probe, address, iovecs as usize)?,
            _ => Vec::new(),
        };
        let mut left = written;
        let spans = buffers.into_iter().map(|[start, length]| {
            let length = length.min(left);
            left -= length;
            (stream, Span { start, length })
        });
        Ok(spans.filter(|(_, span)| span.length != 0).collect())
    }
}

fn read_iovecs(
    probe: &mut dyn Probe,
    address: u64,
    count: usize,
) -> Result<Vec<[u64; 2]>, ProbeError> {
    let mut iovecs = vec![[[0; 8]; 2]; count];
    probe.read(address, iovecs.as_flattened_mut().as_flattened_mut())?;
    Ok(iovecs.into_iter().map(|iovec| iovec.map(u64::from_le_bytes)).collect())
}
