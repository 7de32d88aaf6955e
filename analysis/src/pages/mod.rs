//! HTML pages that need no other file.

pub mod flame_graph;
pub mod report;
pub mod tables;

use std::io::{self, Write};

/// A guest's text, safe in an element and in a quoted attribute.
fn text(raw: &str) -> String {
    html_escape::encode_quoted_attribute(&pinball_format::text::escape(raw)).into_owned()
}

/// Opens the document and its body. The policy keeps the page from loading anything.
fn begin(out: &mut impl Write, title: &str) -> io::Result<()> {
    writeln!(
        out,
        "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; \
         style-src 'unsafe-inline'; script-src 'unsafe-inline'\">\
         <title>{0}</title>\n<style>{1}</style></head><body>\n<h1>{0}</h1>",
        text(title),
        include_str!("page.css")
    )
}

fn end(out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "</body></html>")
}
