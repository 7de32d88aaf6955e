use std::ffi::OsString;
use std::fs;

use pinball_analysis::pinplay::{cfg, knobs};
use pinball_analysis::simpoint::Clusters;

fn translate(line: &str) -> Result<(String, Vec<String>), String> {
    let args: Vec<OsString> = line.split_whitespace().map(Into::into).collect();
    assert!(knobs::begins_with_knob(&args));
    let translation = knobs::translate(&args).map_err(|error| error.to_string())?;
    let show = |args: &Vec<OsString>| args.join(" ".as_ref()).into_string().unwrap();
    Ok((translation.commands.iter().map(show).collect::<Vec<_>>().join("; "), translation.notes))
}

#[test]
fn knobs_become_our_commands() {
    for (knobs, ours) in [
        (
            "-t /k/pinplay-driver.so -log -xyzzy -log:basename d/n -log:mt 0 \
             -log:compressed bzip2 -log:syminfo -log:pid -- ls -log",
            "record -o d/n_%p --compress bzip2 -- ls -log",
        ),
        ("-log -log:skip 5 -log:length 7 -- p", "record -o log --start 5 --length 7 -- p"),
        (
            "-skl -log -control start:icount:5,stop:icount:7 -- p",
            "record -o log --cpu skylake --start 5 --length 7 -- p",
        ),
        (
            "-log -control start:icount:5 -control stop:icount:7 -- p",
            "record -o log --start 5 --length 2 -- p",
        ),
        (
            "-log -log:control start:address:p+0x12b0:count26:bcast -- p",
            "record -o log --start p+0x12b0:26 -- p",
        ),
        (
            "-log -control start:address:p+0x12b0:count2 -control stop:icount:300 -- p",
            "record -o log --start p+0x12b0:2 --length 300 -- p",
        ),
        ("-p -xyzzy -p -reserve_memory -p n.address -replay -replay:basename n -- x", "replay n"),
        (
            "-log -start_ssc_mark 111 -stop_address f -- p",
            "record -o log --start @ssc:0x111:1 --end f:1 -- p",
        ),
        (
            "-replay -log -control start:ssc:0x111:count2,stop:ssc:222:count3",
            "slice log -o log --start @ssc:0x111:2 --end @ssc:0x222:3",
        ),
        ("-log -start_address main -- p", "record -o log --start main:1 -- p"),
        ("-xyzzy -reserve_memory n.address -replay -replay:basename n -- nullapp", "replay n"),
        (
            "-replay -replay:basename n -log -log:basename m -log:fat -log:length 9",
            "slice n -o m --start 0 --length 9 --fat",
        ),
        (
            "-log -regions:in r.csv -regions:warmup 3 -- p",
            "record -o log -- p; slice log -o log.pp --regions r.csv --warmup 3",
        ),
    ] {
        assert_eq!(translate(knobs), Ok((ours.into(), vec![])));
    }
}

#[test]
fn a_knob_that_is_not_honoured_is_named() {
    let (_, notes) = translate("-log -log:focus_thread 1 -log:LIT -- p").unwrap();
    assert!(notes[0].contains("-log:focus_thread") && notes[1].contains("-log:LIT"));
    for (knobs, named) in [
        ("-log -skip 5 -log:stop_address f:2 -- p", "chain them"),
        ("-log -control start:int3:1 -- p", "alarm int3"),
        ("-log -log:basename -- p", "needs a value"),
        ("-log p", "put -- before"),
    ] {
        assert!(translate(knobs).unwrap_err().contains(named), "{knobs}");
    }
}

fn read(text: &str, defaults: &str) -> Result<cfg::Config, String> {
    let dir = tempfile::tempdir().unwrap();
    let files = [("a.cfg", text), ("tracing.cfg", defaults)].map(|(name, text)| {
        fs::write(dir.path().join(name), text).unwrap();
        dir.path().join(name)
    });
    cfg::read_all(&files).map(|mut all| all.remove(0)).map_err(|error| error.to_string())
}

#[test]
fn a_configuration_reads_as_people_write_it() {
    let text = "\u{feff}My run\r\n[parameters]\r\nProgram_Name =\tgcc\r\n  input_name: 166 # ref\r\n\
                command: \"./gcc -x a=b \\\r\n    < in 2>> $LOG\"\r\nmaxk: 5\r\nnum_cores: 8\r\n";
    let config = read(text, "[Parameters]\nmaxk: 9\nslice_size: 3,500,000\n").unwrap();
    assert_eq!(config.name, "gcc.166");
    assert!(config.command.split_whitespace().eq("./gcc -x a=b < in 2>> $LOG".split(' ')));
    assert_eq!((config.clusters, config.slice_size), (Some(Clusters::AtMost(5)), Some(3_500_000)));
    assert!(matches!(&config.notes[..], [note] if note.contains("line 8: the key num_cores")));
}

#[test]
fn simpoint_options_replace_maxk_and_cutoff() {
    let text =
        "program_name: a\ninput_name: b\ncommand: \"x\" \"y\"\nsimpoint_options: -k 3 -iters 9";
    let config = read(text, "cutoff: 0.9\nmaxk: 5").unwrap();
    assert_eq!((config.clusters, config.coverage), (Some(Clusters::Exactly(3)), None));
    assert_eq!(config.command, "\"x\" \"y\"");
    assert!(config.notes[0].contains("-iters"));
}

#[test]
fn a_wrong_configuration_names_the_key() {
    let base = "program_name: a\ninput_name: b\ncommand: c";
    assert!(read("program_name: a", "").unwrap_err().contains("no input_name"));
    assert!(read("\nmaxk: many", base).unwrap_err().contains("line 2: maxk 'many'"));
    assert!(read("program_name: ../a", base).unwrap_err().contains("names a directory"));
}

#[test]
fn references_are_expanded_as_python_does_and_a_lone_percent_stays() {
    let text = "program_name: a\ninput_name: %(size)s # ref\nsize: 10\n\
                command: ./%(Program_Name)s -n %(input_name)s 50%% $(date +%s)";
    let config = read(text, "").unwrap();
    assert_eq!((&*config.name, &*config.command), ("a.10", "./a -n 10 50% $(date +%s)"));
    assert_eq!(config.notes, [""; 0]);
    assert!(read("command: %(absent)s", text).unwrap_err().contains("line 1: %(absent)s names no"));
    assert!(read("command: %(command)s", text).unwrap_err().contains("in a circle"));
}
