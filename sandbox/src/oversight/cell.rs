//! Code that an interpreter in the guest runs, on record as a command is.
