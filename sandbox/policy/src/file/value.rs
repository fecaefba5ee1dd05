//! TOML values that know their line, and tables that refuse keys which nobody asked for.

use std::str::FromStr;

use anyhow::{Context, Error, Result, anyhow, bail};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

#[derive(Clone, Copy)]
pub struct Value<'a> {
    lines: &'a Lines,
    key: &'a str,
    inner: &'a Spanned<DeValue<'a>>,
}

pub struct Table<'a>(Vec<Value<'a>>);

/// The offset of each line break in the file.
pub struct Lines(Vec<usize>);

impl Lines {
    pub fn of(text: &str) -> Self {
        Self(text.match_indices('\n').map(|(offset, _)| offset).collect())
    }

    /// The number of the line that has the byte at `offset`.
    pub fn number_at(&self, offset: usize) -> usize {
        self.0.partition_point(|line_break| *line_break < offset) + 1
    }
}

/// The one among `known` that `word` is most likely a slip for.
pub fn closest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_ascii_lowercase();
    let score = |known: &'a str| (strsim::jaro_winkler(&word, &known.to_ascii_lowercase()), known);
    let best = known.into_iter().map(score).max_by(|(a, _), (b, _)| a.total_cmp(b));
    best.filter(|(score, _)| *score > 0.8).map(|(_, known)| known)
}

/// A guess at what was meant, or else all that could have been.
pub fn hint(word: &str, known: &[&str]) -> String {
    match closest(word, known.iter().copied()) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None if known.is_empty() => "there are none".to_owned(),
        None => format!("there are: {}", known.join(", ")),
    }
}

/// Letter case and dashes make no difference to a key.
fn is_key(written: &str, key: &str) -> bool {
    written.replace('-', "_").eq_ignore_ascii_case(key)
}

impl<'a> Table<'a> {
    pub fn new(lines: &'a Lines, table: &'a DeTable<'a>) -> Self {
        let mut values = Vec::from_iter(table.iter().map(|(key, inner)| Value {
            lines,
            key: key.get_ref(),
            inner,
        }));
        values.sort_by_key(|value| value.inner.span().start);
        Self(values)
    }

    /// The values of `keys`, which must be all that it has.
    pub fn fields<const N: usize>(self, keys: [&str; N]) -> Result<[Option<Value<'a>>; N]> {
        let mut fields = [None; N];
        for value in self.0 {
            let Some(index) = keys.iter().position(|key| is_key(value.key, key)) else {
                let key = value.key.escape_debug();
                bail!(
                    "line {}: there is no key `{key}` here; {}",
                    value.line(),
                    hint(value.key, &keys)
                );
            };
            if fields[index].replace(value).is_some() {
                return Err(value.error("it is given twice"));
            }
        }
        Ok(fields)
    }

    /// For a table whose keys are the user's own names.
    pub fn entries(self) -> Vec<Value<'a>> {
        self.0
    }
}

impl<'a> Value<'a> {
    pub fn key(&self) -> &'a str {
        self.key
    }

    pub fn line(&self) -> usize {
        self.lines.number_at(self.inner.span().start)
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        anyhow!("line {}: `{}`: {problem:#}", self.line(), self.key.escape_debug())
    }

    /// Gives any error this value's line.
    pub fn blame<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| self.error(error))
    }

    pub fn table(&self) -> Result<Table<'a>> {
        let table = self.inner.get_ref().as_table().map(|table| Table::new(self.lines, table));
        self.blame(table.with_context(|| self.wanted("a table")))
    }

    pub fn is_table(&self) -> bool {
        self.inner.get_ref().is_table()
    }

    pub fn is_array(&self) -> bool {
        self.inner.get_ref().is_array()
    }

    /// One value alone counts as a list of one.
    pub fn items(&self) -> Vec<Self> {
        match self.inner.get_ref().as_array() {
            Some(array) => array.iter().map(|inner| Self { inner, ..*self }).collect(),
            None => vec![*self],
        }
    }

    /// A string, or the digits of a number.
    pub fn text(&self) -> Result<&'a str> {
        match self.inner.get_ref() {
            DeValue::String(text) => Ok(text),
            DeValue::Integer(number) if number.radix() == 10 => Ok(number.as_str()),
            _ => Err(self.error(self.wanted("a string in quotes"))),
        }
    }

    pub fn boolean(&self) -> Result<bool> {
        self.blame(self.inner.get_ref().as_bool().with_context(|| self.wanted("true or false")))
    }

    pub fn read<T>(&self, parse: impl FnOnce(&'a str) -> Result<T>) -> Result<T> {
        self.blame(parse(self.text()?.trim()))
    }

    pub fn parse<T: FromStr<Err = Error>>(&self) -> Result<T> {
        self.read(str::parse)
    }

    fn wanted(&self, what: &str) -> String {
        format!("it must be {what}, but its type is {}", self.inner.get_ref().type_str())
    }
}

/// Reads each item of a list that may be missing.
pub fn list<'a, T>(
    value: Option<Value<'a>>,
    parse: impl Fn(&'a str) -> Result<T>,
) -> Result<Vec<T>> {
    value.iter().flat_map(Value::items).map(|item| item.read(&parse)).collect()
}

/// The same, where leaving the list out means "any", so that an empty one would mislead.
pub fn nonempty_list<'a, T>(
    value: Option<Value<'a>>,
    parse: impl Fn(&'a str) -> Result<T>,
) -> Result<Vec<T>> {
    match value.filter(|value| value.items().is_empty()) {
        Some(empty) => Err(empty.error("the list is empty; fill it, or leave the key out")),
        None => list(value, parse),
    }
}

pub fn flag(value: Option<Value>) -> Result<bool> {
    value.map_or(Ok(false), |value| value.boolean())
}

/// Refuses a list or a table, `value`, that has more than `limit` of `what`.
pub fn at_most(value: Option<Value>, count: usize, limit: usize, what: &str) -> Result<()> {
    match value {
        Some(value) if count > limit => Err(value.error(format!("it has over {limit} {what}"))),
        _ => Ok(()),
    }
}
