//! The commands that gdb's `monitor` passes on to us.

use std::sync::Arc;

use pinball_format::text::escape;
use pinball_format::units::show_size;

use super::inferior::Inferior;
use super::sysroot::Sysroot;
use crate::history::{History, Position};
use crate::{Error, Point};

const HELP: &str = "monitor count        show the count\n\
    monitor goto POINT   let the next `continue` go there\n\
    monitor seek POINT   go there at once; then run `maintenance flush register-cache`\n\
    monitor forget       drop what calls of functions have changed\n\
    monitor checkpoints  show their number and their memory\n";

/// Returns the text to show.
pub fn run(command: &str, inferior: &mut Inferior, sysroot: &mut Sysroot) -> Result<String, Error> {
    let (word, point) = command.trim().split_once(' ').unwrap_or((command.trim(), ""));
    Ok(match word {
        "count" => format!("count {}\n", inferior.history.position().count),
        "goto" | "seek" => {
            let (position, text) = match locate(point, inferior) {
                Ok(position) => (position, format!("count {}\n", position.count)),
                Err(Error::NoSuchPoint(why)) => (inferior.history.position(), escape(why) + "\n"),
                Err(error) => return Err(error),
            };
            if word == "goto" {
                inferior.pending_seek = Some(position);
            } else {
                inferior.seek(position, sysroot)?;
            }
            text
        }
        "forget" => inferior.end_calls().map(|_| String::new())?,
        "checkpoints" => {
            let checkpoints = inferior.history.checkpoints();
            format!("{} checkpoints take {}\n", checkpoints.count(), show_size(checkpoints.bytes()))
        }
        _ => HELP.into(),
    })
}

fn locate(text: &str, inferior: &mut Inferior) -> Result<Position, Error> {
    let point = text
        .trim()
        .trim_matches('"')
        .parse::<Point>()
        .map_err(|why| Error::NoSuchPoint(why.to_string()))?;
    let session = inferior.history.session();
    let position @ Position { count, .. } =
        History::locate(&Arc::clone(session.recording()), session.process(), &point)?;
    let (first, last) = inferior.history.program().counts.clone().into_inner();
    match point {
        Point::End => Ok(last.into()),
        _ if (first..=last).contains(&count) => Ok(position),
        _ => Err(Error::NoSuchPoint(format!(
            "the count {count} is in another program of this process; give one from {first} to \
             {last}, or open that program with --start {count}"
        ))),
    }
}
