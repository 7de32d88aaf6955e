//! Compresses the pieces of programs and libraries on several threads. A short run is mostly that.

use std::collections::VecDeque;
use std::thread::{Builder, Scope};

use crossbeam::channel::{Receiver, Sender, bounded, unbounded};
use pinball_format::event::Source;
use pinball_format::{
    Compression, PackedPiece, PieceBuffers, PieceCache, PiecePacker, WriteError, Writer,
};

use crate::launch::cores;

/// The one thread that reads and writes the pieces cannot feed more.
const MOST_THREADS: usize = 4;
/// More pieces on their way would only need fresh memory.
const PENDING_PER_THREAD: usize = 2;

struct Order<'env> {
    at: Source,
    buffers: PieceBuffers,
    cache: Option<&'env dyn PieceCache>,
    packed: Sender<PackedPiece>,
}

impl Order<'_> {
    fn fill(self, packer: &mut PiecePacker) {
        // Nobody waits for it if the writing thread has panicked.
        let _ = self.packed.send(packer.pack(self.at, self.buffers, self.cache));
    }
}

/// The thread that owns it packs too, whenever it would wait.
pub struct Packing<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    cache: &'env dyn PieceCache,
    compression: Compression,
    own_packer: PiecePacker,
    cores: usize,
    /// Whether the program needs no core now. Otherwise one is left to it.
    is_program_idle: Box<dyn Fn() -> bool + 'scope>,
    /// With the owner's.
    threads: usize,
    orders: (Sender<Order<'env>>, Receiver<Order<'env>>),
    /// The oldest first.
    pending: VecDeque<(Source, Receiver<PackedPiece>)>,
    /// Those of pieces that have been stored.
    buffers: Vec<PieceBuffers>,
}

impl<'scope, 'env> Packing<'scope, 'env> {
    pub fn new(
        scope: &'scope Scope<'scope, 'env>,
        cache: &'env dyn PieceCache,
        compression: Compression,
        is_program_idle: impl Fn() -> bool + 'scope,
    ) -> Self {
        Self {
            scope,
            cache,
            compression,
            own_packer: PiecePacker::new(compression),
            cores: cores(),
            is_program_idle: Box::new(is_program_idle),
            threads: 1,
            orders: unbounded(),
            pending: VecDeque::new(),
            buffers: Vec::new(),
        }
    }

    pub fn has(&self, at: Source) -> bool {
        self.pending.iter().any(|(pending, _)| *pending == at)
    }

    pub fn is_full(&self) -> bool {
        self.pending.len() + 1 >= self.most_threads() * PENDING_PER_THREAD
    }

    /// Memory to read the next piece into.
    pub fn spare_buffers(&mut self) -> PieceBuffers {
        self.buffers.pop().unwrap_or_default()
    }

    /// `is_common` if other pinballs are likely to have the piece too.
    pub fn add(&mut self, at: Source, buffers: PieceBuffers, is_common: bool) {
        let ((packed, result), cache) = (bounded(1), is_common.then_some(self.cache));
        self.pending.push_back((at, result));
        self.orders.0.send(Order { at, buffers, cache, packed }).expect("we have a receiver");
        self.start_thread_if_useful();
    }

    fn most_threads(&self) -> usize {
        (self.cores - usize::from(!(self.is_program_idle)())).clamp(self.threads, MOST_THREADS)
    }

    fn start_thread_if_useful(&mut self) {
        if self.threads < self.most_threads() && self.orders.0.len() > 1 {
            self.threads += 1;
            let (orders, compression) = (self.orders.1.clone(), self.compression);
            // Without the thread, the others do its share.
            let _ = Builder::new().spawn_scoped(self.scope, move || {
                let mut packer = PiecePacker::new(compression);
                orders.into_iter().for_each(|order| order.fill(&mut packer));
            });
        }
    }

    /// Waits for the oldest piece, and stores it. Returns false if there is none.
    pub fn store_next(&mut self, writer: &mut Writer) -> Result<bool, WriteError> {
        let Some(piece) = self.take() else { return Ok(false) };
        writer.store_packed(&piece)?;
        self.buffers.push(piece.buffers);
        Ok(true)
    }

    fn take(&mut self) -> Option<PackedPiece> {
        let (_, result) = self.pending.pop_front()?;
        while result.is_empty()
            && let Ok(order) = self.orders.1.try_recv()
        {
            order.fill(&mut self.own_packer);
        }
        Some(result.recv().expect("packing does not panic"))
    }
}
