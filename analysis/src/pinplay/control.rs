//! The knobs that start and stop a region.

use pinball_format::units::parse_count;

/// A region as the knobs have described it so far.
#[derive(Default)]
pub struct Control {
    start: Option<Start>,
    stop: Option<Stop>,
}

enum Start {
    Count(u64),
    /// A POINT that names an instruction.
    Instruction(String),
}

enum Stop {
    AfterStart(u64),
    AtCount(u64),
}

pub const STOP_BY_COUNT: &str = "a region ends after a number of instructions; use -log:length N";

pub fn count(text: &str) -> Result<u64, String> {
    parse_count(text).map_err(|error| error.to_string())
}

impl Control {
    pub fn skip(&mut self, value: &str) -> Result<(), String> {
        set_once(&mut self.start, Start::Count(count(value)?))
    }

    pub fn length(&mut self, value: &str) -> Result<(), String> {
        set_once(&mut self.stop, Stop::AfterStart(count(value)?))
    }

    /// `ADDRESS`, `SYMBOL` or `IMAGE+0xOFFSET`, perhaps with `:N` or `:countN`.
    pub fn start_address(&mut self, value: &str) -> Result<(), String> {
        let (place, nth) = match value.rsplit_once(':') {
            Some((place, nth)) if nth.trim_start_matches("count").parse::<u64>().is_ok() => {
                (place, nth.trim_start_matches("count"))
            }
            _ => (value, "1"),
        };
        // Bare digits would be a count to us.
        let place = place.parse::<u64>().map_or(place.into(), |address| format!("{address:#x}"));
        set_once(&mut self.start, Start::Instruction(format!("{place}:{nth}")))
    }

    /// `EVENT:ALARM:VALUE[:countN][:tidN][:bcast]`, chained with commas. An alarm in a chain
    /// counts from the one before it. Returns what it does not honour.
    pub fn chain(&mut self, chain: &str) -> Result<Vec<String>, String> {
        let mut notes = Vec::new();
        for (position, link) in chain.split(',').enumerate() {
            let [event, alarm, value, options @ ..] = &link.split(':').collect::<Vec<_>>()[..]
            else {
                return Err(format!("'{link}' is not EVENT:ALARM:VALUE; try start:icount:1000"));
            };
            let nth = occurrence(options, &mut notes)?;
            let instructions = || count(value).map(|count| count.saturating_mul(nth));
            match (*event, *alarm, position) {
                ("start", _, 1..) => return Err("only one start is supported; put it first".into()),
                ("start", "icount", _) => set_once(&mut self.start, Start::Count(instructions()?))?,
                ("start", "address" | "enter_func", _) => {
                    self.start_address(&format!("{value}:{nth}"))?;
                }
                ("start", _, _) => {
                    return Err(format!(
                        "the alarm {alarm} is not supported; use icount, address or enter_func"
                    ));
                }
                ("stop", "icount", 0) => set_once(&mut self.stop, Stop::AtCount(instructions()?))?,
                ("stop", "icount", _) => {
                    set_once(&mut self.stop, Stop::AfterStart(instructions()?))?;
                }
                ("stop", _, _) => return Err(format!("cannot stop on {alarm}: {STOP_BY_COUNT}")),
                _ => return Err(format!("the event {event} is not supported; use start or stop")),
            }
        }
        Ok(notes)
    }

    /// The values of `--start` and `--length`.
    pub fn range(&self) -> Result<(Option<String>, Option<u64>), String> {
        let length = match (&self.start, &self.stop) {
            (_, None) => None,
            (_, Some(Stop::AfterStart(length))) | (None, Some(Stop::AtCount(length))) => {
                Some(*length)
            }
            (Some(Start::Count(start)), Some(Stop::AtCount(stop))) if start < stop => {
                Some(stop - start)
            }
            (Some(_), Some(Stop::AtCount(stop))) => {
                return Err(format!(
                    "stop:icount:{stop} is not known to come after the start; use -log:length N"
                ));
            }
        };
        let start = self.start.as_ref().map(|start| match start {
            Start::Count(count) => count.to_string(),
            Start::Instruction(point) => point.clone(),
        });
        Ok((start, length))
    }
}

/// Which firing of an alarm its options ask for.
fn occurrence(options: &[&str], notes: &mut Vec<String>) -> Result<u64, String> {
    let mut nth = 1;
    for &option in options {
        match option.strip_prefix("count") {
            Some(number) => nth = count(number)?,
            None if option == "bcast" || option == "global" => {}
            None if option == "tid0" => {
                notes.push("tid0 is not honoured: all threads are counted together".into());
            }
            None => return Err(format!("the option {option} is not supported; leave it out")),
        }
    }
    Ok(nth)
}

fn set_once<T>(slot: &mut Option<T>, value: T) -> Result<(), String> {
    match slot.replace(value) {
        None => Ok(()),
        Some(_) => Err("it is a second start or stop; for many regions use -regions:in".into()),
    }
}
