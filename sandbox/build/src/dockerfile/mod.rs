//! Reads a single-stage Dockerfile, and plans its build: the instructions change the template's
//! settings, and those that need a guest become steps.
//!
//! `syntax` splits the file into instructions, and `words` expands their arguments.

mod syntax;
mod words;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use bellglass_agent_client::Import;
use bellglass_core::ProcessDefaults;
use bellglass_storage::template::{Settings, parse_command};

use self::syntax::{Instruction, Keyword};
use self::words::Variables;
use crate::context::Context;
use crate::steps::{Action, Step};

/// The largest Dockerfile that is read, in bytes.
const MAX_LEN: u64 = 1 << 20;

/// The value of `$PATH` in an image that sets none. The agent's default is the same.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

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
    /// Reads and parses the Dockerfile at `path`, and reports each mistake that shows without the
    /// image. `context` is the folder that `COPY` reads from, and `arguments` are the values of
    /// `--build-arg`.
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
                for word in instruction.rest.split_whitespace() {
                    let name = word.split_once('=').map_or(word, |(name, _)| name);
                    declared.push(name.to_owned());
                }
            }
            file.add_instruction(instruction).with_context(|| place(path, line))?;
        }
        ensure!(!file.from.is_empty(), "{} has no FROM", path.display());
        if let Some(name) = file.given.keys().find(|name| !declared.contains(*name)) {
            bail!("--build-arg {name} is given, but {} has no such ARG", path.display());
        }
        Ok(file)
    }

    /// Evaluates `FROM` and each `ARG` before it. Any later instruction is kept for [`Self::plan`].
    fn add_instruction(&mut self, instruction: Instruction) -> Result<()> {
        match (instruction.keyword, self.from.is_empty()) {
            (Keyword::Arg, true) => {
                let declared = self.declare(&instruction.rest, &self.global)?;
                self.global.extend(declared);
            }
            (Keyword::From, true) => {
                for (name, value) in &instruction.flags {
                    let platform = words::expand(value, &with_platform(&self.global))?;
                    ensure!(
                        platform == "linux/amd64",
                        "--{name} must be linux/amd64, not {platform:?}"
                    );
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

    /// Returns the path that the Dockerfile was read from.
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
            if let Some(action) = action {
                steps.push(Step { place, text: instruction.text.clone(), action });
            }
        }
        Ok(steps)
    }

    /// Applies one instruction to `settings` and to the build's `arguments`. Returns what is left
    /// to do in a guest, if anything.
    fn apply(
        &self,
        instruction: &Instruction,
        settings: &mut Settings,
        arguments: &mut Variables,
    ) -> Result<Option<Action>> {
        let Instruction { keyword, rest, .. } = instruction;
        let process = &mut settings.process;
        let variables = with_default_path(arguments.clone().into_iter().chain(process.env.clone()));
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

    /// Returns the arguments to which an `ARG` gives a value. A `--build-arg` comes first, then the
    /// default in `text`, and then the value from before `FROM`.
    fn declare(&self, text: &str, variables: &Variables) -> Result<Variables> {
        let mut declared = Variables::new();
        let inherited = with_platform(&self.global);
        for word in words::split(text, variables)? {
            let (name, default) = match word.split_once('=') {
                Some((name, value)) => (name, Some(value)),
                None => (word.as_str(), None),
            };
            ensure!(!name.is_empty(), "ARG takes NAME or NAME=DEFAULT");
            let given = self.given.get(name).map(String::as_str);
            let inherited = inherited.get(name).map(String::as_str);
            if let Some(value) = given.or(default).or(inherited) {
                declared.insert(name.to_owned(), value.to_owned());
            }
        }
        Ok(declared)
    }

    /// Plans a `COPY`, with one import for each file or folder that its sources match.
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
        let mode = flag("chmod")?.as_deref().map(parse_mode).transpose()?;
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

/// Parses the value of `--chmod`.
fn parse_mode(text: &str) -> Result<u16> {
    let mode = u16::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777);
    mode.with_context(|| format!("--chmod takes an octal mode, not {text:?}"))
}

/// Returns `text` with the values of the variables that it names. `\$` is the only escape.
pub fn expand_variables(process: &ProcessDefaults, text: &str) -> Result<String> {
    let escaped = text.replace('\\', r"\\").replace(r"\\$", r"\$").replace('"', "\\\"");
    words::expand(&format!("\"{escaped}\""), &with_default_path(process.env.clone()))
}

/// Returns the variables in `set`, and the default `PATH` if `set` has none.
fn with_default_path(set: impl IntoIterator<Item = (String, String)>) -> Variables {
    [("PATH".to_owned(), DEFAULT_PATH.to_owned())].into_iter().chain(set).collect()
}

/// Returns `variables` with the arguments that Docker sets by itself, such as `TARGETARCH`.
fn with_platform(variables: &Variables) -> Variables {
    let mut all = Variables::new();
    for side in ["TARGET", "BUILD"] {
        for (part, value) in [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64")] {
            all.insert(format!("{side}{part}"), value.to_owned());
        }
    }
    all.extend(variables.clone());
    all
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
