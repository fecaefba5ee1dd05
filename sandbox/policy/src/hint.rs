//! Guesses what a misspelt word was meant to be, for the policy's error messages.

/// Returns the one among `known` that `word` is most likely a misspelling of.
pub fn closest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_ascii_lowercase();
    let score = |known: &'a str| (strsim::jaro_winkler(&word, &known.to_ascii_lowercase()), known);
    let best = known.into_iter().map(score).max_by(|(a, _), (b, _)| a.total_cmp(b));
    best.filter(|(score, _)| *score > 0.8).map(|(_, known)| known)
}

/// Returns a guess at what was meant, or else a list of all that could have been.
pub fn hint(word: &str, known: &[&str]) -> String {
    match closest(word, known.iter().copied()) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None if known.is_empty() => "there are none".to_owned(),
        None => format!("there are: {}", known.join(", ")),
    }
}
