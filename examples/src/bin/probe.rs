//! Prints each run of a function, with two arguments and its result: `probe PINBALL FUNCTION`.

use std::io::{Write, stdout};

use pinball::{Guest, Pinball, Probe, Tool, Wants};

struct Printer {
    function: String,
    reader_left: bool,
}

impl Tool for Printer {
    fn wants(&self) -> Wants {
        // Entries alone would need no more than `probes`.
        Wants::default().probes(&self.function).calls()
    }

    fn leave(&mut self, probe: &Probe, result: u64, _: &mut Guest) {
        let Probe { count, thread, arguments: [first, second, ..], .. } = probe;
        let call = format!("{}({first}, {second}) = {result}", self.function);
        self.reader_left |= writeln!(stdout(), "count {count}, thread {thread}: {call}").is_err();
    }

    fn is_done(&self) -> bool {
        self.reader_left
    }
}

fn main() -> Result<(), String> {
    let mut arguments = std::env::args().skip(1);
    let (dir, function) =
        arguments.next().zip(arguments.next()).ok_or("usage: probe PINBALL FUNCTION")?;
    let mut printer = Printer { function, reader_left: false };
    Pinball::open(dir)
        .and_then(|pinball| pinball.replay_with(pinball.first_process(), &mut printer))
        .map_err(|error| error.to_string())
}
