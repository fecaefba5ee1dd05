//! Checks the daemon's audit logs: their segments, and when they expire.
