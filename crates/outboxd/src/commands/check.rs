use std::process::ExitCode;

use outboxd_relay::check::{self, Verdict};
use outboxd_relay::printable;

use super::ConfigFile;
use crate::terminal;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

pub(super) async fn execute(file: &ConfigFile, args: Args) -> anyhow::Result<ExitCode> {
    let findings = check::all(file.load()?).await;
    let count = |verdict| findings.iter().filter(|finding| finding.verdict == verdict).count();
    let (faults, advice) = (count(Verdict::Fault), count(Verdict::Advice));
    if args.json {
        terminal::print_json(&findings)?;
    } else {
        for finding in &findings {
            let verdict = match finding.verdict {
                Verdict::Ok => "ok",
                Verdict::Advice => "advice",
                Verdict::Fault => "FAULT",
            };
            terminal::print(format!(
                "{verdict:7} {:12} {}",
                finding.subject,
                printable(finding.message.as_bytes())
            ))?;
        }
        terminal::print(format!("\nfaults: {faults}, advice: {advice}"))?;
    }
    Ok(if faults == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
