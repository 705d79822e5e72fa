//! Health checks, metrics and the page. Every answer comes from memory.
//!
//! They are served on the thread that relays, so a relay that hangs also stops answering `/healthz`.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{
    ALLOW, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS,
};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use outboxd_base::Error;
use outboxd_engine::Role;
use outboxd_relay::Monitor;
use outboxd_router::printable;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

// These keep clients from taking the relay's memory or its file descriptors.
const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 32 << 10;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);

const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const TEXT: &str = "text/plain; charset=utf-8";
const POLICY: &str = "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'";

pub(crate) async fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listener = TcpListener::bind(address).await.map_err(|error| {
        Error::Config(format!("cannot listen on {address}: {error}; choose another http.listen"))
    })?;
    tracing::info!("serving metrics and health at http://{}/", listener.local_addr()?);
    Ok(listener)
}

pub(crate) async fn serve(listener: TcpListener, monitor: Arc<Monitor>) {
    let mut connections = JoinSet::new();
    loop {
        // Finished connections count until they are joined, which then takes no time.
        if connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
        match listener.accept().await {
            Ok((socket, _)) => {
                _ = connections.spawn(timeout(CONNECTION_TIMEOUT, answer(socket, monitor.clone())))
            }
            Err(_) => sleep(ACCEPT_RETRY).await,
        }
    }
}

async fn answer(socket: TcpStream, monitor: Arc<Monitor>) -> hyper::Result<()> {
    let service = service_fn(|request| {
        std::future::ready(Ok::<_, Infallible>(respond(request.method(), request.uri().path(), &monitor)))
    });
    let mut server = http1::Builder::new();
    server.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES);
    server.serve_connection(TokioIo::new(socket), service).await
}

fn respond(method: &Method, path: &str, monitor: &Monitor) -> Response<String> {
    let (status, kind, body) = match path {
        _ if !matches!(*method, Method::GET | Method::HEAD) => {
            (StatusCode::METHOD_NOT_ALLOWED, TEXT, "everything here is read-only\n".into())
        }
        "/" => (StatusCode::OK, "text/html; charset=utf-8", include_str!("page.html").into()),
        "/page.js" => (StatusCode::OK, "text/javascript; charset=utf-8", include_str!("page.js").into()),
        "/metrics" => (StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", monitor.encode()),
        "/healthz" => (StatusCode::OK, TEXT, "ok\n".into()),
        "/readyz" => match monitor.readiness() {
            Ok(Role::Standby) => (StatusCode::OK, TEXT, "standby\n".into()),
            Ok(_) => (StatusCode::OK, TEXT, "leader\n".into()),
            Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, TEXT, printable(&reason) + "\n"),
        },
        _ => (StatusCode::NOT_FOUND, TEXT, "try /, /metrics, /healthz or /readyz\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let headers = [
        (CONTENT_TYPE, kind),
        (ALLOW, "GET, HEAD"),
        (CACHE_CONTROL, "no-store"),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
