//! The topics that events have gone to, in `outboxd.topic`.

use std::collections::HashMap;

use outboxd_base::Result;
use outboxd_connect::from_row;
use outboxd_engine::KnownTopic;
use tokio_postgres::Row;

use crate::Store;

impl Store<'_> {
    /// What is stored of these topics, or with `None` of all.
    pub async fn topics(self, names: Option<&[String]>) -> Result<HashMap<String, KnownTopic>> {
        let query = "SELECT name, id, partitions, compacted, on_demand, fault FROM outboxd.topic
            WHERE pipeline = $1 AND ($2::text[] IS NULL OR name = ANY ($2))";
        let topic = |row: &Row| {
            Ok((
                row.try_get("name")?,
                from_row!(row, KnownTopic { id, partitions, compacted, on_demand, fault }),
            ))
        };
        // Commands also read state from before the table was added.
        if names.is_none() && !self.is_upgraded().await? {
            return Ok(HashMap::new());
        }
        self.query(query, &[&names]).await?.iter().map(topic).collect()
    }

    /// Has the relay take these topics, or with `None` all, for new ones. `false` if it knew none of them.
    pub async fn forget_topics(self, names: Option<&[String]>) -> Result<bool> {
        let delete = "DELETE FROM outboxd.topic WHERE pipeline = $1 AND coalesce(name = ANY ($2), true) RETURNING true";
        Ok(self.is_upgraded().await? && self.scalar(delete, &[&names]).await?)
    }

    pub(crate) async fn upsert_topics(self, topics: &[(String, KnownTopic)]) -> Result<()> {
        let upsert = "INSERT INTO outboxd.topic (pipeline, name, id, partitions, compacted, on_demand, fault)
            VALUES ($1, $2, $3, $4, $5, $6, $7)
            ON CONFLICT (pipeline, name) DO UPDATE SET id = $3, partitions = $4, compacted = $5, fault = $7";
        for (name, KnownTopic { id, partitions, compacted, on_demand, fault }) in topics {
            self.execute(upsert, &[name, id, partitions, compacted, on_demand, fault]).await?;
        }
        Ok(())
    }
}
