//! Joins the guest to its host's network stack, and has it trust that one's proxy.

use std::fs::{self, File};
use std::io::{self, Read};
use std::net::Ipv4Addr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use bellglass_protocol::{APT_FILE, AUTHORITY_FILE, BUNDLE_FILE};

use crate::refresh::rewrite;
use crate::{Context, sys};

const RESOLV_CONF: &str = "/etc/resolv.conf";

/// Where Debian and Alpine, Fedora, and SUSE keep theirs.
const SYSTEM_BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];

const LONGEST_BUNDLE: u64 = 4 << 20;

pub fn join(address: Ipv4Addr, gateway: Ipv4Addr) -> io::Result<()> {
    // The host would only have to deny its chatter.
    fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1")
        .and_then(|()| sys::bring_up_link(address, gateway))
        .context("cannot bring up eth0")?;
    // Images often have a link here, to a resolver that is not running.
    if Path::new(RESOLV_CONF).is_symlink() {
        fs::remove_file(RESOLV_CONF).context(RESOLV_CONF)?;
    }
    rewrite(RESOLV_CONF, |_| format!("nameserver {gateway}\n").into())
}

pub fn trust(authority: &str) -> io::Result<()> {
    let read = |path| {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
        let mut bundle = Vec::new();
        file.take(LONGEST_BUNDLE).read_to_end(&mut bundle).ok().map(|_| bundle)
    };
    let system = SYSTEM_BUNDLES.into_iter().find_map(read).unwrap_or_default();
    Path::new(AUTHORITY_FILE)
        .parent()
        .map_or(Ok(()), fs::create_dir_all)
        .context(AUTHORITY_FILE)?;
    rewrite(AUTHORITY_FILE, |_| authority.into())?;
    rewrite(BUNDLE_FILE, |_| [authority.as_bytes(), &system].concat())?;
    rewrite(APT_FILE, |_| format!("Acquire::https::CAInfo \"{BUNDLE_FILE}\";\n").into())
}
