//! Single-stage Dockerfiles: what their instructions do to a template's settings, and the steps
//! that they leave for a guest.

mod syntax;
mod words;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use bellglass_agent_client::Import;
use bellglass_core::ProcessDefaults;
use bellglass_storage::template::{Settings, parse_command};

use self::syntax::{Instruction, Keyword};
use crate::context::Context;
use crate::steps::{Action, Step};

const MAX_LEN: u64 = 1 << 20;

/// The value of `$PATH` in an image that sets none. The agent's default is the same.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

type Variables = BTreeMap<String, String>;

/// A parsed Dockerfile, with its build context and arguments.
pub struct Dockerfile {
    path: PathBuf,
    context: Context,
    /// The values of `--build-arg`.
    given: Variables,
    /// The arguments that are declared before `FROM`.
    global: Variables,
    from: String,
    /// The instructions after `FROM`.
    instructions: Vec<Instruction>,
}

impl Dockerfile {
    /// Refuses now whatever can be refused without the image. `context` is for `COPY`.
    pub fn read(path: &Path, context: &Path, arguments: Variables) -> Result<Self> {
        let mut text = String::new();
        File::open(path)
            .and_then(|file| file.take(MAX_LEN + 1).read_to_string(&mut text))
            .with_context(|| format!("cannot read {} as UTF-8 text", path.display()))?;
        ensure!(text.len() as u64 <= MAX_LEN, "{} is over the limit of 1 MiB", path.display());
        Self::parse(&text, path, Context::open(context, path)?, arguments)
    }

    fn parse(text: &str, path: &Path, context: Context, given: Variables) -> Result<Self> {
        let instructions =
            syntax::parse(text).map_err(|(line, why)| why.context(place(path, line)))?;
        let mut file = Self {
            path: path.to_owned(),
            context,
            given,
            global: Variables::default(),
            from: String::new(),
            instructions: Vec::new(),
        };
        let mut declared = Vec::new();
        for instruction in instructions {
            let line = instruction.line;
            if instruction.keyword == Keyword::Arg {
                declared.extend(
                    instruction
                        .rest
                        .split_whitespace()
                        .map(|word| word.split('=').next().map(str::to_owned)),
                );
            }
            file.take(instruction).with_context(|| place(path, line))?;
        }
        ensure!(!file.from.is_empty(), "{} has no FROM", path.display());
        if let Some(name) =
            file.given.keys().find(|name| !declared.contains(&Some((*name).clone())))
        {
            bail!("--build-arg {name} is given, but {} has no such ARG", path.display());
        }
        Ok(file)
    }

    fn take(&mut self, instruction: Instruction) -> Result<()> {
        match (instruction.keyword, self.from.is_empty()) {
            (Keyword::Arg, true) => {
                let declared = self.declare(&instruction.rest, &self.global)?;
                self.global.extend(declared);
            }
            (Keyword::From, true) => {
                for (name, value) in &instruction.flags {
                    let platform = words::expand(value, &with_platform(&self.global))?;
                    ensure!(platform == "linux/amd64", "--{name} must be linux/amd64");
                }
                self.from = match &words::split(&instruction.rest, &self.global)?[..] {
                    [image] => image.clone(),
                    [image, keyword, _] if keyword.eq_ignore_ascii_case("as") => image.clone(),
                    _ => String::new(),
                };
                ensure!(!self.from.is_empty(), "FROM takes one image");
            }
            (Keyword::From, false) => {
                bail!("a second FROM begins another stage, and only one is supported")
            }
            (_, true) => bail!("only ARG may come before FROM"),
            (_, false) => self.instructions.push(instruction),
        }
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the image or template that `FROM` names.
    pub fn from(&self) -> &str {
        &self.from
    }

    /// Applies every instruction to `settings`, and returns the steps that need a guest.
    pub fn plan(&self, settings: &mut Settings) -> Result<Vec<Step>> {
        let mut arguments = Variables::new();
        let mut steps = Vec::new();
        for instruction in &self.instructions {
            let place = place(&self.path, instruction.line);
            let action =
                self.apply(instruction, settings, &mut arguments).with_context(|| place.clone())?;
            steps.extend(action.map(|action| Step {
                place,
                text: instruction.text.clone(),
                action,
            }));
        }
        Ok(steps)
    }

    fn apply(
        &self,
        instruction: &Instruction,
        settings: &mut Settings,
        arguments: &mut Variables,
    ) -> Result<Option<Action>> {
        let Instruction { keyword, rest, .. } = instruction;
        let process = &mut settings.process;
        let variables = variables_of(arguments.clone().into_iter().chain(process.env.clone()));
        match keyword {
            Keyword::Arg => arguments.extend(self.declare(rest, &variables)?),
            Keyword::Env => {
                for (name, value) in assignments(rest, &variables)? {
                    process.set_variable(name, value);
                }
            }
            Keyword::User => match &words::split(rest, &variables)?[..] {
                [user] if !user.is_empty() => process.user = Some(user.clone()),
                _ => bail!("USER takes one USER[:GROUP]"),
            },
            Keyword::Cmd => settings.cmd = parse_command(rest),
            Keyword::Workdir => {
                let path = process.locate(&words::expand(rest, &variables)?);
                process.workdir = Some(path.clone());
                return Ok(Some(Action::Folder { path, owner: process.user.clone() }));
            }
            Keyword::Run => {
                let exec = process.exec(parse_command(rest), variables);
                return Ok(Some(Action::Run { exec, secrets: instruction.secrets.clone() }));
            }
            Keyword::Copy => return self.copy(instruction, process, &variables).map(Some),
            Keyword::From => {}
        }
        Ok(None)
    }

    /// Returns the arguments that an `ARG` gives a value.
    fn declare(&self, text: &str, variables: &Variables) -> Result<Variables> {
        let mut declared = Variables::new();
        let inherited = with_platform(&self.global);
        for word in words::split(text, variables)? {
            let (name, default) =
                word.split_once('=').map_or((&word[..], None), |(name, value)| (name, Some(value)));
            ensure!(!name.is_empty(), "ARG takes NAME or NAME=DEFAULT");
            let [given, inherited] =
                [&self.given, &inherited].map(|variables| variables.get(name).map(String::as_str));
            declared.extend(
                given.or(default).or(inherited).map(|value| (name.to_owned(), value.to_owned())),
            );
        }
        Ok(declared)
    }

    fn copy(
        &self,
        instruction: &Instruction,
        process: &ProcessDefaults,
        variables: &Variables,
    ) -> Result<Action> {
        let mut paths = match serde_json::from_str::<Vec<String>>(&instruction.rest) {
            Ok(paths) => {
                paths.iter().map(|path| words::expand(path, variables)).collect::<Result<_>>()?
            }
            Err(_) => words::split(&instruction.rest, variables)?,
        };
        let target = paths
            .pop()
            .filter(|_| !paths.is_empty())
            .context("COPY takes sources and then a target")?;
        let mut sources = Vec::new();
        for path in &paths {
            let found = self.context.find(path)?;
            ensure!(
                !found.is_empty() || path.contains(['*', '?']),
                "{path} is not in the context, or .dockerignore leaves it out"
            );
            sources.extend(found);
        }
        ensure!(!sources.is_empty(), "nothing in the context matches {}", paths.join(" "));
        let is_folder = matches!(target.rsplit('/').next(), Some("" | "." | ".."));
        ensure!(
            is_folder || sources.len() == 1,
            "with several sources, the target must end with a slash"
        );
        let target = process.locate(&target) + if is_folder { "/" } else { "" };

        let flag = |name| {
            instruction.flags.get(name).map(|value| words::expand(value, variables)).transpose()
        };
        let octal =
            |text: String| u16::from_str_radix(&text, 8).ok().filter(|mode| *mode <= 0o7777);
        let mode = flag("chmod")?
            .map(|text| octal(text).context("--chmod takes an octal mode"))
            .transpose()?;
        let owner = flag("chown")?;
        let import = |source| {
            let context = self.context.clone();
            let filter =
                Some(Box::new(move |path: &Path, is_folder| context.wants(path, is_folder)) as _);
            Import { owner: owner.clone(), mode, filter, ..Import::new(source, target.clone()) }
        };
        Ok(Action::Copy(sources.into_iter().map(import).collect()))
    }
}

/// Returns `text` with the values of the variables that it names. `\$` is the only escape.
pub fn expand_variables(process: &ProcessDefaults, text: &str) -> Result<String> {
    let escaped = text.replace('\\', r"\\").replace(r"\\$", r"\$").replace('"', "\\\"");
    words::expand(&format!("\"{escaped}\""), &variables_of(process.env.clone()))
}

fn variables_of(set: impl IntoIterator<Item = (String, String)>) -> Variables {
    [("PATH".to_owned(), DEFAULT_PATH.to_owned())].into_iter().chain(set).collect()
}

/// Adds the arguments that Docker sets by itself.
fn with_platform(variables: &Variables) -> Variables {
    let parts = [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64")];
    let named = |side| parts.map(|(part, value)| (format!("{side}{part}"), value.to_owned()));
    ["TARGET", "BUILD"].into_iter().flat_map(named).chain(variables.clone()).collect()
}

fn place(path: &Path, line: usize) -> String {
    format!("{}, line {line}", path.display())
}

/// Parses `ENV NAME=VALUE…`, or the older `ENV NAME VALUE`.
fn assignments(text: &str, variables: &Variables) -> Result<Vec<(String, String)>> {
    if let Some((name, value)) =
        text.split_once(char::is_whitespace).filter(|(name, _)| !name.contains('='))
    {
        return Ok(vec![(name.to_owned(), words::expand(value.trim_start(), variables)?)]);
    }
    let pair = |word: String| {
        let (name, value) = word
            .split_once('=')
            .filter(|(name, _)| !name.is_empty())
            .context("ENV takes NAME=VALUE")?;
        Ok((name.to_owned(), value.to_owned()))
    };
    words::split(text, variables)?.into_iter().map(pair).collect()
}

#[cfg(test)]
mod tests;
