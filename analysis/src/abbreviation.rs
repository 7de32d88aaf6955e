//! Shortens the names of C++ and Rust functions, whose templates can fill a screen.

/// Leaves out the most deeply nested arguments first, then the parameters, and at last the start.
pub fn abbreviate(name: &str, width: usize) -> String {
    let fits = |text: &String| text.chars().count() <= width;
    let mut shorter = [usize::MAX, 2, 1, 0].into_iter().map(|depth| collapse(name, depth));
    shorter.find(fits).unwrap_or_else(|| {
        let characters = Vec::from_iter(collapse(name, 0).chars());
        let tail = &characters[characters.len() - width.saturating_sub(1)..];
        ['…'].iter().chain(tail).collect()
    })
}

/// Replaces what lies within more than `most` brackets by an ellipsis.
fn collapse(name: &str, most: usize) -> String {
    // For each open bracket, whether it counts. Rust's `<Type as Trait>` holds the name itself.
    let (mut open, mut depth, mut shown) = (Vec::new(), 0, String::new());
    for (index, character) in name.char_indices() {
        let (before, after) = name.split_at(index);
        let is_sign = before.trim_end_matches(['<', '>', '=', '-']).ends_with("operator")
            && !(character == '(' || character == ')')
            || before.ends_with('-');
        if !is_sign && matches!(character, '>' | ')') && open.pop() == Some(true) {
            depth -= 1;
        }
        shown.extend((depth <= most).then_some(character));
        if !is_sign && matches!(character, '<' | '(') {
            let counts = index > 0 && !after.starts_with("()");
            open.push(counts);
            depth += usize::from(counts);
            shown.extend((counts && depth - 1 == most).then_some('…'));
        }
    }
    shown.replace("(…)::", "")
}

#[cfg(test)]
mod tests {
    use super::abbreviate;

    #[test]
    fn the_functions_own_word_goes_last() {
        let name =
            "std::map<int, std::vector<std::pair<int, long> > >::operator<<(std::less<int>) const";
        assert_eq!(abbreviate(name, 90), name);
        assert_eq!(
            abbreviate(name, 70),
            "std::map<int, std::vector<…> >::operator<<(std::less<…>) const"
        );
        assert_eq!(abbreviate(name, 40), "std::map<…>::operator<<(…) const");
        assert_eq!(abbreviate(name, 20), "…operator<<(…) const");
        assert_eq!(abbreviate("<a::B<u8, u16> as c::D>::e", 22), "<a::B<…> as c::D>::e");
    }
}
