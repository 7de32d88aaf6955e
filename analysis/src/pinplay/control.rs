//! The knobs that start and stop a region.

use pinball_format::units::parse_count;

use super::error::KnobError;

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

impl Control {
    pub fn skip(&mut self, value: &str) -> Result<(), KnobError> {
        set_once(&mut self.start, Start::Count(parse_count(value)?))
    }

    pub fn length(&mut self, value: &str) -> Result<(), KnobError> {
        set_once(&mut self.stop, Stop::AfterStart(parse_count(value)?))
    }

    /// `ADDRESS`, `SYMBOL` or `IMAGE+0xOFFSET`, perhaps with `:N` or `:countN`.
    pub fn start_address(&mut self, value: &str) -> Result<(), KnobError> {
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
    pub fn chain(&mut self, chain: &str) -> Result<Vec<String>, KnobError> {
        let mut notes = Vec::new();
        for (position, link) in chain.split(',').enumerate() {
            let [event, alarm, value, options @ ..] = &link.split(':').collect::<Vec<_>>()[..]
            else {
                return Err(KnobError::NotAnAlarm(link.into()));
            };
            let nth = occurrence(options, &mut notes)?;
            let instructions = || parse_count(value).map(|count| count.saturating_mul(nth));
            match (*event, *alarm, position) {
                ("start", _, 1..) => return Err(KnobError::LateStart),
                ("start", "icount", _) => set_once(&mut self.start, Start::Count(instructions()?))?,
                ("start", "address" | "enter_func", _) => {
                    self.start_address(&format!("{value}:{nth}"))?;
                }
                ("start", _, _) => return Err(KnobError::StartAlarm(alarm.to_string())),
                ("stop", "icount", 0) => set_once(&mut self.stop, Stop::AtCount(instructions()?))?,
                ("stop", "icount", _) => {
                    set_once(&mut self.stop, Stop::AfterStart(instructions()?))?;
                }
                ("stop", _, _) => return Err(KnobError::StopAlarm(alarm.to_string())),
                _ => return Err(KnobError::UnknownEvent(event.to_string())),
            }
        }
        Ok(notes)
    }

    /// The values of `--start` and `--length`.
    pub fn range(&self) -> Result<(Option<String>, Option<u64>), KnobError> {
        let length = match (&self.start, &self.stop) {
            (_, None) => None,
            (_, Some(Stop::AfterStart(length))) | (None, Some(Stop::AtCount(length))) => {
                Some(*length)
            }
            (Some(Start::Count(start)), Some(Stop::AtCount(stop))) if start < stop => {
                Some(stop - start)
            }
            (Some(Start::Count(_)), Some(Stop::AtCount(stop))) => {
                return Err(KnobError::StopBeforeStart(*stop));
            }
            // Intel's own scripts give a separate stop:icount this meaning.
            (Some(Start::Instruction(_)), Some(Stop::AtCount(length))) => Some(*length),
        };
        let start = self.start.as_ref().map(|start| match start {
            Start::Count(count) => count.to_string(),
            Start::Instruction(point) => point.clone(),
        });
        Ok((start, length))
    }
}

/// Which firing of an alarm its options ask for.
fn occurrence(options: &[&str], notes: &mut Vec<String>) -> Result<u64, KnobError> {
    let mut nth = 1;
    for &option in options {
        match option.strip_prefix("count") {
            Some(number) => nth = parse_count(number)?,
            None if option == "bcast" || option == "global" => {}
            None if option == "tid0" => {
                notes.push("tid0 is not honoured: all threads are counted together".into());
            }
            None => return Err(KnobError::UnknownOption(option.into())),
        }
    }
    Ok(nth)
}

fn set_once<T>(slot: &mut Option<T>, value: T) -> Result<(), KnobError> {
    match slot.replace(value) {
        None => Ok(()),
        Some(_) => Err(KnobError::SecondBound),
    }
}
