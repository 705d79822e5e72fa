//! The payment service's HTTP side: `POST /payment` and `GET /payment/{id}`.

use std::collections::HashMap;
use std::fmt::Debug;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use axum::{Json, Router};
use opentelemetry::context::FutureExt;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{TraceContextExt, Tracer};
use opentelemetry::{Context, global};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tokio_postgres::Client;
use uuid::Uuid;

use crate::payment::{self, Order};

/// A busier service would keep a pool here.
type Db = State<Arc<Mutex<Client>>>;
type Refusal = (StatusCode, &'static str);

pub(crate) async fn serve(address: SocketAddr, db: Client) -> anyhow::Result<()> {
    let routes = Router::new().route("/payment", post(create)).route("/payment/{id}", get(show));
    let listener = TcpListener::bind(address).await?;
    Ok(axum::serve(listener, routes.with_state(Arc::new(Mutex::new(db)))).await?)
}

async fn create(
    db: Db,
    headers: HeaderMap,
    Json(order): Json<Order>,
) -> Result<(StatusCode, Json<Value>), Refusal> {
    let is_name = |text: &str| (1..=200).contains(&text.len()) && !text.contains(char::is_control);
    let key = headers.get("x-idempotency-key").and_then(|key| key.to_str().ok()).filter(|key| is_name(key));
    let key = key.ok_or((StatusCode::BAD_REQUEST, "send an x-idempotency-key of 1 to 200 bytes"))?;
    if order.cents <= 0 || !is_name(&order.payer) || !is_name(&order.payee) {
        return Err((
            StatusCode::BAD_REQUEST,
            "send cents above zero, and a payer and payee of 1 to 200 bytes",
        ));
    }
    let started = payment::start(&mut *db.lock().await, key, order).with_context(span(&headers)).await;
    let id = started.map_err(unavailable)?;
    let id = id.ok_or((StatusCode::CONFLICT, "this key belongs to another payment; send a new one"))?;
    Ok((StatusCode::ACCEPTED, Json(json!({ "id": id }))))
}

async fn show(db: Db, Path(id): Path<Uuid>) -> Result<Json<Value>, Refusal> {
    let select = "SELECT to_jsonb(payments) - 'idempotency_key' FROM payments WHERE id = $1";
    let row = db.lock().await.query_opt(select, &[&id]).await.map_err(unavailable)?;
    row.map(|row| Json(row.get(0))).ok_or((StatusCode::NOT_FOUND, "no such payment"))
}

/// Joins the caller's trace, or starts one.
fn span(headers: &HeaderMap) -> Context {
    let trace: HashMap<String, String> = ["traceparent", "tracestate"]
        .into_iter()
        .filter_map(|name| Some((name.into(), headers.get(name)?.to_str().ok()?.into())))
        .collect();
    let parent = TraceContextPropagator::new().extract(&trace);
    parent.with_span(global::tracer("payment").start_with_context("POST /payment", &parent))
}

fn unavailable(error: impl Debug) -> Refusal {
    tracing::error!(?error, "request failed");
    (StatusCode::SERVICE_UNAVAILABLE, "try again with the same key")
}
