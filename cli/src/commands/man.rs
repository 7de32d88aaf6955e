//! `pinball man`

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{fs, io};

use pinball_files::OutputError;
use pinball_format::{Scratch, enclosing_pinball};

use crate::failure::Failure;

/// Print the manual page, or write one for every command
#[derive(clap::Args)]
#[command(after_help = "Example:\n  pinball man | man -l -")]
pub struct Args {
    /// Write pinball.1 and a page for each command into this directory
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
}

pub fn run(args: Args, pinball: clap::Command) -> Result<ExitCode, Failure> {
    let Some(dir) = args.output else {
        clap_mangen::Man::new(pinball).render(&mut io::stdout())?;
        return Ok(ExitCode::SUCCESS);
    };
    if let Some(pinball) = enclosing_pinball(&dir) {
        return Err(OutputError::InsidePinball { path: dir.join("pinball.1"), pinball }.into());
    }
    write_pages(pinball, &dir).map_err(|cause| OutputError::unwritable(&dir, cause))?;
    Ok(ExitCode::SUCCESS)
}

/// Unlike other results, the pages are for every user to read.
fn write_pages(pinball: clap::Command, dir: &Path) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    let scratch = Scratch::beside(&dir.join("pinball.1"))?;
    clap_mangen::generate_to(pinball, scratch.path())?;
    for page in fs::read_dir(scratch.path())? {
        let page = page?;
        fs::rename(page.path(), dir.join(page.file_name()))?;
    }
    Ok(())
}
