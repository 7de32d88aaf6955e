//! `pinball cache`

use std::io::{self, Write};
use std::process::ExitCode;

use pinball_cache::{Cache, Kind, Settings, Unusable, Usage};
use pinball_format::units::{show_count, show_size};
use serde_json::json;

use crate::failure::Failure;

/// Show or clear the translations and compressed libraries that are kept from run to run
#[derive(clap::Args)]
#[command(after_help = "Environment:
  PINBALL_CACHE     a directory, or `off` [default: ~/.cache/pinball]
  PINBALL_CACHE_MB  the limit of its size [default: 1024]

Example:
  pinball cache --clear")]
pub struct Args {
    /// Remove all that it holds
    #[arg(long)]
    clear: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Args { clear, json }: Args) -> Result<ExitCode, Failure> {
    let unusable =
        |why: &dyn std::fmt::Display| Failure::usage(format!("the cache cannot be used: {why}"));
    let settings = match Settings::from_environment() {
        Err(Unusable::Off) => None,
        found => Some(found.map_err(|why| unusable(&why))?),
    };
    let mut usages = [Usage::default(); 2];
    if let Some(settings) = &settings {
        usages = inspect(settings, clear)
            .map_err(|why| unusable(&format!("{}: {why}", settings.path.display())))?;
    }
    let ([programs, pieces], mut out) = (usages, io::stdout().lock());
    if json {
        let kind = |it: Usage| json!({"entries": it.entries, "bytes": it.bytes});
        let report = json!({
            "enabled": settings.is_some(),
            "path": settings.as_ref().map(|it| it.path.to_string_lossy()),
            "limit": settings.as_ref().map(|it| it.limit),
            "bytes": programs.bytes + pieces.bytes,
            "translations": kind(programs),
            "pieces": kind(pieces),
        });
        writeln!(out, "{report}")?;
    } else if let Some(Settings { path, limit }) = settings {
        let size = show_size(programs.bytes + pieces.bytes);
        writeln!(out, "{}: {size} of at most {}", path.display(), show_size(limit))?;
        for (usage, what) in [(programs, "translated programs"), (pieces, "compressed pieces")] {
            writeln!(out, "  {what}: {} ({})", show_count(usage.entries), show_size(usage.bytes))?;
        }
    } else {
        writeln!(out, "there is no cache: {}", Unusable::Off)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn inspect(settings: &Settings, clears: bool) -> Result<[Usage; 2], Unusable> {
    let cache = match Cache::open(settings, false) {
        Err(Unusable::Missing) => return Ok(Default::default()),
        opened => opened?,
    };
    if clears {
        cache.clear()?;
    }
    Ok([cache.usage(Kind::Translations)?, cache.usage(Kind::Piece)?])
}
