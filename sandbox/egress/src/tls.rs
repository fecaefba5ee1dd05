//! Both ends of an inspected connection: a certificate for the guest, and a check of the server's.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{self, Poll};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use bellglass_policy::Host;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, date_time_ymd,
};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use crate::connection::Duplex;

const DAY: Duration = Duration::from_secs(86_400);

/// The proxy reads no other.
const HTTP_1: &[u8] = b"http/1.1";

pub struct Inspector {
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
    extra_roots: RootCertStore,
    /// Made when first needed, since the host's authorities take milliseconds to read.
    client: OnceLock<Arc<ClientConfig>>,
}

impl Inspector {
    /// The key outlasts sandboxes, so that a program which was paused still trusts it.
    pub fn new(key: &Path, ca_files: &[PathBuf]) -> Result<Self> {
        let key = open_key(key)
            .with_context(|| format!("cannot use the proxy's key {}", key.display()))?;
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "bellglass egress proxy");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let certificate = params.self_signed(&key)?.pem();

        let mut extra_roots = RootCertStore::empty();
        for path in ca_files {
            add_roots(&mut extra_roots, path)
                .with_context(|| format!("ca_files: {}", path.display()))?;
        }
        Ok(Self {
            issuer: Issuer::new(params, key),
            certificate,
            extra_roots,
            client: OnceLock::new(),
        })
    }

    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// Plays `host` to the guest.
    pub async fn accept<S>(&self, host: &Host, guest: S) -> io::Result<server::TlsStream<S>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let config = self.server_config(host).map_err(io::Error::other)?;
        TlsAcceptor::from(Arc::new(config)).accept(guest).await
    }

    /// Fails unless the server proves that it is `host`.
    pub async fn connect<S>(&self, host: &Host, server: S) -> io::Result<client::TlsStream<S>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let name = ServerName::try_from(bare(host)).map_err(io::Error::other)?;
        let config = self.client.get_or_init(|| {
            let mut roots = self.extra_roots.clone();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            Arc::new(client_config(roots))
        });
        TlsConnector::from(config.clone()).connect(name, server).await
    }

    pub fn server_config(&self, host: &Host) -> Result<ServerConfig> {
        let (key, mut params) = (KeyPair::generate()?, CertificateParams::new([bare(host)])?);
        let now = date_time_ymd(1970, 1, 1) + UNIX_EPOCH.elapsed()?;
        (params.not_before, params.not_after) = (now - DAY, now + DAY);
        params.distinguished_name.push(DnType::CommonName, format!("{:.64}", bare(host)));
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        params.is_ca = IsCa::ExplicitNoCa;
        let chain = vec![params.signed_by(&key, &self.issuer)?.der().clone()];
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
        config.alpn_protocols = vec![HTTP_1.to_vec()];
        // No other connection could use one.
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

/// Many peers just close their connection. HTTP says by itself whether a message was whole.
pub fn ending_softly(stream: impl Duplex) -> impl Duplex {
    let (reader, writer) = tokio::io::split(stream);
    tokio::io::join(SoftEnd(reader), writer)
}

struct SoftEnd<R>(R);

impl<R: AsyncRead + Unpin> AsyncRead for SoftEnd<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context,
        buf: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.0).poll_read(cx, buf) {
            Poll::Ready(Err(error)) if error.kind() == ErrorKind::UnexpectedEof => {
                Poll::Ready(Ok(()))
            }
            polled => polled,
        }
    }
}

pub fn client_config(roots: RootCertStore) -> ClientConfig {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("ring supports them")
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![HTTP_1.to_vec()];
    config
}

fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "the other provider is a large C library, slow to build")]
    Arc::new(rustls::crypto::ring::default_provider())
}

fn bare(host: &Host) -> String {
    match host {
        Host::Name(name) => name.to_string(),
        Host::Address(address) => address.to_string(),
    }
}

fn add_roots(roots: &mut RootCertStore, path: &Path) -> Result<()> {
    let (pem, before) = (fs::read_to_string(path)?, roots.len());
    for certificate in CertificateDer::pem_slice_iter(pem.trim_start_matches('\u{feff}').as_bytes())
    {
        roots.add(certificate?)?;
    }
    ensure!(roots.len() > before, "it holds no certificate in PEM");
    Ok(())
}

fn open_key(path: &Path) -> Result<KeyPair> {
    if !path.try_exists()? {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().context("it has no folder")?)?;
        file.write_all(KeyPair::generate()?.serialize_pem().as_bytes())?;
        file.as_file().sync_all()?;
        match file.persist_noclobber(path) {
            Err(lost) if lost.error.kind() != ErrorKind::AlreadyExists => return Err(lost.into()),
            _ => {}
        }
    }
    KeyPair::from_pem(&fs::read_to_string(path)?)
        .context("it is damaged; remove it to get a new one")
}
