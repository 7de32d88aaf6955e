//! `pinball pack`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use pinball_files::{Compression, OutputFile};
use pinball_format::{Pinball, check_files, is_packed};

use crate::cleanup;
use crate::failure::Failure;
use crate::output::warn;

/// Make one file of a pinball: a tar archive, which every command reads without unpacking it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  pinball pack run -o run.tar\n  pinball replay run.tar")]
pub struct Args {
    /// The pinball
    dir: PathBuf,
    /// The file to write; - is stdout
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Replace a packed pinball that is already there
    #[arg(long)]
    force: bool,
}

pub fn run(Args { dir, output, force }: Args) -> Result<ExitCode, Failure> {
    cleanup::on_signals();
    check_output(&output, force)
        .map_err(|why| Failure::usage(format!("{} {why}", output.display())))?;
    let pinball = Pinball::open(&dir)?;
    if let Some(damage) = check_files(&pinball).pop() {
        return Err(damage.into());
    }
    for problem in pinball.manifest().shortcomings() {
        warn(format!("the pinball is incomplete: {problem}"));
    }
    // `tar xf` must not write over the archive itself.
    let stem = output.extension().and(output.file_stem()).filter(|it| *it != "." && *it != "..");
    let folder = stem.map_or(Path::new("unpacked"), Path::new);
    OutputFile::create_over_pinball(&output)?.fill(|out| pinball.pack(folder, out))?;
    Ok(ExitCode::SUCCESS)
}

/// The error continues the file's name.
fn check_output(output: &Path, force: bool) -> Result<(), &'static str> {
    let has_data = output.metadata().is_ok_and(|it| it.is_file() && it.len() != 0);
    if Compression::of(output) != Compression::None {
        Err(
            "would have to be unpacked before use, and a pinball is compressed already; end the name with .tar",
        )
    } else if has_data && !force {
        Err("exists; choose another name with -o, or replace a pinball with --force")
    } else if has_data && !is_packed(output) {
        Err("is not a pinball, and --force replaces only a pinball; choose another name with -o")
    } else {
        Ok(())
    }
}
