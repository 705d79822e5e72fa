use std::fs::{self, OpenOptions};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use clap::builder::NonEmptyStringValueParser;
use outboxd_base::Error;
use outboxd_config::read_text;
use outboxd_connect::Sql;
use outboxd_init::{Answers, Connector, Flag, Plan, Question, STANDARD_TABLE, Value};
use outboxd_relay::{Deployment, setup};
use outboxd_router::{Mapping, printable};
use outboxd_source::guard::Fingerprint;
use outboxd_source::ids::{self, Clash};
use outboxd_source::{Outbox, Outboxes, checks};
use secrecy::ExposeSecret;

use super::{ConfigFile, Output};
use crate::terminal;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The database [default: the connector's, or else $DATABASE_URL]
    // Empty, as from an unset variable, it would mean whatever database is local.
    #[arg(long, value_name = "URL", value_parser = NonEmptyStringValueParser::new())]
    postgres: Option<String>,
    /// The brokers [default: the connector's, or else $KAFKA_BROKERS]
    #[arg(long, value_name = "HOSTS")]
    kafka: Option<String>,
    /// Where the relay is to serve health checks and metrics, or none
    #[arg(long, value_name = "ADDRESS", env = "OUTBOXD_LISTEN", default_value = "127.0.0.1:9464")]
    listen: Option<String>,
    /// The outbox table [default: the one that looks like it, or else a new standard table]
    #[arg(long)]
    table: Option<String>,
    /// Translate a Debezium connector, as JSON or .properties
    #[arg(long, value_name = "FILE")]
    from_debezium: Option<PathBuf>,
    /// The Kafka Connect worker's properties, for converters, brokers and security set there
    #[arg(long, value_name = "FILE", requires = "from_debezium")]
    worker: Option<PathBuf>,
    /// Change nothing, and print the SQL that a DBA can run in advance
    #[arg(long, conflicts_with_all = ["force", "json"])]
    print_sql: bool,
    /// Replace an existing configuration file
    #[arg(long, alias = "yes")]
    force: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten, next_help_heading = "In place of a guess")]
    guesses: Guesses,
}

#[derive(clap::Args)]
struct Guesses {
    /// The topic: a name, or a template such as '{event_type}'
    #[arg(long, value_name = "TEMPLATE")]
    topic: Option<String>,
    /// The record's key, or none
    #[arg(long, value_name = "TEMPLATE")]
    key: Option<String>,
    /// The record's value
    #[arg(long, value_name = "TEMPLATE")]
    value: Option<String>,
    /// The event's identity
    #[arg(long, value_name = "TEMPLATE")]
    id: Option<String>,
    /// Send only these rows, or none for no filter. The value NULL stands for NULL
    #[arg(long, value_name = "COLUMN=A|B")]
    filter: Option<String>,
    /// How the old producer placed keys: murmur2 (Java), crc32 (librdkafka) or fnv1a (Sarama)
    #[arg(long, value_name = "NAME")]
    partitioner: Option<String>,
    /// The rows that are still to be sent: the poller's WHERE, true or false
    #[arg(long, value_name = "SQL")]
    pending: Option<String>,
    /// Their order
    #[arg(long, value_name = "SQL")]
    order_by: Option<String>,
    /// The column that says when a row is due, or none
    #[arg(long, value_name = "COLUMN")]
    deliver_at: Option<String>,
    /// What becomes of a sent row: keep, delete, or assignments such as "state = 'sent'"
    #[arg(long, value_name = "ACTION")]
    after_publish: Option<String>,
    /// Send each row when it commits, even though a column asks for later
    #[arg(long, value_name = "yes", value_parser = ["yes"], num_args = 0..=1, default_missing_value = "yes")]
    ignore_delay: Option<String>,
}

impl Args {
    fn answers(&self) -> Answers {
        let guesses = &self.guesses;
        let given = [
            (Flag::Postgres, &self.postgres),
            (Flag::Kafka, &self.kafka),
            (Flag::Listen, &self.listen),
            (Flag::Table, &self.table),
            (Flag::Topic, &guesses.topic),
            (Flag::Key, &guesses.key),
            (Flag::Value, &guesses.value),
            (Flag::Id, &guesses.id),
            (Flag::Filter, &guesses.filter),
            (Flag::Partitioner, &guesses.partitioner),
            (Flag::Pending, &guesses.pending),
            (Flag::OrderBy, &guesses.order_by),
            (Flag::DeliverAt, &guesses.deliver_at),
            (Flag::AfterPublish, &guesses.after_publish),
            (Flag::IgnoreDelay, &guesses.ignore_delay),
        ];
        given.into_iter().filter_map(|(flag, answer)| Some((flag, answer.clone()?))).collect()
    }
}

pub(super) async fn execute(file: &ConfigFile, args: Args) -> anyhow::Result<()> {
    let path = file.path.as_path();
    if args.print_sql && path.exists() && args.from_debezium.is_none() && args.answers().is_empty() {
        return terminal::print(setup::script(&file.connect().await?, None).await?);
    }
    if path.exists() && !args.force && !args.print_sql {
        if !io::stdin().is_terminal() {
            return Err(usage(format!(
                "{} exists; pass --force to replace it, or --config for another file",
                path.display()
            )));
        }
        terminal::insist(&format!("Replace {}?", path.display()))?;
    }
    let mut plan = plan(&args, path).await?;
    if args.print_sql {
        let mut config = plan.config;
        // The password file is not written.
        config.postgres.database = plan.sql.server().clone();
        let deployment = Deployment::connect(Arc::new(config)).await?;
        return terminal::print(
            setup::script(&deployment, plan.needs_table.then_some(STANDARD_TABLE)).await?,
        );
    }
    keep_ids_apart(&mut plan).await?;
    write(&plan, path).await?;
    let json = serde_json::json!({
        "file": path.display().to_string(),
        "created_table": plan.needs_table,
        "settings": plan.findings,
        "notes": plan.notes,
        "unset_variables": plan.unset,
    });
    args.output.print(&json, report(&plan, file))
}

fn usage(message: impl ToString) -> anyhow::Error {
    Error::Config(message.to_string()).into()
}

/// Plans again after each answer, since one may settle or raise other questions.
async fn plan(args: &Args, path: &Path) -> anyhow::Result<Plan> {
    let read = |path: &Option<PathBuf>| path.as_deref().map(read_text).transpose().map_err(usage);
    let (connector, worker) = (read(&args.from_debezium)?, read(&args.worker)?);
    let mut answers = args.answers();
    loop {
        let attempt = async {
            let connector = connector.as_deref().map(|text| Connector::parse(text, worker.as_deref()));
            outboxd_init::plan(connector.transpose()?, &answers, path, fit).await
        };
        match attempt.await {
            Ok(plan) => return Ok(plan),
            Err(outboxd_init::Error::Unclear(questions)) if io::stdin().is_terminal() => {
                answers.insert(questions[0].flag, ask(&questions[0])?);
            }
            Err(outboxd_init::Error::Connect(error)) => return Err(Error::from(error).into()),
            Err(error @ outboxd_init::Error::Sql(_)) => return Err(error.into()),
            Err(error) => return Err(usage(error)),
        }
    }
}

/// Refuses what a first start would, short of the rights that a DBA may still have to grant.
async fn fit(sql: &Sql, config: &outboxd_config::Outbox) -> Result<Mapping, String> {
    let fitted = async {
        let outbox = Outbox::resolve(sql, config, &Fingerprint::default()).await?;
        checks::ensure_pending_ignores_clock(sql, &outbox).await?;
        checks::ensure_payload_is_inline(sql, &outbox).await?;
        Ok(outbox.config.mapping)
    };
    fitted.await.map_err(|error: Error| error.to_string())
}

/// A connector can capture several tables that count their ids through the same numbers.
async fn keep_ids_apart(plan: &mut Plan) -> anyhow::Result<()> {
    if plan.config.outboxes.len() < 2 {
        return Ok(());
    }
    let outboxes = Outboxes::resolve(&plan.sql, &plan.config, &Fingerprint::default()).await?;
    let clashes = ids::clashes(&plan.sql, &outboxes).await?;
    for (outbox, section) in outboxes.iter().zip(&mut plan.draft.outboxes) {
        if let Some(Clash { first, second, new_id }) =
            clashes.iter().find(|clash| *clash.second == *outbox.name)
        {
            section.set("id", Value::text(new_id), "the prefix keeps these ids apart from another table's");
            plan.notes.push(printable(&format!(
                "The ids of {second} get a prefix, since {first} counts through the same numbers and an inbox would \
                 drop events of one as repeats of the other."
            )));
        }
    }
    Ok(())
}

fn ask(question: &Question) -> anyhow::Result<String> {
    eprint!("{}\n{}: ", question.prompt(), question.flag);
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    let answer = answer.trim();
    let declined =
        answer.is_empty() || (question.flag == Flag::IgnoreDelay && !matches!(answer, "y" | "yes"));
    anyhow::ensure!(!declined, "cancelled; nothing was changed");
    Ok(answer.into())
}

/// The table is committed last, so that it is not left behind if the files cannot be written.
async fn write(plan: &Plan, path: &Path) -> anyhow::Result<()> {
    let execute = async |sql: &str| {
        let failed = |error| {
            Error::from(error).context("cannot create the standard table (see `outboxd init --print-sql`)")
        };
        if plan.needs_table { plan.sql.batch_execute(sql).await.map_err(failed) } else { Ok(()) }
    };
    execute(&format!("BEGIN; {STANDARD_TABLE}")).await?;
    if let Some(password) = &plan.password {
        let path = outboxd_init::password_file(path);
        // Removed first, since the mode applies only to a new file.
        fs::remove_file(&path).ok();
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path);
        let written = file.and_then(|mut file| file.write_all(password.expose_secret().as_bytes()));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    fs::write(path, plan.draft.to_string()).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(execute("COMMIT").await?)
}

fn report(plan: &Plan, file: &ConfigFile) -> String {
    let mut lines: Vec<_> = plan.findings.iter().map(ToString::to_string).collect();
    lines.extend((!lines.is_empty()).then(String::new));
    lines.extend(plan.needs_table.then(|| "Created table outbox.".to_owned()));
    lines.push(format!("Wrote {}:\n\n{}", file.path.display(), plan.draft));
    lines.extend(plan.previews.iter().map(ToString::to_string));
    lines.extend(plan.notes.iter().cloned());
    if !plan.unset.is_empty() {
        lines.push(format!("Set these environment variables: {}.", plan.unset.join(", ")));
    }
    let flag = file.flag().map(|flag| format!(" {flag}")).unwrap_or_default();
    let run = format!("`outboxd run{flag}`");
    let start = match (plan.needs_table, plan.skips_earlier_events()) {
        (true, _) => format!("then {run}"),
        (false, true) => {
            format!("then {run}, and stop any old relay only once it has caught up with that moment")
        }
        (false, false) => format!("stop any old relay, then {run}"),
    };
    lines.push(format!("Next: read the file, run `outboxd check{flag}`, {start}."));
    lines.join("\n")
}
