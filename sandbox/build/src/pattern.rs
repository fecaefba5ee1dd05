//! Matches paths against the wildcards of `.dockerignore` and of `COPY`.
//!
//! The wildcards follow Go's `filepath.Match`, as Docker's documentation says, with Docker's `**`.
//! Matching tracks every position that the pattern could have reached, so it never backtracks.

use std::iter::Peekable;
use std::ops::RangeInclusive;
use std::str::Chars;

use anyhow::{Context, Result, bail, ensure};

/// A parsed pattern for paths.
pub struct Pattern(Vec<Token>);

enum Token {
    Literal(char),
    /// One character other than a slash: `[a-z]`, `[^a-z]`, or `?`, which is negated and empty.
    Class {
        is_negated: bool,
        ranges: Vec<RangeInclusive<char>>,
    },
    /// A `*`, which matches any characters but slashes.
    Star,
    /// A `**`, which matches any characters.
    DoubleStar,
    /// A marker before the two tokens of `**/`. It lets both be skipped, to match zero folders.
    SkipFolders,
}

/// The result of comparing a pattern with one path.
#[derive(Clone, Copy)]
pub struct Match {
    /// The pattern matches the path, or a folder that the path is in.
    pub covers: bool,
    /// The pattern could match something below the path.
    pub reaches_below: bool,
}

impl Pattern {
    /// Parses a pattern. The error quotes `text`.
    pub fn parse(text: &str) -> Result<Self> {
        tokens(text).map(Self).with_context(|| format!("{text:?} is not a valid pattern"))
    }

    /// Compares the pattern with a relative path. A byte that is not UTF-8 counts as one character,
    /// which only a wildcard or a negated class matches.
    pub fn compare(&self, path: &[u8]) -> Match {
        let characters = path.utf8_chunks().flat_map(|chunk| {
            chunk.valid().chars().map(Some).chain(chunk.invalid().iter().map(|_| None))
        });
        let mut positions = Vec::new();
        self.reach(0, &mut positions);
        let mut covers = false;
        for character in characters.chain([Some('/')]) {
            covers |= character == Some('/') && positions.contains(&self.0.len());
            positions = self.advance(&positions, character);
            if positions.is_empty() {
                break;
            }
        }
        Match { covers, reaches_below: !positions.is_empty() }
    }

    /// Returns the positions in the pattern after one more character of the path.
    fn advance(&self, positions: &[usize], character: Option<char>) -> Vec<usize> {
        let is_slash = character == Some('/');
        let mut next = Vec::new();
        for &position in positions {
            match self.0.get(position) {
                Some(Token::Literal(wanted)) if character == Some(*wanted) => {
                    self.reach(position + 1, &mut next);
                }
                Some(Token::Class { is_negated, ranges }) if !is_slash => {
                    let is_listed = character
                        .is_some_and(|found| ranges.iter().any(|range| range.contains(&found)));
                    if is_listed != *is_negated {
                        self.reach(position + 1, &mut next);
                    }
                }
                Some(Token::Star) if !is_slash => self.reach(position, &mut next),
                Some(Token::DoubleStar) => self.reach(position, &mut next),
                _ => {}
            }
        }
        next
    }

    /// Adds `position`, and those after it that need no character.
    fn reach(&self, position: usize, positions: &mut Vec<usize>) {
        if positions.contains(&position) {
            return;
        }
        positions.push(position);
        match self.0.get(position) {
            Some(Token::Star | Token::DoubleStar) => self.reach(position + 1, positions),
            Some(Token::SkipFolders) => {
                self.reach(position + 1, positions);
                self.reach(position + 3, positions);
            }
            _ => {}
        }
    }
}

/// The most wildcards with a star in one pattern. This bounds the recursion in matching.
const MAX_STARS: usize = 32;

fn tokens(text: &str) -> Result<Vec<Token>> {
    let mut characters = text.chars().peekable();
    let mut tokens = Vec::new();
    while let Some(character) = characters.next() {
        let token = match character {
            '*' if characters.next_if_eq(&'*').is_some() => {
                if characters.peek() == Some(&'/') {
                    tokens.push(Token::SkipFolders);
                }
                Token::DoubleStar
            }
            '*' => Token::Star,
            '?' => Token::Class { is_negated: true, ranges: Vec::new() },
            '[' => class(&mut characters)?,
            '\\' => Token::Literal(characters.next().context("the pattern ends with a backslash")?),
            literal => Token::Literal(literal),
        };
        tokens.push(token);
    }
    let stars = tokens.iter().filter(|token| matches!(token, Token::Star | Token::DoubleStar));
    ensure!(
        stars.count() <= MAX_STARS,
        "the pattern is over the limit of {MAX_STARS} `*` and `**`"
    );
    Ok(tokens)
}

/// Reads a character class, from after its `[`.
fn class(characters: &mut Peekable<Chars<'_>>) -> Result<Token> {
    let is_negated = characters.next_if_eq(&'^').is_some();
    let mut ranges = Vec::new();
    while ranges.is_empty() || characters.next_if_eq(&']').is_none() {
        let first = class_member(characters)?;
        // As in a shell, a `-` before the `]` stands for itself.
        let mut ahead = characters.clone();
        let is_range = ahead.next() == Some('-') && ahead.next() != Some(']');
        let last = if is_range {
            characters.next();
            class_member(characters)?
        } else {
            first
        };
        ensure!(first <= last, "the range {first}-{last} runs backwards");
        ranges.push(first..=last);
    }
    Ok(Token::Class { is_negated, ranges })
}

fn class_member(characters: &mut Peekable<Chars<'_>>) -> Result<char> {
    let member = match characters.next() {
        Some('\\') => characters.next(),
        Some(']') => bail!("a `[]` is empty; write `\\[` for the character"),
        member => member,
    };
    member.context("a `[` is not closed; write `\\[` for the character")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn covers(pattern: &str, path: &str) -> bool {
        Pattern::parse(pattern).unwrap().compare(path.as_bytes()).covers
    }

    #[test]
    fn wildcards_mean_what_dockers_documentation_says() {
        for (pattern, matching, others) in [
            ("*/temp*", "a/temporary.txt a/temp a/temp/b", "temp a/b/temp"),
            ("temp?", "tempa tempé", "temp tempab temp/a"),
            ("**/*.go", "a.go a/b/c.go", "a.gob"),
            ("a/**/b", "a/b a/x/y/b", "a/xb ab"),
            ("a/**", "a/b a/b/c", "a ab"),
            ("foo**", "foo foobar foo/a", "a/foo"),
            ("**bar", "bar foobar a/bar", "barn"),
            (r"\#secret", "#secret", r"\#secret"),
            (r"a\[1\].key", "a[1].key", "a1.key"),
            (r"\*", "*", "a"),
            (r"[a-c\]_-]x", "bx ]x -x", "dx x"),
            ("[^a]", "b", "a"),
            ("[!a]", "! a", "b"),
            ("a.(b|c)+$", "a.(b|c)+$", "a.b"),
        ] {
            assert!(matching.split(' ').all(|path| covers(pattern, path)), "{pattern}");
            assert!(!others.split(' ').any(|path| covers(pattern, path)), "{pattern}");
        }
    }

    #[test]
    fn a_byte_that_is_not_text_matches_only_wildcards() {
        let covers = |pattern| Pattern::parse(pattern).unwrap().compare(b"a\xff").covers;
        assert_eq!(["a?", "*", "a[^b]", "a\u{fffd}"].map(covers), [true, true, true, false]);
    }

    #[test]
    fn a_malformed_pattern_is_refused_with_the_reason() {
        for (pattern, words) in [
            ("a[b", "not closed"),
            ("[]", "empty"),
            ("[z-a]", "backwards"),
            ("a\\", "backslash"),
            (&"*a".repeat(33), "limit of 32"),
        ] {
            let error = format!("{:#}", Pattern::parse(pattern).err().unwrap());
            assert!(error.contains(words), "{error}");
        }
    }

    proptest! {
        #![proptest_config(bellglass_core::testing::seeded())]

        #[test]
        fn an_escaped_name_covers_itself(name in "[^/]{1,12}") {
            let escaped = String::from_iter(name.chars().flat_map(|character| ['\\', character]));
            let longer = format!("{name}x");
            prop_assert!(covers(&escaped, &name));
            prop_assert!(!covers(&escaped, &longer));
        }

        #[test]
        fn a_folder_above_a_match_is_always_reached(
            pattern in r"([ab/?]|\*|\*\*|\*\*/|\[\^a\]){1,6}",
            folder in "[ab]{1,2}(/[ab])?",
            name in "[ab]{1,2}(/[ab])?",
        ) {
            let above = Pattern::parse(&pattern).unwrap().compare(folder.as_bytes());
            let is_covered = covers(&pattern, &format!("{folder}/{name}"));
            prop_assert!(!is_covered || above.covers || above.reaches_below);
            prop_assert!(is_covered || !above.covers);
        }
    }
}
