//! The [checkpoints](pinball_link::checkpoint) that processes have handed over, and that are still to
//! be stored. They are taken a part at a time, so that events never wait long behind them.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use pinball_format::checkpoint::Label;
use pinball_format::limits::MAX_FRAME_BYTES;
use pinball_format::wire;
use pinball_link::Control;
use pinball_link::checkpoint::weight;

struct Waiting {
    stream: u32,
    file: File,
    size: u64,
    position: u64,
}

pub struct Backlog<'a> {
    control: &'a Control,
    files: VecDeque<Waiting>,
    bytes: Vec<u8>,
}

impl<'a> Backlog<'a> {
    pub fn new(control: &'a Control) -> Self {
        Self { control, files: VecDeque::new(), bytes: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub fn push(&mut self, stream: u32, file: File) {
        let size = file.metadata().map_or(0, |it| it.len());
        self.files.push_back(Waiting { stream, file, size, position: 0 });
    }

    /// Gives `store` the next part, if there is one. Once it returns false, all are dropped.
    pub fn store_part(&mut self, store: impl FnOnce(u32, &Label, &[u8]) -> bool) {
        let Some(waiting) = self.files.front_mut() else { return };
        let stream = waiting.stream;
        // A later checkpoint relies on the pages of earlier ones, so none may follow a lost part.
        let goes_on = !self.control.refuses_checkpoints.load(Relaxed)
            && waiting
                .read(&mut self.bytes)
                .is_some_and(|(label, body)| store(stream, &label, body));
        if !goes_on {
            self.control.refuses_checkpoints.store(true, Relaxed);
        }
        if let Some(done) = self.files.pop_front_if(|it| !goes_on || it.position >= it.size) {
            self.control.waiting_checkpoints.fetch_sub(weight(done.size), Relaxed);
        }
    }
}

impl Waiting {
    fn read<'b>(&mut self, bytes: &'b mut Vec<u8>) -> Option<(Label, &'b [u8])> {
        let mut lengths = [[0; 4]; 2];
        self.file.read_exact_at(lengths.as_flattened_mut(), self.position).ok()?;
        let [label, body] = lengths.map(|length| u32::from_le_bytes(length) as usize);
        (label <= u16::MAX.into() && body <= MAX_FRAME_BYTES)
            .then(|| bytes.resize(label + body, 0))?;
        self.file.read_exact_at(bytes, self.position + 8).ok()?;
        self.position += 8 + bytes.len() as u64;
        Some((wire::decode(&bytes[..label]).ok()?.0, &bytes[label..]))
    }
}
