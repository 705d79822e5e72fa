//! Marks that could not be made at once, kept in `outboxd.unmarked` until they can.

use std::collections::HashMap;
use std::sync::Arc;

use outboxd_base::Result;
use outboxd_connect::{Sql, from_row, quote_literal};
use outboxd_decoder::Lsn;
use outboxd_engine::{Mark, RowKey};
use tokio_postgres::types::{Json, PgLsn, ToSql, Type};
use tokio_postgres::{Client, Row};

use crate::{Lease, Store};

pub struct PendingMark {
    pub kind: MarkKind,
    pub commit_lsn: Lsn,
    pub values: Vec<u8>,
    pub error: Option<String>,
    seq: i64,
    ctid: String,
}

/// Marks that agree in this can be tried together.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct MarkKind {
    pub outbox: String,
    pub key_columns: Vec<String>,
    pub is_unique: Option<bool>,
    /// As JSON. Version 0.1 stored none, and only the key's values.
    pub layout: Option<String>,
    /// The transaction was visible before we looked, so if the row is absent it has been deleted.
    pub is_visible: bool,
}

impl Store<'_> {
    /// At most `limit` of the marks that are due, or with `all` of every one, grouped by their kind.
    pub async fn due_marks(
        self,
        all: bool,
        except_outboxes: &[&str],
        limit: i64,
    ) -> Result<Vec<PendingMark>> {
        let condition = "(due_at <= now() OR $3) AND outbox <> ALL ($4)";
        self.marks(condition, limit, &[(&all, Type::BOOL), (&except_outboxes, Type::TEXT_ARRAY)]).await
    }

    /// At most `limit` of the marks that are stored under these names.
    pub async fn marks_of(self, outboxes: &[&str], limit: i64) -> Result<Vec<PendingMark>> {
        self.marks("outbox = ANY ($3)", limit, &[(&outboxes, Type::TEXT_ARRAY)]).await
    }

    /// The parameters of `condition` begin at `$3`.
    async fn marks(
        self,
        condition: &str,
        limit: i64,
        rest: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<Vec<PendingMark>> {
        let query = &format!(
            "SELECT seq, ctid::text, outbox, key_columns, key_is_unique AS is_unique, columns::text AS layout, error,
                key_values AS values, coalesce(CASE WHEN xid IS NOT NULL THEN lsn END, '0/0') AS commit_lsn,
                coalesce(pg_visible_in_snapshot(xid, pg_current_snapshot()), true) AS is_visible
            FROM outboxd.unmarked WHERE pipeline = $1 AND {condition} ORDER BY due_at LIMIT $2"
        );
        let parameters = [&[(&self.name as _, Type::TEXT), (&limit as _, Type::INT8)], rest].concat();
        let mark = |row: &Row| {
            let kind = from_row!(row, MarkKind { outbox, key_columns, is_unique, layout, is_visible });
            Ok(from_row!(row, PendingMark { commit_lsn, values, error, seq, ctid; kind }))
        };
        let mut marks =
            self.sql.query_typed(query, &parameters).await?.iter().map(mark).collect::<Result<Vec<_>>>()?;
        marks.sort_by(|a, b| (&a.kind, a.commit_lsn, a.seq).cmp(&(&b.kind, b.commit_lsn, b.seq)));
        Ok(marks)
    }

    /// How many marks are pending: all of them, or those of one outbox.
    pub async fn count_marks(self, outbox: Option<&str>) -> Result<u64> {
        let query =
            "SELECT count(*) FROM outboxd.unmarked WHERE pipeline = $1 AND coalesce(outbox = $2, true)";
        Ok(self.scalar::<i64>(query, &[&outbox]).await? as u64)
    }

    /// The SQL with which a person gives up the marks that have this error.
    pub fn mark_removal(self, error: &str) -> String {
        format!(
            "DELETE FROM outboxd.unmarked WHERE pipeline = {} AND error = {}",
            quote_literal(self.name),
            quote_literal(error)
        )
    }

    pub(crate) async fn insert_marks(self, marks: &[Mark]) -> Result<()> {
        // The log gives 32 bits of the transaction id. The full one is the nearest to the present.
        let insert = "INSERT INTO outboxd.unmarked (pipeline, outbox, key_columns, key_is_unique, columns, key_values, xid, lsn)
            SELECT $1, $2, $3, $4, $5, key_values, (soon - ((soon - xid) & 4294967295))::text::xid8, lsn
            FROM unnest($6::bytea[], $7::bigint[], $8::pg_lsn[]) m(key_values, xid, lsn),
                 (SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint + 1000000000) s(soon)";
        for marks in marks.chunk_by(|a, b| Arc::ptr_eq(&a.key, &b.key)) {
            let RowKey { outbox, layout, indexes, is_unique } = &*marks[0].key;
            let columns: Vec<_> = indexes.iter().map(|index| &layout[*index].name).collect();
            let (values, xids, lsns): (Vec<_>, Vec<_>, Vec<_>) = marks
                .iter()
                .map(|it| (&*it.values, it.xid.map(i64::from), PgLsn::from(it.commit_lsn.0)))
                .collect();
            self.execute(insert, &[&&**outbox, &columns, is_unique, &Json(layout), &values, &xids, &lsns])
                .await?;
        }
        Ok(())
    }
}

impl Lease {
    /// Each outbox whose marks have errors, with the error of the oldest.
    pub async fn mark_errors(&self, sql: &Sql) -> Result<HashMap<String, String>> {
        let query = "SELECT DISTINCT ON (outbox) outbox, error FROM outboxd.unmarked
            WHERE pipeline = $1 AND error IS NOT NULL ORDER BY outbox, seq";
        sql.query_cached(query, &[&self.name])
            .await?
            .iter()
            .map(|row| Ok((row.try_get(0)?, row.try_get(1)?)))
            .collect()
    }

    pub async fn remove_marks(&self, sql: &Client, marks: &[&PendingMark]) -> Result<()> {
        self.change_marks(sql, "DELETE FROM outboxd.unmarked", marks).await
    }

    /// Doubles the pause before each of these marks is tried again, up to so many seconds.
    pub async fn postpone_marks(
        &self,
        sql: &Client,
        marks: &[&PendingMark],
        error: Option<&str>,
        longest: u32,
    ) -> Result<()> {
        let update = format!(
            "UPDATE outboxd.unmarked SET attempts = attempts + 1, error = {},
                due_at = now() + least(2 ^ least(attempts, 12) / 4, {longest}) * interval '1 s'",
            error.map_or("NULL".to_owned(), quote_literal)
        );
        self.change_marks(sql, &update, marks).await
    }

    /// Goes by `ctid`, and `+ 0` leaves the planner no index: until it has statistics, it would read every
    /// entry of the pipeline through the wrong one. `seq` guards against a `ctid` that has been reused.
    async fn change_marks(&self, sql: &Client, statement: &str, marks: &[&PendingMark]) -> Result<()> {
        if !marks.is_empty() {
            let (ctids, seqs): (Vec<_>, Vec<_>) = marks.iter().map(|mark| (&mark.ctid, mark.seq)).unzip();
            let statement = format!(
                "{statement} WHERE ctid = ANY ($1::tid[]) AND seq + 0 = ANY ($2) AND {}",
                self.condition()
            );
            sql.execute_typed(&statement, &[(&ctids, Type::TEXT_ARRAY), (&seqs, Type::INT8_ARRAY)]).await?;
        }
        Ok(())
    }
}
