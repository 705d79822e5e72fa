//! The leader's watch over ids: it remembers how far each sequence has counted, and raises the alarms.

use tokio_postgres::types::Json;

use super::counter::Counter;
use super::reuse::Reached;
use super::{Records, clash, describe};
use crate::alarms::{Alarms, Cause};
use crate::{Deployment, Outboxes, Result};

pub(crate) struct Watch {
    alarms: Alarms,
    /// A connection of its own, since reading a table waits for any migration that has locked it.
    reader: Option<(Deployment, Outboxes)>,
    /// No table takes its ids from a sequence, so there is nothing to watch for the rest of the session.
    is_needless: bool,
}

impl Watch {
    pub(crate) fn new(alarms: Alarms) -> Self {
        Self { alarms, reader: None, is_needless: false }
    }

    pub(crate) async fn look(&mut self, shared: &Deployment) -> Result<()> {
        if self.is_needless {
            return Ok(());
        }
        // After a failure both are made anew, since the columns may have changed.
        let (deployment, outboxes) = match self.reader.take() {
            Some(reader) => reader,
            None => {
                let deployment = shared.duplicate().await?;
                // Waiting for a standby would keep the pipeline's row locked.
                deployment.sql.batch_execute("SET synchronous_commit = local").await?;
                let outboxes = Outboxes::resolve(&deployment.sql, &deployment.config).await?;
                (deployment, outboxes)
            }
        };
        let counters = Counter::all(&deployment.sql, &outboxes).await?;
        self.is_needless = counters.is_empty();
        self.compare(&deployment, &outboxes, &counters).await?;
        self.reader = (!self.is_needless).then_some((deployment, outboxes));
        Ok(())
    }

    async fn compare(
        &self,
        deployment: &Deployment,
        outboxes: &Outboxes,
        counters: &[Counter<'_>],
    ) -> Result<()> {
        let (stored, clashes) = (Records::load(deployment).await?, clash::among(counters));
        let mut updated = stored.clone();
        for counter in counters {
            let (table, before) = (&counter.table.name, stored.before(counter, outboxes));
            let sample = before.and_then(|before| before.sample.as_ref());
            let Some(reading) = counter.read(&deployment.sql, sample, None).await? else { continue };
            let finding = before.and_then(|before| before.judge(counter.sequence.identity, &reading));
            let before = before.cloned().unwrap_or_else(|| Reached::start_of(counter));
            let clash = clashes.iter().find(|clash| clash.second == *table).map(ToString::to_string);
            self.alarms.set(
                Cause::Ids,
                table,
                finding.map(|finding| describe(finding, counter, &before)).or(clash),
            );
            updated.0.insert(table.clone(), before.after(counter, reading, finding));
        }
        for (_, table) in
            outboxes.tables().filter(|(_, table)| counters.iter().all(|it| it.table.oid != table.oid))
        {
            self.alarms.set(Cause::Ids, &table.name, None);
        }
        if updated != stored {
            // Only over what was read, so that a former leader cannot put old figures back.
            let update = "UPDATE outboxd.pipeline SET sequences = $3 WHERE name = $1 AND sequences = $2";
            deployment.sql.execute(update, &[&deployment.name, &Json(&stored.0), &Json(&updated.0)]).await?;
        }
        Ok(())
    }
}
