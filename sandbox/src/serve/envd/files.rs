//! Files' contents, which stream through in both directions.

use std::io::{self, Write};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use flate2::write::MultiGzDecoder;
use http_body_util::BodyDataStream;
use hyper::StatusCode;
use hyper::body::Bytes;
use multer::Multipart;
use serde_json::{Value, json};

use super::Visit;
use crate::serve::body::{
    self, LONGEST_MESSAGE, Request, Upload, header, in_time, json_reply, next_part, query,
};
use crate::serve::problem::{Outcome, Problem};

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
    body: Upload,
    boundary: String,
) -> Outcome<Vec<Value>> {
    let (allowance, mut written) = (body.allowance.clone(), Vec::new());
    let mut form = Multipart::new(BodyDataStream::new(body), boundary);
    while let Some(field) = parse(visit, &allowance, form.next_field()).await? {
        if field.name() != Some("file")
            || written.len() == if path.is_some() { 1 } else { MAX_FILES_IN_A_FORM }
        {
            return Err(Problem::invalid(format!(
                "a form takes only fields named file: one with a path in the query, or up to {MAX_FILES_IN_A_FORM} without"
            )));
        }
        let named = || field.file_name().map(|name| name.replace(r"\\", r"\"));
        let path = path.clone().or_else(named).ok_or_else(no_path)?;
        written.push(
            write(visit, &path, Source::Field(field.into(), allowance.clone()), false).await?,
        );
    }
    Ok(written)
}

enum Source {
    Raw(Upload),
    Field(Box<multer::Field<'static>>, Arc<AtomicUsize>),
}

impl Source {
    async fn next(&mut self, visit: &Visit) -> Outcome<Option<Bytes>> {
        match self {
            Self::Raw(body) => in_time(next_part(body)).await,
            Self::Field(field, allowance) => parse(visit, allowance, field.chunk()).await,
        }
    }
}

async fn write(visit: &Visit, path: &str, mut source: Source, is_packed: bool) -> Outcome<Value> {
    let path = visit.resolve(path).await?;
    let mut file = visit.ask(visit.files().write(path.as_bytes())).await?;
    let mut gzip = is_packed.then(|| MultiGzDecoder::new(Vec::new()));
    let not_gzip = |_| Problem::invalid("the body is not whole gzip");
    while let Some(part) = source.next(visit).await? {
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

/// Takes one step through a form. Until it has, the parser keeps all that it reads.
async fn parse<T>(
    visit: &Visit,
    allowance: &AtomicUsize,
    step: impl Future<Output = multer::Result<T>>,
) -> Outcome<T> {
    let _room = visit.live.inputs.acquire().await;
    allowance.store(4 * LONGEST_MESSAGE, Ordering::Relaxed);
    in_time(async {
        step.await.map_err(|error| Problem::invalid(format!("the form cannot be read: {error}")))
    })
    .await
}
