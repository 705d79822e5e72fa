//! How many rows wait for their time, and how many are late.

use outboxd_base::Result;
use outboxd_connect::{Sql, quote_ident};
use serde::Serialize;
use tokio_postgres::SimpleQueryMessage;

use crate::{Outboxes, TABLES_AT_ONCE};

/// A count stops here, so that it stays quick.
const MOST_COUNTED: u64 = 1_000_000;

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Scheduled {
    pub waiting: u64,
    /// Pending rows whose time came over ten seconds ago. Parked and dropped events are among them.
    pub overdue: u64,
}

impl Scheduled {
    /// `None` if no outbox has `deliver_at`.
    pub async fn count(sql: &Sql, outboxes: &Outboxes) -> Result<Option<Self>> {
        let mut queries = Vec::new();
        for (outbox, table) in outboxes.tables() {
            let Some(time) = outbox.config.deliver_at.as_deref().map(quote_ident) else { continue };
            let ours = format!("{} AND {}", outbox.pending(), outbox.filter());
            let count = |when| {
                format!(
                    "(SELECT count(*) FROM (SELECT FROM {} WHERE {ours} AND {time} {when} LIMIT {MOST_COUNTED}) r)",
                    table.name
                )
            };
            queries.push(format!("SELECT {}, {}", count("> now()"), count("< now() - interval '10 s'")));
        }
        let mut total = Self::default();
        for queries in queries.chunks(TABLES_AT_ONCE) {
            // A count is not worth waiting for a migration.
            let query = format!("SET LOCAL lock_timeout = '250ms'; {}", queries.join(" UNION ALL "));
            for message in sql.simple_query(&query).await? {
                if let SimpleQueryMessage::Row(row) = message {
                    let number =
                        |index| row.get(index).and_then(|text: &str| text.parse().ok()).unwrap_or(0_u64);
                    total = Self { waiting: total.waiting + number(0), overdue: total.overdue + number(1) };
                }
            }
        }
        Ok((!queries.is_empty()).then_some(total))
    }
}
