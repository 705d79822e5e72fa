use std::process::ExitCode;

use outboxd_ops::check::{self, Finding, Verdict};
use outboxd_router::printable;

use super::{ConfigFile, Output};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    output: Output,
}

pub(super) async fn execute(file: &ConfigFile, args: Args) -> anyhow::Result<ExitCode> {
    let findings = check::all(file.load()?).await;
    let count = |verdict| findings.iter().filter(|finding| finding.verdict == verdict).count();
    let (faults, advice) = (count(Verdict::Fault), count(Verdict::Advice));
    let lines: String = findings.iter().map(line).collect();
    args.output.print(&findings, format!("{lines}\nfaults: {faults}, advice: {advice}"))?;
    Ok(if faults == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn line(finding: &Finding) -> String {
    let verdict = match finding.verdict {
        Verdict::Ok => "ok",
        Verdict::Advice => "advice",
        Verdict::Fault => "FAULT",
    };
    format!("{verdict:7} {:12} {}\n", finding.subject, printable(&finding.message))
}
