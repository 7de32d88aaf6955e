//! What all pages share. A page loads no other file, and a guest's text in it is only ever text.

use std::io::{self, Write};

/// A guest's text, safe in an element and in a quoted attribute.
pub fn text(raw: &str) -> String {
    html_escape::encode_quoted_attribute(&pinball_format::text::escape(raw)).into_owned()
}

/// Opens the document and its body. The policy keeps the page from loading anything.
pub fn begin(out: &mut impl Write, title: &str) -> io::Result<()> {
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

pub fn end(out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "</body></html>")
}

pub fn begin_table(out: &mut impl Write, first: &str, numbers: &[&str]) -> io::Result<()> {
    write!(out, "<table><tr><th>{first}</th>")?;
    numbers.iter().try_for_each(|name| write!(out, "<th class=\"number\">{}</th>", text(name)))?;
    writeln!(out, "</tr>")
}

pub fn write_numbers(out: &mut impl Write, cells: &[String]) -> io::Result<()> {
    cells.iter().try_for_each(|cell| write!(out, "<td class=\"number\">{cell}</td>"))
}
