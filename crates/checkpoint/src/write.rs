//! Carries out a leader's writes, and reads what is asked of it.

use std::collections::BTreeMap;

use outboxd_base::{Error, Result};
use outboxd_connect::Sql;
use outboxd_engine::{NextPublication, Progress, Requests, Write};
use serde_json::Value;
use tokio_postgres::types::{Json, PgLsn, Type};

use crate::{Lease, Leased, Sample, Store};

impl Leased<'_> {
    /// Writes and commits. A checkpoint may be confirmed once this has returned.
    pub async fn write(self, write: Write) -> Result<()> {
        let store = self.store();
        match write {
            Write::Checkpoint { progress, parked, dispositions, pending_marks } => {
                store.insert_marks(&pending_marks).await?;
                store.insert_parked(parked).await?;
                store.dispose_parked(&dispositions).await?;
                store.discard_backfill(progress.backfill).await?;
                self.store_progress(progress).await?;
                store.append_history(Sample::take(store.sql).await?).await?;
            }
            Write::Park(parked) => store.insert_parked(parked).await?,
            Write::ForgetParkedAfter(seq) => {
                store.execute("DELETE FROM outboxd.parked WHERE pipeline = $1 AND seq > $2", &[&seq]).await?
            }
            Write::AcknowledgeHolds(seqs, at) => {
                let update = "UPDATE outboxd.hold SET lsn = $3, ordinal = $4 WHERE pipeline = $1 AND seq = ANY ($2) AND lsn IS NULL";
                store.execute(update, &[&seqs, &PgLsn::from(at.lsn.0), &i64::from(at.ordinal)]).await?;
            }
            Write::TransactionalId(id) => store.update("transactional_id = $2", &[&id]).await?,
            Write::Topics(topics) => store.upsert_topics(&topics).await?,
            Write::SwitchPublication => {
                let update = "UPDATE outboxd.pipeline SET publication = next_publication ->> 'name', publication_adopted = false,
                    fingerprint = next_publication -> 'fingerprint', next_publication = NULL, stored_by = 0, term = 0,
                    window_floor = lsn WHERE name = $1 AND next_publication IS NOT NULL";
                store.execute(update, &[]).await?;
            }
        }
        Ok(self.transaction.commit().await?)
    }

    pub async fn store_fingerprint(&self, fingerprint: &Value) -> Result<()> {
        self.store().update("fingerprint = $2", &[fingerprint]).await
    }

    async fn store_progress(&self, Progress { position, backfill, parked }: Progress) -> Result<()> {
        let update = "UPDATE outboxd.pipeline SET timeline = $2, lsn = $3, ordinal = $4, backfill_done = $5,
            parked_through = $6, stored_at = now(), stored_by = term WHERE name = $1";
        let parameters = [
            (&self.lease.name as _, Type::TEXT),
            (&i64::from(self.lease.timeline) as _, Type::INT8),
            (&PgLsn::from(position.lsn.0) as _, Type::PG_LSN),
            (&i64::from(position.ordinal) as _, Type::INT8),
            (&(backfill as i64) as _, Type::INT8),
            (&parked as _, Type::INT8),
        ];
        Ok(self.transaction.execute_typed(update, &parameters).await.map(drop)?)
    }

    fn store(&self) -> Store<'_> {
        self.lease.store(self.transaction.client())
    }
}

impl Lease {
    /// Brings the stored trouble up to date, and reads what is asked of the leader.
    pub async fn exchange(&self, sql: &Sql, trouble: Option<&str>) -> Result<Requests> {
        let query = "SELECT trouble, next_publication,
                (SELECT coalesce(json_object_agg(name, fault), '{}') FROM outboxd.topic WHERE pipeline = $1 AND fault IS NOT NULL)
            FROM outboxd.pipeline WHERE name = $1 AND term = $2";
        let row =
            sql.query_cached(query, &[&self.name, &self.term]).await?.pop().ok_or_else(Error::lease_lost)?;
        let store = self.store(sql);
        if row.try_get::<_, Option<&str>>(0)? != trouble {
            store.record_trouble(Some(self.term), trouble).await?;
        }
        Ok(Requests {
            on_parked: store.has_parked_requests().await?,
            topic_holds: store.topic_holds().await?,
            next_publication_at: row.try_get::<_, Option<Json<NextPublication>>>(1)?.map(|next| next.0.at),
            topic_faults: row.try_get::<_, Json<BTreeMap<_, _>>>(2)?.0.into_iter().collect(),
        })
    }
}
