//! How long all events wait for a topic or partition that is unavailable, before its own are parked.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use outboxd_base::{Error, Result, Runtime};
use outboxd_publisher::{Placement, Publisher, Rejection, Transport};
use outboxd_router::Record;

use crate::Settings;

/// Everything waits while a topic is given its grace. So for a while after one has run out, the next is short.
const IMPATIENT_FOR: Duration = Duration::from_secs(60);
const SHORT_GRACE: Duration = Duration::from_millis(200);
/// An election takes less than this. `parking.topic_grace` may be far longer, for topics that people create.
const PARTITION_GRACE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Grace {
    /// The topics that have had their grace.
    used_up_by: HashSet<String>,
    /// The partitions whose events are being parked, and why.
    outages: BTreeMap<(String, i32), String>,
    last_ran_out: Option<Instant>,
}

impl Grace {
    /// Waits a little for a topic that may be just being created, or a partition that may be electing a
    /// leader, and places the record again.
    pub(super) async fn give<T: Transport>(
        &mut self,
        settings: &Settings,
        publisher: &mut Publisher<T>,
        record: &Record<'_>,
        rejection: Rejection,
    ) -> Result<Result<Placement, Rejection>> {
        let period = match &rejection {
            Rejection::Topic(topic, _) if !self.used_up_by.contains(topic) => settings.topic_grace,
            Rejection::Partition(topic, partition, _)
                if !self.outages.contains_key(&(topic.clone(), *partition)) =>
            {
                settings.topic_grace.min(PARTITION_GRACE)
            }
            _ => return Ok(Err(rejection)),
        };
        let is_impatient = self.last_ran_out.is_some_and(|at| T::Runtime::now() - at < IMPATIENT_FOR);
        let patience = if is_impatient { period.min(SHORT_GRACE) } else { period };
        let rejection = match publisher.place_within(record, patience).await? {
            Err(rejection) if rejection.may_heal() => rejection,
            placed => return Ok(placed),
        };
        if !publisher.others_work(record.topic).await? {
            return Err(Error::Transient(format!(
                "{rejection}. No other topic works either, so events wait in the log"
            )));
        }
        match &rejection {
            Rejection::Partition(..) if !settings.may_park => {
                return Err(Error::Transient(format!(
                    "{rejection}. Parking is turned off, so events wait in the log"
                )));
            }
            Rejection::Topic(topic, _) => {
                tracing::warn!(reason = %rejection, "parking a topic's events until it works");
                self.used_up_by.insert(topic.clone());
            }
            _ => {}
        }
        self.last_ran_out = Some(T::Runtime::now());
        Ok(Err(rejection))
    }

    /// Records that an event is parked, or stays so, for this reason.
    pub(super) fn handle_parked(&mut self, rejection: &Rejection) {
        if let Rejection::Partition(topic, partition, _) = rejection {
            self.outages.insert((topic.clone(), *partition), rejection.to_string());
        }
    }

    /// A subject and a message for each partition whose events are still being parked.
    pub(super) fn outages(
        &mut self,
        publisher: &Publisher<impl Transport>,
    ) -> impl Iterator<Item = (String, String)> {
        self.outages.retain(|(topic, partition), _| publisher.outage(topic, *partition).is_some());
        self.outages.iter().map(|((topic, partition), reason)| {
            (
                format!("{topic}/{partition}"),
                format!("{reason}. Its events are parked, and go out by themselves when it is back"),
            )
        })
    }
}
