//! The report of a suite: a row for each member.

use std::io::{self, Write};

use pinball_format::units::show_count;

use super::html::{self, begin_table, text, write_numbers};
use crate::summary::{MemberSummary, REPORT, show_seconds};

pub fn write(out: &mut impl Write, members: &[MemberSummary]) -> io::Result<()> {
    let failed = members.iter().filter(|member| member.failure.is_some()).count();
    html::begin(out, &format!("Regions of {} workloads, of which {failed} failed", members.len()))?;
    let mut phases: Vec<&str> = Vec::new();
    for phase in members.iter().flat_map(|member| &member.summary.phases) {
        if !phases.contains(&phase.name.as_str()) {
            phases.push(&phase.name);
        }
    }
    let figures = ["Status", "Program's status", "Instructions", "Regions"];
    begin_table(out, "Workload", &[&figures[..], &phases].concat())?;
    for MemberSummary { path, failure, summary } in members {
        let link = String::from_iter(path.bytes().map(|byte| format!("%{byte:02x}")));
        let status = if failure.is_some() { "failed" } else { "passed" };
        write!(out, "<tr><td><a href=\"{link}/{REPORT}\">{}</a></td>", text(path))?;
        write!(out, "<td class=\"number {status}\">{status}</td>")?;
        let exit = summary.exit.map_or("-".into(), |exit| exit.status().to_string());
        let regions = summary.regions.len().to_string();
        write_numbers(out, &[exit, show_count(summary.instructions), regions])?;
        let time = |&name: &&str| summary.phases.iter().find(|it| it.name == name)?.seconds;
        write_numbers(out, &Vec::from_iter(phases.iter().map(time).map(show_seconds)))?;
        writeln!(out, "</tr>")?;
    }
    writeln!(out, "</table>")?;
    for MemberSummary { path, failure, .. } in members {
        if let Some(failure) = failure {
            writeln!(out, "<p class=\"note\">{}: {}</p>", text(path), text(failure))?;
        }
    }
    html::end(out)
}
