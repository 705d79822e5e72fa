use std::num::NonZeroU32;

use outboxd_checkpoint::Hold;
use outboxd_ops::past::hold;
use outboxd_ops::past::request::{Bound, Prefix, Request, Selection, Span};
use outboxd_ops::replay::{Replay, Summary, Unfinished};
use outboxd_relay::Deployment;
use outboxd_router::printable;
use serde_json::json;

use super::span::{self, Moment, Start};
use super::{ConfigFile, Consent, Output};
use crate::terminal;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("what").required(true).multiple(true).args(["from_lsn", "since", "from_table", "release"])))]
pub(super) struct Args {
    #[command(flatten)]
    start: Start,
    /// End before this LSN, or after the event with this outboxd-position header
    #[arg(long, value_name = "LSN", value_parser = Bound::position, conflicts_with_all = ["until", "from_table"])]
    to_lsn: Option<Bound>,
    /// End at a time, or this long ago
    #[arg(long, value_name = "TIME", value_parser = Moment::parse, conflicts_with = "from_table")]
    until: Option<Moment>,
    /// Only the events of this topic; may be repeated
    #[arg(long)]
    topic: Vec<String>,
    /// Only the events with this key; may be repeated
    #[arg(long)]
    key: Vec<String>,
    /// Only the event with this id; may be repeated
    #[arg(long)]
    id: Vec<String>,
    /// Send to this topic instead of the events' own
    #[arg(long, value_name = "TOPIC")]
    to_topic: Option<String>,
    /// Send at most this many records a second
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU32>,
    /// Have the relay hold back the topics' new events until the replay has caught up
    #[arg(long, conflicts_with_all = ["to_lsn", "until"])]
    rewind: bool,
    /// Only take the rewind's hold, so that the topics can be emptied before it runs
    #[arg(long, requires = "rewind", conflicts_with = "dry_run")]
    prepare: bool,
    /// Give up the holds of interrupted replays, and let the relay send what it has held back
    #[arg(long, conflicts_with_all = ["start", "to_lsn", "until", "topic", "key", "id", "to_topic", "rewind", "dry_run"])]
    release: bool,
    /// Go on past events that give no record, or that their topic refuses
    #[arg(long)]
    skip_unsendable: bool,
    /// Skip the rows that an interrupted replay from the table has sent
    #[arg(long, value_name = "ROWS", requires = "from_table")]
    already_sent: Option<Prefix>,
    /// Count the events for each topic, and send nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    output: Output,
}

pub(super) async fn execute(file: &ConfigFile, args: Args) -> anyhow::Result<()> {
    let deployment = file.connect().await?;
    if args.release {
        return release(&deployment, &args).await;
    }
    let request = request(file, &deployment, &args).await?;
    let mut replay = Replay::plan(deployment, request).await?;
    if args.dry_run {
        replay.count().await?;
        return print_summary(&replay.summary, &args, None);
    }
    args.consent.confirm(&question(&args))?;
    if args.prepare {
        let resume = replay.prepare().await?;
        let text = format!("The relay holds back the topics' new events until you run:\n  {resume}");
        return args.output.print(&json!({ "holding": true, "resume": resume }), text);
    }

    let counter = terminal::Counter::new();
    let unfinished = replay.run(&terminal::stop_signal()?, &|sent| counter.show("events sent", sent)).await?;
    drop(counter);
    print_summary(&replay.summary, &args, unfinished.as_ref())?;
    match unfinished {
        None => Ok(()),
        Some(Unfinished { error: Some(error), .. }) => Err(error.into()),
        Some(Unfinished { error: None, .. }) => anyhow::bail!("the replay was interrupted"),
    }
}

async fn request(file: &ConfigFile, deployment: &Deployment, args: &Args) -> anyhow::Result<Request> {
    let mut invocation = ["outboxd", "replay"].map(String::from).to_vec();
    invocation.extend(file.flag());
    invocation.extend(args.consent.yes.then(|| "--yes".to_owned()));
    Ok(Request {
        span: Span {
            from: args.start.bound(deployment).await?,
            to: span::bound(deployment, args.to_lsn, args.until).await?,
            from_table: args.start.from_table,
        },
        selection: Selection {
            topics: args.topic.clone(),
            keys: args.key.clone(),
            ids: args.id.clone(),
            to_topic: args.to_topic.clone(),
        },
        rewind: args.rewind,
        rate: args.rate,
        skip_unsendable: args.skip_unsendable,
        sent: args.already_sent,
        invocation,
    })
}

fn question(args: &Args) -> String {
    let topics = match (&args.to_topic, &args.topic[..]) {
        (Some(topic), _) => topic.clone(),
        (None, []) => "all their topics".to_owned(),
        (None, topics) => printable(&topics.join(", ")),
    };
    if args.prepare {
        return format!("Have the relay hold back new events for {topics}, until the rewind has run?");
    }
    let hold = if args.rewind { ", and hold back new ones meanwhile" } else { "" };
    format!("Publish these events again to {topics}{hold}? --dry-run counts them.")
}

fn print_summary(summary: &Summary, args: &Args, unfinished: Option<&Unfinished>) -> anyhow::Result<()> {
    let Summary { topics, parked, dropped, unsendable } = summary;
    if args.output.json {
        let topics: Vec<_> =
            topics.iter().map(|(topic, events)| json!({ "topic": topic, "events": events })).collect();
        return terminal::print_json(&json!({
            "dry_run": args.dry_run,
            "complete": unfinished.is_none(),
            "events": summary.events(),
            "topics": topics,
            "skipped": { "parked": parked, "dropped": dropped, "unsendable": unsendable },
            "resume": unfinished.map(|it| &it.resume),
            "holding": unfinished.is_some_and(|it| it.holding),
        }));
    }
    let verb = if args.dry_run { "Would replay" } else { "Replayed" };
    let mut lines = vec![format!("{verb} {} events.", summary.events())];
    lines.extend(topics.iter().map(|(topic, events)| format!("{events:>10}  {topic}")));
    for (count, why) in [(parked, "parked"), (dropped, "dropped"), (unsendable, "unsendable")] {
        lines.extend((*count > 0).then(|| format!("{count:>10}  skipped, as {why}")));
    }
    if let Some(Unfinished { resume, holding, .. }) = unfinished {
        lines.push(format!("The replay is not complete. To send the rest:\n  {resume}"));
        let hold = "Until then the relay holds back the topics' new events. `outboxd replay --release` gives that up.";
        lines.extend(holding.then(|| hold.to_owned()));
    }
    terminal::print(lines.join("\n"))
}

async fn release(deployment: &Deployment, args: &Args) -> anyhow::Result<()> {
    deployment.store().ready_state().await?;
    let holds = hold::standing(deployment).await?;
    let describe = |hold: &Hold| {
        let topics =
            hold.topics.as_ref().map_or_else(|| "every topic".to_owned(), |topics| topics.join(", "));
        printable(&format!("{topics}: held for {}", hold.reason))
    };
    let list = holds.iter().map(describe).collect::<Vec<_>>().join("\n");
    if !holds.is_empty() {
        let risk =
            "Give that up? A half-replayed topic keeps old records last, and a compacted one stale values.";
        args.consent.confirm(&format!("{list}\n{risk}"))?;
        hold::release_all(deployment).await?;
    }
    let text = if holds.is_empty() { "No topic is held.".to_owned() } else { format!("Released:\n{list}") };
    let json: Vec<_> =
        holds.iter().map(|hold| json!({ "topics": hold.topics, "reason": hold.reason })).collect();
    args.output.print(&json, text)
}

#[cfg(test)]
mod tests {
    use clap::{Args as _, FromArgMatches};

    use super::*;

    #[test]
    fn preparing_a_rewind_does_not_ask_to_publish() {
        let line = ["replay", "--since=1h", "--topic=orders", "--rewind", "--prepare"];
        let matches = Args::augment_args(clap::Command::new("replay")).get_matches_from(line);
        let question = question(&Args::from_arg_matches(&matches).unwrap());
        assert!(question.starts_with("Have the relay hold back new events for orders"), "{question}");
    }
}
