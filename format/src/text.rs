//! A guest's text, made fit for a terminal.

use alloc::format;
use alloc::string::String;

/// Replaces what a terminal would act on or not show (control characters, changes of direction,
/// bytes that are not UTF-8) with escapes. Escaping twice changes nothing more.
pub fn escape(text: impl AsRef<[u8]>) -> String {
    let mut shown = String::new();
    for chunk in text.as_ref().utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\\' | '"' | '\'' => shown.push(character),
                _ => shown.extend(character.escape_debug()),
            }
        }
        shown.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02x}")));
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::escape;

    #[test]
    fn only_what_a_terminal_would_obey_is_changed() {
        assert_eq!(escape("naïve \"日本\""), "naïve \"日本\"");
        assert_eq!(escape("\x1b[2J\n\u{9b}\u{202e}"), r"\u{1b}[2J\n\u{9b}\u{202e}");
        assert_eq!(escape(b"a\xff"), r"a\xff");
    }
}
