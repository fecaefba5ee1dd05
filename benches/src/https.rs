//! The workload's side of a download over HTTPS, and the little of HTTP that both sides need.

use std::env;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

/// The name of the server, which the sandbox's policy pins to the benchmark's own address.
pub const HOST: &str = "example.com";

/// Returns the cryptography of both sides.
pub fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "the sandbox is built with this provider alone")]
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Connects to the server through the sandbox's proxy.
pub fn connect() -> Result<impl Read + Write + use<>> {
    let bundle = env::var_os("SSL_CERT_FILE").context("the sandbox inspects no TLS")?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_file_iter(bundle)?.flatten());
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let socket = TcpStream::connect(SocketAddr::from((look_up()?, 443)))?;
    socket.set_nodelay(true)?;
    let connection = ClientConnection::new(Arc::new(config), HOST.try_into()?)?;
    Ok(StreamOwned::new(connection, socket))
}

/// Asks for a download, and reads up to the start of its body.
pub fn request(server: &mut (impl Read + Write)) -> Result<()> {
    server.write_all(format!("GET / HTTP/1.1\r\nhost: {HOST}\r\n\r\n").as_bytes())?;
    skip_head(server)
}

/// Returns the server's address in the guest. This program is static, and has no resolver of its own.
fn look_up() -> Result<Ipv4Addr> {
    let answer = Command::new("nslookup").args(["-type=a", HOST]).output()?.stdout;
    let answer = String::from_utf8_lossy(&answer);
    let address = answer.split_whitespace().rev().find_map(|word| word.parse().ok());
    address.with_context(|| format!("{HOST} has no address: {answer}"))
}

/// Reads up to the end of a request's or a response's head.
pub fn skip_head(stream: &mut impl Read) -> Result<()> {
    let mut last = [0; 4];
    while last != *b"\r\n\r\n" {
        last.rotate_left(1);
        stream.read_exact(&mut last[3..]).context("the head of a message broke off")?;
    }
    Ok(())
}
