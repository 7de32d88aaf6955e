/// How many primes lie below `limit`.
pub fn count(limit: u32) -> usize {
    (2..limit).filter(|n| (2..*n).take_while(|d| d * d <= *n).all(|d| n % d != 0)).count()
}

#[test]
fn below_a_thousand() {
    assert_eq!(count(1000), 168);
}
