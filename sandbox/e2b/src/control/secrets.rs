//! The routes for a project's own secrets. No answer has a value.

use std::collections::BTreeMap;

use bellglass_http::body::{Request, header, json_reply, no_content, query};
use bellglass_http::{ApiError, ApiResult, Params, read_json};
use bellglass_node::{NewSecret, Secret, SecretVersion};
use bellglass_policy::Reference;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::context::{Call, UnknownFields};
use crate::paging::{limit_of, page};

/// What both a new secret and an update have.
#[derive(Deserialize)]
struct Version {
    /// The value is read as any type, since the parser's complaint would quote it.
    value: Value,
    metadata: Option<BTreeMap<String, String>>,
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

impl Version {
    fn check(self) -> ApiResult<SecretVersion> {
        self.others.refuse(&json!({}))?;
        // What is not text is refused as an empty value is.
        let value = self.value.as_str().unwrap_or_default().to_owned();
        Ok(SecretVersion { value, metadata: self.metadata })
    }
}

/// Makes a secret.
pub async fn create(call: Call, request: Request) -> ApiResult {
    let idempotency_key = header(&request, "idempotency-key").map(str::to_owned);
    let body: CreateSecretRequest = read_json(request).await?;
    let new = NewSecret {
        name: body.name,
        has_random_placeholder: body.randomized_placeholder == Some(true),
        idempotency_key,
        version: body.first.check()?,
    };
    let secret = call.service.create_secret(&call.caller, new).await?;
    Ok(json_reply(StatusCode::CREATED, &to_json(&secret, true)))
}

/// Lists a page of secrets.
pub async fn list(call: Call, request: Request) -> ApiResult {
    let mut query = query(&request);
    let last = query.remove("nextToken").unwrap_or_default();
    let limit = limit_of(query)?;
    let found = call.service.secrets(&call.caller, last, limit + 1).await?;
    let found = Vec::from_iter(found.into_iter().map(|secret| (secret.name.clone(), secret)));
    page(&found, limit, |secret| to_json(secret, true))
}

/// Describes a secret.
pub async fn describe(call: Call, Params(name): Params<String>, request: Request) -> ApiResult {
    let with_placeholder =
        query(&request).remove("includePlaceholder").map_or(Ok(true), |text| text.parse());
    let with_placeholder =
        with_placeholder.map_err(|_| ApiError::invalid("includePlaceholder is true or false"))?;
    let secret = call.service.secret(&call.caller, name).await?;
    Ok(json_reply(StatusCode::OK, &to_json(&secret, with_placeholder)))
}

/// Gives a secret its next version.
pub async fn update(call: Call, Params(name): Params<String>, request: Request) -> ApiResult {
    let version = read_json::<Version>(request).await?.check()?;
    let secret = call.service.update_secret(&call.caller, name, version).await?;
    Ok(json_reply(StatusCode::OK, &to_json(&secret, false)))
}

/// Deletes a secret.
pub async fn delete(call: Call, Params(name): Params<String>) -> ApiResult {
    call.service.delete_secret(&call.caller, name).await?;
    Ok(no_content())
}

fn to_json(secret: &Secret, with_placeholder: bool) -> Value {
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
