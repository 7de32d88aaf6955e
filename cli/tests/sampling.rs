//! `simpoint`, `combine` and PinPlay's knobs, through the binary.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

fn pinball(dir: &Path, line: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pinball"));
    command.current_dir(dir).args(line.split(' ')).output().unwrap()
}

#[test]
fn simpoint_writes_points_and_weights_beside_a_prefix_with_a_dot() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("a.bb"), "T:1:9\nT:1:9\nT:1:9\nT:2:9\n").unwrap();
    assert!(pinball(dir.path(), "simpoint a.bb -o a.1").status.success());
    assert_eq!(fs::read_to_string(dir.path().join("a.1.simpoints")).unwrap(), "1 0\n3 1\n");
    assert_eq!(fs::read_to_string(dir.path().join("a.1.weights")).unwrap(), "0.75 0\n0.25 1\n");
}

#[test]
fn combine_averages_cpi_and_not_ipc() {
    let dir = tempfile::tempdir().unwrap();
    let summary = r#"{"exit": {"code": 0}, "instructions": 20, "phases": [], "regions": [
        {"path": "regions/1", "start": 0, "length": 10, "warmup": 0, "weight": 0.5},
        {"path": "regions/2", "start": 10, "length": 10, "warmup": 0, "weight": 0.5}]}"#;
    fs::write(dir.path().join("pinpoints.json"), summary).unwrap();
    fs::write(dir.path().join("r.csv"), "region,ipc\n1,2\n2,0.5\n").unwrap();
    assert_eq!(pinball(dir.path(), "combine . r.csv").stdout, b"CPI 1.250000\nIPC 0.800000\n");
}

#[test]
fn another_pin_tool_is_refused_with_the_status_of_record() {
    let dir = tempfile::tempdir().unwrap();
    let output = pinball(dir.path(), "-t inscount0.so -log -- true");
    assert_eq!(output.status.code(), Some(125));
    assert!(String::from_utf8_lossy(&output.stderr).contains("inscount0.so"));
}
