//! Takes a snippet's text apart into code and comments, line by line.

/// One line of a snippet.
#[derive(Debug, Default, PartialEq)]
pub struct Line<'a> {
    pub code: String,
    /// Each without its marks. A `/* */` comment has a part on each of its lines.
    pub comments: Vec<&'a str>,
}

pub fn split(text: &str) -> Vec<Line<'_>> {
    let mut is_in_block = false;
    text.lines().map(|line| split_line(line, &mut is_in_block)).collect()
}

fn split_line<'a>(mut rest: &'a str, is_in_block: &mut bool) -> Line<'a> {
    let mut line = Line::default();
    while !rest.is_empty() {
        if *is_in_block {
            let closed = rest.split_once("*/");
            let (comment, after) = closed.unwrap_or((rest, ""));
            line.comments.push(comment.trim_start_matches([' ', '\t', '*', '#']).trim());
            (rest, *is_in_block) = (after, closed.is_none());
            continue;
        }
        let marks = rest.match_indices(['#', '/']).map(|(index, _)| rest.split_at(index));
        let is_comment = |from: &str| ["#", "//", "/*"].iter().any(|mark| from.starts_with(mark));
        let (code, from) = { marks }.find(|(_, from)| is_comment(from)).unwrap_or((rest, ""));
        line.code.extend([code, " "]);
        (rest, *is_in_block) = from.strip_prefix("/*").map_or(("", false), |inside| (inside, true));
        if !*is_in_block && !from.is_empty() {
            line.comments.push(from.trim_start_matches(['#', '/']).trim());
        }
    }
    line.code = line.code.trim().into();
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_comment_is_taken_out_and_the_lines_keep_their_numbers() {
        let lines = split("mov $4/2, /* a */ %eax // b\n/*\n * c # d\n e */ nop # f /* g\nret");
        let found = Vec::from_iter(lines.iter().map(|it| (&*it.code, it.comments.join("|"))));
        let expected = [
            ("mov $4/2,   %eax", "a|b"),
            ("", ""),
            ("", "c # d"),
            ("nop", "e|f /* g"),
            ("ret", ""),
        ];
        assert_eq!(found, expected.map(|(code, comments)| (code, comments.to_owned())));
    }
}
