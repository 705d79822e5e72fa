//! The SQL that finds and marks rows.

use std::borrow::Cow;

use foldhash::{HashMap, HashMapExt};
use outboxd_config::AfterPublish;
use outboxd_connect::quote_ident;
use outboxd_decoder::tuple::Tuple;
use outboxd_engine::Mark;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Error};

use super::moves;
use super::partitions::{self, Bounds};
use super::plan::{Comparison, Method};
use crate::Outbox;
use crate::definition::{Definition, assigns};

/// How many of the table's rows matched a remembered row.
#[derive(Clone, Copy, Default)]
pub(super) struct Matches {
    pub(super) rows: usize,
    /// The remembered rows that look the same as this one, itself included.
    pub(super) twins: usize,
    /// Marking has changed one of them, and it still meets `pending`.
    pub(super) is_still_pending: bool,
}

pub(super) struct Statements<'a> {
    sql: &'a Client,
    definition: &'a Definition,
    is_polled: bool,
    partition_columns: Vec<String>,
}

impl<'a> Statements<'a> {
    pub(super) async fn new(
        sql: &'a Client,
        outbox: &Outbox,
        definition: &'a Definition,
    ) -> Result<Self, Error> {
        Ok(Self {
            sql,
            definition,
            is_polled: outbox.is_polled(),
            partition_columns: partitions::key_columns(sql, &definition.table).await?,
        })
    }

    /// Counts the matching rows that meet `condition`, in which the table is `t`.
    pub(super) async fn count(
        &self,
        equal: &[Comparison<'_>],
        rows: &[&Tuple<'_>],
        condition: &str,
    ) -> Result<Vec<Matches>, Error> {
        let (wanted, joined) = (wanted(equal), self.joined(equal, &self.bounds(equal, rows).await?));
        let query = format!(
            "WITH {wanted} SELECT outboxd_n, count(*), false FROM {joined} WHERE {condition} GROUP BY 1"
        );
        self.run(&query, equal, rows).await
    }

    /// Marks the matching rows that are not locked, and counts them.
    pub(super) async fn mark(
        &self,
        equal: &[Comparison<'_>],
        rows: &[&Tuple<'_>],
    ) -> Result<Vec<Matches>, Error> {
        self.run(&self.marking(equal, &self.bounds(equal, rows).await?), equal, rows).await
    }

    /// Plans the marking statement without running it, so that no statement trigger fires.
    pub(super) async fn explain(&self) -> Result<(), Error> {
        let Some(attribute) = self.definition.table.attributes.iter().find(|it| !it.is_dropped) else {
            return Ok(());
        };
        let statement = self.marking(&[Comparison { index: 0, attribute, method: Method::Text }], &[]);
        let no_values: &[&str] = &[];
        self.sql
            .query_typed(&format!("EXPLAIN {statement}"), &[(&no_values, Type::TEXT_ARRAY)])
            .await
            .map(drop)
    }

    /// For each partition key that the rows are found by.
    async fn bounds(&self, equal: &[Comparison<'_>], rows: &[&Tuple<'_>]) -> Result<Vec<Bounds>, Error> {
        let mut bounds = Vec::new();
        for comparison @ Comparison { attribute, method, .. } in equal {
            if *method == Method::Typed && self.partition_columns.contains(&attribute.column.name) {
                let values: Vec<_> = rows.iter().filter_map(|row| value(comparison, row)).collect();
                bounds.extend(Bounds::of(self.sql, &self.definition.table, attribute, &values).await?);
            }
        }
        Ok(bounds)
    }

    /// Skips locked rows rather than wait while holding others. `NO KEY` passes foreign-key locks.
    fn marking(&self, equal: &[Comparison<'_>], bounds: &[Bounds]) -> String {
        let Definition { table, config, .. } = self.definition;
        let name = &table.name;
        let (lock, change) = match &config.after_publish {
            AfterPublish::Set(assignments) => {
                ("NO KEY UPDATE", format!("UPDATE {name} SET {assignments}\nFROM"))
            }
            _ => ("UPDATE", format!("DELETE FROM {name} USING")),
        };
        let [opening, each_row, closing] = match self.partition_columns.iter().any(|it| assigns(config, it)) {
            true => [moves::opening(), moves::each_row(table, "outboxd_table"), moves::closing("changed")],
            false => ["true", "true", "true"].map(str::to_owned),
        };
        let may_stay = self.is_polled && config.after_publish != AfterPublish::Delete;
        let pending = config.pending.as_deref().filter(|_| may_stay).unwrap_or("false");
        // With its partition key, a row's `ctid` is looked for in one partition and not in each.
        let (mut keys, mut in_partition) = (String::new(), String::new());
        for (n, bounds @ Bounds { column, .. }) in bounds.iter().enumerate() {
            keys += &format!(", t.{column} AS outboxd_key_{n}");
            in_partition += &format!(" AND {name}.{column} = outboxd_key_{n} AND {}", bounds.condition(name));
        }
        format!(
            "WITH {}, locked AS (
                SELECT t.tableoid AS outboxd_table, t.ctid AS outboxd_row, outboxd_n{keys} FROM {}
                WHERE {opening} FOR {lock} OF t SKIP LOCKED),
             changed AS ({change} locked WHERE {name}.ctid = outboxd_row AND {name}.tableoid = outboxd_table{in_partition}
                RETURNING outboxd_n, ({pending}\n) IS TRUE AS outboxd_pending, {each_row})
             SELECT outboxd_n, count(*), bool_or(outboxd_pending) FROM changed WHERE {closing} GROUP BY 1",
            wanted(equal),
            self.joined(equal, bounds),
        )
    }

    fn joined(&self, equal: &[Comparison<'_>], bounds: &[Bounds]) -> String {
        let conditions = (1..).zip(equal).map(|(n, Comparison { attribute, method, .. })| {
            let column = format!("t.{}", quote_ident(&attribute.column.name));
            let text = match method {
                Method::Typed => return format!("{column} = outboxd_{n}::{}", attribute.plain_type),
                Method::Text => format!("concat({column})"),
                Method::Abridged => abridged(&column),
            };
            // Not every type has an equality. This form can be hashed, unlike IS NOT DISTINCT FROM.
            format!("{text} = concat(outboxd_{n}) AND num_nulls({column}) = num_nulls(outboxd_{n})")
        });
        format!(
            "{} t JOIN wanted ON {}",
            self.definition.table.name,
            conditions.chain(bounds.iter().map(|it| it.condition("t"))).collect::<Vec<_>>().join(" AND ")
        )
    }

    /// Passes one text array for each comparison. Rows that look the same are passed once.
    async fn run(
        &self,
        statement: &str,
        equal: &[Comparison<'_>],
        rows: &[&Tuple<'_>],
    ) -> Result<Vec<Matches>, Error> {
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        let mut arrays = vec![Vec::with_capacity(rows.len()); equal.len()];
        let (mut numbers, mut matches) = (HashMap::with_capacity(rows.len()), Vec::new());
        let mut number_of = |row| {
            let values: Vec<_> = equal.iter().map(|comparison| value(comparison, row)).collect();
            let number = *numbers.entry(values).or_insert_with_key(|values| {
                arrays.iter_mut().zip(values).for_each(|(array, value)| array.push(value.clone()));
                matches.push(Matches::default());
                matches.len() - 1
            });
            matches[number].twins += 1;
            number
        };
        let numbers: Vec<_> = rows.iter().map(|row| number_of(row)).collect();
        let parameters: Vec<_> =
            arrays.iter().map(|array| (array as &(dyn ToSql + Sync), Type::TEXT_ARRAY)).collect();
        for found in self.sql.query_typed(statement, &parameters).await? {
            let matches = &mut matches[found.try_get::<_, i64>(0)? as usize - 1];
            (matches.rows, matches.is_still_pending) =
                (found.try_get::<_, i64>(1)? as usize, found.try_get(2)?);
        }
        Ok(numbers.into_iter().map(|number| matches[number]).collect())
    }
}

fn value<'a>(comparison: &Comparison<'_>, row: &Tuple<'a>) -> Option<Cow<'a, str>> {
    let value = (*row.get(comparison.index)?)?;
    Some(match comparison.method {
        Method::Abridged => String::from_utf8_lossy(&Mark::abridge(value)).into_owned().into(),
        Method::Typed | Method::Text => String::from_utf8_lossy(value),
    })
}

fn wanted(equal: &[Comparison<'_>]) -> String {
    let list = |item: fn(usize) -> String| (1..=equal.len()).map(item).collect::<Vec<_>>().join(", ");
    let (arrays, names) = (list(|n| format!("${n}")), list(|n| format!("outboxd_{n}")));
    format!("wanted AS (SELECT * FROM unnest({arrays}) WITH ORDINALITY w({names}, outboxd_n))")
}

/// SQL that does to a column what [`Mark::abridge`] does to its text.
fn abridged(column: &str) -> String {
    let (bytes, whole, digested) =
        (format!("convert_to(concat({column}), 'UTF8')"), Mark::LONGEST_WHOLE, Mark::DIGESTED);
    format!(
        "CASE WHEN length({bytes}) <= {whole} THEN concat({column})
         ELSE left(encode(sha256(substring({bytes} FOR {digested})), 'hex'), 32) || length({bytes}) END"
    )
}
