//! `sslmode`, `sslrootcert`, `sslcert` and `sslkey`, with libpq's meanings.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::conninfo::Settings;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Encryption {
    Off,
    IfOffered,
    Required,
}

#[derive(Clone)]
pub struct Tls {
    pub first: Encryption,
    /// What to try if the server turns the first away.
    pub second: Option<Encryption>,
    pub connector: MakeRustlsConnect,
}

impl Tls {
    pub fn new(settings: &Settings) -> anyhow::Result<Tls> {
        let root_file = settings.get("sslrootcert").map(String::as_str);
        let default_mode = if root_file == Some("system") { "verify-full" } else { "prefer" };
        let mode = settings.get("sslmode").map_or(default_mode, String::as_str);
        let (first, second) = match mode {
            "disable" => (Encryption::Off, None),
            "allow" => (Encryption::Off, Some(Encryption::Required)),
            "prefer" => (Encryption::IfOffered, Some(Encryption::Off)),
            "require" | "verify-ca" | "verify-full" => (Encryption::Required, None),
            _ => bail!("sslmode must be disable, allow, prefer, require, verify-ca or verify-full"),
        };
        ensure!(root_file != Some("system") || mode == "verify-full", "sslrootcert=system needs verify-full");
        let trusted = if mode == "disable" { Vec::new() } else { trusted_certificates(root_file)? };
        ensure!(
            !trusted.is_empty() || !mode.starts_with("verify"),
            "sslmode={mode} needs a certificate to trust; set sslrootcert to a PEM file, or to system"
        );

        let provider = pg_agents_runtime::link::tls::provider();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        let algorithms = provider.signature_verification_algorithms;
        let verifier = Verifier { trusted, roots, checks_name: mode == "verify-full", algorithms };
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        let config = match (settings.get("sslcert"), settings.get("sslkey")) {
            (None, None) => builder.with_no_client_auth(),
            (Some(chain), Some(key)) => builder.with_client_auth_cert(
                read_certificates(chain.into())?,
                PrivateKeyDer::from_pem_file(key).with_context(|| format!("could not read sslkey {key}"))?,
            )?,
            _ => bail!("sslcert and sslkey go together"),
        };
        Ok(Tls { first, second, connector: MakeRustlsConnect::new(config) })
    }
}

fn trusted_certificates(root_file: Option<&str>) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    match root_file {
        Some("system") => Ok(rustls_native_certs::load_native_certs().certs),
        Some(file) => read_certificates(file.into()),
        None => {
            let usual = std::env::home_dir().map(|home| home.join(".postgresql/root.crt"));
            usual.filter(|file| file.exists()).map_or(Ok(Vec::new()), read_certificates)
        }
    }
}

fn read_certificates(file: PathBuf) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(&file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates = read.with_context(|| format!("could not read the certificate {}", file.display()))?;
    ensure!(!certificates.is_empty(), "{} holds no PEM certificate", file.display());
    Ok(certificates)
}

/// Checks the chain if there is anything to trust, and the name only under `verify-full`.
#[derive(Debug)]
struct Verifier {
    trusted: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        // A self-signed server certificate that is its own sslrootcert has no chain to check.
        if !self.trusted.is_empty() && !self.trusted.contains(certificate) {
            let (parsed, all) = (ParsedCertificate::try_from(certificate)?, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, intermediates, now, all)?;
        }
        if self.checks_name {
            verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
