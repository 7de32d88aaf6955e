//! `info --inputs`

use serde_json::{Value, json};

use crate::support::Scratch;

const SCRIPT: &str = r#"
import mmap, os, socket
server = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(server.getsockname())
server.accept()
print(server.getsockname()[1])
os.chdir("data")
os.read(os.dup(os.open("notes", os.O_RDONLY)), 100)
open("plain").read()
open("unread")
mmap.mmap(os.open("table", os.O_RDONLY), 0, prot=mmap.PROT_READ)[9000]
"#;

fn find<'a>(report: &'a Value, list: &str, key: &str, name: &str) -> &'a Value {
    let mut all = report[list].as_array().unwrap().iter();
    all.find(|it| it[key].as_str().unwrap().ends_with(name)).unwrap_or(&Value::Null)
}

#[test]
fn inputs_are_named_and_credentials_flagged_without_any_value() {
    let scratch = Scratch::new();
    std::fs::write(scratch.path("script"), SCRIPT).unwrap();
    let record = r"mkdir data; cd data; seq 9000 >table; seq 1000 >notes; echo hush >unread
        printf -- '-----BEGIN PRIVATE KEY-----\nhush\n' >plain; cd ..
        env -i API_TOKEN=hush $PINBALL record -o run -- \
            /usr/bin/env DB=pg://me:hush@host COLOUR=hush /usr/bin/python3 -IS script --password hush";
    let port = scratch.shell(record).assert_exit(0).stdout();
    let report = scratch.pinball(&["info", "run", "--inputs", "--json"]).assert_exit(0).json();
    let flags = ["API_TOKEN", "DB", "COLOUR"]
        .map(|it| find(&report, "environment", "name", it)["credential"].as_bool());
    assert_eq!(flags, [Some(true), Some(true), Some(false)]);
    let file = |name| find(&report, "files", "path", name);
    assert_eq!(
        (&file("data/notes")["bytes"], &file("data/notes")["credential"]),
        (&json!(100), &json!(false))
    );
    assert_eq!(file("data/plain")["credential"], true);
    assert!(file("unread").is_null() && file("libc.so.6")["mapped"] == true);
    assert!((1..=4096).contains(&file("data/table")["bytes"].as_u64().unwrap()));
    assert_eq!(file("data/table")["size"], 43_893);
    assert_eq!(
        find(&report, "peers", "address", &format!("127.0.0.1:{}", port.trim()))["direction"],
        "to"
    );
    assert_eq!(find(&report, "peers", "address", "127.0.0.1")["direction"], "from");
    assert!(
        report["arguments"].as_array().unwrap().contains(&json!({"process": 0, "position": 4}))
    );
    let text = scratch.pinball(&["info", "run", "--inputs"]).stdout();
    assert!(
        text.contains("the variable API_TOKEN") && !(text + &report.to_string()).contains("hush")
    );
}

#[test]
fn a_region_lists_the_variables_that_its_memory_has() {
    let scratch = Scratch::new();
    let script = "env -i MY_SECRET=hush $PINBALL record -o run -- /bin/echo aHVzaA==
        $PINBALL slice run --fat --start 50k --length 1k -o part";
    scratch.shell(script).assert_exit(0);
    let report = scratch.pinball(&["info", "part", "--inputs", "--json"]).json();
    assert_eq!(report["environment"], json!([{"name": "MY_SECRET", "credential": true}]));
    assert!(report["notes"][0].as_str().unwrap().contains("memory of a running process"));
}
