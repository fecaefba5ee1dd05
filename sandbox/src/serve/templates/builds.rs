//! A build's routes. A client announces one, uploads its files, starts it, and asks how it is going.

use std::sync::Arc;

use bellglass_audit::Timestamp;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::recipe::Recipe;
use super::{catalog, check_shape, runner};
use crate::serve::body::{Request, json_reply, query, read_json, reply};
use crate::serve::control::Others;
use crate::serve::database::Project;
use crate::serve::database::templates::{Attempt, Holding, Status};
use crate::serve::fleet::Fleet;
use crate::serve::grants::{self, Narrowing};
use crate::serve::paging::limit_of;
use crate::serve::problem::{Outcome, Problem};
use crate::serve::token;
use crate::template::{Build, Origin, Settings};

#[derive(Deserialize)]
struct Wish {
    #[serde(alias = "alias")]
    name: String,
    #[serde(rename = "cpuCount")]
    cpus: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    #[serde(flatten)]
    others: Others,
}

pub async fn announce(fleet: &Fleet, project: &Project, request: Request) -> Outcome {
    let Wish { name, cpus, memory_mib, others } = read_json(request).await?;
    others.refuse(&json!({ "tags": ["default"] }))?;
    check_shape(project, cpus, memory_mib)?;
    let mut template = catalog::claim(fleet, project, Some(&name), false)?;
    template.builds += 1;
    fleet.database.put_holding(&template)?;

    // The SDKs take it for a UUID.
    let id = [token::<4>()?, token::<2>()?, token::<2>()?, token::<2>()?, token::<6>()?].join("-");
    let (status, updated_at) = (Status::Waiting, Timestamp::now());
    let build = Attempt { id, template: template.id, status, updated_at, cpus, memory_mib };
    fleet.database.add_build(&build)?;
    let names = template.name.as_slice();
    let answer = json!({
        "templateID": build.template, "buildID": build.id,
        "names": names, "aliases": names, "tags": [], "public": false,
    });
    Ok(json_reply(StatusCode::ACCEPTED, &answer))
}

pub async fn start(
    fleet: &Arc<Fleet>,
    project: &Project,
    template: &Holding,
    id: &str,
    request: Request,
) -> Outcome {
    let recipe: Recipe = read_json(request).await?;
    // Nothing waits from here on, so it cannot be started twice.
    let attempt = find(fleet, template, id)?;
    if attempt.status != Status::Waiting {
        let refusal = "the build has been started already, or its daemon has stopped";
        return Err(Problem::new(StatusCode::CONFLICT, refusal));
    }
    let policy = Arc::new(grants::for_request(fleet, project, &Narrowing::default())?);
    let origin = recipe.origin(fleet, project, &policy)?;
    let usual =
        if let Origin::Template(it) = &origin { &it.settings } else { &Settings::default() };
    let cpus = Some(attempt.cpus.unwrap_or(usual.cpus));
    let memory_mib = Some(attempt.memory_mib.unwrap_or(usual.memory_mib));
    check_shape(project, cpus, memory_mib)?;

    let plan = recipe
        .check(&origin, |hash| fleet.templates.uploads.take(template, hash).map(|it| it as _))?;
    let build = Build {
        planner: Some(Box::new(|settings, mask| plan.apply(settings, mask))),
        cpus,
        memory_mib,
        policy,
        ..Build::new(catalog::stored_name(&template.id), origin)
    };
    runner::start(fleet, project, template.clone(), attempt, build)?;
    Ok(reply(StatusCode::ACCEPTED, "text/plain", ""))
}

pub fn status(fleet: &Fleet, template: &Holding, id: &str, request: &Request) -> Outcome {
    let (attempt, mut query) = (find(fleet, template, id)?, query(request));
    let offset = query.remove("logsOffset").map_or(Ok(0), |text| text.parse());
    let offset = offset.map_err(|_| Problem::invalid("logsOffset is not a number of lines"))?;
    let limit = limit_of(query)?;
    let lines = match fleet.templates.running.lines(id, offset, limit) {
        Some(lines) => lines,
        None => fleet.database.build_lines(id, offset, limit)?,
    };
    let entries =
        lines.iter().map(|(at, text)| json!({ "timestamp": at, "level": "info", "message": text }));
    let mut answer = json!({
        "templateID": template.id,
        "buildID": id,
        "status": attempt.status.name(),
        "logs": Vec::from_iter(lines.iter().map(|(_, text)| text)),
        "logEntries": Vec::from_iter(entries),
    });
    if let Status::Failed { message, step } = attempt.status {
        answer["reason"] = json!({ "message": message });
        step.into_iter().for_each(|step| answer["reason"]["step"] = step.into());
    }
    Ok(json_reply(StatusCode::OK, &answer))
}

fn find(fleet: &Fleet, template: &Holding, id: &str) -> Outcome<Attempt> {
    let found = fleet.database.builds_of(&template.id)?.into_iter().find(|build| build.id == id);
    found.ok_or_else(|| Problem::not_found("the build was not found"))
}
