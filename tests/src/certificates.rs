//! A certificate authority for TLS tests.

use std::fs::{self, Permissions};
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use openssl::asn1::Asn1Time;
use openssl::bn::BigNum;
use openssl::ec::{EcGroup, EcKey};
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{PKey, Private};
use openssl::x509::extension::{BasicConstraints, SubjectAlternativeName};
use openssl::x509::{X509, X509Name};

use crate::Scratch;

pub struct Authority {
    /// The PEM file for clients and servers to trust.
    pub root: PathBuf,
    signer: Signed,
    scratch: Scratch,
}

/// PEM files of a certificate and its key. They last as long as their authority.
pub struct Identity {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Default for Authority {
    fn default() -> Self {
        let signer = sign(&format!("test authority {}", fastrand::u32(..)), None).unwrap();
        let scratch = Scratch::default();
        Self { root: scratch.write("root.crt", signer.certificate.to_pem().unwrap()), signer, scratch }
    }
}

impl Authority {
    /// A certificate for a host name, an IP address or a user.
    pub fn issue(&self, name: &str) -> Identity {
        let signed = sign(name, Some(&self.signer)).unwrap();
        let write =
            |file, pem: Result<Vec<u8>, _>| self.scratch.write(&self.scratch.numbered(file), pem.unwrap());
        let key = write("identity.key", signed.key.private_key_to_pem_pkcs8());
        fs::set_permissions(&key, Permissions::from_mode(0o600)).unwrap();
        Identity { certificate: write("identity.crt", signed.certificate.to_pem()), key }
    }
}

struct Signed {
    certificate: X509,
    key: PKey<Private>,
}

fn sign(name: &str, issuer: Option<&Signed>) -> Result<Signed, ErrorStack> {
    let key = PKey::from_ec_key(EcKey::generate(&*EcGroup::from_curve_name(Nid::X9_62_PRIME256V1)?)?)?;
    let mut subject = X509Name::builder()?;
    subject.append_entry_by_nid(Nid::COMMONNAME, name)?;
    let subject = subject.build();

    let mut builder = X509::builder()?;
    builder.set_version(2)?;
    builder.set_serial_number(&*BigNum::from_u32(fastrand::u32(1..))?.to_asn1_integer()?)?;
    builder.set_subject_name(&subject)?;
    builder.set_issuer_name(issuer.map_or(&subject, |issuer| issuer.certificate.subject_name()))?;
    builder.set_not_before(&*Asn1Time::days_from_now(0)?)?;
    builder.set_not_after(&*Asn1Time::days_from_now(2)?)?;
    builder.set_pubkey(&key)?;
    let context = builder.x509v3_context(None, None);
    let extension = match (issuer, name.parse::<IpAddr>()) {
        (None, _) => BasicConstraints::new().critical().ca().build()?,
        (Some(_), Ok(_)) => SubjectAlternativeName::new().ip(name).build(&context)?,
        (Some(_), Err(_)) => SubjectAlternativeName::new().dns(name).build(&context)?,
    };
    builder.append_extension(extension)?;
    builder.sign(issuer.map_or(&key, |issuer| &issuer.key), MessageDigest::sha256())?;
    Ok(Signed { certificate: builder.build(), key })
}
