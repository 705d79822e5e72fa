use std::num::NonZeroU64;
use std::ops::ControlFlow;

use outboxd_engine::{Event, Scratch};

use super::ConfigFile;
use crate::record::Routed;
use crate::terminal;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Stop after this many records
    #[arg(long, short = 'n', value_name = "COUNT")]
    limit: Option<NonZeroU64>,
    /// Print each record as one line of JSON
    #[arg(long)]
    json: bool,
}

pub(super) async fn execute(file: &ConfigFile, Args { limit, json }: Args) -> anyhow::Result<()> {
    let deployment = file.connect().await?;
    let (mut scratch, mut shown, mut written) = (Scratch::default(), 0, Ok(()));
    let show = |event: &Event<'_>| {
        if let Some(routed) = Routed::of(event, &mut scratch) {
            shown += 1;
            written = match json {
                true => serde_json::to_string(&routed).map_err(Into::into).and_then(terminal::print),
                false => terminal::print(routed),
            };
        }
        match written.is_err() || limit.is_some_and(|limit| shown >= limit.get()) {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    };
    outboxd_ops::tail(&deployment, &terminal::stop_signal()?, show).await?;
    written
}
