//! The byte stream under a connection.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use socket2::SockRef;
use tokio::net::{TcpStream, UnixStream};
use tokio_openssl::SslStream;

use crate::options::Options;

/// A stream to the server. Its file descriptor is that of the underlying socket.
#[auto_enums::enum_derive(tokio1::AsyncRead, tokio1::AsyncWrite)]
#[derive(Debug)]
pub enum Socket {
    Unix(UnixStream),
    Tcp(TcpStream),
    Tls(SslStream<TcpStream>),
}

pub(crate) async fn dial(address: IpAddr, port: u16, options: &Options) -> io::Result<TcpStream> {
    let stream = TcpStream::connect((address, port)).await?;
    stream.set_nodelay(true)?;
    let socket = SockRef::from(&stream);
    if let Some(keepalive) = &options.keepalive {
        socket.set_tcp_keepalive(keepalive)?;
    }
    // Keepalives pause while sent data is unacknowledged; this bounds that case.
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(options.tcp_user_timeout))?;
    Ok(stream)
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Unix(stream) => stream.as_fd(),
            Self::Tcp(stream) => stream.as_fd(),
            Self::Tls(stream) => stream.get_ref().as_fd(),
        }
    }
}
