//! A project's own secrets. A value goes in, and comes out only at the proxy.

use std::collections::BTreeMap;

use bellglass_audit::Timestamp;
use bellglass_policy::Reference;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::UnknownFields;
use crate::body::{Request, header, json_reply, no_content, query, read_json};
use crate::database::Project;
use crate::database::secrets::Secret;
use crate::error::{ApiError, ApiResult};
use crate::grants::keyring::seal;
use crate::node::Node;
use crate::paging::{limit_of, page};
use crate::token;

const MAX_SECRETS: u32 = 200;
const ID_START: &str = "sec_";

/// Of a name, a key of the metadata, or an idempotency key.
const LONGEST_NAME: usize = 128;

/// A shorter one could not be redacted, and a longer one is costly to.
const VALUE_BYTES: std::ops::RangeInclusive<usize> = 4..=4096;

type Metadata = BTreeMap<String, String>;

/// What both a new secret and an update have.
#[derive(Deserialize)]
struct Version {
    /// Of any type, since the parser's complaint would quote it.
    value: Value,
    metadata: Option<Metadata>,
    #[serde(flatten)]
    others: UnknownFields,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CreateSecretRequest {
    name: String,
    randomized_placeholder: Option<bool>,
    #[serde(flatten)]
    first: Version,
}

/// `route` is what follows `/secrets`.
pub async fn answer(node: &Node, project: &Project, route: &[&str], request: Request) -> ApiResult {
    let (method, project) = (request.method().clone(), project.name.as_str());
    let find = |name| {
        let found = node.database.secret(project, name)?;
        found.ok_or_else(|| ApiError::not_found("the secret was not found"))
    };
    match (method.as_str(), route) {
        ("POST", []) => create(node, project, request).await,
        ("GET", []) => list(node, project, &request),
        ("GET", [name]) => {
            let wanted =
                query(&request).remove("includePlaceholder").map_or(Ok(true), |it| it.parse());
            let wanted =
                wanted.map_err(|_| ApiError::invalid("includePlaceholder is true or false"))?;
            Ok(json_reply(StatusCode::OK, &describe(&find(name)?, wanted)))
        }
        ("POST", [name]) => {
            let next: Version = read_json(request).await?;
            let old = find(name)?;
            let secret =
                next.store(node, project, Secret { updated_at: Timestamp::now(), ..old })?;
            Ok(json_reply(StatusCode::OK, &describe(&secret, false)))
        }
        ("DELETE", [name]) => {
            node.database.remove_secret(project, &find(name)?.id)?;
            Ok(no_content())
        }
        _ => Err(ApiError::not_found(format!("the secrets API has no such {method} route"))),
    }
}

async fn create(node: &Node, project: &str, request: Request) -> ApiResult {
    let idempotency_key = header(&request, "idempotency-key").map(str::to_owned);
    let wish: CreateSecretRequest = read_json(request).await?;
    let name = canonical(&wish.name)?;
    if idempotency_key.as_ref().is_some_and(|key| key.len() > LONGEST_NAME) {
        return Err(ApiError::invalid(format!("Idempotency-Key may have {LONGEST_NAME} bytes")));
    }
    if let Some(earlier) = node.database.secret(project, &name)? {
        if idempotency_key.is_some() && earlier.idempotency_key == idempotency_key {
            return Ok(json_reply(StatusCode::CREATED, &describe(&earlier, true)));
        }
        let why = format!("the project has a secret {name} already; update that");
        return Err(ApiError::new(StatusCode::CONFLICT, why));
    }
    if node.database.count_secrets(project)? >= MAX_SECRETS {
        // Not 429, since to try again would not help.
        let why = format!("the project has its limit of {MAX_SECRETS} secrets; delete some");
        return Err(ApiError::new(StatusCode::CONFLICT, why));
    }
    let reference = match wish.randomized_placeholder {
        Some(true) => format!("{}{}", Reference::RANDOM, token::<16>()?),
        _ => name.clone(),
    };
    let now = Timestamp::now();
    let blank = Secret {
        id: format!("{ID_START}{}", token::<12>()?),
        name,
        reference,
        version: 0,
        metadata: Metadata::new(),
        created_at: now,
        updated_at: now,
        idempotency_key,
    };
    Ok(json_reply(StatusCode::CREATED, &describe(&wish.first.store(node, project, blank)?, true)))
}

fn list(node: &Node, project: &str, request: &Request) -> ApiResult {
    let mut query = query(request);
    let (last, limit) = (query.remove("nextToken").unwrap_or_default(), limit_of(query)?);
    let found = node.database.secrets(project, &last, limit + 1)?;
    let found = Vec::from_iter(found.into_iter().map(|secret| (secret.name.clone(), secret)));
    page(&found, limit, |secret| Ok(describe(secret, true)))
}

impl Version {
    /// Makes this the next version of `secret`.
    fn store(self, node: &Node, project: &str, mut secret: Secret) -> ApiResult<Secret> {
        self.others.refuse(&json!({}))?;
        let value = self.value.as_str().map(str::trim);
        let value =
            value.filter(|it| VALUE_BYTES.contains(&it.len()) && !it.contains(char::is_control));
        let value = value.ok_or_else(|| {
            let (least, most) = VALUE_BYTES.into_inner();
            ApiError::invalid(format!(
                "a secret's value goes in a header, so it is one line of text of {least} to {most} bytes"
            ))
        })?;
        if let Some(metadata) = self.metadata {
            secret.metadata = within_limits(metadata)?;
        }
        secret.version += 1;
        let sealed = seal(&node.installation.home, project, &secret.id, value)?;
        node.database.put_secret(project, &secret, &sealed)?;
        Ok(secret)
    }
}

/// The error does not quote it, in case it is the value.
fn canonical(name: &str) -> ApiResult<String> {
    let name = name.to_ascii_lowercase();
    let is_valid = (1..=LONGEST_NAME).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && ![".", ID_START, Reference::RANDOM].iter().any(|start| name.starts_with(start));
    is_valid.then_some(name).ok_or_else(|| {
        ApiError::invalid(format!(
            "a secret's name has 1 to {LONGEST_NAME} letters, digits, dashes, underscores and dots, \
             and does not start with a dot, {ID_START} or {}",
            Reference::RANDOM
        ))
    })
}

/// They are the SDKs' own.
fn within_limits(metadata: Metadata) -> ApiResult<Metadata> {
    let fits = metadata.len() <= 32
        && metadata.iter().all(|(key, value)| key.len() <= LONGEST_NAME && value.len() <= 1024)
        && metadata.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() <= 8192;
    fits.then_some(metadata).ok_or_else(|| {
        ApiError::invalid(
            "metadata may have 32 keys of 128 bytes, with values of 1024, and 8192 bytes in all",
        )
    })
}

fn describe(secret: &Secret, with_placeholder: bool) -> Value {
    let reference = Reference::new(&secret.reference);
    let mut described = json!({
        "secretID": secret.id,
        "name": secret.name,
        "currentVersion": secret.version,
        "metadata": secret.metadata,
        "createdAt": secret.created_at,
        "updatedAt": secret.updated_at,
        "randomizedPlaceholder": reference.is_random(),
    });
    if with_placeholder {
        described["placeholder"] = reference.placeholder().into();
    }
    described
}
