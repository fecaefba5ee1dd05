//! Expands the quotes, backslashes and variables in the arguments of a Dockerfile's instructions.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use anyhow::{Context, Result, bail, ensure};

/// The values of variables or of build arguments, by name.
pub type Variables = BTreeMap<String, String>;

/// The deepest nesting of `${…}`, which bounds the lexer's recursion.
const MAX_NESTING: usize = 16;
/// The longest word after expansion, in bytes. Variables that hold each other could otherwise make
/// a huge word from a short file.
const MAX_WORD: usize = 128 << 10;

struct Lexer<'a> {
    text: Peekable<Chars<'a>>,
    variables: &'a Variables,
    nesting: usize,
}

/// Expands all of `text` as one word.
pub fn expand(text: &str, variables: &Variables) -> Result<String> {
    Lexer { text: text.chars().peekable(), variables, nesting: 0 }.word(|_| false)
}

/// Expands `text`, and splits it into words. A variable's value is never split.
pub fn split(text: &str, variables: &Variables) -> Result<Vec<String>> {
    let mut lexer = Lexer { text: text.chars().peekable(), variables, nesting: 0 };
    let mut words = Vec::new();
    while lexer.text.peek().is_some() {
        if lexer.text.next_if(|next| next.is_whitespace()).is_none() {
            words.push(lexer.word(char::is_whitespace)?);
        }
    }
    Ok(words)
}

impl Lexer<'_> {
    /// Reads and expands one word, up to the first character outside quotes for which `ends` is
    /// true.
    fn word(&mut self, ends: fn(char) -> bool) -> Result<String> {
        let mut word = String::new();
        let mut quote = None;
        while let Some(character) = self.text.next_if(|&next| quote.is_some() || !ends(next)) {
            match (quote, character) {
                (Some(open), _) if open == character => quote = None,
                (Some('\''), _) => word.push(character),
                (None, '"' | '\'') => quote = Some(character),
                (None, '\\') => word.extend(self.text.next()),
                (_, '\\') => {
                    word.push(self.text.next_if(|next| "\"$\\".contains(*next)).unwrap_or('\\'))
                }
                (_, '$') => word += &self.variable()?,
                _ => word.push(character),
            }
            ensure!(word.len() <= MAX_WORD, "a word is longer than 128 KiB");
        }
        ensure!(quote.is_none(), "a quote is not closed");
        Ok(word)
    }

    /// Reads a reference to a variable, from after its `$`, and returns what it expands to.
    fn variable(&mut self) -> Result<String> {
        let is_braced = self.text.next_if_eq(&'{').is_some();
        let letter = || self.text.next_if(|next| next.is_alphanumeric() || *next == '_');
        let name: String = std::iter::from_fn(letter).collect();
        let value = self.variables.get(&name).cloned();
        if !is_braced && name.is_empty() {
            return Ok("$".to_owned());
        }
        if !is_braced || self.text.next_if_eq(&'}').is_some() {
            return Ok(value.unwrap_or_default());
        }
        let empty_is_unset = self.text.next_if_eq(&':').is_some();
        let value = value.filter(|value| !empty_is_unset || !value.is_empty());
        let operator = self.text.next();
        self.nesting += 1;
        ensure!(self.nesting <= MAX_NESTING, "variables are nested more than {MAX_NESTING} deep");
        let other = self.word(|next| next == '}')?;
        self.nesting -= 1;
        self.text.next().context("a `${` is not closed")?;
        match operator {
            Some('-') => Ok(value.unwrap_or(other)),
            Some('+') => Ok(value.map(|_| other).unwrap_or_default()),
            Some('?') => value.with_context(|| format!("{name} is not set")),
            _ => bail!("only `-`, `+` and `?` are supported after a variable's name"),
        }
    }
}
