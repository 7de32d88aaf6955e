//! `sendmsg`, `recvmsg` and their forms for many messages, whose buffers are named inside headers.

use alloc::vec::Vec;

use linux_raw_sys::general::UIO_MAXIOV;
use pinball_engine::sys::{self, Sysno};

use super::buffers::{Buffer, Scatter};
use super::{Call, Outcome, Reply};
use crate::descriptors::Target;
use crate::task::Task;

/// An `mmsghdr` as words: a `msghdr`, and the length of its message.
type Header = [u64; 8];
const NAME: usize = 0;
const NAME_LENGTH: usize = 1;
const VECTORS: usize = 2;
const VECTOR_COUNT: usize = 3;
const CONTROL: usize = 4;
const CONTROL_LENGTH: usize = 5;
const FLAGS: usize = 6;
const LENGTH: usize = 7;

fn is_batch(call: &Call) -> bool {
    matches!(call.row.number, Sysno::sendmmsg | Sysno::recvmmsg)
}

fn field(call: &Call, message: usize, word: usize) -> u64 {
    call.arguments[1].wrapping_add((size_of::<Header>() * message + 8 * word) as u64)
}

fn read_headers(task: &mut Task, call: &Call) -> sys::Result<Vec<Header>> {
    let count = if is_batch(call) { (call.arguments[2] as u32).min(UIO_MAXIOV) } else { 1 };
    let mut read = |index| {
        task.recorder
            .get(field(call, index, 0))
            .map(|[a, b, c, d, e, f, g]: [u64; 7]| [a, b, c, d, e, f, g, 0])
    };
    (0..count as usize).map(&mut read).collect()
}

/// How many messages a result stands for.
fn completed(call: &Call, outcome: Outcome) -> usize {
    outcome.value().map_or(0, |result| if is_batch(call) { result as usize } else { 1 })
}

pub fn send(task: &mut Task, call: &Call) -> Reply {
    let (mut headers, mut lists, mut arguments) =
        (read_headers(task, call)?, Vec::new(), call.arguments);
    if let (Target::Standard(stream), Some(first)) =
        (task.target_of(arguments[0] as i32), headers.first())
    {
        let vectors = task.vectors(first[VECTORS], first[VECTOR_COUNT])?;
        let flags = arguments[if is_batch(call) { 3 } else { 2 }];
        let outcome = task.output_vectors(stream, &vectors, |bytes| {
            (
                Sysno::sendto,
                [
                    arguments[0],
                    sys::input(bytes),
                    bytes.len() as u64,
                    flags,
                    first[NAME],
                    first[NAME_LENGTH],
                ],
            )
        })?;
        let Some(length) = outcome.value().filter(|_| is_batch(call)) else { return Ok(outcome) };
        return task
            .recorder
            .put(field(call, 0, LENGTH), &(length as u32))
            .map(|()| Outcome::Returned(1));
    }
    for header in &mut headers {
        lists.push(task.gather(header[VECTORS], header[VECTOR_COUNT])?);
        header[VECTORS] = sys::input(&*lists[lists.len() - 1]);
        for (pointer, length) in
            [(NAME, header[NAME_LENGTH] & 0xffff_ffff), (CONTROL, header[CONTROL_LENGTH])]
        {
            header[pointer] = task.input(header[pointer]..header[pointer].saturating_add(length));
        }
    }
    arguments[1] = sys::output(&mut *headers);
    let shares = task.must_share(call.row, arguments[0]);
    // SAFETY: it writes only to our copy of the headers.
    let outcome = unsafe { task.make(call.row.number, &arguments, shares) };
    for (index, header) in
        headers.iter().enumerate().take(completed(call, outcome)).filter(|_| is_batch(call))
    {
        task.recorder.put(field(call, index, LENGTH), &(header[LENGTH] as u32))?;
    }
    Ok(outcome)
}

pub fn receive(task: &mut Task, call: &Call) -> Reply {
    let (mut headers, mut arguments) = (read_headers(task, call)?, call.arguments);
    let shares = task.must_share(call.row, arguments[0]);
    let mut lent: Vec<(Buffer, Scatter, Buffer)> = Vec::new();
    for header in &mut headers {
        let name = task.lend(header[NAME], header[NAME_LENGTH] & 0x7fff_ffff, shares, true);
        let data = task.scatter(header[VECTORS], header[VECTOR_COUNT], shares)?;
        let control = task.lend(header[CONTROL], header[CONTROL_LENGTH], shares, true);
        (header[NAME], header[CONTROL]) = (name.pointer(), control.pointer());
        (header[VECTORS], header[VECTOR_COUNT]) =
            (sys::input(&*data.vectors), data.vectors.len() as u64);
        lent.push((name, data, control));
    }
    let timeout = task.lend(if is_batch(call) { arguments[4] } else { 0 }, 16, shares, true);
    (arguments[1], arguments[4]) = (sys::output(&mut *headers), timeout.pointer());
    // SAFETY: it writes to our copy of the headers, and to what they and `timeout` lend.
    let outcome = unsafe { task.make(call.row.number, &arguments, shares) };
    for (index, (header, (name, data, control))) in
        headers.iter().zip(&lent).enumerate().take(completed(call, outcome))
    {
        let length = if is_batch(call) { header[LENGTH] } else { outcome.value().unwrap_or(0) };
        task.collect(name, header[NAME_LENGTH] & 0xffff_ffff);
        task.collect_scattered(data, length);
        task.collect(control, header[CONTROL_LENGTH]);
        task.recorder.put(field(call, index, NAME_LENGTH), &(header[NAME_LENGTH] as u32))?;
        task.recorder.put(field(call, index, CONTROL_LENGTH), &header[CONTROL_LENGTH])?;
        task.recorder.put(field(call, index, FLAGS), &(header[FLAGS] as u32))?;
        if is_batch(call) {
            task.recorder.put(field(call, index, LENGTH), &(length as u32))?;
        }
    }
    task.collect(&timeout, timeout.capacity);
    Ok(outcome)
}
