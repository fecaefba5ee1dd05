//! The error type of everything that serves a connection, a request or a lookup.

use std::fmt;

use bellglass_audit::Text;
use bellglass_policy::Denial;

/// Why a flow goes no further.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    Denied(Denial),
    Failed(String),
    /// A failure that the user is told of, as of a denial, since it names a remedy.
    Reported(String),
}

impl Stop {
    /// As a record's `denied` and `error`.
    pub fn fields(stop: Option<&Self>) -> (Option<Text>, Option<Text>) {
        match stop {
            Some(Self::Denied(denial)) => (Some(denial.0.as_str().into()), None),
            Some(Self::Failed(error) | Self::Reported(error)) => {
                (None, Some(error.as_str().into()))
            }
            None => (None, None),
        }
    }

    pub fn denied(why: impl Into<String>) -> Self {
        Self::Denied(Denial(why.into()))
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Denied(denial) => write!(f, "denied: {denial}"),
            Self::Failed(error) | Self::Reported(error) => f.write_str(error),
        }
    }
}

impl From<Denial> for Stop {
    fn from(denial: Denial) -> Self {
        Self::Denied(denial)
    }
}

impl From<std::io::Error> for Stop {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<bellglass_audit::Refused> for Stop {
    fn from(refusal: bellglass_audit::Refused) -> Self {
        Self::Failed(refusal.to_string())
    }
}
