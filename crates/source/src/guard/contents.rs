//! A look at the rows of a leaf that is new or has changed, for those that got there past the log.
//!
//! Unlike the rest of the guard, it takes locks and needs the right to read the table.

use outboxd_connect::Sql;
use tokio_postgres::Error;

use super::Leaf;
use crate::Definition;
use crate::catalog::Table;

/// Why the leaf holds rows that the stream will not give. `known` is how it was last seen.
pub(super) async fn hidden_rows(
    sql: &Sql,
    outbox: &Definition,
    oid: u32,
    leaf: &Leaf,
    known: Option<&Leaf>,
) -> Result<Option<String>, Error> {
    let (name, table) = (&leaf.name, &outbox.table.name);
    let attached_by =
        leaf.attached_by.as_ref().filter(|_| known.is_none_or(|it| it.attached_by != leaf.attached_by));
    let rewritten_by = leaf.rewritten_since(known);
    if attached_by.is_none() && rewritten_by.is_none() {
        return Ok(None);
    }
    let Some(contents) = Contents::of(sql, table, oid).await? else { return Ok(None) };
    if let Some(attachment) = attached_by {
        if contents.predate(attachment).await? {
            return Ok(Some(format!("{name} already held rows when it was attached to {table}")));
        } else if contents.may_be_ignored(attachment).await? {
            return Ok(Some(format!(
                "{name} was written to before it was attached to {table}, and Postgres 14 then leaves its rows out"
            )));
        }
    }
    if let Some((xid, last_command)) = rewritten_by
        && !is_explained(sql, outbox, xid).await?
        && contents.were_rewritten_by(xid, last_command).await?
    {
        return Ok(Some(format!("{name} has been rewritten, as after being unlogged for a while")));
    }
    Ok(None)
}

/// Whether a change of columns made the rewrite. They are read afresh, since it may have committed just now.
async fn is_explained(sql: &Sql, outbox: &Definition, xid: &str) -> Result<bool, Error> {
    let (Some(table), Ok(xid)) = (Table::with_oid(sql, outbox.table.oid).await?, xid.parse()) else {
        return Ok(true);
    };
    Ok(outbox.history.observe(&table).explains_rewrite(xid, &table))
}

struct Contents<'a> {
    sql: &'a Sql,
    /// Rows are read through the outbox, since the relay's role need have no right on a partition.
    outbox: &'a str,
    leaf: u32,
    created_by: String,
    is_empty: bool,
    was_truncated: bool,
}

impl<'a> Contents<'a> {
    /// `None` if the leaf has been dropped meanwhile.
    async fn of(sql: &'a Sql, outbox: &'a str, leaf: u32) -> Result<Option<Self>, Error> {
        let query = "SELECT t.xmin::text, coalesce(pg_relation_size(c.oid), 0) = 0, c.relfilenode <> c.oid
            FROM pg_class c JOIN pg_type t ON t.oid = c.reltype WHERE c.oid = $1";
        let Some(row) = sql.query_opt(query, &[&leaf]).await? else { return Ok(None) };
        let (created_by, is_empty, was_truncated) = (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
        Ok(Some(Self { sql, outbox, leaf, created_by, is_empty, was_truncated }))
    }

    /// Rows that a table holds when it is attached are never sent.
    async fn predate(&self, (xid, cid): &(String, i64)) -> Result<bool, Error> {
        let earlier_command = format!("xmin = '{xid}' AND cmin::text::bigint < {cid}");
        match *xid == self.created_by {
            true => self.any(&earlier_command).await,
            false => self.any(&format!("{earlier_command} OR age(xmin) > age('{xid}'::xid)")).await,
        }
    }

    /// Postgres 14 goes on ignoring a table whose writes it saw before the table was attached.
    async fn may_be_ignored(&self, (xid, _): &(String, i64)) -> Result<bool, Error> {
        if *xid == self.created_by || self.sql.version() >= 150000 {
            return Ok(false);
        }
        Ok(self.was_truncated || !self.is_empty && !self.any("ctid = '(0,1)'").await?)
    }

    /// A rewrite stamps every row with its own transaction.
    async fn were_rewritten_by(&self, xid: &str, last_command: i64) -> Result<bool, Error> {
        let stamped = format!("xmin = '{xid}' AND cmin::text::bigint <= {last_command}");
        Ok(xid != self.created_by && self.any(&stamped).await?)
    }

    /// Locks the outbox before the partition, as `DETACH` and `DROP` do. The other order could deadlock with
    /// them, or find the partition half gone.
    async fn any(&self, condition: &str) -> Result<bool, Error> {
        let Self { sql, outbox, leaf, .. } = self;
        if self.is_empty {
            return Ok(false);
        }
        let look = async {
            sql.batch_execute(&format!("BEGIN; SELECT FROM ONLY {outbox} LIMIT 0")).await?;
            // The partition's bounds let Postgres leave the other partitions unread.
            let bounds = "SELECT coalesce(pg_get_partition_constraintdef(inhrelid), 'true') FROM pg_inherits
                WHERE inhrelid = $1 AND NOT inhdetachpending LIMIT 1";
            let bounds = sql.query_opt_scalar(bounds, &[leaf]).await?.unwrap_or_else(|| "true".to_owned());
            let query = format!(
                "SELECT EXISTS (SELECT FROM {outbox} WHERE tableoid = {leaf} AND {bounds} AND ({condition}))"
            );
            sql.query_one_scalar(&query, &[]).await
        };
        let found = look.await;
        sql.batch_execute("ROLLBACK").await?;
        found
    }
}
