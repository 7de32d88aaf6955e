//! Counts and sizes, as people type and read them.

use alloc::format;
use alloc::string::{String, ToString};

/// What people and spreadsheets put between thousands. The last two are no-break spaces.
const THOUSANDS_MARKS: [char; 7] = [',', '.', '\'', '’', ' ', '\u{a0}', '\u{202f}'];

/// Text that is not a count or a size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnitError {
    /// It is no count.
    #[error("not a count; write it as 30000000, 30_000_000, 30M or 3e7")]
    NotACount,
    /// It is no size.
    #[error("not a size; write it as 4096, 500M or 2G")]
    NotASize,
    /// It is a count with a fraction.
    #[error("not a whole number; leave out the fraction")]
    Fraction,
    /// Its mark separates thousands in some countries, and the fraction in others.
    #[error(
        "ambiguous: the mark before its last three digits may be a decimal point or separate \
         thousands; write thousands as 800000 or 800_000, and a fraction as 1.5M or 1250k"
    )]
    Ambiguous,
    /// It does not fit.
    #[error("too large; the limit is 18446744073709551615")]
    TooLarge,
}

/// Reads a COUNT: `30000000`, `30_000_000`, `30,000,000`, `30M`, `1.5G` or `3e7`.
/// K, M, G (or B) and T are powers of 1000. `800.000` and `1,500M` are refused as ambiguous.
pub fn parse_count(text: &str) -> Result<u64, UnitError> {
    let text = text.trim().to_ascii_lowercase();
    let (number, suffix) = split_suffix(&text);
    let exponent = match suffix {
        "" => 0,
        "k" => 3,
        "m" => 6,
        "g" | "b" => 9,
        "t" => 12,
        _ => suffix.strip_prefix('e').and_then(|e| e.parse().ok()).ok_or(UnitError::NotACount)?,
    };
    let (digits, divisor) = decimal(number, suffix, UnitError::NotACount)?;
    let scaled = 10u128.checked_pow(exponent).and_then(|scale| scale.checked_mul(digits));
    let scaled = scaled.ok_or(UnitError::TooLarge)?;
    if !scaled.is_multiple_of(divisor) {
        return Err(UnitError::Fraction);
    }
    u64::try_from(scaled / divisor).map_err(|_| UnitError::TooLarge)
}

/// Reads a size in bytes: `4096`, `500M`, `1.5G`, `2GB` or `2GiB`. Units are powers of 1024.
pub fn parse_size(text: &str) -> Result<u64, UnitError> {
    let text = text.trim().to_ascii_lowercase();
    let (number, suffix) = split_suffix(&text);
    let shift = match suffix {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return Err(UnitError::NotASize),
    };
    let (digits, divisor) = decimal(number, suffix, UnitError::NotASize)?;
    if shift == 0 && !digits.is_multiple_of(divisor) {
        return Err(UnitError::Fraction);
    }
    let scaled = digits.checked_mul(1 << shift).ok_or(UnitError::TooLarge)?;
    u64::try_from(scaled / divisor).map_err(|_| UnitError::TooLarge)
}

fn split_suffix(text: &str) -> (&str, &str) {
    let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    (number.trim_end(), suffix)
}

/// Whether `text` is digits with `mark` between the thousands, and at least one `mark`.
pub fn is_grouped_by(text: &str, mark: char) -> bool {
    let is_digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
    text.split_once(mark).is_some_and(|(first, rest)| {
        (1..=3).contains(&first.len())
            && is_digits(first)
            && !first.starts_with('0')
            && rest.split(mark).all(|group| group.len() == 3 && is_digits(group))
    })
}

/// A decimal number as its digits and the power of ten that divides them.
fn decimal(text: &str, suffix: &str, malformed: UnitError) -> Result<(u128, u128), UnitError> {
    let has_one_group = |mark| is_grouped_by(text, mark) && text.matches(mark).count() == 1;
    // Nobody gives a bare count three decimals, so only a unit makes `1,500` ambiguous.
    let has_unit = !suffix.is_empty();
    if has_one_group('.') && !suffix.starts_with('e') || has_one_group(',') && has_unit {
        return Err(UnitError::Ambiguous);
    }
    let (whole, fraction) = match is_grouped_by(text, '.') && !has_one_group('.') {
        true => (text, ""),
        false => text.split_once('.').unwrap_or((text, "")),
    };
    let mark = THOUSANDS_MARKS.into_iter().find(|&mark| is_grouped_by(whole, mark));
    let digits = whole.replace(['_', mark.unwrap_or('_')], "") + fraction;
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(malformed);
    }
    let divisor = u32::try_from(fraction.len()).ok().and_then(|places| 10u128.checked_pow(places));
    digits.parse().ok().zip(divisor).ok_or(UnitError::TooLarge)
}

/// A count with its thousands apart: `30,000,000`.
pub fn show_count(count: u64) -> String {
    match count {
        0..1000 => count.to_string(),
        _ => format!("{},{:03}", show_count(count / 1000), count % 1000),
    }
}

/// A size in the largest unit that it fills: `1.5 MiB`.
pub fn show_size(bytes: u64) -> String {
    let units = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)];
    match units.into_iter().find(|(_, shift)| bytes >> shift != 0) {
        Some((unit, shift)) => format!("{:.1} {unit}", bytes as f64 / (1u64 << shift) as f64),
        None => format!("{bytes} B"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_count_is_the_same_number() {
        for text in ["30000000", "30_000_000", "30,000,000", "30M", "30 m", "3e7", "3E+7", "0.03G"]
        {
            assert_eq!(parse_count(text), Ok(30_000_000), "{text}");
        }
        for text in ["30.000.000", "30 000 000", "30'000'000", "30\u{202f}000k", "3.000e7"] {
            assert_eq!(parse_count(text), Ok(30_000_000), "{text}");
        }
        assert_eq!(parse_count(&show_count(u64::MAX)), Ok(u64::MAX));
    }

    #[test]
    fn a_bad_count_names_its_fault() {
        for text in ["", "M", "-1", "1,5M", "3e", "3e-1", "1.2.3", "0x10", "é"] {
            assert_eq!(parse_count(text), Err(UnitError::NotACount), "{text}");
        }
        assert_eq!(parse_count("1.5"), Err(UnitError::Fraction));
        assert_eq!(parse_count("18446744073709551616"), Err(UnitError::TooLarge));
        assert_eq!(parse_count("1e99"), Err(UnitError::TooLarge));
    }

    #[test]
    fn a_mark_that_could_be_read_in_two_ways_is_refused() {
        for text in ["800.000", "1.234", "1.500M", "1,500M"] {
            assert_eq!(parse_count(text), Err(UnitError::Ambiguous), "{text}");
            assert_eq!(parse_size(text), Err(UnitError::Ambiguous), "{text}");
        }
        assert_eq!(["800,000", "0.800M", "800000.0"].map(parse_count), [Ok(800_000); 3]);
    }

    #[test]
    fn sizes_go_by_1024() {
        assert_eq!(parse_size("2G"), Ok(2 << 30));
        assert_eq!(parse_size("1.5 KiB"), Ok(1536));
        assert_eq!(parse_size("2X"), Err(UnitError::NotASize));
        assert_eq!(show_size(1536), "1.5 KiB");
    }
}
