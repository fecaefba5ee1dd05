//! Sends records to a collector as OTLP/HTTP logs, in the JSON encoding.

use std::hash::{BuildHasher, RandomState};
use std::io::Read;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{env, thread};

use anyhow::{Context, Error, Result, anyhow};
use bellglass_audit::SandboxId;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use ureq::http::{HeaderMap, HeaderName, HeaderValue, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Proxy};

use crate::{Concern, Entry, Visitor, inert};

// A batch stays within both, unless one record alone is larger.
const BATCH_RECORDS: usize = 512;
const BATCH_BYTES: usize = 1 << 20;

const REQUEST_LIMIT: Duration = Duration::from_secs(30);
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);
const REPLY_BYTES: u64 = 64 << 10;

/// Where logs go. It has no `Debug`, since its headers are credentials.
#[derive(Clone)]
pub struct Collector {
    url: Uri,
    headers: HeaderMap,
    patience: Patience,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    /// After a passing failure a batch is sent again this often. Then the export fails.
    Retries(u32),
    /// The export never fails, since even a bad credential may be mended at the collector. A batch
    /// that is itself refused counts as rejected, or else it would hold back all that follows.
    Endless,
}

impl Collector {
    /// A URL with no path gets `/v1/logs`.
    pub fn new(url: &str, patience: Patience) -> Result<Self> {
        let parse = || {
            let url: Uri = url.trim().parse().ok()?;
            let scheme = url.scheme_str().filter(|it| matches!(*it, "http" | "https"))?;
            let path = if url.path() == "/" { "/v1/logs" } else { url.path() };
            let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
            format!("{scheme}://{}{path}{query}", url.authority()?).parse().ok()
        };
        let url =
            parse().context("give the collector's URL, such as https://otel.example.com:4318")?;
        Ok(Self { url, headers: HeaderMap::new(), patience })
    }

    /// Takes `NAME=VALUE` or `NAME: VALUE`, in place of any earlier value.
    pub fn set_header(&mut self, header: &[u8]) -> Result<()> {
        let parse = || {
            let (name, value) = header.split_at(header.iter().position(|it| b"=:".contains(it))?);
            let name = HeaderName::from_bytes(name.trim_ascii()).ok()?;
            Some((name, HeaderValue::from_bytes(value[1..].trim_ascii()).ok()?))
        };
        let (name, mut value) = parse().context("a header must be NAME=VALUE, on one line")?;
        value.set_sensitive(true);
        self.headers.insert(name, value);
        Ok(())
    }

    /// Reads OpenTelemetry's variables, whose headers are percent-encoded, with commas between.
    pub fn set_headers_from_env(&mut self) -> Result<()> {
        for variable in ["OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_LOGS_HEADERS"] {
            let list = env::var_os(variable).unwrap_or_default();
            for header in list.to_string_lossy().split(',').filter(|it| !it.trim().is_empty()) {
                self.set_header(&Vec::from_iter(percent_decode_str(header))).context(variable)?;
            }
        }
        Ok(())
    }

    fn agent(&self) -> Agent {
        let host = self.url.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_local = host.parse().map_or(host == "localhost", |it: IpAddr| it.is_loopback());
        #[allow(deprecated, reason = "the other provider is a large C library, slow to build")]
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        Agent::config_builder()
            .tls_config(tls.root_certs(RootCerts::PlatformVerifier).build())
            .proxy(Proxy::try_from_env().filter(|_| !is_local))
            // A redirect would take the headers to a host that nobody named.
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_global(Some(REQUEST_LIMIT))
            .user_agent(concat!("bellglass/", env!("CARGO_PKG_VERSION")))
            .build()
            .new_agent()
    }

    /// A collector's words, without any credential that it has quoted back.
    fn quote(&self, message: &str) -> String {
        let values = self.headers.values().filter_map(|value| value.to_str().ok());
        let secrets = values.flat_map(|value| [Some(value), value.rsplit(' ').next()]).flatten();
        let hide = |text: String, secret| text.replace(secret, "[hidden]");
        inert::line(
            secrets.filter(|it| !it.is_empty()).fold(message.to_owned(), hide).as_bytes(),
            300,
        )
    }
}

/// The export failed, and the records from `resume_from` on may not have arrived.
#[derive(Debug)]
pub struct Undelivered {
    pub resume_from: u64,
}

impl std::fmt::Display for Undelivered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "cannot send record {0} and those after it (resume with --from {0})",
            self.resume_from
        )
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Delivery {
    pub accepted: u64,
    pub rejected: u64,
}

/// Sends the entries that it visits. After an [`Undelivered`], it still holds the failed batch.
pub struct Exporter<'a> {
    collector: Collector,
    agent: Agent,
    /// Hears of retries, and of what the collector rejects.
    warn: &'a dyn Fn(&str),
    sandbox: Option<SandboxId>,
    /// Each record's number and JSON.
    batch: Vec<(u64, String)>,
    batch_bytes: usize,
    /// Earlier records are skipped.
    pub from: u64,
    pub delivery: Delivery,
}

enum Setback {
    Passing(Error, Option<Duration>),
    /// Of the batch itself.
    Refusal(Error),
    Final(Error),
}

impl<'a> Exporter<'a> {
    pub fn new(collector: Collector, warn: &'a dyn Fn(&str)) -> Self {
        let (sandbox, batch, batch_bytes, from, delivery) = Default::default();
        let agent = collector.agent();
        Self { collector, agent, warn, sandbox, batch, batch_bytes, from, delivery }
    }

    fn body(&self) -> String {
        let mut attributes = vec![attribute("service.name", "bellglass")];
        attributes
            .extend(self.sandbox.map(|id| attribute("bellglass.sandbox.id", &id.to_string())));
        let resource = json!({ "attributes": attributes });
        let scope = json!({ "name": "bellglass.audit", "version": env!("CARGO_PKG_VERSION") });
        let records = Vec::from_iter(self.batch.iter().map(|(_, json)| json.as_str())).join(",");
        format!(
            r#"{{"resourceLogs":[{{"resource":{resource},"scopeLogs":[{{"scope":{scope},"logRecords":[{records}]}}]}}]}}"#
        )
    }

    fn deliver(&self) -> Result<Value> {
        use Setback::{Final, Passing, Refusal};
        let (body, mut backoff, mut patience) = (self.body(), FIRST_WAIT, self.collector.patience);
        loop {
            let (error, asked) = match (self.post(&body), &mut patience) {
                (Ok(reply), _) => return Ok(reply),
                (Err(Passing(error, asked)), Patience::Retries(left @ 1..)) => {
                    *left -= 1;
                    (error, asked)
                }
                (Err(Passing(error, asked)), Patience::Endless) => (error, asked),
                (Err(Final(error)), Patience::Endless) => (error, None),
                (Err(Passing(error, _) | Refusal(error) | Final(error)), _) => return Err(error),
            };
            // So that many senders do not all come back at once.
            let jitter = (RandomState::new().hash_one(()) % 256) as f64 / 1024.0;
            let wait = backoff.mul_f64(1.0 + jitter).max(asked.unwrap_or_default());
            (self.warn)(&format!("{error}; trying again in {:.1} s", wait.as_secs_f64()));
            thread::sleep(wait);
            backoff = LONGEST_BACKOFF.min(backoff * 2);
        }
    }

    fn post(&self, body: &str) -> Result<Value, Setback> {
        use ureq::Error::{ConnectionFailed, HostNotFound, Io, Protocol, Timeout};
        let headers = self.collector.headers.iter();
        let request = self.agent.post(&self.collector.url).content_type("application/json");
        let request = headers.fold(request, |request, (name, value)| request.header(name, value));
        let mut response = request.send(body).map_err(|cause| {
            let words = self.collector.quote(&cause.to_string());
            let error = anyhow!("cannot reach the collector: {words}");
            match cause {
                _ if words.contains("certificate") => Setback::Final(error),
                ConnectionFailed | HostNotFound | Io(_) | Protocol(_) | Timeout(_) => {
                    Setback::Passing(error, None)
                }
                _ => Setback::Final(error),
            }
        })?;
        let mut bytes = Vec::new();
        // The status has already said what became of the batch.
        let _ = response.body_mut().as_reader().take(REPLY_BYTES).read_to_end(&mut bytes);
        let (status, reply) =
            (response.status(), serde_json::from_slice(&bytes).unwrap_or(Value::Null));
        if status.is_success() {
            return Ok(reply);
        }
        let text = String::from_utf8_lossy(&bytes);
        let words = self.collector.quote(reply["message"].as_str().unwrap_or(text.trim()));
        let error = anyhow!(
            "the collector answered {status}{}{words}",
            if words.is_empty() { "" } else { ": " }
        );
        let asked =
            response.headers().get("retry-after").and_then(|it| retry_after(it.to_str().ok()?));
        Err(match status.as_u16() {
            400 | 413 => Setback::Refusal(error),
            429 | 502..=504 => Setback::Passing(error, asked),
            _ => Setback::Final(error),
        })
    }
}

impl Visitor for Exporter<'_> {
    fn visit(&mut self, entry: &Entry) -> Result<()> {
        if entry.record.seq < self.from {
            return Ok(());
        }
        let json = log_record(entry).to_string();
        let is_full =
            self.batch.len() == BATCH_RECORDS || self.batch_bytes + json.len() > BATCH_BYTES;
        if is_full || self.sandbox != entry.sandbox {
            self.caught_up()?;
        }
        self.sandbox = entry.sandbox;
        self.batch_bytes += json.len();
        self.batch.push((entry.record.seq, json));
        Ok(())
    }

    fn caught_up(&mut self) -> Result<()> {
        let (Some(&(first, _)), Some(&(last, _))) = (self.batch.first(), self.batch.last()) else {
            return Ok(());
        };
        let sent = self.batch.len() as u64;
        let (rejected, words) = match self.deliver() {
            Ok(reply) => {
                let partial = &reply["partialSuccess"];
                // A 64-bit number may come as a string.
                let rejected = &partial["rejectedLogRecords"];
                let rejected = rejected.as_u64().or_else(|| rejected.as_str()?.parse().ok());
                let words = partial["errorMessage"].as_str().unwrap_or_default();
                (rejected.unwrap_or(0).min(sent), self.collector.quote(words))
            }
            Err(error) if self.collector.patience == Patience::Endless => (sent, error.to_string()),
            Err(error) => return Err(error.context(Undelivered { resume_from: first })),
        };
        if rejected > 0 || !words.is_empty() {
            (self.warn)(&format!(
                "the collector rejected {rejected} of records {first} to {last}: {words}"
            ));
        }
        self.delivery.accepted += sent - rejected;
        self.delivery.rejected += rejected;
        (self.batch, self.batch_bytes) = (Vec::new(), 0);
        Ok(())
    }
}

fn log_record(entry: &Entry) -> Value {
    let Entry { record, kind, description, .. } = entry;
    let (severity, severity_text) = match description.concern {
        Some(Concern::Leak) => (17, "ERROR"),
        Some(_) => (13, "WARN"),
        None => (9, "INFO"),
    };
    let sandbox = entry.sandbox.map(|id| id.to_string()).unwrap_or_default();
    let seq = i64::try_from(record.seq).unwrap_or(i64::MAX).to_string();
    let mut attributes = vec![
        json!({ "key": "bellglass.audit.seq", "value": { "intValue": seq } }),
        attribute("bellglass.audit.type", kind),
        attribute("bellglass.audit.observed_by", entry.observer()),
        attribute("log.record.uid", &format!("{sandbox}:{}", record.seq)),
        attribute("log.record.original", &inert::json(entry.line)),
    ];
    attributes
        .extend(description.concern.map(|it| attribute("bellglass.audit.concern", it.noun())));
    json!({
        "timeUnixNano": record.time.0.to_string(),
        "observedTimeUnixNano": record.time.0.to_string(),
        "severityNumber": severity,
        "severityText": severity_text,
        "eventName": format!("bellglass.{kind}"),
        "body": { "stringValue": description.summary },
        "attributes": attributes,
    })
}

fn attribute(key: &str, value: &str) -> Value {
    json!({ "key": key, "value": { "stringValue": value } })
}

fn retry_after(header: &str) -> Option<Duration> {
    let until = || httpdate::parse_http_date(header).ok()?.duration_since(SystemTime::now()).ok();
    let wait = header.trim().parse().ok().map(Duration::from_secs).or_else(until);
    wait.map(|wait| wait.min(LONGEST_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_and_is_bounded() {
        assert_eq!(retry_after("7"), Some(Duration::from_secs(7)));
        assert_eq!(retry_after("Fri, 01 Jan 2100 00:00:00 GMT"), Some(LONGEST_RETRY_AFTER));
        assert_eq!(retry_after("Sat, 01 Jan 2000 00:00:00 GMT"), None);
        assert_eq!(retry_after("soon"), None);
    }
}
