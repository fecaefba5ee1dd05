//! Downloads and uploads the contents of files, which stream through in both directions.

use std::io::{self, Write};
use std::mem;

use anyhow::Context;
use bellglass_agent_client::FileWriter;
use bellglass_policy::Size;
use bellglass_protocol::MAX_CHUNK;
use flate2::write::MultiGzDecoder;
use hyper::StatusCode;
use hyper::body::{Body, Buf, Bytes};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use bellglass_http::body::{self, AnyBody, Request, header, in_time, json_reply, next_part, query};
use bellglass_http::{ApiError, ApiResult, FormFeeder};
use bellglass_node::Session;

const MAX_FILES_IN_A_FORM: usize = 10_000;

/// Bounds the threads that unpack gzip, for all uploads together. Uploads take turns, a chunk each.
static UNPACKING: Semaphore = Semaphore::const_new(2);

/// Sends a guest's file.
pub async fn download(session: Session, request: Request) -> ApiResult {
    let path = query(&request).remove("path").ok_or_else(no_path)?;
    let path = session.resolve(&path).await?;
    let mut parts = session.ask(session.files().read(path.as_bytes(), 0)).await?;
    // A refusal comes in place of the first part.
    let mut part = session.ask(parts.next()).await?;
    Ok(body::stream("application/octet-stream", |outlet| async move {
        while let Some(bytes) = part {
            let _ = outlet.send(Ok(bytes.into())).await;
            let Ok(next) = session.ask(parts.next()).await else {
                return drop(outlet.send(Err(io::ErrorKind::UnexpectedEof.into())).await);
            };
            part = next;
        }
    }))
}

/// Writes one file from a raw body, or many from a form.
pub async fn upload(session: &Session, request: Request) -> ApiResult {
    if request.headers().keys().any(|name| name.as_str().starts_with("x-metadata-")) {
        return Err(ApiError::unsupported("files' metadata"));
    }
    let path = query(&request).remove("path").filter(|path| !path.is_empty());
    let boundary =
        header(&request, "content-type").and_then(|kind| multer::parse_boundary(kind).ok());
    let is_packed = match header(&request, "content-encoding").unwrap_or("identity") {
        "identity" => false,
        "gzip" if boundary.is_none() => true,
        other => {
            return Err(ApiError::unsupported(format!("such an upload in the encoding {other}")));
        }
    };
    let body = request.into_body();
    if boundary.is_none() {
        check_size(session, body.size_hint().lower())?;
    }
    let written = match boundary {
        Some(boundary) => write_form(session, path, body, boundary).await?,
        None => {
            vec![write(session, &path.ok_or_else(no_path)?, Source::Raw(body), is_packed).await?]
        }
    };
    Ok(json_reply(StatusCode::OK, &written.into()))
}

/// Writes a form's files. A path in the query, which a signature may cover, is the only one that is
/// written.
async fn write_form(
    session: &Session,
    path: Option<String>,
    body: AnyBody,
    boundary: String,
) -> ApiResult<Vec<Value>> {
    let (mut feeder, mut form) = FormFeeder::new(body, boundary);
    let mut written = Vec::new();
    while let Some(field) = feeder.run(form.next_field()).await? {
        if field.name() != Some("file")
            || written.len() == if path.is_some() { 1 } else { MAX_FILES_IN_A_FORM }
        {
            return Err(ApiError::invalid(format!(
                "a form takes only fields named file: one with a path in the query, or up to {MAX_FILES_IN_A_FORM} without"
            )));
        }
        let named = || field.file_name().map(|name| name.replace(r"\\", r"\"));
        let path = path.clone().or_else(named).ok_or_else(no_path)?;
        written.push(write(session, &path, Source::Field(field.into(), &mut feeder), false).await?);
    }
    Ok(written)
}

enum Source<'a> {
    Raw(AnyBody),
    Field(Box<multer::Field<'static>>, &'a mut FormFeeder),
}

impl Source<'_> {
    async fn next(&mut self) -> ApiResult<Option<Bytes>> {
        match self {
            Self::Raw(body) => in_time(next_part(body)).await,
            Self::Field(field, feeder) => feeder.run(field.chunk()).await,
        }
    }
}

/// Writes one file. The guest keeps the old one until all of the new one has arrived and unpacked.
async fn write(
    session: &Session,
    path: &str,
    mut source: Source<'_>,
    is_packed: bool,
) -> ApiResult<Value> {
    let path = session.resolve(path).await?;
    let writer = session.ask(session.files().write(path.as_bytes())).await?;
    let mut file = LimitedFile { session, writer, len: 0 };
    let mut gzip = is_packed.then(|| Box::new(Gzip::new(Vec::new())));
    let mut received = 0;
    while let Some(mut part) = source.next().await? {
        received += part.len() as u64;
        check_size(session, received)?;
        if !is_packed {
            file.append(&part).await?;
            continue;
        }
        while let Some(mut decoder) = gzip.take_if(|_| !part.is_empty()) {
            (decoder, part) = unpack_chunk(decoder, part).await?;
            file.append(&mem::take(decoder.get_mut())).await?;
            gzip = Some(decoder);
        }
    }
    if let Some(decoder) = gzip {
        file.append(&decoder.finish().map_err(|_| not_gzip())?).await?;
    }
    session.ask(file.writer.finish()).await?;
    Ok(json!({ "name": path.rsplit('/').next(), "type": "file", "path": path }))
}

/// A guest's file that takes no more than [`check_size`] allows.
struct LimitedFile<'a> {
    session: &'a Session,
    writer: FileWriter,
    len: u64,
}

impl LimitedFile<'_> {
    async fn append(&mut self, bytes: &[u8]) -> ApiResult<()> {
        self.len += bytes.len() as u64;
        check_size(self.session, self.len)?;
        Ok(self.session.ask(self.writer.write(bytes)).await?)
    }
}

/// Refuses a file that could not fit in the sandbox. Files in `/run` and `/dev/shm` take its memory.
/// The guest reports a full disk sooner, but its root can take any amount and drop it.
fn check_size(session: &Session, len: u64) -> ApiResult<()> {
    let limit = Size((session.record.disk_mib + u64::from(session.record.memory_mib)) << 20);
    if len <= limit.0 {
        return Ok(());
    }
    let why = format!("a file may have at most {limit}, the size of the sandbox's disk and memory");
    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, why))
}

type Gzip = MultiGzDecoder<Vec<u8>>;

/// Unpacks until the decoder holds a chunk or the input has run out, and returns the input's rest.
async fn unpack_chunk(mut decoder: Box<Gzip>, mut input: Bytes) -> ApiResult<(Box<Gzip>, Bytes)> {
    let turn = UNPACKING.acquire().await;
    let unpacked = spawn_blocking(move || {
        let _turn = turn;
        // One call of `write` unpacks only a few tens of KiB, however well they were packed.
        while !input.is_empty() && decoder.get_ref().len() < MAX_CHUNK {
            match decoder.write(&input) {
                Ok(len @ 1..) => input.advance(len),
                _ => return Err(not_gzip()),
            }
        }
        Ok((decoder, input))
    });
    unpacked.await.context("cannot unpack an upload")?
}

fn not_gzip() -> ApiError {
    ApiError::invalid("the body is not whole gzip")
}

fn no_path() -> ApiError {
    ApiError::invalid("give the file's path")
}
