//! Replays whole pinballs: every process, each in a sandbox and a thread of its own.
//!
//! Only a few sandboxes run at once, and the output that waits for its turn is bounded. The first
//! failure ends them all.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Builder, Scope};

use pinball_protocol::{Goal, Halt, Output, Reason};

use crate::output::{Merger, Sink};
use crate::{Error, Listener, Recording, Session};

/// A process that is this far ahead with its output waits for the others.
const MOST_HELD_OUTPUT: usize = 32 << 20;
/// Threads that unpack files ahead. More would wait for each other to write.
const MOST_UNPACKERS: usize = 3;

/// Passes on the output of one process.
struct Only<'a>(u32, Sink<'a>);

impl Listener for Only<'_> {
    fn output(&mut self, output: Output, data: &[u8]) -> Result<(), Error> {
        if output.process == self.0 { self.1(output, data).map_err(Error::Output) } else { Ok(()) }
    }
}

/// Lets `run` replay one process, with its output going to `sink`.
pub fn replay_one<T>(
    recording: &Arc<Recording>,
    process: u32,
    sink: Sink,
    run: impl FnOnce(&mut Session, &mut dyn Listener) -> Result<T, Error>,
) -> Result<T, Error> {
    run(&mut Session::open(recording, process)?, &mut Only(process, sink))
}

/// How many processes, or threads of one, replay at once by default.
pub fn default_jobs() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Replays every process, and returns where the first one ended.
pub fn replay_all(recording: &Arc<Recording>, jobs: usize, sink: Sink) -> Result<Halt, Error> {
    let (manifest, first) = (recording.pinball().manifest(), recording.first_process());
    let others =
        manifest.processes.iter().filter(|it| it.is_root && it.index != first).map(|it| it.index);
    let started = BTreeSet::from_iter(others.clone().chain([first]));
    let mut merger = Merger::new(sink, manifest.window.map_or(0, |it| it.first_output));
    started.iter().for_each(|&root| merger.open(root));
    let state = State { merger, running: started.len(), started, failure: None };
    let tree = Tree { recording, jobs, state: Mutex::new(state), changed: Condvar::new() };
    let is_over = AtomicBool::new(false);
    let end = thread::scope(|scope| {
        for _ in 1..jobs.min(MOST_UNPACKERS + 1) {
            // Without the thread, each file is unpacked when it is needed.
            let _ = Builder::new()
                .spawn_scoped(scope, || recording.unpack_ahead(|| !is_over.load(Relaxed)));
        }
        for root in others {
            let tree = &tree;
            scope.spawn(move || tree.follow_root(scope, root));
        }
        let end = tree.follow_root(scope, first);
        is_over.store(true, Relaxed);
        end
    });
    let failure = tree.lock().failure.take();
    failure.map_or_else(|| end.ok_or_else(|| Error::sandbox("the first process did not end")), Err)
}

struct State<'a> {
    merger: Merger<'a>,
    /// The sandboxes that are not waiting. A parent that is ahead must not start all its children at once.
    running: usize,
    started: BTreeSet<u32>,
    failure: Option<Error>,
}

struct Tree<'a, 's> {
    recording: &'a Arc<Recording>,
    jobs: usize,
    state: Mutex<State<'s>>,
    changed: Condvar,
}

struct Branch<'t, 'a, 's>(&'t Tree<'a, 's>, u32);

impl Listener for Branch<'_, '_, '_> {
    fn output(&mut self, output: Output, data: &[u8]) -> Result<(), Error> {
        let Self(tree, source) = *self;
        let mut state = tree.lock();
        if state.failure.is_some() {
            return Err(another_failed());
        }
        let held = state.merger.held;
        state.merger.push(source, output, data).map_err(Error::Output)?;
        if state.merger.held < held {
            tree.changed.notify_all();
        }
        tree.wait_while(state, |state| {
            state.merger.held > MOST_HELD_OUTPUT && state.merger.is_holding(source)
        })
        .map(drop)
    }
}

/// Ends the other replays. Only the first failure is reported.
fn another_failed() -> Error {
    Error::sandbox("another process failed")
}

impl<'s> Tree<'_, 's> {
    fn lock(&self) -> MutexGuard<'_, State<'s>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets another sandbox run in place of the caller's while `must_wait` holds.
    fn wait_while<'g>(
        &self,
        mut state: MutexGuard<'g, State<'s>>,
        must_wait: impl Fn(&State) -> bool,
    ) -> Result<MutexGuard<'g, State<'s>>, Error> {
        state.running -= 1;
        if must_wait(&state) {
            self.changed.notify_all();
            let waits = |state: &mut State| state.failure.is_none() && must_wait(state);
            state = self.changed.wait_while(state, waits).unwrap_or_else(PoisonError::into_inner);
        }
        state.running += 1;
        if state.failure.is_some() { Err(another_failed()) } else { Ok(state) }
    }

    fn follow_root<'t>(&'t self, scope: &'t Scope<'t, '_>, root: u32) -> Option<Halt> {
        let admitted = self.wait_while(self.lock(), |state| state.running > self.jobs).map(drop);
        self.follow(scope, root, admitted.and_then(|()| Session::start(self.recording, root)))
    }

    fn follow<'t>(
        &'t self,
        scope: &'t Scope<'t, '_>,
        stream: u32,
        session: Result<Session, Error>,
    ) -> Option<Halt> {
        let ended = session.and_then(|session| self.run(scope, session));
        let mut state = self.lock();
        state.running -= 1;
        self.changed.notify_all();
        let closed = |halt| match state.failure {
            None => state.merger.close(stream).map(|()| halt).map_err(Error::Output),
            Some(_) => Ok(halt),
        };
        ended.and_then(closed).map_err(|error| _ = state.failure.get_or_insert(error)).ok()
    }

    fn run<'t>(&'t self, scope: &'t Scope<'t, '_>, mut session: Session) -> Result<Halt, Error> {
        let mut listener = Branch(self, session.stream());
        session.use_cores(self.jobs)?;
        loop {
            let halt = session.advance(Goal::default(), &mut listener)?;
            match halt.reason {
                Reason::Forked(child) if self.admit(&session, child)? => {
                    let copy = session
                        .fork()
                        .and_then(|mut copy| copy.change_stream(child).map(|()| copy));
                    scope.spawn(move || self.follow(scope, child, copy));
                }
                Reason::LeftStream(child) => self.start_afresh(scope, &session, child)?,
                _ if session.is_over() => {
                    // A `vfork` child can outlive the thread that would have logged that it left the stream.
                    let processes = &self.recording.pinball().manifest().processes;
                    for orphan in
                        processes.iter().filter(|it| it.born_in == Some(listener.1) && !it.forked)
                    {
                        self.start_afresh(scope, &session, orphan.index)?;
                    }
                    return Ok(halt);
                }
                _ => {}
            }
        }
    }

    fn start_afresh<'t>(
        &'t self,
        scope: &'t Scope<'t, '_>,
        parent: &Session,
        child: u32,
    ) -> Result<(), Error> {
        if self.admit(parent, child)? {
            scope.spawn(move || self.follow(scope, child, Session::start(self.recording, child)));
        }
        Ok(())
    }

    /// Waits until a child may start. False if it has no stream, or has started already.
    fn admit(&self, parent: &Session, child: u32) -> Result<bool, Error> {
        let mut state = self.lock();
        if !parent.has_stream(child) || !state.started.insert(child) {
            return Ok(false);
        }
        let mut state = self.wait_while(state, |state| state.running > self.jobs)?;
        state.running += 1;
        state.merger.open(child);
        Ok(true)
    }
}
