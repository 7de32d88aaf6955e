//! Progress bars, which show on a terminal only.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar that vanishes when it is dropped.
pub fn bar(what: &'static str, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:15} {wide_bar} {percent:>3}%, {eta} left");
    let style = style.expect("the template is well formed");
    ProgressBar::new(length)
        .with_style(style)
        .with_message(what)
        .with_finish(ProgressFinish::AndClear)
}
