//! Reads the `[secrets.NAME]` and `[redact]` tables of a policy's file.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use regex_automata::hybrid::dfa::DFA;
use regex_automata::nfa::thompson;
use regex_automata::util::syntax;

use super::Scope;
use super::value::{Value, at_most, list, nonempty_list};
use crate::hint::hint;
use crate::pattern::Pattern;
use crate::ports::Ports;
use crate::{Delivery, Policy, Secret, Source};

const DEFAULT_HEADERS: [&str; 4] = ["authorization", "x-api-key", "api-key", "x-goog-api-key"];

/// A value is minted anew when a placeholder is renewed, and never more often.
const MIN_REFRESH: Duration = Duration::from_secs(45);

const MAX_PATTERNS: usize = 100;

/// Reads one `[secrets.NAME]` table. `policy` must have its rules already, since a secret may be
/// bound only to allowed hosts.
pub fn secret(entry: Value, scope: &Scope, policy: &Policy) -> Result<Secret> {
    let name = entry.locate(variable_name(entry.key()))?;
    let keys = ["env", "file", "command", "revoke", "refresh", "hosts", "headers", "deliver"];
    let problem = "a value never goes in the policy; give a table with `env`, `file` or `command`";
    ensure!(entry.is_table(), entry.error(problem));
    let [env, file, mint, revoke, refresh, hosts, headers, deliver] =
        entry.table()?.fields(keys)?;

    let source = match (env, file, mint) {
        (Some(env), None, None) => Source::Variable(env.read(variable_name)?),
        (None, Some(file), None) => Source::File(file.read(|text| scope.path(text))?),
        (None, None, Some(mint)) => Source::Command {
            mint: command(mint)?,
            revoke: revoke.map(command).transpose()?,
            refresh: refresh.map_or(Ok(MIN_REFRESH), |refresh| refresh.read(period))?,
            dir: scope.folder.to_owned(),
        },
        _ => return Err(entry.error("give exactly one of `env`, `file` and `command`")),
    };
    if let Some(extra) = revoke.or(refresh).filter(|_| mint.is_none()) {
        return Err(extra.error("this key goes only with `command`"));
    }

    let delivery = deliver.map_or(Ok(Delivery::Placeholder), |value| value.read(delivery))?;
    if delivery != Delivery::Placeholder {
        if let Some(extra) = hosts.or(headers).or(refresh) {
            let problem = "this key goes only with a placeholder: a guest that holds the value can \
                           send it to any host that is allowed, until its step ends";
            return Err(extra.error(problem));
        }
        return Ok(Secret { name, source, delivery, hosts: Vec::new(), headers: Vec::new() });
    }

    let bound = scope.endpoints_on(hosts, &Ports::https())?;
    let place = hosts.unwrap_or(entry);
    ensure!(!bound.is_empty(), place.error("give the `hosts` where it may be used"));
    for endpoint in &bound {
        let is_named = matches!(endpoint.hosts, Pattern::Exact(_) | Pattern::Below(_));
        ensure!(is_named, place.error(format!("{endpoint} is too wide; name the hosts")));
        ensure!(
            policy.has_rule_for(endpoint),
            place.error(format!("no rule allows {endpoint}; add it to `allow`"))
        );
    }
    let mut headers = nonempty_list(headers, header)?;
    if headers.is_empty() {
        headers = DEFAULT_HEADERS.map(str::to_owned).into();
    }
    Ok(Secret { name, source, delivery, hosts: bound, headers })
}

/// Reads the `[redact]` table, and checks that its patterns compile, each alone and all together.
pub fn patterns(table: Value) -> Result<Vec<String>> {
    let [patterns] = table.table()?.fields(["patterns"])?;
    let count = patterns.map_or(0, |list| list.items().len());
    at_most(Some(table), count, MAX_PATTERNS, "patterns")?;
    let all = list(patterns, |text| {
        let dfa = Policy::compile_patterns(&[text])?;
        ensure!(!dfa.get_nfa().has_empty(), "{text:?} matches the empty string");
        Ok(text.to_owned())
    })?;
    table.locate(Policy::compile_patterns(&all))?;
    Ok(all)
}

impl Policy {
    /// Compiles patterns for redaction. They match bytes, and the automaton reports every match
    /// from where it is started.
    pub fn compile_patterns(patterns: &[impl AsRef<str>]) -> Result<DFA> {
        let mut builder = DFA::builder();
        builder
            .configure(DFA::config().match_kind(regex_automata::MatchKind::All))
            .syntax(syntax::Config::new().unicode(false).utf8(false).multi_line(true))
            .thompson(thompson::Config::new().utf8(false).nfa_size_limit(Some(1 << 20)));
        builder.build_many(patterns).map_err(|error| {
            let cause = anyhow::Error::new(error).root_cause().to_string();
            let reason = cause.lines().last().unwrap_or_default();
            anyhow!("the pattern is not a regular expression: {reason}")
        })
    }
}

/// Checks the name of an environment variable. An error does not quote the text, in case a value
/// was pasted here.
fn variable_name(text: &str) -> Result<String> {
    let is_valid = (1..=128).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && !text.starts_with(|first: char| first.is_ascii_digit());
    ensure!(is_valid, "the text must be a variable's name, of letters, digits and underscores");
    Ok(text.to_owned())
}

/// Reads a command. A list is the program and its arguments, and a string is for the shell.
fn command(value: Value) -> Result<Vec<String>> {
    let words = value.items().into_iter().map(|word| word.text().map(str::to_owned));
    let words: Vec<_> = words.collect::<Result<_>>()?;
    let has_program = words.first().is_some_and(|program| !program.trim().is_empty());
    ensure!(has_program, value.error("the command is empty"));
    if value.is_array() {
        return Ok(words);
    }
    let mut shell = vec!["/bin/sh".to_owned(), "-c".to_owned()];
    shell.extend(words);
    Ok(shell)
}

fn period(text: &str) -> Result<Duration> {
    let period = humantime::parse_duration(&text.to_ascii_lowercase()).ok();
    period
        .filter(|period| *period >= MIN_REFRESH)
        .context("give a time of 45s or more, such as \"10m\"")
}

fn delivery(text: &str) -> Result<Delivery> {
    let found = Delivery::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(text));
    let names = Delivery::ALL.map(Delivery::name);
    found.with_context(|| format!("there is no way {text:?}; {}", hint(text, &names)))
}

fn header(text: &str) -> Result<String> {
    let name = text.to_ascii_lowercase();
    let is_token = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    ensure!(is_token && !name.is_empty(), "{text:?} is not a header's name");
    Ok(name)
}
