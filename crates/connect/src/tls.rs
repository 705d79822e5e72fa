//! TLS with libpq's rules. Certificates are read at each connection, so they can be rotated.

use std::fmt::Display;
use std::net::IpAddr;
use std::path::Path;
use std::pin::Pin;
use std::{fs, io};

use bytes::BytesMut;
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::PKey;
use openssl::ssl::{self, Ssl, SslContext, SslContextBuilder, SslFiletype, SslMethod, SslVerifyMode};
use openssl::x509::store::X509Lookup;
use openssl::x509::verify::{X509CheckFlags, X509VerifyFlags};
use openssl::x509::{X509Ref, X509VerifyResult};
use postgres_protocol::message::frontend;
use secrecy::ExposeSecret;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_openssl::SslStream;

use crate::error::{tls_failure, tls_reason};
use crate::options::{SslMode, TlsOptions};
use crate::{Failure, Socket};

/// Asks for TLS, and goes on without it only if both the server and `sslmode` say so.
pub(crate) async fn negotiate(mut tcp: TcpStream, host: &str, tls: &TlsOptions) -> Result<Socket, Failure> {
    if !tls.direct {
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        tcp.write_all(&request).await?;
        // Exactly one byte: anything read past it would have bypassed TLS (CVE-2021-23222).
        match tcp.read_u8().await? {
            b'S' => {}
            b'N' if tls.mode < SslMode::Require => return Ok(Socket::Tcp(tcp)),
            b'N' => {
                return Err(Failure::Tls(
                    "the server offers none; set ssl=on there, or lower sslmode".into(),
                ));
            }
            b'E' => return Err(io::Error::other("it could not start a backend").into()),
            _ => return Err(Failure::Protocol),
        }
    }
    let mut context = SslContext::builder(SslMethod::tls_client())?;
    let verifies = trust(&mut context, tls)?;
    identify(&mut context, tls)?;
    let mut stream = SslStream::new(session(context, host, tls)?, tcp)?;
    if let Err(error) = Pin::new(&mut stream).connect().await {
        let verdict = stream.ssl().verify_result();
        let distrusted = verifies && verdict != X509VerifyResult::OK;
        return Err(if distrusted { untrusted(verdict.error_string(), host) } else { tls_failure(&error) });
    }
    if let (SslMode::VerifyFull, Ok(address)) = (tls.mode, host.parse())
        && !stream.ssl().peer_certificate().is_some_and(|cert| names_address(&cert, address))
    {
        return Err(untrusted("IP address mismatch", host));
    }
    Ok(Socket::Tls(stream))
}

/// Returns whether the server's certificate will be verified: as in libpq, whenever there is a root.
fn trust(context: &mut SslContextBuilder, tls: &TlsOptions) -> Result<bool, Failure> {
    match &tls.root_cert {
        Some(path) => load("sslrootcert", path, |_| context.set_ca_file(path))?,
        None if tls.system_roots => context.set_default_verify_paths()?,
        None if tls.mode < SslMode::VerifyCa => return Ok(false),
        None => {
            let advice = "this sslmode needs a root certificate; set sslrootcert to a file, or to `system`";
            return Err(Failure::TlsSetup(advice.into()));
        }
    }
    if let Some(path) = &tls.crl {
        let store = context.cert_store_mut();
        load("sslcrl", path, |_| {
            store.add_lookup(X509Lookup::file())?.load_crl_file(path, SslFiletype::PEM)
        })?;
        store.set_flags(X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL)?;
    }
    context.set_verify(SslVerifyMode::PEER);
    Ok(true)
}

fn identify(context: &mut SslContextBuilder, tls: &TlsOptions) -> Result<(), Failure> {
    let Some(cert) = &tls.cert else { return Ok(()) };
    let key = tls.key.as_ref().ok_or_else(|| Failure::TlsSetup("sslcert needs sslkey; set it".into()))?;
    load("sslcert", cert, |_| context.set_certificate_chain_file(cert))?;
    let password = tls.key_password.expose_secret().as_bytes();
    load("sslkey (with sslpassword, if it is encrypted)", key, |bytes| {
        let key = PKey::private_key_from_pem_passphrase(bytes, password)
            .or_else(|error| PKey::private_key_from_der(bytes).map_err(|_| error))?;
        context.set_private_key(&key)?;
        context.check_private_key()
    })
}

fn load<T>(
    keyword: &str,
    path: &Path,
    parse: impl FnOnce(&[u8]) -> Result<T, ErrorStack>,
) -> Result<T, Failure> {
    let unusable =
        |cause: &dyn Display| Failure::TlsSetup(format!("cannot use {path:?} as {keyword}: {cause}"));
    // The openssl crate panics on such a path.
    path.to_str().ok_or_else(|| unusable(&"its name is not UTF-8"))?;
    let bytes = fs::read(path).map_err(|error| unusable(&error))?;
    parse(&bytes).map_err(|error| unusable(&tls_reason(&error)))
}

fn session(mut context: SslContextBuilder, host: &str, tls: &TlsOptions) -> Result<Ssl, ErrorStack> {
    context.set_min_proto_version(tls.min_version)?;
    context.set_max_proto_version(tls.max_version)?;
    context.set_alpn_protos(b"\x0apostgresql")?;
    context.set_mode(ssl::SslMode::ACCEPT_MOVING_WRITE_BUFFER | ssl::SslMode::ENABLE_PARTIAL_WRITE);
    context.set_read_ahead(true);
    let mut ssl = Ssl::new(&context.build())?;
    if host.parse::<IpAddr>().is_err() {
        if tls.sni {
            ssl.set_hostname(host)?;
        }
        if tls.mode == SslMode::VerifyFull {
            ssl.param_mut().set_hostflags(X509CheckFlags::NO_PARTIAL_WILDCARDS);
            ssl.param_mut().set_host(host)?;
        }
    }
    Ok(ssl)
}

/// Unlike OpenSSL, libpq also accepts an address spelled as a DNS name or, where the certificate
/// lists no address, as its common name.
fn names_address(cert: &X509Ref, address: IpAddr) -> bool {
    let text = address.to_string();
    let octets = match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let alternatives = cert.subject_alt_names();
    let names = || alternatives.iter().flatten();
    let common_name = cert.subject_name().entries_by_nid(Nid::COMMONNAME).next();
    names().any(|name| name.ipaddress() == Some(&octets) || name.dnsname() == Some(&text))
        || (names().all(|name| name.ipaddress().is_none())
            && common_name.is_some_and(|name| name.data().as_slice() == text.as_bytes()))
}

/// The `tls-server-end-point` channel binding of RFC 5929.
pub(crate) fn server_end_point(socket: &Socket) -> Option<Vec<u8>> {
    let Socket::Tls(stream) = socket else { return None };
    let cert = stream.ssl().peer_certificate()?;
    let digest = match cert.signature_algorithm().object().nid().signature_algorithms()?.digest {
        Nid::MD5 | Nid::SHA1 => MessageDigest::sha256(),
        other => MessageDigest::from_nid(other)?,
    };
    Some(cert.digest(digest).ok()?.to_vec())
}

fn untrusted(why: &str, host: &str) -> Failure {
    Failure::Tls(format!(
        "the server's certificate is not trusted for {host:?} ({why}); check sslrootcert and the host name"
    ))
}
