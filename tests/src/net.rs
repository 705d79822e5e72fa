//! Loopback ports and HTTP.

use std::net::{TcpListener, TcpStream, UdpSocket};

use crate::PATIENCE;

pub(crate) const LOOPBACK: &str = "127.0.0.1";

/// A port that stays ours even while its server is down: it lies below the range that outgoing
/// connections use, and other test processes see its UDP twin taken until this one exits.
pub fn free_port() -> u16 {
    loop {
        let port = fastrand::u16(20_000..32_000);
        if let Ok(reservation) = UdpSocket::bind((LOOPBACK, port))
            && !listening(port)
        {
            std::mem::forget(reservation);
            return port;
        }
    }
}

pub(crate) fn listening(port: u16) -> bool {
    TcpStream::connect((LOOPBACK, port)).is_ok()
}

pub(crate) fn listen() -> (TcpListener, u16) {
    let listener = TcpListener::bind((LOOPBACK, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

/// Status and body from a loopback port, or `None` while nothing answers.
pub fn http_get(port: u16, path: &str) -> Option<(u16, String)> {
    http("GET", port, path, "")
}

pub(crate) fn http(method: &str, port: u16, path: &str, json: &str) -> Option<(u16, String)> {
    let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
    let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
    let request =
        ureq::http::Request::builder().method(method).uri(format!("http://{LOOPBACK}:{port}{path}"));
    let response = match json {
        "" => agent.run(request.body(()).unwrap()),
        _ => agent.run(request.header("content-type", "application/json").body(json).unwrap()),
    };
    let mut response = response.ok()?;
    Some((response.status().as_u16(), response.body_mut().read_to_string().ok()?))
}
