//! The socket's receive window.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use socket2::{Domain, SockRef, Socket, Type};

/// Only speed depends on the window, so every failure here is ignored.
pub(crate) struct Window {
    socket: Option<OwnedFd>,
    bytes: Option<usize>,
}

impl Window {
    pub(crate) fn of(socket: &impl AsFd) -> Self {
        Self { socket: socket.as_fd().try_clone_to_owned().ok(), bytes: None }
    }

    /// The most that a socket may ask for. On Linux that is `net.core.rmem_max`.
    pub(crate) fn widest() -> usize {
        let ask = || {
            let probe = Socket::new(Domain::IPV4, Type::STREAM, None)?;
            probe.set_recv_buffer_size(1 << 28)?;
            probe.recv_buffer_size()
        };
        // Linux doubles the size that it grants, to allow for its own bookkeeping.
        ask().unwrap_or(0) / 2
    }

    /// From now on the kernel does not widen the window by itself.
    #[allow(unsafe_code)]
    pub(crate) fn fix(&mut self, bytes: usize) {
        let Some(socket) = self.socket.as_ref().filter(|_| self.bytes.replace(bytes) != Some(bytes)) else {
            return;
        };
        let _ = SockRef::from(socket).set_recv_buffer_size(bytes);
        // A larger buffer alone does not lift the limit that the connection began with.
        let clamp = (2 * bytes) as libc::c_int;
        // SAFETY: the socket is open, and the value is only read, during the call.
        unsafe {
            let (value, length) = ((&raw const clamp).cast(), size_of_val(&clamp) as libc::socklen_t);
            libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, value, length);
        }
    }
}
