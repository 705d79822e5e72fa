//! The socket's receive window.

use std::os::fd::AsRawFd;

use socket2::{Domain, SockRef, Socket, Type};

/// The widest window that a socket may ask for. On Linux that is `net.core.rmem_max`.
pub(crate) fn widest() -> usize {
    let ask = || {
        let probe = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        probe.set_recv_buffer_size(1 << 28)?;
        probe.recv_buffer_size()
    };
    // Linux doubles the size that it grants, to allow for its own bookkeeping.
    ask().unwrap_or(0) / 2
}

/// From now on the kernel does not widen the window by itself. Only speed depends on this, so a failure is ignored.
#[allow(unsafe_code)]
pub(crate) fn fix(socket: SockRef<'_>, bytes: usize) {
    let _ = socket.set_recv_buffer_size(bytes);
    // A larger buffer alone does not lift the limit that the connection began with.
    let clamp = (2 * bytes) as libc::c_int;
    // SAFETY: the socket is open, and the value is only read, during the call.
    unsafe {
        let (value, length) = ((&raw const clamp).cast(), size_of_val(&clamp) as libc::socklen_t);
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, value, length);
    }
}
