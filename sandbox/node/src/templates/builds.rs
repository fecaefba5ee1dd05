//! A build's routes. A client announces one, uploads its files, starts it, and asks how it is going.

use std::sync::Arc;

use bellglass_audit::Timestamp;
use bellglass_build::{Build, Origin};
use bellglass_storage::template::Settings;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::recipe::Recipe;
use super::{catalog, check_shape, runner};
use crate::body::{Request, json_reply, query, read_json, reply};
use crate::control::UnknownFields;
use crate::database::Project;
use crate::database::templates::{BuildRecord, Status, TemplateRecord};
use crate::error::{ApiError, ApiResult};
use crate::grants::{self, NetworkOverrides};
use crate::node::Node;
use crate::paging::limit_of;
use crate::token;

#[derive(Deserialize)]
struct CreateTemplateRequest {
    #[serde(alias = "alias")]
    name: String,
    #[serde(rename = "cpuCount")]
    cpus: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    #[serde(flatten)]
    others: UnknownFields,
}

pub async fn announce(node: &Node, project: &Project, request: Request) -> ApiResult {
    let CreateTemplateRequest { name, cpus, memory_mib, others } = read_json(request).await?;
    others.refuse(&json!({ "tags": ["default"] }))?;
    check_shape(project, cpus, memory_mib)?;
    let mut template = catalog::claim(node, project, Some(&name), false)?;
    template.builds += 1;
    node.database.put_holding(&template)?;

    // The SDKs take it for a UUID.
    let id = [token::<4>()?, token::<2>()?, token::<2>()?, token::<2>()?, token::<6>()?].join("-");
    let (status, updated_at) = (Status::Waiting, Timestamp::now());
    let build = BuildRecord { id, template: template.id, status, updated_at, cpus, memory_mib };
    node.database.add_build(&build)?;
    let names = template.name.as_slice();
    let answer = json!({
        "templateID": build.template, "buildID": build.id,
        "names": names, "aliases": names, "tags": [], "public": false,
    });
    Ok(json_reply(StatusCode::ACCEPTED, &answer))
}

pub async fn start(
    node: &Arc<Node>,
    project: &Project,
    template: &TemplateRecord,
    id: &str,
    request: Request,
) -> ApiResult {
    let recipe: Recipe = read_json(request).await?;
    // Nothing waits from here on, so it cannot be started twice.
    let attempt = find(node, template, id)?;
    if attempt.status != Status::Waiting {
        let refusal = "the build has been started already, or its daemon has stopped";
        return Err(ApiError::new(StatusCode::CONFLICT, refusal));
    }
    let policy = Arc::new(grants::for_request(node, project, &NetworkOverrides::default())?);
    let origin = recipe.origin(node, project, &policy)?;
    let usual =
        if let Origin::Template(it) = &origin { &it.settings } else { &Settings::default() };
    let cpus = Some(attempt.cpus.unwrap_or(usual.cpus));
    let memory_mib = Some(attempt.memory_mib.unwrap_or(usual.memory_mib));
    check_shape(project, cpus, memory_mib)?;

    let plan = recipe
        .check(&origin, |hash| node.templates.uploads.take(template, hash).map(|it| it as _))?;
    let build = Build {
        planner: Some(Box::new(|settings, mask| plan.apply(settings, mask))),
        cpus,
        memory_mib,
        policy,
        ..Build::new(catalog::stored_name(&template.id), origin)
    };
    runner::start(node, project, template.clone(), attempt, build)?;
    Ok(reply(StatusCode::ACCEPTED, "text/plain", ""))
}

pub fn status(node: &Node, template: &TemplateRecord, id: &str, request: &Request) -> ApiResult {
    let (attempt, mut query) = (find(node, template, id)?, query(request));
    let offset = query.remove("logsOffset").map_or(Ok(0), |text| text.parse());
    let offset = offset.map_err(|_| ApiError::invalid("logsOffset is not a number of lines"))?;
    let limit = limit_of(query)?;
    let lines = match node.templates.running.lines(id, offset, limit) {
        Some(lines) => lines,
        None => node.database.build_lines(id, offset, limit)?,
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

fn find(node: &Node, template: &TemplateRecord, id: &str) -> ApiResult<BuildRecord> {
    let found = node.database.builds_of(&template.id)?.into_iter().find(|build| build.id == id);
    found.ok_or_else(|| ApiError::not_found("the build was not found"))
}
