//! The archives that `COPY` takes. Their files have no names, so they go when the daemon does.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use bellglass_audit::hex;
use hyper::body::Body;
use hyper::{Method, StatusCode};
use ring::hmac;
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::UPLOADS;
use crate::authorized::constant_time_eq;
use crate::body::{Request, header, in_time, json_reply, next_part, reply};
use crate::database::templates::TemplateRecord;
use crate::error::{ApiError, ApiResult};
use crate::lock;
use crate::node::Node;

const LARGEST_MIB: u32 = 1024;

/// For all of a project's. Each counts as at least [`LEAST_MIB`], which bounds their number too.
const ROOM_MIB: u32 = 2048;
const LEAST_MIB: u32 = 4;

/// An upload checks that the disk has room at its start, and again after each this many bytes.
const BYTES_BETWEEN_CHECKS: usize = 16 << 20;

/// Of a URL, and of an upload that is not asked for again.
const LIFE: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Uploads {
    key: OnceLock<hmac::Key>,
    shelves: Mutex<HashMap<String, UploadCache>>,
}

/// A project's, by template and hash. The hash is only the client's name for one, and is not checked.
struct UploadCache {
    kept: HashMap<(String, String), Kept>,
    room: Arc<Semaphore>,
}

struct Kept {
    archive: Arc<Archive>,
    wanted_at: Instant,
    /// A build has taken it, so no client is counting on its being here.
    is_spent: bool,
}

pub struct Archive {
    file: File,
    _room: OwnedSemaphorePermit,
}

impl AsRef<File> for Archive {
    fn as_ref(&self) -> &File {
        &self.file
    }
}

impl Uploads {
    pub fn take(&self, template: &TemplateRecord, hash: &str) -> Option<Arc<Archive>> {
        self.touch(template, hash, true)
    }

    /// A build that has taken one keeps it until it ends.
    pub fn discard(&self, template: &TemplateRecord) {
        self.with_shelf(&template.project, |shelf| {
            let own = shelf.kept.extract_if(|(id, _), _| *id == template.id);
            own.for_each(|(_, kept)| release(kept));
        });
    }

    fn touch(&self, template: &TemplateRecord, hash: &str, is_spent: bool) -> Option<Arc<Archive>> {
        let mut shelves = lock(&self.shelves);
        let key = (template.id.clone(), hash.to_owned());
        let kept = shelves.get_mut(&template.project)?.kept.get_mut(&key)?;
        (kept.wanted_at, kept.is_spent) = (Instant::now(), is_spent);
        Some(kept.archive.clone())
    }

    fn with_shelf<T>(&self, project: &str, act: impl FnOnce(&mut UploadCache) -> T) -> T {
        let new =
            || UploadCache { kept: HashMap::new(), room: Semaphore::new(ROOM_MIB as usize).into() };
        act(lock(&self.shelves).entry(project.to_owned()).or_insert_with(new))
    }

    fn sign(&self, text: &str) -> Result<String> {
        let fresh = bellglass_audit::random::<32>()?;
        let key = self.key.get_or_init(|| hmac::Key::new(hmac::HMAC_SHA256, &fresh));
        Ok(hex(hmac::sign(key, text.as_bytes()).as_ref()))
    }
}

impl UploadCache {
    fn reserve(&mut self, mib: u32) -> ApiResult<OwnedSemaphorePermit> {
        if self.room.available_permits() < mib as usize {
            self.forget(|kept| kept.is_spent);
        }
        self.room.clone().try_acquire_many_owned(mib).map_err(|_| {
            ApiError::over_cap(format!(
                "that would pass the project's cap of {ROOM_MIB} MiB of uploads that wait for builds"
            ))
        })
    }

    fn forget(&mut self, is_unwanted: impl Fn(&Kept) -> bool) {
        self.kept.extract_if(|_, kept| is_unwanted(kept)).for_each(|(_, kept)| release(kept));
    }
}

/// Closing a large file's last descriptor takes a while.
fn release(kept: Kept) {
    if let Some(Archive { file, .. }) = Arc::into_inner(kept.archive) {
        spawn_blocking(|| drop(file));
    }
}

pub async fn expire(node: Weak<Node>) {
    loop {
        sleep(LIFE / 10).await;
        let Some(node) = node.upgrade() else { return };
        for shelf in lock(&node.templates.uploads.shelves).values_mut() {
            shelf.forget(|kept| kept.wanted_at.elapsed() > LIFE);
        }
    }
}

/// Says whether an archive is here, and where to put it.
pub fn offer(node: &Node, template: &TemplateRecord, hash: &str, request: &Request) -> ApiResult {
    if !(1..=128).contains(&hash.len()) || !hash.bytes().all(|it| it.is_ascii_alphanumeric()) {
        return Err(ApiError::invalid("a hash of files is up to 128 letters and digits"));
    }
    let host = header(request, "host").ok_or_else(|| ApiError::invalid("give a Host header"))?;
    // Our own TLS says so too, as a proxy's does.
    let scheme = header(request, "x-forwarded-proto").filter(|it| *it == "https").unwrap_or("http");
    let uploads = &node.templates.uploads;
    let grant = format!("{}/{hash}/{}", template.id, (now() + LIFE).as_secs());
    let url = format!("{scheme}://{host}{UPLOADS}{grant}/{}", uploads.sign(&grant)?);
    let is_present = uploads.touch(template, hash, false).is_some();
    Ok(json_reply(StatusCode::CREATED, &json!({ "present": is_present, "url": url })))
}

pub async fn upload(node: &Arc<Node>, request: Request) -> ApiResult {
    let (uploads, path) = (&node.templates.uploads, request.uri().path().to_owned());
    let refusal =
        || ApiError::new(StatusCode::UNAUTHORIZED, "the upload's URL is wrong or has expired");
    let (grant, signature) = path[UPLOADS.len()..].rsplit_once('/').ok_or_else(refusal)?;
    let [template, hash, expiry] = Vec::from_iter(grant.split('/'))[..] else {
        return Err(refusal());
    };
    if !constant_time_eq(signature, &uploads.sign(grant)?)
        || expiry.parse().unwrap_or(0) < now().as_secs()
    {
        return Err(refusal());
    }
    let project = node.database.owner_of_holding(template)?.ok_or_else(refusal)?;
    if request.method() != Method::PUT {
        return Err(ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "an upload is a PUT"));
    }

    let mut body = request.into_body();
    let unsized_body = || ApiError::new(StatusCode::LENGTH_REQUIRED, "give a Content-Length");
    let len = body.size_hint().exact().ok_or_else(unsized_body)?;
    let mib = u32::try_from(len.div_ceil(1 << 20)).ok().filter(|mib| *mib <= LARGEST_MIB);
    let mib = mib.ok_or_else(|| {
        let refusal = format!("an upload may have at most {LARGEST_MIB} MiB");
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, refusal)
    })?;
    let _room = uploads.with_shelf(&project, |shelf| shelf.reserve(mib.max(LEAST_MIB)))?;

    node.check_room_to_build(&project)?;

    const FAILED: &str = "cannot store an upload";
    let mut file = tempfile::tempfile_in(node.installation.home.daemon()).context(FAILED)?;
    let mut unchecked = 0;
    while let Some(part) = in_time(next_part(&mut body)).await? {
        unchecked += part.len();
        if unchecked >= BYTES_BETWEEN_CHECKS {
            node.check_room_to_build(&project)?;
            unchecked = 0;
        }
        let written = spawn_blocking(move || file.write_all(&part).map(|()| file));
        file = written.await.context(FAILED)?.context(FAILED)?;
    }
    let kept = Kept {
        archive: Archive { file, _room }.into(),
        wanted_at: Instant::now(),
        is_spent: false,
    };
    let key = (template.to_owned(), hash.to_owned());
    uploads.with_shelf(&project, |shelf| shelf.kept.insert(key, kept).map(release));
    Ok(reply(StatusCode::OK, "text/plain", ""))
}

fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}
