//! The options with which `replay` and `verify` say where to start.

use std::time::Duration;

use jiff::Timestamp;
use outboxd_config::parse_duration;
use outboxd_ops::past::request::Bound;
use outboxd_relay::Deployment;

#[derive(clap::Args)]
#[group(id = "start", multiple = true)]
pub(super) struct Start {
    /// Start at this LSN, or at the event with this outboxd-position header
    #[arg(long, value_name = "LSN", value_parser = Bound::position, conflicts_with = "since")]
    from_lsn: Option<Bound>,
    /// Start at a time, such as 2026-03-01T09:00:00Z, or this long ago, such as 90m
    #[arg(long, value_name = "TIME", value_parser = Moment::parse)]
    since: Option<Moment>,
    /// Read the rows that are still in the table, instead of the log
    #[arg(long)]
    pub(super) from_table: bool,
}

impl Start {
    pub(super) async fn bound(&self, deployment: &Deployment) -> anyhow::Result<Option<Bound>> {
        bound(deployment, self.from_lsn, self.since).await
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Moment {
    At(Timestamp),
    Ago(Duration),
}

impl Moment {
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let ago = |_| parse_duration(text).map(Self::Ago);
        text.trim().parse().map(Self::At).or_else(ago).map_err(|_| {
            "expected a time with its zone, such as 2026-03-01T09:00:00Z or \"2026-03-01 10:00+01:00\", \
             or a duration such as 90m or 2d"
        })
    }
}

pub(super) async fn bound(
    deployment: &Deployment,
    position: Option<Bound>,
    moment: Option<Moment>,
) -> anyhow::Result<Option<Bound>> {
    Ok(match moment {
        None => position,
        Some(Moment::At(time)) => Some(Bound::Time(time)),
        Some(Moment::Ago(duration)) => Some(Bound::Time(deployment.now().await?.checked_sub(duration)?)),
    })
}
