//! Prints parked and dropped events.

use std::pin::pin;

use anyhow::{Context, bail};
use comfy_table::{Table, presets};
use futures_util::TryStreamExt;
use outboxd_checkpoint::admin::{Entry, Selection};
use outboxd_engine::{Event, Scratch, Shapes};
use outboxd_relay::Deployment;
use outboxd_router::printable;
use serde_json::{Value, json};

use crate::record::{Bytes, Routed};
use crate::terminal;

const LISTED: u64 = 100;
/// The list is laid out in pages of this many events, so that memory does not grow with their number.
const PAGE: usize = 1000;
/// Characters of an id or key in the list.
const CELL: usize = 48;

pub(super) async fn list(
    deployment: &Deployment,
    selection: &Selection,
    limit: Option<u64>,
    json: bool,
) -> anyhow::Result<()> {
    if json {
        return list_json(deployment, selection, limit).await;
    }
    let mut pages = pin!(selection.list(deployment.store(), limit.or(Some(LISTED))).await?.try_chunks(PAGE));
    let mut listed = 0;
    while let Some(page) = pages.try_next().await.map_err(|error| error.1)? {
        terminal::print(table(&page, selection, listed == 0))?;
        listed += page.len() as i64;
    }
    match selection.count(deployment.store()).await? - listed {
        more @ 1.. => terminal::print(format!("... and {more} more; --limit shows them."))?,
        _ if listed == 0 => terminal::print(format!("No {} events.", adjective(selection)))?,
        _ => {}
    }
    Ok(())
}

fn table(entries: &[Entry], selection: &Selection, has_header: bool) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    if has_header {
        table.set_header(match selection.dropped {
            true => ["NUMBER", "ID", "TOPIC", "KEY", "DROPPED", "BY", "WHY"],
            false => ["NUMBER", "ID", "TOPIC", "KEY", "PARKED", "CAUSE", "REASON"],
        });
    }
    for entry in entries {
        let (at, label, why) = match &entry.request {
            Some(drop) if selection.dropped => {
                (drop.at, text(drop.by.as_deref()), text(drop.reason.as_deref()))
            }
            Some(request) => {
                let cause = format!("{}, {} requested", entry.cause, request.action);
                (Some(entry.parked_at), cause, text(Some(&entry.reason)))
            }
            None => (Some(entry.parked_at), entry.cause.clone(), text(Some(&entry.reason))),
        };
        let (id, key) = (cell(entry.id.as_deref()), cell(entry.address.key.as_deref()));
        let (topic, at) = (text(entry.address.topic.as_deref()), format!("{:.0}", at.unwrap_or_default()));
        table.add_row([entry.number.to_string(), id, topic, key, at, label, why]);
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// One event to a line, so that memory does not grow with their number.
async fn list_json(deployment: &Deployment, selection: &Selection, limit: Option<u64>) -> anyhow::Result<()> {
    let mut entries = pin!(selection.list(deployment.store(), limit).await?);
    let mut next = entries.try_next().await?;
    terminal::print("[")?;
    while let Some(entry) = next {
        next = entries.try_next().await?;
        terminal::print(format_args!("  {}{}", to_json(&entry), if next.is_some() { "," } else { "" }))?;
    }
    terminal::print("]")
}

pub(super) async fn show(deployment: &Deployment, selection: &Selection, json: bool) -> anyhow::Result<()> {
    let count = selection.count(deployment.store()).await?;
    if count > 1 {
        bail!("{count} events match; name one with --number, as `outboxd parked list` shows it");
    }
    let unknown = || format!("no {} event matches; see `outboxd parked list`", adjective(selection));
    let (entry, stored) = selection.first(deployment.store()).await?.with_context(unknown)?;
    let row = stored.values()?;
    let columns = stored.columns.iter().zip(&row).map(|(column, value)| (&column.name, Bytes(*value)));

    // The stored row is worth seeing even if its table or mapping has gone.
    let outboxes = deployment.outboxes().await.ok();
    let shape = outboxes.and_then(|outboxes| outboxes.stored_shape(&stored.outbox, &stored.columns).ok());
    let event =
        shape.as_ref().map(|shape| Event { shape, row: row.iter().copied().collect(), place: stored.place });
    let mut scratch = Scratch::default();
    let record = event.as_ref().and_then(|event| Routed::of(event, &mut scratch));

    if json {
        let mut all = to_json(&entry);
        all["row"] = columns.map(|(name, value)| (name.clone(), json!(value))).collect();
        all["record"] = json!(record);
        return terminal::print_json(&all);
    }
    terminal::print(format_args!(
        "number     {}\nid         {}\noutbox     {}\nparked     {:.0}\ncause      {}\nreason     {}",
        entry.number,
        Bytes(entry.id.as_deref()),
        text(Some(&entry.outbox)),
        entry.parked_at,
        entry.cause,
        text(Some(&entry.reason)),
    ))?;
    if let Some(request) = &entry.request {
        let why = request.reason.as_deref().map(|why| format!(": {}", text(Some(why)))).unwrap_or_default();
        let (by, at) = (text(request.by.as_deref()), request.at.unwrap_or_default());
        terminal::print(format_args!("request    {} by {by} at {at:.0}{why}", request.action))?;
    }
    terminal::print("\nThe row:")?;
    for (name, value) in columns {
        terminal::print(format_args!("{} = {value}", text(Some(name))))?;
    }
    if let Some(record) = record {
        terminal::print(format_args!("\nThe record, with this configuration:\n{record}"))?;
    }
    Ok(())
}

fn to_json(entry: &Entry) -> Value {
    json!({
        "number": entry.number,
        "id": Bytes(entry.id.as_deref()),
        "outbox": entry.outbox,
        "topic": entry.address.topic,
        "key": Bytes(entry.address.key.as_deref()),
        "position": entry.position,
        "size": entry.size,
        "parked_at": entry.parked_at,
        "cause": entry.cause,
        "reason": entry.reason,
        "request": entry.request,
    })
}

fn adjective(selection: &Selection) -> &'static str {
    if selection.dropped { "dropped" } else { "parked" }
}

fn text(text: Option<&str>) -> String {
    text.map_or("-".to_owned(), |text| printable(&text))
}

fn cell(bytes: Option<&[u8]>) -> String {
    let whole = bytes.map_or("-".to_owned(), |_| Bytes(bytes).to_string());
    match whole.char_indices().nth(CELL) {
        Some((end, _)) => format!("{}...", &whole[..end]),
        None => whole,
    }
}
