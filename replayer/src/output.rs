//! Puts the outputs of processes that replay side by side back into their recorded order.
//!
//! An output is passed on only when no earlier one can still come.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use pinball_protocol::Output;

/// Takes the replayed output.
pub type Sink<'a> = &'a mut (dyn FnMut(Output, &[u8]) -> io::Result<()> + Send);

struct Waiting {
    output: Output,
    data: Vec<u8>,
}

impl Waiting {
    fn cost(&self) -> usize {
        self.data.len() + size_of::<Self>()
    }
}

#[derive(Default)]
struct Queue {
    outputs: VecDeque<Waiting>,
    is_closed: bool,
}

/// Sequence numbers can have gaps, so an output is due if it has the next number, or else if it has
/// the lowest and no stream can still bring a lower one.
pub(crate) struct Merger<'a> {
    sink: Sink<'a>,
    queues: BTreeMap<u32, Queue>,
    first: u64,
    next: u64,
    /// The memory that waiting outputs take.
    pub held: usize,
}

impl<'a> Merger<'a> {
    /// Outputs before the sequence number `first` are dropped.
    pub fn new(sink: Sink<'a>, first: u64) -> Self {
        Self { sink, queues: BTreeMap::new(), first, next: first, held: 0 }
    }

    pub fn open(&mut self, source: u32) {
        self.queues.insert(source, Queue::default());
    }

    pub fn close(&mut self, source: u32) -> io::Result<()> {
        self.queues.entry(source).or_default().is_closed = true;
        self.release()
    }

    pub fn is_holding(&self, source: u32) -> bool {
        self.queues.get(&source).is_some_and(|queue| !queue.outputs.is_empty())
    }

    pub fn push(&mut self, source: u32, output: Output, data: &[u8]) -> io::Result<()> {
        let sequence = output.sequence;
        if sequence < self.first {
            return Ok(());
        } else if self.held == 0 && (sequence <= self.next || self.queues.len() == 1) {
            self.next = self.next.max(sequence.saturating_add(1));
            return (self.sink)(output, data);
        }
        let waiting = Waiting { output, data: data.into() };
        self.held += waiting.cost();
        self.queues.entry(source).or_default().outputs.push_back(waiting);
        self.release()
    }

    fn release(&mut self) -> io::Result<()> {
        loop {
            self.queues.retain(|_, queue| !queue.is_closed || !queue.outputs.is_empty());
            let is_settled = self.queues.values().all(|queue| !queue.outputs.is_empty());
            let first = self.queues.values_mut().min_by_key(|queue| {
                queue.outputs.front().map_or(u64::MAX, |it| it.output.sequence)
            });
            let is_due = |it: &mut Waiting| is_settled || it.output.sequence <= self.next;
            let Some(due) = first.and_then(|queue| queue.outputs.pop_front_if(is_due)) else {
                return Ok(());
            };
            self.held -= due.cost();
            self.next = self.next.max(due.output.sequence.saturating_add(1));
            (self.sink)(due.output, &due.data)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use pinball_format::event::Standard;

    use super::*;

    fn output(sequence: u64) -> Output {
        Output { process: 0, count: Default::default(), sequence, stream: Standard::Out }
    }

    #[test]
    fn outputs_come_in_sequence_across_a_gap() {
        let mut seen = Vec::<u8>::new();
        let mut sink = |_, data: &[u8]| {
            seen.extend(data);
            Ok(())
        };
        let mut merger = Merger::new(&mut sink, 0);
        merger.open(0);
        merger.open(1);
        merger.push(1, output(1), b"b").unwrap();
        merger.push(1, output(4), b"d").unwrap();
        merger.close(1).unwrap();
        merger.push(0, output(0), b"a").unwrap();
        assert!(merger.is_holding(1));
        merger.push(0, output(3), b"c").unwrap();
        assert_eq!(merger.held, 0);
        assert_eq!(seen, b"abcd");
    }
}
