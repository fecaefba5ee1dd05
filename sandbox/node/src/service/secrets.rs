//! A project's own secrets. A value goes in here, and comes out only at the egress proxy.

use std::collections::BTreeMap;

use bellglass_audit::Timestamp;
use bellglass_policy::Reference;

use super::{Caller, SandboxService};
use crate::database::secrets::Secret;
use crate::error::{ServiceError, ServiceResult};
use crate::grants::keyring::seal;
use crate::node::Node;
use crate::util::random_hex;

const MAX_SECRETS: u32 = 200;
const ID_START: &str = "sec_";

/// The most bytes of a name, of a key of the metadata, and of an idempotency key.
const LONGEST_NAME: usize = 128;

/// The lengths of a value. A shorter one could not be redacted, and a longer one is costly to.
const VALUE_BYTES: std::ops::RangeInclusive<usize> = 4..=4096;

type Metadata = BTreeMap<String, String>;

/// What a client gives for each version of a secret.
pub struct SecretVersion {
    /// The secret's value.
    pub value: String,
    /// The client's own labels, which replace the old ones if they are given.
    pub metadata: Option<Metadata>,
}

/// What a client asks of a new secret.
pub struct NewSecret {
    /// Its name, in any case.
    pub name: String,
    /// Whether its placeholder is random, and so does not show the name.
    pub has_random_placeholder: bool,
    /// The key by which a retry of this request is known.
    pub idempotency_key: Option<String>,
    /// Its first version.
    pub version: SecretVersion,
}

impl SandboxService {
    /// Stores a new secret. A retry with the same idempotency key gets the first result.
    pub async fn create_secret(&self, caller: &Caller, new: NewSecret) -> ServiceResult<Secret> {
        let project = caller.project.name.clone();
        self.durably(move |node| create(node, &project, new)).await
    }

    /// Returns all of a secret but its value, by its name or its id.
    pub async fn secret(&self, caller: &Caller, name: String) -> ServiceResult<Secret> {
        let project = caller.project.name.clone();
        self.durably(move |node| find(node, &project, &name)).await
    }

    /// Lists at most so many secrets, by name, from after `last`.
    pub async fn secrets(
        &self,
        caller: &Caller,
        last: String,
        most: u32,
    ) -> ServiceResult<Vec<Secret>> {
        let project = caller.project.name.clone();
        self.durably(move |node| Ok(node.database.secrets(&project, &last, most)?)).await
    }

    /// Gives a secret its next version.
    pub async fn update_secret(
        &self,
        caller: &Caller,
        name: String,
        version: SecretVersion,
    ) -> ServiceResult<Secret> {
        let project = caller.project.name.clone();
        self.durably(move |node| {
            let secret = Secret { updated_at: Timestamp::now(), ..find(node, &project, &name)? };
            store(node, &project, secret, version)
        })
        .await
    }

    /// Deletes a secret.
    pub async fn delete_secret(&self, caller: &Caller, name: String) -> ServiceResult<()> {
        let project = caller.project.name.clone();
        self.durably(move |node| {
            Ok(node.database.remove_secret(&project, &find(node, &project, &name)?.id)?)
        })
        .await
    }
}

fn find(node: &Node, project: &str, name: &str) -> ServiceResult<Secret> {
    let found = node.database.secret(project, name)?;
    found.ok_or_else(|| ServiceError::not_found("the secret was not found"))
}

fn create(node: &Node, project: &str, new: NewSecret) -> ServiceResult<Secret> {
    let NewSecret { name, has_random_placeholder, idempotency_key, version } = new;
    let name = canonical(&name)?;
    if idempotency_key.as_ref().is_some_and(|key| key.len() > LONGEST_NAME) {
        return Err(ServiceError::invalid(format!(
            "Idempotency-Key may have {LONGEST_NAME} bytes"
        )));
    }
    if let Some(earlier) = node.database.secret(project, &name)? {
        if idempotency_key.is_some() && earlier.idempotency_key == idempotency_key {
            return Ok(earlier);
        }
        return Err(ServiceError::conflict(format!(
            "the project has a secret {name} already; update that"
        )));
    }
    if node.database.count_secrets(project)? >= MAX_SECRETS {
        return Err(ServiceError::conflict(format!(
            "the project has its limit of {MAX_SECRETS} secrets; delete some"
        )));
    }
    let reference = if has_random_placeholder {
        format!("{}{}", Reference::RANDOM, random_hex::<16>()?)
    } else {
        name.clone()
    };
    let now = Timestamp::now();
    let blank = Secret {
        id: format!("{ID_START}{}", random_hex::<12>()?),
        name,
        reference,
        version: 0,
        metadata: Metadata::new(),
        created_at: now,
        updated_at: now,
        idempotency_key,
    };
    store(node, project, blank, version)
}

/// Makes `version` the next version of `secret`.
fn store(
    node: &Node,
    project: &str,
    mut secret: Secret,
    version: SecretVersion,
) -> ServiceResult<Secret> {
    let value = version.value.trim();
    if !VALUE_BYTES.contains(&value.len()) || value.contains(char::is_control) {
        let (least, most) = VALUE_BYTES.into_inner();
        return Err(ServiceError::invalid(format!(
            "a secret's value goes in a header, so it is one line of text of {least} to {most} bytes"
        )));
    }
    if let Some(metadata) = version.metadata {
        secret.metadata = within_limits(metadata)?;
    }
    secret.version += 1;
    let sealed = seal(&node.installation.home, project, &secret.id, value)?;
    node.database.put_secret(project, &secret, &sealed)?;
    Ok(secret)
}

/// Checks a name, and puts it in lower case. The error does not quote it, in case it is the value.
fn canonical(name: &str) -> ServiceResult<String> {
    let name = name.to_ascii_lowercase();
    let is_valid = (1..=LONGEST_NAME).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && ![".", ID_START, Reference::RANDOM].iter().any(|start| name.starts_with(start));
    is_valid.then_some(name).ok_or_else(|| {
        ServiceError::invalid(format!(
            "a secret's name has 1 to {LONGEST_NAME} letters, digits, dashes, underscores and dots, \
             and does not start with a dot, {ID_START} or {}",
            Reference::RANDOM
        ))
    })
}

/// Holds metadata to the limits that E2B's SDKs state.
fn within_limits(metadata: Metadata) -> ServiceResult<Metadata> {
    let fits = metadata.len() <= 32
        && metadata.iter().all(|(key, value)| key.len() <= LONGEST_NAME && value.len() <= 1024)
        && metadata.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() <= 8192;
    fits.then_some(metadata).ok_or_else(|| {
        ServiceError::invalid(
            "metadata may have 32 keys of 128 bytes, with values of 1024, and 8192 bytes in all",
        )
    })
}
