//! The start-up exchange, and the simple queries that vet a new connection.
//!
//! <https://www.postgresql.org/docs/current/protocol-flow.html#PROTOCOL-FLOW-START-UP>

use std::io;

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::message::backend::{AuthenticationSaslBody, Header, Message};
use postgres_protocol::message::frontend;
use secrecy::{ExposeSecret, SecretString};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::options::{ChannelBinding, Options};
use crate::{Failure, ServerError, Socket, tls};

/// Far above any message of this phase, and far below what another protocol's text reads as.
const MAX_MESSAGE: usize = 1 << 20;

/// Logs in and reads up to `ReadyForQuery`. `password` is called only if the server asks.
pub(crate) async fn log_in(
    socket: &mut Socket,
    parameters: &[(&str, &str)],
    options: &Options,
    password: impl FnOnce() -> Result<SecretString, Failure>,
) -> Result<(), Failure> {
    send(socket, |out| frontend::startup_message(parameters.iter().copied(), out)).await?;
    match receive(socket).await? {
        Message::AuthenticationSasl(offer) => scram(socket, &offer, options, &password()?).await?,
        _ if options.channel_binding == ChannelBinding::Require => return Err(unbound()),
        Message::AuthenticationOk => return until_ready(socket).await.map(drop),
        Message::AuthenticationCleartextPassword => {
            let password = password()?;
            send(socket, |out| frontend::password_message(password.expose_secret().as_bytes(), out)).await?;
        }
        Message::AuthenticationMd5Password(body) => {
            let hash = md5_hash(options.user.as_bytes(), password()?.expose_secret().as_bytes(), body.salt());
            send(socket, |out| frontend::password_message(hash.as_bytes(), out)).await?;
        }
        _ => return Err(unsupported()),
    }
    let Message::AuthenticationOk = receive(socket).await? else { return Err(Failure::Protocol) };
    until_ready(socket).await.map(drop)
}

/// Runs a statement and returns the values that it yields, with NULL as empty text.
pub(crate) async fn query(socket: &mut Socket, statement: &str) -> Result<Vec<String>, Failure> {
    send(socket, |out| frontend::query(statement, out)).await?;
    until_ready(socket).await
}

async fn scram(
    socket: &mut Socket,
    offer: &AuthenticationSaslBody,
    options: &Options,
    password: &SecretString,
) -> Result<(), Failure> {
    let offered: Vec<_> = offer.mechanisms().collect().map_err(|_| Failure::Protocol)?;
    let end_point =
        tls::server_end_point(socket).filter(|_| options.channel_binding != ChannelBinding::Disable);
    let (mechanism, binding) = match end_point {
        Some(hash) if offered.contains(&sasl::SCRAM_SHA_256_PLUS) => {
            (sasl::SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash))
        }
        _ if options.channel_binding == ChannelBinding::Require => return Err(unbound()),
        _ if !offered.contains(&sasl::SCRAM_SHA_256) => return Err(unsupported()),
        // Saying that binding was possible lets the server notice a stripped offer.
        Some(_) => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
        None => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
    };
    let impostor = |error| Failure::Login(format!("it failed SCRAM's proof ({error}); check the host"));

    let mut scram = sasl::ScramSha256::new(password.expose_secret().as_bytes(), binding);
    send(socket, |out| frontend::sasl_initial_response(mechanism, scram.message(), out)).await?;
    let Message::AuthenticationSaslContinue(challenge) = receive(socket).await? else {
        return Err(Failure::Protocol);
    };
    scram.update(challenge.data()).map_err(impostor)?;
    send(socket, |out| frontend::sasl_response(scram.message(), out)).await?;
    let Message::AuthenticationSaslFinal(proof) = receive(socket).await? else {
        return Err(Failure::Protocol);
    };
    scram.finish(proof.data()).map_err(impostor)
}

fn unbound() -> Failure {
    Failure::Login("channel_binding=require needs TLS and scram-sha-256 in the server's pg_hba.conf".into())
}

fn unsupported() -> Failure {
    Failure::Login("its login method is not supported; use scram-sha-256 or cert in pg_hba.conf".into())
}

async fn until_ready(socket: &mut Socket) -> Result<Vec<String>, Failure> {
    let mut values = Vec::new();
    loop {
        match receive(socket).await? {
            Message::ReadyForQuery(_) => return Ok(values),
            Message::DataRow(row) => {
                let text =
                    |range| String::from_utf8_lossy(row.buffer().get(range).unwrap_or_default()).into();
                let texts = row.ranges().map(|range| Ok(text(range.unwrap_or_default())));
                values = texts.collect().map_err(|_| Failure::Protocol)?;
            }
            _ => {}
        }
    }
}

async fn send(
    socket: &mut Socket,
    write: impl FnOnce(&mut BytesMut) -> io::Result<()>,
) -> Result<(), Failure> {
    let mut out = BytesMut::new();
    write(&mut out).map_err(|error| Failure::Login(format!("cannot send the login: {error}")))?;
    let Err(error) = socket.write_all(&out).await else { return Ok(()) };
    // A server that hangs up has usually said why first, as when it refuses a client certificate.
    Err(receive(socket).await.err().unwrap_or(error.into()))
}

/// Reads one message and not a byte more, so that the socket can change hands at any point.
async fn receive(socket: &mut Socket) -> Result<Message, Failure> {
    loop {
        let mut frame = BytesMut::zeroed(5);
        socket.read_exact(&mut frame).await?;
        let header = Header::parse(&frame).ok().flatten();
        let length = header.and_then(|header| usize::try_from(header.len()).ok());
        frame.resize(1 + length.filter(|&length| length <= MAX_MESSAGE).ok_or(Failure::Protocol)?, 0);
        socket.read_exact(&mut frame[5..]).await?;
        match Message::parse(&mut frame).ok().flatten().ok_or(Failure::Protocol)? {
            Message::NoticeResponse(_) => {}
            Message::ErrorResponse(body) => {
                let error = ServerError::from_fields(body.fields()).map_err(|_| Failure::Protocol)?;
                // Postgres names the routine behind every error; PgBouncer and its kin never do.
                return Err(match (error.code.as_str(), &error.routine) {
                    ("08P01", None) => Failure::Pooler(error.to_string()),
                    _ => Failure::Refused(Box::new(error)),
                });
            }
            message => return Ok(message),
        }
    }
}
