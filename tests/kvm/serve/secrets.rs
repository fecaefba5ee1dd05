//! Checks what becomes of a command's secrets, in the guest and after a crash.
