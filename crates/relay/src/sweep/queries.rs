//! The SQL with which a sweep reads one table.

use outboxd_base::{Error, Result};
use outboxd_checkpoint::Store;
use outboxd_connect::{Sql, quote_ident, quote_literal};
use outboxd_decoder::tuple;
use outboxd_source::Outbox;

use crate::delivered::row_key;
use crate::pending_marks;

/// The most rows that one sweep takes of each kind: those with a time, and those without.
pub(super) const PAGE: usize = 20_000;
/// With more pending marks than this, marking is what needs attention, and the table is left alone.
const MOST_MARKS: usize = 10_000;
/// Tells one version of a row from every other.
const VERSION: &str = "hashtextextended(concat(tableoid, ctid, xmin), 0)";

pub(super) struct Queries {
    pub(super) table: String,
    key: Vec<String>,
    /// The rows that are pending and this pipeline's.
    pending: String,
    /// Those that are neither parked nor dropped.
    not_withheld: String,
    time: Option<String>,
    order: String,
}

impl Queries {
    /// `stored_name` is the one under which this session parks the outbox's events.
    pub(super) async fn new(
        sql: &Sql,
        store: Store<'_>,
        outbox: &Outbox,
        stored_name: &str,
        publication: &str,
    ) -> Result<Self> {
        let table = outbox.table.as_ref().filter(|_| outbox.is_polled());
        let table = table.ok_or_else(|| Error::Config(outbox.why_not_polled.clone().unwrap_or_default()))?;
        let key = row_key(table);
        Ok(Self {
            table: table.name.clone(),
            key: table.key.clone(),
            pending: format!("{} AND {}", outbox.pending(), outbox.scope(sql, publication).await?),
            not_withheld: format!(
                "{} AND {}",
                store.is_not_parked(stored_name, &key),
                store.is_not_dropped(stored_name, &key)
            ),
            time: outbox.config.deliver_at.as_deref().map(quote_ident),
            order: outbox.order(),
        })
    }

    /// Two columns: whether any pending row is due, and in how many seconds the next will be. That is at most a
    /// minute, since the database's clock can be set.
    pub(super) fn probe(&self) -> String {
        let Self { table, pending, time, .. } = self;
        let any = self.kinds().into_iter().map(|(due, order)| {
            // With an order, the planner reads the index that has it.
            format!("(SELECT true FROM {table} WHERE {pending} AND {due} ORDER BY {order} LIMIT 1)")
        });
        let next = time.as_ref().map_or("NULL".to_owned(), |time| {
            format!(
                "(SELECT extract(epoch FROM least({time}, now() + '1 min') - now()) FROM {table}
                  WHERE {pending} AND {time} > now() ORDER BY {time} LIMIT 1)"
            )
        });
        format!("coalesce({}, false), {next}::float8", any.collect::<Vec<_>>().join(", "))
    }

    /// The versions of the first rows that are to be sent, unless the stream is about to.
    pub(super) fn versions(&self, unmarked: &str, except: &[i64]) -> String {
        let condition = format!("{unmarked} AND NOT {}", among(except));
        self.select(VERSION, &condition)
            .map(|query| format!("({query})"))
            .collect::<Vec<_>>()
            .join(" UNION ALL ")
    }

    /// Locks those of them that still are, and gives their versions. A row that another transaction is changing may be
    /// about to be cancelled, so it is left for a later sweep.
    pub(super) fn locks(&self, unmarked: &str, versions: &[i64]) -> Vec<String> {
        let condition = format!("{} AND {unmarked}", among(versions));
        self.select(VERSION, &condition).map(|query| format!("{query} FOR SHARE SKIP LOCKED")).collect()
    }

    pub(super) fn rows(&self, select_list: &str, versions: &[i64]) -> Vec<String> {
        self.select(select_list, &among(versions)).collect()
    }

    /// Whether any of them is still there.
    pub(super) fn any_of(&self, versions: &[i64]) -> String {
        let among = among(versions);
        let queries = self.select("", &among).map(|query| format!("EXISTS ({query})"));
        format!("SELECT {}", queries.collect::<Vec<_>>().join(" OR "))
    }

    /// SQL for the rows whose mark is not pending. It fails while those cannot be told from the others.
    pub(super) async fn unmarked(&self, store: Store<'_>, outbox: &Outbox) -> Result<String> {
        let names: Vec<_> = outbox.stored_names().collect();
        let (marks, mut keys) = (store.marks_of(&names, MOST_MARKS as i64 + 1).await?, Vec::new());
        for mark in &marks {
            let is_known = outbox.key_still_holds(&mark.kind.key_columns, mark.commit_lsn)
                && !pending_marks::is_ambiguous(mark);
            if marks.len() > MOST_MARKS || !is_known {
                let why =
                    "its pending marks are too many, or predate a change of its key; see outboxd.unmarked";
                return Err(Error::Transient(why.into()));
            }
            let row = tuple::decode(&mut &*mark.values).map_err(Error::damaged)?;
            let value = |index: &usize| {
                quote_literal(&String::from_utf8_lossy(
                    row.get(*index).copied().flatten().unwrap_or_default(),
                ))
            };
            let values: Vec<_> =
                pending_marks::row_key(&mark.kind, outbox)?.indexes.iter().map(value).collect();
            keys.push(format!("({})", values.join(", ")));
        }
        let columns: Vec<_> =
            self.key.iter().map(|column| format!("concat({})", quote_ident(column))).collect();
        Ok(match keys.is_empty() {
            true => "true".to_owned(),
            false => format!("({}) NOT IN (VALUES {})", columns.join(", "), keys.join(", ")),
        })
    }

    /// Fails while a parked event may belong to a row that its stored key does not find.
    pub(super) async fn ensure_parked_are_known(&self, store: Store<'_>, outbox: &Outbox) -> Result<()> {
        match store.oldest_parked_key(&outbox.name).await? {
            Some((columns, at)) if !outbox.key_still_holds(columns.as_ref().unwrap_or(&self.key), at) => Err(
                Error::Transient("it has parked events from before a change of its key; retry them".into()),
            ),
            _ => Ok(()),
        }
    }

    /// The parked events are searched only for rows that pass all else.
    fn select(&self, list: &str, condition: &str) -> impl Iterator<Item = String> {
        let Self { table, pending, not_withheld, .. } = self;
        self.kinds().into_iter().map(move |(due, order)| {
            format!(
                "SELECT {list} FROM {table} WHERE {pending} AND {due} AND CASE WHEN {condition} THEN {not_withheld} END
                 ORDER BY {order} LIMIT {PAGE}"
            )
        })
    }

    /// The condition and the order of each range that an index on the time has for due rows.
    fn kinds(&self) -> Vec<(String, String)> {
        let order = &self.order;
        match &self.time {
            None => vec![("true".to_owned(), order.clone())],
            Some(time) => ["IS NULL", "<= now()"]
                .map(|due| (format!("{time} {due}"), format!("{time}, {order}")))
                .into(),
        }
    }
}

fn among(versions: &[i64]) -> String {
    format!("{VERSION} = ANY ('{{{}}}')", versions.iter().map(i64::to_string).collect::<Vec<_>>().join(","))
}
