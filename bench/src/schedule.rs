//! Rows that wait for their time.

use std::time::Duration;

use crate::workload::Backlog;

/// Adds rows that stay in the table throughout. They are written before the slot, so nobody decodes them.
pub(crate) fn waiting_rows(count: u64) -> String {
    format!(
        "INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type, deliver_at)
         SELECT ('f' || lpad(to_hex(i), 31, '0'))::uuid, 'timer', 'timer', 'timer', now() + '1 year' + i * interval '1 ms'
         FROM generate_series(1, {count}) i"
    )
}

/// Has every row of the backlog come due at one moment, and returns that as time since 1970.
pub(crate) fn set_time(backlog: &Backlog, delay: Duration) -> Duration {
    let db = &backlog.fixture.db;
    let time: f64 = db.value(&format!("SELECT round(extract(epoch FROM now())) + {}", delay.as_secs()));
    db.execute(&format!(
        "UPDATE outbox SET deliver_at = to_timestamp({time}) WHERE aggregate_type <> 'timer'"
    ));
    db.execute("VACUUM ANALYZE outbox");
    Duration::from_secs_f64(time)
}
