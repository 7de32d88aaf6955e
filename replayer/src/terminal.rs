//! Makes a replayed program's output safe to show on a terminal.
//!
//! A terminal answers some escape sequences as if the user had typed the answer. The recorded
//! program read its answers long ago, so new ones would reach the user's shell. The filter parses
//! the output and writes again only what is known to draw: whole sequences, from a list. Whatever
//! it does not know is dropped, so a new kind of query is dropped too.

use std::io::Write;

use vte::{Params, Parser, Perform};

/// The final bytes of plain control sequences that move the cursor, erase, scroll or set colours.
const DRAWING: &str = "@ABCDEFGHIJKLMPSTXZ`abdefgmrsu";
/// DEC private modes that affect only the display. Others make the terminal report the mouse, the
/// focus or its size, or change what its keys send.
const DISPLAY_MODES: [u16; 13] = [3, 4, 5, 6, 7, 12, 25, 45, 47, 1047, 1048, 1049, 2026];
/// The ANSI modes for inserting and for automatic new lines.
const ANSI_MODES: [u16; 2] = [4, 20];
/// Operating system commands that set a title or a hyperlink.
const TEXT_COMMANDS: [&[u8]; 4] = [b"0", b"1", b"2", b"8"];
/// Those that set or reset a colour, unless they hold a `?`.
const COLOUR_COMMANDS: [&[u8]; 8] = [b"4", b"10", b"11", b"12", b"104", b"110", b"111", b"112"];

/// Filters one stream. A sequence may be split over any number of calls.
#[derive(Default)]
pub struct TerminalFilter {
    parser: Parser,
    shown: Shown,
}

impl TerminalFilter {
    /// What may be shown of the next bytes. An unfinished sequence waits for its end.
    pub fn filter(&mut self, bytes: &[u8]) -> &[u8] {
        self.shown.0.clear();
        self.parser.advance(&mut self.shown, bytes);
        &self.shown.0
    }
}

#[derive(Default)]
struct Shown(Vec<u8>);

impl Shown {
    fn control_sequence(&mut self, private: &str, parameters: &[&[u16]], end: &str) {
        let number = |parts: &&[u16]| Vec::from_iter(parts.iter().map(u16::to_string)).join(":");
        // The parser gives a single 0 where there was no parameter.
        let parameters = if parameters == [[0]] { &[] } else { parameters };
        let parameters = Vec::from_iter(parameters.iter().map(number)).join(";");
        let _ = write!(self.0, "\x1b[{private}{parameters}{end}");
    }

    fn set_modes(&mut self, private: &str, mut modes: Vec<&[u16]>, allowed: &[u16], action: char) {
        modes.retain(|mode| matches!(mode, [number] if allowed.contains(number)));
        if !modes.is_empty() {
            self.control_sequence(private, &modes, &action.to_string());
        }
    }
}

impl Perform for Shown {
    fn print(&mut self, character: char) {
        if !character.is_control() {
            self.0.extend(character.encode_utf8(&mut [0; 4]).as_bytes());
        }
    }

    /// From the bell to shift-in. That leaves out ENQ, which asks for the answerback message, and
    /// the 8-bit forms of the escape sequences.
    fn execute(&mut self, byte: u8) {
        if (0x07..=0x0f).contains(&byte) {
            self.0.push(byte);
        }
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], is_overlong: bool, byte: u8) {
        let draws = match intermediates {
            [] => b"78DEHMc".contains(&byte),
            // Character sets, and the sizes of lines.
            [b'(' | b')' | b'*' | b'+' | b'#'] => true,
            _ => false,
        };
        if draws && !is_overlong {
            self.0.extend([&[0x1b], intermediates, &[byte]].concat());
        }
    }

    fn csi_dispatch(&mut self, params: &Params, markers: &[u8], is_overlong: bool, action: char) {
        let parameters = Vec::from_iter(params);
        match (markers, action) {
            _ if is_overlong => {}
            ([], 'h' | 'l') => self.set_modes("", parameters, &ANSI_MODES, action),
            (b"?", 'h' | 'l') => self.set_modes("?", parameters, &DISPLAY_MODES, action),
            // The cursor's shape, and a soft reset.
            (b" ", 'q') => self.control_sequence("", &parameters, " q"),
            (b"!", 'p') => self.control_sequence("", &[], "!p"),
            // With five parameters, this starts xterm's tracking of the mouse.
            ([], 'T') if parameters.len() > 1 => {}
            ([], _) if DRAWING.contains(action) => {
                self.control_sequence("", &parameters, &action.to_string())
            }
            _ => {}
        }
    }

    fn osc_dispatch(&mut self, fields: &[&[u8]], ends_in_bell: bool) {
        let Ok(text) = String::from_utf8(fields.join(&b';')) else { return };
        let is_one_of = |commands: &[&[u8]]| fields.first().is_some_and(|it| commands.contains(it));
        let draws = is_one_of(&TEXT_COMMANDS) || is_one_of(&COLOUR_COMMANDS) && !text.contains('?');
        if draws && !text.contains(char::is_control) {
            let _ = write!(self.0, "\x1b]{text}{}", if ends_in_bell { "\x07" } else { "\x1b\\" });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is shown of `bytes`, which must be the same however they are split.
    fn shown(bytes: &[u8]) -> Vec<u8> {
        let in_parts = |size| {
            let mut filter = TerminalFilter::default();
            Vec::from_iter(bytes.chunks(size).flat_map(|part| filter.filter(part).to_vec()))
        };
        (1..4).for_each(|size| assert_eq!(in_parts(size), in_parts(bytes.len()), "{bytes:?}"));
        in_parts(1)
    }

    #[test]
    fn text_colours_and_cursor_movement_pass_unchanged() {
        let drawing = "grün 日本\t\r\n\x07\x1b[1;38;5;0m\x1b[4:3m\x1b[m\x1b[H\x1b[2J\x1b[10;20H\x1b[?1049h\
            \x1b[?25l\x1b(0\x1b7\x1b[2 q\x1b]0;why?\x07\x1b]8;;file:///a?b\x1b\\\x1b]11;#000000\x07";
        assert_eq!(shown(drawing.as_bytes()), drawing.as_bytes());
    }

    #[test]
    fn nothing_passes_that_makes_a_terminal_send_input() {
        let queries = "\x05 \x1bZ \x1b[c \x1b[>c \x1b[=c \x1b[5n \x1b[6n \x1b[?6n \x1b[x \x1b[>q \
            \x1b[18t \x1b[21t \x1b[?2026$p \x1b[4$p \x1b[1$w \x1b[?u \x1b[?4m \x1b[?1;1;0S \
            \x1b[1;1;1;1;1;1*y \x1b['| \x1b[1;2'z \x1b[1;1;1;1;1T \x1b[?1000h \x1b[?1004h \x1b[?2048h \
            \x1b[>1u \x1b[>4;2m \x1b]10;?\x07 \x1b]4;1;?\x1b\\ \x1b]52;c;?\x07 \x1b]1337;ReportCellSize\x07 \
            \x1bP$qm\x1b\\ \x1bP+q544e\x1b\\ \x1bP@kitty-cmd{}\x1b\\ \x1b_Gi=1,a=q;\x1b\\ \u{9a} \x1b[6\x00n";
        for query in queries.split(' ') {
            assert_eq!(shown(format!("a{query}b").as_bytes()), b"ab", "{query:?}");
        }
        assert_eq!(shown(b"\x1b[?25;1004;7h"), b"\x1b[?25;7h");
    }

    #[test]
    fn what_is_left_of_a_dropped_sequence_cannot_form_another() {
        assert_eq!(shown(b"\x1b\x1b[c[6n"), b"[6n");
        assert_eq!(shown(b"\x9b6n\xc2\x9b6n"), b"6n6n");
    }
}
