//! Times a download over TLS that the sandbox inspects, for the `egress` scenario.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::Result;
use bellglass_policy::Policy;
use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::supervision::BlockingSandbox;
use super::tasks::accept_tcp;
use crate::https::{HOST, provider, skip_head};
use crate::wait::first_is_ready;
use crate::worker::network;
use crate::worker::trial::Trial;
use crate::worker::vm::VmFactory;
use crate::workload::{Chunk, STREAM_CHUNKS, STREAM_LEN, Task};

/// Serves the workload two downloads, and times the second up to the request that follows it.
pub fn measure(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    let listener = TcpListener::bind((network::host_address(trial.lane), 0))?;
    let identity = rcgen::generate_simple_self_signed([HOST.to_owned()])?;
    let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key)?;

    let folder = tempfile::tempdir_in(&factory.plan.scratch)?;
    fs::write(folder.path().join("ca.pem"), identity.cert.pem())?;
    let address = listener.local_addr()?;
    let policy =
        format!("allow = '{HOST}'\npins.'{HOST}' = '{address}'\nnetwork.ca_files = 'ca.pem'");
    let policy = Policy::parse(&policy, &folder.path().join("policy.toml"))?;

    let serve = || {
        first_is_ready(listener.as_fd(), listener.as_fd(), "the workload's call")?;
        let connection = ServerConnection::new(Arc::new(config))?;
        let mut guest = StreamOwned::new(connection, accept_tcp(&listener)?);
        skip_head(&mut guest)?;
        let mut chunk = Chunk::new();
        let mut download = || {
            write!(guest, "HTTP/1.1 200 OK\r\ncontent-length: {STREAM_LEN}\r\n\r\n")?;
            chunk.write_to(&mut guest, Task::Receive, STREAM_CHUNKS)?;
            guest.flush()?;
            skip_head(&mut guest)
        };
        // The first download also pays for the page faults of the worker and of the guest.
        download()?;
        trial.span("8 MiB download, inspected", download)?;
        guest.write_all(b"HTTP/1.1 204 No Content\r\n\r\n")?;
        Ok(guest.flush()?)
    };
    BlockingSandbox::start(factory, policy)?.run_workload("--https", serve)
}
