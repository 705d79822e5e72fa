use std::process::ExitCode;

use outboxd_ops::teardown::{Left, Plan, Teardown};
use outboxd_router::printable;

use super::{ConfigFile, Consent, Output};
use crate::terminal;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Go ahead although events are parked, or unsent and not pending in the table
    #[arg(long)]
    force: bool,
    /// Also drop a slot that the relay adopted, which --yes alone keeps
    #[arg(long)]
    drop_slot: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    output: Output,
}

pub(super) async fn execute(file: &ConfigFile, args: Args) -> anyhow::Result<ExitCode> {
    let deployment = file.connect().await?;
    let name = deployment.name.clone();
    let Some(state) = deployment.store().state().await? else {
        let text = format!("Pipeline {name} is not set up, so there is nothing to remove.");
        args.output.print(&Plan::default(), text)?;
        return Ok(ExitCode::SUCCESS);
    };
    let question = format!("Slot {} was adopted, not made by the relay. Drop it too?", state.slot);
    let drop_slot = args.drop_slot || state.slot_adopted && !args.consent.yes && terminal::ask(&question)?;
    let mut teardown = Teardown::prepare(deployment, state, drop_slot).await?;

    ensure_nothing_is_lost(&mut teardown, args.force).await?;
    if !args.consent.yes {
        eprintln!("{}", render(&teardown.plan, "will remove", "will keep"));
        args.consent.confirm(&format!("Tear down pipeline {name}?"))?;
        // The application may have written while the question stood.
        ensure_nothing_is_lost(&mut teardown, args.force).await?;
    }

    let done = teardown.execute().await?;
    args.output.print(&done, render(&done, "removed", "kept"))?;
    Ok(if done.failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn ensure_nothing_is_lost(teardown: &mut Teardown, force: bool) -> anyhow::Result<()> {
    let objections = if force { Vec::new() } else { teardown.objections().await? };
    anyhow::ensure!(
        objections.is_empty(),
        "nothing was removed: {}. Run the relay until `outboxd status` shows nothing left, or pass --force, \
         after which only the rows in the table remain",
        printable(&objections.join("; "))
    );
    Ok(())
}

fn render(plan: &Plan, remove: &str, keep: &str) -> String {
    let removed = plan.removed.iter().map(|object| format!("{remove} {object}"));
    let kept = plan.kept.iter().map(|left| format!("{keep} {}: {}", left.object, left.reason));
    let failed = plan.failed.iter().map(|Left { object, reason, sql }| match sql {
        Some(sql) => format!("could not remove {object}: {reason}. This SQL removes it: {sql}"),
        None => format!("could not remove {object}, so delete it yourself: {reason}"),
    });
    let rows = (plan.left_in_tables > 0).then(|| {
        format!(
            "{keep} the rows of unsent events ({}), for a poller or a new first start",
            plan.left_in_tables
        )
    });
    removed.chain(kept).chain(rows).chain(failed).map(|line| printable(&line)).collect::<Vec<_>>().join("\n")
}
