//! Cuts a Dockerfile into instructions.

use std::collections::BTreeMap;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use bellglass_core::text::printable;

/// The kind of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keyword {
    From,
    Run,
    Copy,
    Env,
    Arg,
    User,
    Workdir,
    Cmd,
}

/// Each with the flags that it takes.
const KEYWORDS: [(&str, Keyword, &[&str]); 8] = [
    ("FROM", Keyword::From, &["platform"]),
    ("RUN", Keyword::Run, &["mount"]),
    ("COPY", Keyword::Copy, &["chmod", "chown"]),
    ("ENV", Keyword::Env, &[]),
    ("ARG", Keyword::Arg, &[]),
    ("USER", Keyword::User, &[]),
    ("WORKDIR", Keyword::Workdir, &[]),
    ("CMD", Keyword::Cmd, &[]),
];

/// One instruction of a Dockerfile, before its variables are expanded.
pub struct Instruction {
    /// Where it begins.
    pub line: usize,
    /// All of it, with continued lines joined.
    pub text: String,
    pub keyword: Keyword,
    pub flags: BTreeMap<String, String>,
    /// The secrets that the instruction's `--mount` flags name.
    pub secrets: Vec<String>,
    /// The text that follows the flags.
    pub rest: String,
}

/// Splits a Dockerfile into instructions. An error comes with the number of its line.
pub fn parse(text: &str) -> Result<Vec<Instruction>, (usize, Error)> {
    let mut instructions = Vec::new();
    let mut open: Option<(usize, String)> = None;
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        if let Some(comment) = line.trim_start().strip_prefix('#') {
            let directive = comment.replace([' ', '\t'], "").to_ascii_lowercase();
            if instructions.is_empty() && open.is_none() && directive == "escape=`" {
                return Err((number, anyhow!("the escape directive is not supported")));
            }
        } else if !line.trim().is_empty() {
            let continued = line.trim_end().strip_suffix('\\');
            open.get_or_insert((number, String::new())).1 += continued.unwrap_or(line);
            instructions.extend(open.take_if(|_| continued.is_none()));
        }
    }
    let all = instructions.into_iter().chain(open);
    all.map(|(line, text)| instruction(line, text.trim()).map_err(|error| (line, error))).collect()
}

fn instruction(line: usize, text: &str) -> Result<Instruction> {
    let (word, mut rest) = first_word(text);
    let known = KEYWORDS.into_iter().find(|(name, ..)| name.eq_ignore_ascii_case(word));
    let (name, keyword, known_flags) = known.with_context(|| {
        let all = KEYWORDS.map(|(name, ..)| name).join(", ");
        format!("{} is not supported; these are: {all}", printable(word))
    })?;
    let mut flags = BTreeMap::new();
    let mut secrets = Vec::new();
    while let (Some(flag), after) = (first_word(rest).0.strip_prefix("--"), first_word(rest).1) {
        let (flag, value) = flag.split_once('=').unwrap_or((flag, ""));
        ensure!(known_flags.contains(&flag), "{name} --{} is not supported", printable(flag));
        ensure!(!value.is_empty(), "--{flag} takes a value, after `=`");
        if flag == "mount" {
            secrets.push(mounted_secret(value)?);
        } else {
            flags.insert(flag.to_owned(), value.to_owned());
        }
        rest = after;
    }
    ensure!(!rest.is_empty(), "{name} needs an argument");
    ensure!(
        !matches!(keyword, Keyword::Run | Keyword::Copy) || !has_here_document(rest),
        "here-documents are not supported; COPY a script and RUN it"
    );
    Ok(Instruction { line, text: text.to_owned(), keyword, flags, secrets, rest: rest.to_owned() })
}

/// Returns the name of the secret that a `--mount` asks for. The policy, and not the Dockerfile,
/// says how a secret is delivered.
fn mounted_secret(options: &str) -> Result<String> {
    let options = Vec::from_iter(
        options.split(',').map(|option| option.split_once('=').unwrap_or((option, "true"))),
    );
    ensure!(
        options.contains(&("type", "secret")),
        "RUN --mount is not supported, except with type=secret"
    );
    let mut name = None;
    for option in options {
        match option {
            ("id", id) => name = Some(id.to_owned()),
            ("type", "secret") | ("required", "true") => {}
            (other, _) => {
                bail!("a secret's {} is not supported; give only its id", printable(other))
            }
        }
    }
    name.context("a secret needs its name in the policy, as id=NAME")
}

fn first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace)
        .map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}

/// Returns whether a word outside quotes begins with `<<` and a name.
fn has_here_document(text: &str) -> bool {
    let mut quote = None;
    text.char_indices().any(|(index, character)| {
        match (quote, character) {
            (None, '"' | '\'') => quote = Some(character),
            (Some(open), _) if open == character => quote = None,
            (None, '<') if index == 0 || text[..index].ends_with(char::is_whitespace) => {
                let name = text[index..]
                    .strip_prefix("<<")
                    .map(|word| word.trim_start_matches(['-', '"', '\'']));
                return name.is_some_and(|name| name.starts_with(char::is_alphabetic));
            }
            _ => {}
        }
        false
    })
}
