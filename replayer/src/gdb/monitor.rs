//! The commands that gdb's `monitor` passes on to us.

use pinball_format::units::show_size;

use super::connection::Connection;
use super::inferior::{Inferior, Pending, Target};
use super::sysroot::Sysroot;
use crate::Error;

const HELP: &str = "monitor count              show the count\n\
                    monitor goto POINT         let the next `continue` go there\n\
                    monitor seek POINT         go there at once; then run `maintenance flush register-cache`\n\
                    monitor back               let the next `continue` go backwards\n\
                    monitor step-back          let it undo one instruction\n\
                    monitor bookmark           mark this moment\n\
                    monitor bookmarks          list the bookmarks\n\
                    monitor goto-bookmark N    as `goto`, for a bookmark, `start` or `end`\n\
                    monitor delete-bookmark N  forget a bookmark or, with no N, all\n\
                    monitor forget             drop what calls of functions have changed\n\
                    monitor checkpoints        show their number and their memory\n";

/// Returns the text to show.
pub fn run(
    command: &str,
    inferior: &mut Inferior,
    sysroot: &mut Sysroot,
    client: &mut Connection,
) -> Result<String, Error> {
    let (word, rest) = command.trim().split_once(' ').unwrap_or((command.trim(), ""));
    let (argument, here) = (rest.trim().trim_matches('"'), inferior.history.position());
    Ok(match word {
        "count" => format!("count {}\n", here.count),
        "goto" | "goto-bookmark" => {
            let target =
                if word == "goto" { point(argument) } else { bookmark(argument, inferior) };
            let text = target.as_ref().err().cloned().unwrap_or_default();
            // A `continue` follows all the same, and must then stay here.
            inferior.pending = Some(Pending::Seek(target.unwrap_or(Target::Position(here))));
            text
        }
        "back" | "step-back" => {
            inferior.pending =
                Some(Pending::Back(here, (word == "step-back").then_some(inferior.thread)));
            String::new()
        }
        "seek" => match point(argument) {
            Ok(target) => {
                if let Some(position) = inferior.locate(target, client)? {
                    inferior.seek(position, sysroot, client)?;
                }
                format!("count {}\n", inferior.history.position().count)
            }
            Err(why) => why,
        },
        "bookmark" => {
            let number = inferior.bookmarks.last_key_value().map_or(1, |(last, _)| last + 1);
            inferior.bookmarks.insert(number, here);
            format!("Saved bookmark {number} at count {}\n", here.count)
        }
        "bookmarks" if inferior.bookmarks.is_empty() => "No bookmarks.\n".into(),
        "bookmarks" => {
            let marks = inferior.bookmarks.iter();
            marks.map(|(number, at)| format!("{number:>4}  count {}\n", at.count)).collect()
        }
        "delete-bookmark" if argument.is_empty() => {
            inferior.bookmarks.clear();
            String::new()
        }
        "delete-bookmark" => {
            let deleted =
                argument.parse().ok().and_then(|number| inferior.bookmarks.remove(&number));
            deleted.map_or(NO_SUCH_BOOKMARK, |_| "").into()
        }
        "forget" => inferior.end_calls().map(|_| String::new())?,
        "checkpoints" => {
            let checkpoints = inferior.history.checkpoints();
            format!("{} checkpoints take {}\n", checkpoints.count(), show_size(checkpoints.bytes()))
        }
        _ => HELP.into(),
    })
}

const NO_SUCH_BOOKMARK: &str = "there is no such bookmark; `monitor bookmarks` lists them\n";

/// The error is the text to show.
fn point(text: &str) -> Result<Target, String> {
    text.parse().map(Target::Point).map_err(|why| format!("{why}\n"))
}

fn bookmark(text: &str, inferior: &Inferior) -> Result<Target, String> {
    let counts = &inferior.history.program().counts;
    let position = match text {
        "start" | "begin" => Some((*counts.start()).into()),
        "end" => Some((*counts.end()).into()),
        _ => text.parse().ok().and_then(|number| inferior.bookmarks.get(&number).copied()),
    };
    position.map(Target::Position).ok_or(NO_SUCH_BOOKMARK.into())
}
