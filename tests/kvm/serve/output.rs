//! Checks that no output of a command is lost at a pause or an adoption.
