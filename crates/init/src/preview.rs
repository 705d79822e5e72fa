//! Sample rows as the records they would become.

use std::fmt;

use outboxd_router::{Mapping, Record, Scratch, printable};

use crate::{Error, Table};

const RECORDS: usize = 3;
const WIDTH: usize = 200;

#[derive(Debug, Clone)]
pub struct Preview {
    table: String,
    /// How many rows meet `pending`.
    pending: Option<i64>,
    has_rows: bool,
    records: Vec<String>,
}

impl Preview {
    pub(crate) fn new(table: &Table, mapping: &Mapping, pending: Option<i64>) -> Result<Self, Error> {
        let column = |column: &crate::Column| outboxd_router::Column {
            name: column.name.clone(),
            type_oid: column.type_oid,
        };
        let router = mapping.compile(&table.columns.iter().map(column).collect::<Vec<_>>());
        let router = router.map_err(|error| Error::Unfit(format!("{}: {error}", table.name)))?;
        let mut scratch = Scratch::default();
        let records = table.samples.iter().filter_map(|sample| {
            let row: Vec<_> = sample.iter().map(|value| value.as_deref().map(str::as_bytes)).collect();
            match router.route(&row, &mut scratch) {
                Ok(record) => record.as_ref().map(describe),
                Err(unroutable) => Some(format!("  would be parked: {}\n", printable(&unroutable.reason))),
            }
        });
        Ok(Self {
            table: printable(&table.name),
            pending,
            has_rows: !table.samples.is_empty(),
            records: records.take(RECORDS).collect(),
        })
    }
}

fn describe(record: &Record<'_>) -> String {
    let headers = record.headers.iter().map(|(name, value)| format!("{}={}", printable(name), shown(*value)));
    let headers = headers.collect::<Vec<_>>().join(", ");
    let (topic, key, value) = (record.topic, shown(record.key), shown(record.value));
    format!("  topic    {topic}\n  key      {key}\n  headers  {headers}\n  value    {value}\n")
}

fn shown(bytes: Option<&[u8]>) -> String {
    let Some(bytes) = bytes else { return "(null)".into() };
    let head = &bytes[..bytes.len().min(WIDTH)];
    let text = printable(head);
    if head.len() < bytes.len() { format!("{text}... ({} bytes)", bytes.len()) } else { text }
}

impl fmt::Display for Preview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.records.is_empty() && self.has_rows {
            writeln!(
                f,
                "`filter` leaves out every row of {} that was looked at; check its values.",
                self.table
            )?;
        } else if self.records.is_empty() {
            writeln!(f, "{} has no rows to show as records.", self.table)?;
        } else {
            writeln!(f, "Rows of {} as records:\n\n{}", self.table, self.records.join("\n"))?;
        }
        self.pending
            .map_or(Ok(()), |count| writeln!(f, "Rows now pending, for the first start to publish: {count}"))
    }
}
