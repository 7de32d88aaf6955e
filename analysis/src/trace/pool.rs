//! Threads that compress chunks, and hand them back in order.

use std::collections::VecDeque;
use std::{io, thread};

use crossbeam::channel::{Receiver, Sender, bounded, unbounded};

type Job<T> = (Vec<u8>, Sender<io::Result<T>>);

pub struct Pool<T> {
    jobs: Sender<Job<T>>,
    results: VecDeque<Receiver<io::Result<T>>>,
    /// The most chunks in flight, which bounds memory.
    window: usize,
}

impl<T: Send + 'static> Pool<T> {
    /// The threads end once the pool is dropped.
    pub fn new(threads: usize, compress: fn(&[u8]) -> io::Result<T>) -> io::Result<Self> {
        let (jobs, queue) = unbounded::<Job<T>>();
        for queue in std::iter::repeat_n(queue, threads) {
            thread::Builder::new().spawn(move || {
                queue.iter().try_for_each(|(chunk, result)| result.send(compress(&chunk)).ok())
            })?;
        }
        Ok(Self { jobs, results: VecDeque::new(), window: 2 * threads })
    }

    /// Queues a chunk. If too many are in flight, waits for the oldest and returns it.
    pub fn submit(&mut self, chunk: Vec<u8>) -> io::Result<Option<T>> {
        let (sender, result) = bounded(1);
        self.jobs.send((chunk, sender)).map_err(|_| stopped())?;
        self.results.push_back(result);
        if self.results.len() > self.window { self.oldest() } else { Ok(None) }
    }

    pub fn oldest(&mut self) -> io::Result<Option<T>> {
        self.results.pop_front().map(|result| result.recv().map_err(|_| stopped())?).transpose()
    }
}

fn stopped() -> io::Error {
    io::Error::other("a compressing thread stopped")
}
