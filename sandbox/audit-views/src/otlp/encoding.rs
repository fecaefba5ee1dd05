//! Encodes entries as the JSON of an OTLP request for logs.

use bellglass_audit::SandboxId;
use serde_json::{Value, json};

use crate::{Concern, Entry, inert};

/// Wraps the JSON of some of a sandbox's records in a request.
pub fn request<'a>(sandbox: Option<SandboxId>, records: impl Iterator<Item = &'a str>) -> String {
    let mut attributes = vec![attribute("service.name", "bellglass")];
    attributes.extend(sandbox.map(|id| attribute("bellglass.sandbox.id", &id.to_string())));
    let resource = json!({ "attributes": attributes });
    let scope = json!({ "name": "bellglass.audit", "version": env!("CARGO_PKG_VERSION") });
    let records = Vec::from_iter(records).join(",");
    format!(
        r#"{{"resourceLogs":[{{"resource":{resource},"scopeLogs":[{{"scope":{scope},"logRecords":[{records}]}}]}}]}}"#
    )
}

/// Returns an entry as an OTLP `LogRecord`.
pub fn log_record(entry: &Entry) -> Value {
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
    if let Some(concern) = description.concern {
        attributes.push(attribute("bellglass.audit.concern", concern.noun()));
    }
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
