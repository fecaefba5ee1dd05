//! Files' contents, which stream through in both directions.

use std::io::{self, Write};
use std::mem;

use flate2::write::MultiGzDecoder;
use http_body_util::BodyDataStream;
use hyper::StatusCode;
use hyper::body::{Bytes, Incoming};
use multer::{Constraints, Multipart, SizeLimit};
use serde_json::{Value, json};

use super::Visit;
use crate::serve::body::{self, Request, header, in_time, json_reply, next_part, query};
use crate::serve::problem::{Outcome, Problem};

/// The parser holds what has come of a form, so larger files must go as a raw body.
const LONGEST_FORM: u64 = 256 << 20;
const MAX_FILES_IN_A_FORM: usize = 10_000;

/// However well it was packed, so much gzip unpacks to little.
const GZIP_STEP: usize = 512;

pub async fn download(visit: Visit, request: &Request) -> Outcome {
    let path = query(request).remove("path").ok_or_else(no_path)?;
    let path = visit.resolve(&path).await?;
    let mut parts = visit.ask(visit.files().read(path.as_bytes(), 0)).await?;
    // A refusal comes in place of the first part.
    let mut part = visit.ask(parts.next()).await?;
    Ok(body::stream("application/octet-stream", |outlet| async move {
        while let Some(bytes) = part {
            let _ = outlet.send(Ok(bytes.into())).await;
            let Ok(next) = visit.ask(parts.next()).await else {
                return drop(outlet.send(Err(io::ErrorKind::UnexpectedEof.into())).await);
            };
            part = next;
        }
    }))
}

pub async fn upload(visit: &Visit, request: Request) -> Outcome {
    if request.headers().keys().any(|name| name.as_str().starts_with("x-metadata-")) {
        return Err(Problem::unsupported("files' metadata"));
    }
    let path = query(&request).remove("path").filter(|path| !path.is_empty());
    let boundary =
        header(&request, "content-type").and_then(|kind| multer::parse_boundary(kind).ok());
    let is_packed = match header(&request, "content-encoding").unwrap_or("identity") {
        "identity" => false,
        "gzip" if boundary.is_none() => true,
        other => {
            return Err(Problem::unsupported(format!("such an upload in the encoding {other}")));
        }
    };
    let body = request.into_body();
    let written = match boundary {
        Some(boundary) => write_form(visit, path, body, boundary).await?,
        None => vec![write(visit, &path.ok_or_else(no_path)?, Source::Raw(body), is_packed).await?],
    };
    Ok(json_reply(StatusCode::OK, &written.into()))
}

/// A path in the query, which a signature may cover, is the only one that is written.
async fn write_form(
    visit: &Visit,
    path: Option<String>,
    body: Incoming,
    boundary: String,
) -> Outcome<Vec<Value>> {
    let limits = Constraints::new().size_limit(SizeLimit::new().whole_stream(LONGEST_FORM));
    let (mut form, mut written) =
        (Multipart::with_constraints(BodyDataStream::new(body), boundary, limits), Vec::new());
    while let Some(field) = in_time(async { form.next_field().await.map_err(bad_form) }).await? {
        if field.name() != Some("file")
            || written.len() == if path.is_some() { 1 } else { MAX_FILES_IN_A_FORM }
        {
            return Err(Problem::invalid(format!(
                "a form takes only fields named file: one with a path in the query, or up to {MAX_FILES_IN_A_FORM} without"
            )));
        }
        let path = path.as_deref().or(field.file_name()).ok_or_else(no_path)?.to_owned();
        written.push(write(visit, &path, Source::Field(field.into()), false).await?);
    }
    Ok(written)
}

enum Source {
    Raw(Incoming),
    Field(Box<multer::Field<'static>>),
}

impl Source {
    async fn next(&mut self) -> Outcome<Option<Bytes>> {
        match self {
            Self::Raw(body) => in_time(next_part(body)).await,
            Self::Field(field) => in_time(async { field.chunk().await.map_err(bad_form) }).await,
        }
    }
}

async fn write(visit: &Visit, path: &str, mut source: Source, is_packed: bool) -> Outcome<Value> {
    let path = visit.resolve(path).await?;
    let mut file = visit.ask(visit.files().write(path.as_bytes())).await?;
    let mut gzip = is_packed.then(|| MultiGzDecoder::new(Vec::new()));
    let not_gzip = |_| Problem::invalid("the body is not whole gzip");
    while let Some(part) = source.next().await? {
        let Some(gzip) = &mut gzip else {
            visit.ask(file.write(&part)).await?;
            continue;
        };
        for step in part.chunks(GZIP_STEP) {
            gzip.write_all(step).map_err(not_gzip)?;
            visit.ask(file.write(&mem::take(gzip.get_mut()))).await?;
        }
    }
    let rest = gzip.map(MultiGzDecoder::finish).transpose().map_err(not_gzip)?;
    visit.ask(file.write(&rest.unwrap_or_default())).await?;
    visit.ask(file.finish()).await?;
    Ok(json!({ "name": path.rsplit('/').next(), "type": "file", "path": path }))
}

fn no_path() -> Problem {
    Problem::invalid("give the file's path")
}

fn bad_form(error: multer::Error) -> Problem {
    match error {
        multer::Error::StreamSizeExceeded { limit } => Problem::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!(
                "a form may have at most {limit} bytes; send a larger file as application/octet-stream"
            ),
        ),
        error => Problem::invalid(format!("the form cannot be read: {error}")),
    }
}
