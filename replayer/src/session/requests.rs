//! What can be asked of a sandbox, or told to it, between two runs. Each call is one round trip.

use std::os::fd::BorrowedFd;

use pinball_format::event::{Span, Task, Vectors};
use pinball_guest::{Count, GuestAddr};
use pinball_protocol::condition::Condition;
use pinball_protocol::{
    Diversion, Halt, Mapping, Observation, Reply, Request, Reuse, Thread, Touches, Translation,
    Watchpoint,
};

use super::{Listener, Session, SliceCounts, out_of_turn};
use crate::Error;

impl Session {
    pub(super) fn ask(&mut self, request: &Request) -> Result<Reply<'_>, Error> {
        self.sandbox.sender.send(request, None)?;
        self.sandbox.receiver.receive()
    }

    pub(super) fn tell(
        &mut self,
        request: &Request,
        attached: Option<BorrowedFd>,
    ) -> Result<(), Error> {
        self.sandbox.sender.send(request, attached)?;
        self.sandbox.receiver.receive().map(drop)
    }

    /// The live tasks of the stream.
    pub fn threads(&mut self) -> Result<Vec<Thread>, Error> {
        let Reply::Threads(threads) = self.ask(&Request::Threads)? else { return out_of_turn() };
        Ok(threads)
    }

    /// A task's x87, vector and mask registers.
    pub fn vectors(&mut self, task: Task) -> Result<Vectors<'_>, Error> {
        let Reply::Vectors(vectors) = self.ask(&Request::Vectors(task))? else {
            return out_of_turn();
        };
        Ok(vectors)
    }

    /// The guest's mappings, in rising order.
    pub fn mappings(&mut self) -> Result<Vec<Mapping>, Error> {
        let Reply::Mappings(mappings) = self.ask(&Request::Mappings)? else { return out_of_turn() };
        Ok(mappings)
    }

    /// What the translator makes of the code at `rip`, if there is any.
    pub fn translation(&mut self) -> Result<Option<Translation>, Error> {
        let Reply::Translation(made) = self.ask(&Request::Translation)? else {
            return out_of_turn();
        };
        Ok(made)
    }

    /// Chooses what runs report from here on.
    pub fn observe(&mut self, observation: Observation) -> Result<(), Error> {
        self.tell(&Request::Observe(observation), None)
    }

    /// Replaces the breakpoints. The first `ignored` hits of any of them do not stop.
    pub fn set_breakpoints(
        &mut self,
        addresses: Vec<GuestAddr>,
        ignored: u64,
    ) -> Result<(), Error> {
        self.tell(&Request::Breakpoints { addresses, ignored }, None)
    }

    /// Replaces the addresses at which [`Listener::probe`] is called.
    pub fn set_probes(&mut self, addresses: Vec<GuestAddr>) -> Result<(), Error> {
        self.tell(&Request::Probes(addresses), None)
    }

    /// Replaces the conditions of breakpoints and probes.
    pub fn set_conditions(
        &mut self,
        conditions: Vec<(GuestAddr, Vec<Condition>)>,
    ) -> Result<(), Error> {
        self.tell(&Request::Conditions(conditions), None)
    }

    /// Replaces the watchpoints.
    pub fn set_watchpoints(&mut self, watchpoints: Vec<Watchpoint>) -> Result<(), Error> {
        self.tell(&Request::Watchpoints(watchpoints), None)
    }

    /// With tallied blocks: gives `listener` the trace with all their runs so far.
    pub(crate) fn tally(&mut self, listener: &mut dyn Listener) -> Result<(), Error> {
        self.sandbox.sender.send(&Request::Tally, None)?;
        while let Reply::Trace(words) = self.sandbox.receiver.receive()? {
            listener.trace(self.sandbox.receiver.trace(words)?)?;
        }
        Ok(())
    }

    /// With counted blocks: runs end a slice at each of these counts of the process, and go on.
    /// They must rise, and the next run's goal must not come before the last.
    pub fn set_slice_ends(&mut self, ends: Vec<Count>) -> Result<(), Error> {
        self.tell(&Request::SliceEnds(self.process, ends), None)
    }

    /// With counted blocks: ends a slice here.
    pub fn end_slice(&mut self, listener: &mut dyn Listener) -> Result<(), Error> {
        let Reply::Counts(count, packed) = self.ask(&Request::TakeCounts)? else {
            return out_of_turn();
        };
        listener.slice(count, SliceCounts::new(packed))
    }

    /// With counted blocks: the address of the branch that each number stands for, from 1.
    pub fn block_names(&mut self) -> Result<Vec<GuestAddr>, Error> {
        let Reply::BlockNames(names) = self.ask(&Request::BlockNames)? else {
            return out_of_turn();
        };
        Ok(names)
    }

    /// With counted blocks: stretches of code that have run since the last call.
    /// An instruction's runs are the sum over the stretches that hold its address.
    pub fn take_runs(&mut self) -> Result<Vec<(Span, u64)>, Error> {
        let Reply::Runs(runs) = self.ask(&Request::TakeRuns)? else { return out_of_turn() };
        Ok(runs)
    }

    /// With modelled blocks: what the models have counted since the last call.
    pub fn take_reuse(&mut self) -> Result<Reuse, Error> {
        let Reply::Reuse(reuse) = self.ask(&Request::TakeReuse)? else { return out_of_turn() };
        Ok(reuse)
    }

    /// Makes a change that leaves the recording behind. Returns the halt of a run or a failure.
    pub(crate) fn divert(
        &mut self,
        change: Diversion,
        listener: &mut dyn Listener,
    ) -> Result<Option<Halt>, Error> {
        self.sandbox.sender.send(&Request::Divert(change), None)?;
        loop {
            match self.sandbox.receiver.receive()? {
                Reply::Output(output, data) => listener.output(output, data)?,
                Reply::Halted(halt) => return Ok(Some(halt)),
                _ => return Ok(None),
            }
        }
    }

    /// Notes from here on which memory the guest and its outputs use.
    pub fn track_touches(&mut self) -> Result<(), Error> {
        self.tell(&Request::TrackTouches, None)
    }

    /// What has been used since [`Self::track_touches`].
    pub fn touches(&mut self) -> Result<Touches, Error> {
        let Reply::Touches(touches) = self.ask(&Request::Touches)? else { return out_of_turn() };
        Ok(touches)
    }
}
