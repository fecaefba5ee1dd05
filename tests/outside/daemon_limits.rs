//! Checks the daemon's limits on connections, requests and bodies, which need no guest.
