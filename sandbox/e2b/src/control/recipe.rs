//! What an SDK asks a build to do: what that does to a template's settings, and the steps that it
//! leaves for a guest.

use std::collections::HashSet;
use std::mem;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellglass_build::steps::{Action, Fault, Step, Unpack};
use bellglass_build::{Origin, expand_variables};
use bellglass_core::text::clean_path;
use bellglass_core::{Mask, ProcessDefaults};
use bellglass_policy::Size;
use bellglass_storage::template::{Service, ServiceVariables, Settings};
use serde::Deserialize;
use serde_json::json;

use bellglass_node::{
    BuildBase, Place, Planner, Recipe, ServiceError, ServiceResult, SharedArchive, usual_process,
};

use super::context::UnknownFields;

const MAX_INSTRUCTIONS: usize = 256;

/// The most bytes of one argument, and of all a template's variables.
const LONGEST: usize = 64 << 10;

/// The most that one upload may unpack to.
const LARGEST_COPY: Size = Size(4 << 30);

const READY_LIMIT: Duration = Duration::from_secs(300);

/// What the SDKs build on unless they are told otherwise.
const USUAL_IMAGE: &str = "e2bdev/base";

/// The SDKs' commands are written for bash, which an image may lack.
const SHELL: &str = r#"[ -x /bin/bash ] && exec /bin/bash -c "$0"; exec /bin/sh -c "$0""#;

/// The SDKs end each Dockerfile with `USER user`, whatever its image has.
const PROVIDE_USER: &str = r#"id=1000
mkdir -p /etc && : >>/etc/passwd && : >>/etc/group || exit
for file in /etc/passwd /etc/group; do
  while IFS=: read -r name _ number _; do
    [ "$file:$name" = /etc/passwd:user ] && exit 0
    [ "${number:-0}" -ge $id ] && [ "$number" -lt 60000 ] && id=$((number + 1))
  done <$file
done
echo "user:x:$id:$id::/home/user:/bin/sh" >>/etc/passwd && echo "user:x:$id:" >>/etc/group &&
  mkdir -p /home/user && chown $id:$id /home/user"#;

/// The body of the request that starts a build.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SdkRecipe {
    from_image: Option<String>,
    from_template: Option<String>,
    steps: Option<Vec<StepRequest>>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    /// No step is ever cached.
    #[serde(rename = "force")]
    _force: Option<bool>,
    #[serde(flatten)]
    others: UnknownFields,
}

/// One step of a recipe. Its other fields are about caches, or about how the client packs its
/// files.
#[derive(Deserialize)]
struct StepRequest {
    #[serde(rename = "type")]
    keyword: String,
    #[serde(default)]
    args: Vec<String>,
    #[serde(rename = "filesHash")]
    hash: Option<String>,
}

/// A recipe that has passed every check that needs no image.
struct Plan {
    /// The origin's, if that is a template.
    process: Option<ProcessDefaults>,
    instructions: Vec<(String, Instruction)>,
    start: Option<String>,
    ready: Option<String>,
}

enum Instruction {
    Run { command: String, user: Option<String> },
    Copy(Unpack),
    Env(Vec<[String; 2]>),
    Workdir(String),
    User(String),
}

impl Recipe for SdkRecipe {
    fn base(&self) -> ServiceResult<BuildBase<'_>> {
        self.others.refuse(&json!({}))?;
        match (&self.from_image, &self.from_template) {
            (None, Some(name)) => Ok(BuildBase::Template(name)),
            (Some(image), None) if image.trim_end_matches(":latest") == USUAL_IMAGE => {
                Ok(BuildBase::Template("base"))
            }
            (Some(image), None) => Ok(BuildBase::Image(image)),
            _ => Err(ServiceError::invalid("give either fromImage or fromTemplate")),
        }
    }

    fn plan(
        self,
        origin: &Origin,
        upload: &dyn Fn(&str) -> Option<SharedArchive>,
    ) -> ServiceResult<Planner> {
        let plan = self.check(origin, upload)?;
        Ok(Box::new(|settings, mask| plan.apply(settings, mask)))
    }
}

impl SdkRecipe {
    /// Makes every check that needs no image. `upload` returns the archive that has a hash.
    fn check(
        self,
        origin: &Origin,
        upload: impl Fn(&str) -> Option<SharedArchive>,
    ) -> ServiceResult<Plan> {
        let (steps, start, ready) =
            (self.steps.unwrap_or_default(), self.start_cmd, self.ready_cmd);
        if steps.len() > MAX_INSTRUCTIONS {
            return Err(ServiceError::invalid(format!(
                "a build may have {MAX_INSTRUCTIONS} steps"
            )));
        }
        for text in steps.iter().flat_map(|step| &step.args).chain(&start).chain(&ready) {
            if text.len() > LONGEST || text.contains('\0') {
                let rule = format!("a build's arguments may each have {LONGEST} bytes, and no NUL");
                return Err(ServiceError::invalid(rule));
            } else if text.contains("${e2b.secrets.") {
                return Err(ServiceError::unsupported("secrets in a template's build"));
            }
        }
        let read = |(number, step): (usize, StepRequest)| {
            let text = format!("{} {}", step.keyword, step.args.join(" "));
            Ok((text.trim_end().to_owned(), step.read(&Place(number), &upload)?))
        };
        let instructions = (1..).zip(steps).map(read).collect::<ServiceResult<_>>()?;
        let process =
            if let Origin::Template(it) = origin { Some(usual_process(it)) } else { None };
        Ok(Plan { process, instructions, start, ready })
    }
}

impl StepRequest {
    fn read(
        self,
        place: &Place,
        upload: impl Fn(&str) -> Option<SharedArchive>,
    ) -> ServiceResult<Instruction> {
        let invalid = |why: &str| ServiceError::invalid(format!("{place}: {why}"));
        let optional = |index: usize| self.args.get(index).filter(|it| !it.is_empty()).cloned();
        Ok(match (&*self.keyword, &self.args[..]) {
            ("RUN", [command] | [command, _]) => {
                Instruction::Run { command: command.clone(), user: optional(1) }
            }
            ("COPY", [source, target, rest @ ..]) if rest.len() <= 2 => {
                let octal =
                    |text: String| u16::from_str_radix(&text, 8).ok().filter(|it| *it <= 0o7777);
                let mode =
                    optional(3).map(|it| octal(it).ok_or_else(|| invalid("the mode is not octal")));
                let archive = self.hash.as_deref().and_then(upload);
                // The archive holds only what the source matches, so its patterns need no matching.
                let source = clean_path("", source);
                let parts = source.split('/').filter(|part| !part.is_empty());
                Instruction::Copy(Unpack {
                    archive: archive.ok_or_else(|| invalid("its files have not been uploaded"))?,
                    max_size: LARGEST_COPY,
                    depth: parts.take_while(|part| *part != "**").count(),
                    target: target.clone(),
                    owner: optional(2),
                    mode: mode.transpose()?,
                })
            }
            ("ENV", words) => match words.as_chunks() {
                (pairs, [])
                    if pairs.iter().all(|[name, _]| !name.is_empty() && !name.contains('=')) =>
                {
                    Instruction::Env(pairs.to_vec())
                }
                _ => return Err(invalid("ENV takes names, which have no `=`, and their values")),
            },
            ("WORKDIR", [path]) => Instruction::Workdir(path.clone()),
            ("USER", [user]) if !user.is_empty() => Instruction::User(user.clone()),
            (known @ ("RUN" | "COPY" | "WORKDIR" | "USER"), _) => {
                return Err(invalid(&format!("those are not the arguments of {known}")));
            }
            (other, _) => return Err(ServiceError::unsupported(format!("the step {other}"))),
        })
    }
}

impl Plan {
    /// The variables that `ENV` sets are only for the build's steps and its start and ready commands.
    /// Users put tokens there, so they go into `mask`, and not into what every command gets.
    fn apply(self, settings: &mut Settings, mask: &mut Mask) -> Result<Vec<Step>> {
        let (mut may_lack_user, mut steps) = (self.process.is_none(), Vec::new());
        let mut process = self.process.unwrap_or_else(|| settings.process.clone());
        let inherited = HashSet::<_>::from_iter(process.env.clone());
        let own_variables = |process: &ProcessDefaults| {
            Vec::from_iter(process.env.iter().filter(|it| !inherited.contains(*it)).cloned())
        };
        for (place, (text, instruction)) in (1..).map(Place).zip(self.instructions) {
            let action = instruction.apply(&mut process, &mut may_lack_user);
            let action = action.map_err(Fault::of_input).with_context(|| place.to_string())?;
            steps.extend(action.map(|action| Step { place: place.to_string(), text, action }));
            mask.add(&own_variables(&process));
        }
        if self.start.is_some() || self.ready.is_some() {
            let with_own_variables = |command| (shell(command), own_variables(&process));
            let nothing = || (shell(":".into()), Vec::new());
            // An inherited service may run a sandbox's code, so it keeps the variables that it had.
            let old_start = settings.service.take().map(|old| (old.start, old.variables.start));
            let (start, for_start) =
                self.start.map(with_own_variables).or(old_start).unwrap_or_else(nothing);
            let (ready, for_ready) = self.ready.map_or_else(nothing, with_own_variables);
            let variables = ServiceVariables { start: for_start, ready: for_ready };
            settings.service = Some(Service { start, ready, limit: READY_LIMIT, variables });
        }
        (settings.process.user, settings.process.workdir) = (process.user, process.workdir);
        Ok(steps)
    }
}

impl Instruction {
    fn apply(
        self,
        process: &mut ProcessDefaults,
        may_lack_user: &mut bool,
    ) -> Result<Option<Action>> {
        let run = |exec| Some(Action::Run { exec, secrets: Vec::new() });
        Ok(match self {
            Self::Run { command, user } => {
                let mut exec = process.exec(shell(command), process.env.clone());
                exec.user = user.or(exec.user);
                run(exec)
            }
            Self::Copy(copy) => {
                let target = expand_variables(process, &copy.target)?;
                let is_folder = matches!(target.rsplit('/').next(), Some("" | "." | ".."));
                let target = process.locate(&target) + if is_folder { "/" } else { "" };
                let owner = copy.owner.or_else(|| process.user.clone());
                Some(Action::Unpack(Unpack { target, owner, ..copy }))
            }
            Self::Env(pairs) => {
                for [name, value] in pairs {
                    process.set_variable(name, expand_variables(process, &value)?);
                    let len: usize = process.env.iter().map(|(a, b)| a.len() + b.len() + 16).sum();
                    ensure!(
                        len <= LONGEST,
                        "a template's variables may have {LONGEST} bytes together"
                    );
                }
                None
            }
            Self::Workdir(path) => {
                let path = process.locate(&expand_variables(process, &path)?);
                ensure!(path.len() < 4096, "a folder's path may have 4095 bytes");
                process.workdir = Some(path.clone());
                Some(Action::Folder { path, owner: process.user.clone() })
            }
            Self::User(user) => {
                let is_due = user == "user" && mem::take(may_lack_user);
                process.user = Some(user);
                run(ProcessDefaults::default().exec(shell(PROVIDE_USER.into()), []))
                    .filter(|_| is_due)
            }
        })
    }
}

fn shell(command: String) -> Vec<String> {
    vec!["/bin/sh".into(), "-c".into(), SHELL.into(), command]
}

#[cfg(test)]
mod tests;
