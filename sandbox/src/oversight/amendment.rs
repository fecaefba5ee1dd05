//! Replacing a running sandbox's policy.
