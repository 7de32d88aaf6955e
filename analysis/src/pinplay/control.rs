//! The knobs that start and stop a region.

use pinball_format::units::parse_count;

use super::error::KnobError;

/// A region as the knobs have described it so far.
#[derive(Default)]
pub struct Control {
    start: Option<Start>,
    stop: Option<Stop>,
}

/// The options of `record` and `slice` that say the same.
#[derive(Default, PartialEq)]
pub struct Range {
    pub start: Option<String>,
    pub length: Option<u64>,
    pub end: Option<String>,
}

enum Start {
    Count(u64),
    At(Place),
}

enum Stop {
    AfterStart(u64),
    AtCount(u64),
    At {
        place: Place,
        /// Its runs are counted from the region's start, and not from the program's.
        is_chained: bool,
    },
}

/// The Nth run of an instruction or a mark.
pub struct Place(String, u64);

impl Place {
    /// `ADDRESS`, `SYMBOL` or `IMAGE+0xOFFSET`, perhaps with `:N` or `:countN`.
    pub fn address(value: &str) -> Self {
        let counted = value.rsplit_once(':');
        let counted =
            counted.and_then(|(it, nth)| Some((it, nth.trim_start_matches("count").parse().ok()?)));
        let (place, nth) = counted.unwrap_or((value, 1));
        // Bare digits would be a count to us.
        Self(place.parse::<u64>().map_or(place.into(), |address| format!("{address:#x}")), nth)
    }

    /// Pin reads the tag as hexadecimal, with or without `0x`.
    pub fn mark(tag: &str) -> Self {
        Self(format!("@ssc:0x{}", tag.trim_start_matches("0x")), 1)
    }

    fn of_alarm(alarm: &str, value: &str, nth: u64) -> Result<Self, KnobError> {
        match alarm {
            "address" | "enter_func" => Ok(Self(Self::address(value).0, nth)),
            "ssc" => Ok(Self(Self::mark(value).0, nth)),
            _ => Err(KnobError::UnknownAlarm(alarm.into())),
        }
    }

    fn point(&self) -> String {
        format!("{}:{}", self.0, self.1)
    }
}

impl Control {
    pub fn skip(&mut self, value: &str) -> Result<(), KnobError> {
        set_once(&mut self.start, Start::Count(parse_count(value)?))
    }

    pub fn length(&mut self, value: &str) -> Result<(), KnobError> {
        set_once(&mut self.stop, Stop::AfterStart(parse_count(value)?))
    }

    pub fn start_at(&mut self, place: Place) -> Result<(), KnobError> {
        set_once(&mut self.start, Start::At(place))
    }

    pub fn stop_at(&mut self, place: Place) -> Result<(), KnobError> {
        set_once(&mut self.stop, Stop::At { place, is_chained: false })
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
                ("start", _, _) => self.start_at(Place::of_alarm(alarm, value, nth)?)?,
                ("stop", "icount", 0) => set_once(&mut self.stop, Stop::AtCount(instructions()?))?,
                ("stop", "icount", _) => {
                    set_once(&mut self.stop, Stop::AfterStart(instructions()?))?;
                }
                ("stop", _, _) => {
                    let place = Place::of_alarm(alarm, value, nth)?;
                    set_once(&mut self.stop, Stop::At { place, is_chained: position > 0 })?;
                }
                _ => return Err(KnobError::UnknownEvent(event.to_string())),
            }
        }
        Ok(notes)
    }

    pub fn range(&self) -> Result<Range, KnobError> {
        let mut end = None;
        let length = match (&self.start, &self.stop) {
            (_, None) => None,
            (Some(_), Some(Stop::At { place: Place(_, 2..), is_chained: false })) => {
                return Err(KnobError::StopCountedFromZero);
            }
            (_, Some(Stop::At { place, .. })) => {
                end = Some(place.point());
                None
            }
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
            (Some(Start::At(_)), Some(Stop::AtCount(length))) => Some(*length),
        };
        let start = self.start.as_ref().map(|start| match start {
            Start::Count(count) => count.to_string(),
            Start::At(place) => place.point(),
        });
        Ok(Range { start, length, end })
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
