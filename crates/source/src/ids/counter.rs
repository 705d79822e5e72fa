//! Finds the tables whose ids are only a number from a sequence, and reads how far that has counted.

use jiff::Timestamp;
use outboxd_base::Result;
use outboxd_connect::{Sql, from_row, quote_ident};
use outboxd_router::{Id, Template};
use serde::{Deserialize, Serialize};

use crate::catalog::Table;
use crate::{Outbox, Outboxes, reading_error};

/// Stands for the number in a [`Counter::form`].
const NUMBER: &str = "{}";

pub(super) struct Counter<'a> {
    pub(super) outbox: &'a Outbox,
    pub(super) table: &'a Table,
    column: String,
    /// What the id looks like, whatever its column is called. Ids of different forms never meet.
    pub(super) form: String,
    pub(super) sequence: Sequence,
    /// Rows can be found by the column without reading the whole table.
    is_indexed: bool,
}

pub(super) struct Sequence {
    pub(super) name: String,
    /// Its OID and file. `RESTART` gives it a new file, and so does any other `ALTER SEQUENCE` of its numbers.
    pub(super) identity: (u32, u32),
    pub(super) start: i64,
    pub(super) step: i64,
    pub(super) max: i64,
    /// The SQL that would let the relay read it, if it may not.
    pub(super) grant: Option<String>,
}

/// Enough of one row to tell a copy of it from another event with its id.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Sample {
    pub(super) id: i64,
    pub(super) columns: Vec<String>,
    pub(super) digest: i64,
}

/// The sequence and the table at one moment.
#[derive(Debug, Default)]
pub(super) struct Reading {
    /// The number that comes next, if the sequence may be read.
    pub(super) next: Option<i64>,
    /// The last number that it has handed out, unless it has only just been made or restarted.
    pub(super) last: Option<i64>,
    pub(super) lowest_id: Option<i64>,
    pub(super) highest_row: Option<Sample>,
    /// Whether the row with the earlier sample's id is still that row. `None` if there is none.
    pub(super) sample_matches: Option<bool>,
    /// The row with the lowest id was made before its table was.
    pub(super) has_copied_rows: bool,
}

impl<'a> Counter<'a> {
    pub(super) async fn all(sql: &Sql, outboxes: &'a Outboxes) -> Result<Vec<Self>> {
        let mut counters = Vec::new();
        for (outbox, table) in outboxes.tables() {
            counters.extend(Self::find(sql, outbox, table).await?);
        }
        Ok(counters)
    }

    async fn find(sql: &Sql, outbox: &'a Outbox, table: &'a Table) -> Result<Option<Self>> {
        let Some((column, form)) = only_column(&outbox.config.mapping.id, table) else { return Ok(None) };
        // An identity column owns its sequence. Any other names it in a default that does nothing else.
        let query = "SELECT c.oid::regclass::text AS name, c.oid, c.relfilenode, seqstart AS start, seqincrement AS step, seqmax AS max,
                CASE WHEN NOT has_sequence_privilege(c.oid, 'SELECT')
                    THEN format('GRANT SELECT ON SEQUENCE %s TO %I', c.oid::regclass, current_user)
                WHEN NOT has_schema_privilege(c.relnamespace, 'USAGE')
                    THEN format('GRANT USAGE ON SCHEMA %s TO %I', c.relnamespace::regnamespace, current_user) END AS grant,
                EXISTS (SELECT FROM pg_index WHERE indrelid = $1 AND indkey[0] = a.attnum AND indpred IS NULL AND indisvalid) AS is_indexed
            FROM pg_attribute a, LATERAL (
                SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND refclassid = classid
                    AND refobjid = $1 AND refobjsubid = a.attnum AND deptype = 'i'
                UNION SELECT refobjid FROM pg_attrdef f JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = f.oid
                WHERE adrelid = $1 AND adnum = a.attnum AND refclassid = 'pg_class'::regclass
                    AND pg_get_expr(adbin, adrelid) LIKE 'nextval(%::regclass)') used(oid)
            JOIN pg_sequence s ON s.seqrelid = used.oid JOIN pg_class c ON c.oid = used.oid
            WHERE a.attrelid = $1 AND a.attname = $2 AND s.seqincrement > 0
                AND a.atttypid = ANY ('{int2,int4,int8,numeric}'::regtype[])";
        let Some(row) = sql.query_cached(query, &[&table.oid, &column]).await?.pop() else { return Ok(None) };
        let identity = (row.try_get("oid")?, row.try_get("relfilenode")?);
        let sequence = from_row!(row, Sequence { name, start, step, max, grant; identity });
        Ok(Some(Self { outbox, table, column, form, sequence, is_indexed: row.try_get("is_indexed")? }))
    }

    pub(super) fn topic(&self) -> &str {
        self.outbox.config.mapping.topic.as_str()
    }

    pub(super) fn is_bare(&self) -> bool {
        self.form == NUMBER
    }

    /// A value for `id` that gives other ids than the present one does.
    pub(super) fn id_with_prefix(&self, prefix: &str) -> String {
        let column = Template::column(&self.column);
        let present = match &self.outbox.config.mapping.id {
            Id::Template(template) => template,
            _ => &column,
        };
        format!("{}-{}", Template::escape(prefix), present.as_str())
    }

    /// `earlier` is the row to look for again. The table was made after `made_after`, if that is known.
    /// `None` if the sequence has changed since it was found, as when the reading had to wait for a `TRUNCATE`.
    pub(super) async fn read(
        &self,
        sql: &Sql,
        earlier: Option<&Sample>,
        made_after: Option<Timestamp>,
    ) -> Result<Option<Reading>> {
        // The rows come first, so that the sequence is past every one of them.
        let mut reading = if self.is_indexed {
            self.read_rows(sql, earlier, made_after).await?
        } else {
            Reading::default()
        };
        if self.sequence.grant.is_none() {
            let row = sql
                .query_typed_one(&format!("SELECT last_value, is_called FROM {}", self.sequence.name), &[])
                .await?;
            let (value, is_called): (i64, bool) = (row.try_get(0)?, row.try_get(1)?);
            reading.last = is_called.then_some(value);
            reading.next = Some(reading.last.map_or(value, |last| last.saturating_add(self.sequence.step)));
        }
        let (oid, file) = self.sequence.identity;
        let unchanged = "SELECT FROM pg_class WHERE oid = $1 AND relfilenode = $2";
        Ok(sql.query_cached(unchanged, &[&oid, &file]).await?.pop().map(|_| reading))
    }

    async fn read_rows(
        &self,
        sql: &Sql,
        earlier: Option<&Sample>,
        made_after: Option<Timestamp>,
    ) -> Result<Reading> {
        let (table, id, columns) = (&self.table.name, quote_ident(&self.column), self.telling_columns());
        let first = |value: &str, order: &str| {
            format!("(SELECT {value} FROM {table} WHERE {id} IS NOT NULL ORDER BY {id} {order} LIMIT 1)")
        };
        let matches =
            match earlier.filter(|it| it.columns.iter().all(|name| self.table.column(name).is_some())) {
                Some(it) => format!(
                    "(SELECT bool_or({} = {}) FROM {table} WHERE {id} = {})",
                    digest(&it.columns),
                    it.digest,
                    it.id
                ),
                None => "NULL::bool".to_owned(),
            };
        let is_copied = match self.outbox.creation_time().zip(made_after) {
            Some((column, time)) => first(&format!("{} < '{time}'", quote_ident(column)), "ASC"),
            None => "false".to_owned(),
        };
        let number = format!("{id}::bigint");
        let query = format!(
            "SELECT {}, {}, {}, {matches}, {is_copied} IS TRUE",
            first(&format!("{number} AS lowest"), "ASC"),
            first(&format!("{number} AS highest"), "DESC"),
            first(&digest(&columns), "DESC"),
        );
        let row = sql.query_typed_one(&query, &[]).await.map_err(|error| reading_error(table, error))?;
        let highest = row.try_get::<_, Option<i64>>(1)?.zip(row.try_get(2)?);
        Ok(Reading {
            lowest_id: row.try_get(0)?,
            highest_row: highest.map(|(id, digest)| Sample { id, columns, digest }),
            sample_matches: row.try_get(3)?,
            has_copied_rows: row.try_get(4)?,
            ..Reading::default()
        })
    }

    /// The time of creation is best, since it survives a migration that rewrites the payloads.
    fn telling_columns(&self) -> Vec<String> {
        let names = self.table.columns.iter().map(|column| column.name.clone());
        match self.outbox.creation_time() {
            Some(column) => vec![column.to_owned()],
            None => names.filter(|name| !self.outbox.is_marker(name)).collect(),
        }
    }
}

fn digest(columns: &[String]) -> String {
    let columns: Vec<_> = columns.iter().map(|name| quote_ident(name)).collect();
    format!("hashtextextended(ROW({})::text, 0)", columns.join(", "))
}

/// The column from which the id is made, and the id's form, if it is made from one column only.
fn only_column(id: &Id, table: &Table) -> Option<(String, String)> {
    match id {
        Id::Automatic { .. } => {
            let named_id = table.columns.iter().filter(|column| column.name.eq_ignore_ascii_case("id"));
            Some((named_id.min_by_key(|column| column.name != "id")?.name.clone(), NUMBER.to_owned()))
        }
        Id::Template(template) => {
            let [column] = template.columns().collect::<Vec<_>>()[..] else { return None };
            let text = template.as_str();
            Some((
                column.to_owned(),
                format!("{}{NUMBER}{}", text.split('{').next()?, text.rsplit('}').next()?),
            ))
        }
        Id::Digest(columns) => {
            let [column] = &columns[..] else { return None };
            Some((column.clone(), format!("a digest of {column}")))
        }
    }
}
