//! What a request may say about its sandbox's network.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;

use super::Others;
use crate::serve::body::Request;
use crate::serve::database::Project;
use crate::serve::entry::Entry;
use crate::serve::fleet::Fleet;
use crate::serve::grants::Narrowing;
use crate::serve::problem::{Outcome, Problem};

/// How the SDKs say "everywhere".
const ALL_TRAFFIC: &str = "0.0.0.0/0";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    allow_public_traffic: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

pub async fn update(
    _fleet: Arc<Fleet>,
    _project: Project,
    _entry: Arc<Entry>,
    _request: Request,
) -> Outcome {
    Err(Problem::unsupported("a sandbox's network"))
}

impl Network {
    pub fn narrowing(self, has_internet: bool) -> Outcome<Narrowing> {
        self.others.refuse(&json!({}))?;
        let (only, mut except) =
            (self.allow_out.filter(|it| !it.is_empty()), self.deny_out.unwrap_or_default());
        let denies_the_rest = !has_internet || except.iter().any(|host| host == ALL_TRAFFIC);
        except.retain(|host| host != ALL_TRAFFIC);
        let only = match only {
            Some(hosts) if hosts.iter().any(|host| host == ALL_TRAFFIC) => None,
            None if denies_the_rest => Some(Vec::new()),
            only => only,
        };
        Ok(Narrowing { only, except, is_private: self.allow_public_traffic == Some(false) })
    }
}
