//! Redaction, which hides secrets in command output, in the audit log and in servers' replies.
//!
//! `forms` lists the encodings of a value, `search` finds them, and `marks` decides what replaces
//! them. `redactor` joins these for a stream, and `output` applies that to a command's output.

pub mod forms;
mod marks;
pub mod output;
pub mod redactor;
mod search;
