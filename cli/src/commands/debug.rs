//! `pinball debug`, and the server behind `pinball replay --gdb`

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use pinball_format::units::parse_size;
use pinball_replayer::gdb::{Debugger, Port, Server};
use pinball_replayer::history::CHECKPOINT_MEMORY;
use pinball_replayer::{Point, ProcessChoice};

use crate::failure::{Failure, USAGE};
use crate::open::{chosen, open};
use crate::output::say;
use crate::progress::Seeking;

/// Open a pinball in gdb or another debugger, which can then run it forwards and backwards
#[derive(clap::Args)]
#[command(after_help = "In gdb, `monitor count` shows the count and `seek POINT` goes to a moment.

Example:\n  pinball debug run --process failed --start @end -- -ex backtrace")]
pub struct Args {
    /// The pinball
    dir: PathBuf,
    /// The process to debug [default: the first]
    #[arg(long, value_name = "N|NAME|failed")]
    process: Option<ProcessChoice>,
    /// Open at a COUNT, SYMBOL[:N], 0xADDRESS[:N], @end or @output:TEXT [default: the start of the process's last program]
    #[arg(long, value_name = "POINT")]
    start: Option<Point>,
    /// Debug an incomplete pinball as far as it is good
    #[arg(long)]
    partial: bool,
    /// What checkpoints may take; with less, going backwards is slower [default: 1G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    checkpoint_memory: Option<u64>,
    /// Another gdb, such as rust-gdb; or lldb, rust-lldb or dlv
    #[arg(long, value_name = "PROGRAM", default_value = "gdb")]
    debugger: OsString,
    /// Serve an editor: run gdb's adapter for the Debug Adapter Protocol on stdin and stdout
    #[arg(long)]
    dap: bool,
    /// Passed on to the debugger
    #[arg(last = true, value_name = "GDB-ARGS")]
    gdb_args: Vec<OsString>,
}

/// Where `replay --gdb` meets its debugger.
#[derive(Clone, Copy)]
pub enum Endpoint {
    Stdio,
    Port(u16),
}

pub fn endpoint(text: &str) -> Result<Endpoint, &'static str> {
    if text.eq_ignore_ascii_case("stdio") {
        return Ok(Endpoint::Stdio);
    }
    let port = text.strip_prefix(':').unwrap_or(text).parse();
    port.map(Endpoint::Port).or(Err("give stdio or a port's number; only 127.0.0.1 is served"))
}

pub fn serve(mut server: Server, endpoint: Endpoint) -> Result<ExitCode, Failure> {
    let Endpoint::Port(port) = endpoint else {
        server.serve(io::stdin(), io::stdout())?;
        return Ok(ExitCode::SUCCESS);
    };
    let accept = || {
        let listener = Port::open(port)?;
        say(format!("waiting for gdb: target remote {}", listener.address()?));
        let stream = listener.accept(|| say("refused a connection of another user"))?;
        io::Result::Ok((stream.try_clone()?, stream))
    };
    let (input, output) = accept().map_err(|error| {
        Failure::usage(format!("cannot serve port {port}: {error}; give another, or 0 for any"))
    })?;
    server.serve(input, output)?;
    Ok(ExitCode::SUCCESS)
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let recording = open(&args.dir, args.partial)?;
    let process = chosen(recording.pinball(), &args.process)?.unwrap_or(recording.first_process());
    let memory = args.checkpoint_memory.unwrap_or(CHECKPOINT_MEMORY);
    let server =
        Server::open(&recording, process, args.start.as_ref(), memory, &mut Seeking::begin())?;
    let debugger =
        Debugger { program: &args.debugger, arguments: &args.gdb_args, is_adapter: args.dap };
    let status = debugger.run(server)?;
    Ok(ExitCode::from(status.code().map_or(USAGE, |code| code as u8)))
}
