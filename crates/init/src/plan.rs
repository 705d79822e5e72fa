//! Works out what `init` is to write, changing nothing.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use outboxd_config::{Config, Outbox, Source};
use outboxd_connect::{Database, Sql};
use outboxd_router::{Mapping, printable};
use regex::Regex;
use secrecy::SecretString;

use crate::debezium::Secrets;
use crate::{
    Answers, Connector, Draft, Error, Finding, Flag, Preview, Section, Table, Value, answers, guess, survey,
};

const URL: &str = "DATABASE_URL";
const BROKERS: &str = "KAFKA_BROKERS";

pub struct Plan {
    pub draft: Draft,
    /// The draft as `run` will read it.
    pub config: Config,
    pub sql: Sql,
    /// For the [`password_file`].
    pub password: Option<SecretString>,
    /// The database has no outbox, and the draft is for the standard table.
    pub needs_table: bool,
    /// What the user might overlook in the draft.
    pub notes: Vec<String>,
    pub findings: Vec<Finding>,
    pub previews: Vec<Preview>,
    /// Variables that the draft refers to and the environment lacks.
    pub unset: Vec<String>,
}

impl Plan {
    /// Whether an event that commits before the first start is left to the old relay.
    pub fn skips_earlier_events(&self) -> bool {
        let skips =
            |outbox: &Outbox| matches!(outbox.source, Source::Messages(_)) || outbox.has_nothing_pending();
        self.config.postgres.slot.is_none() && self.config.outboxes.iter().any(skips)
    }
}

/// Where a password from the command line goes, so that the configuration can be shared.
pub fn password_file(config: &Path) -> PathBuf {
    config.with_added_extension("password")
}

/// `path` is where the file will be written. `fit` refuses an outbox that the relay would refuse, and
/// otherwise gives the mapping that the relay would use.
pub async fn plan(
    mut connector: Option<Connector>,
    answers: &Answers,
    path: &Path,
    fit: impl AsyncFn(&Sql, &Outbox) -> Result<Mapping, String>,
) -> Result<Plan, Error> {
    let (mut draft, secrets) =
        connector.as_ref().map(|it| (it.draft.clone(), it.secrets.clone())).unwrap_or_default();
    let password = servers(&mut draft, answers, path)?;
    let database = match answers.get(&Flag::Postgres) {
        Some(url) => Database::parse(url)?,
        None => database(&draft, &secrets)?,
    };
    let sql = database.sql("outboxd init").await?;
    let mut answers = answers.clone();
    let chosen = match answers.remove(&Flag::Table) {
        Some(typed) => Some(survey::resolve(&sql, &typed).await?.ok_or(typed)),
        None => None,
    };
    let (mut findings, mut notes, mut needs_table) = (Vec::new(), Vec::new(), false);
    let mut tables;
    if let Some(connector) = &mut connector {
        let surroundings = survey::surroundings(&sql, &connector.slot, &connector.publication).await?;
        answers.extend(
            chosen
                .transpose()
                .map_err(|typed| no_such_table(&typed, &surroundings.tables))?
                .map(|it| (Flag::Table, it)),
        );
        connector.draft = draft;
        findings = connector.translate(&surroundings, &answers)?;
        (draft, tables) = (connector.draft.clone(), surroundings.tables);
    } else {
        tables = survey::tables(&sql).await?;
        let schema: Option<String> = sql.query_one("SELECT quote_ident(current_schema())", &[]).await?.get(0);
        let schema = schema.unwrap_or("public".into());
        match choose(&tables, chosen, &format!("{schema}.outbox"))? {
            Some(index) => {
                survey::sample(&sql, &mut tables[index]).await?;
                survey::read_statuses(&sql, &mut tables[index]).await?;
                let section = guess(&tables[index], &answers)?;
                if !section.has("key") && !answers.contains_key(&Flag::Key) {
                    notes.push("No column looks like a key, so events are not kept in order; set `key` if they must be.".into());
                }
                draft.outboxes.push(section);
            }
            None => {
                let others = guess::possible_outboxes(&tables).join(", ");
                if !others.is_empty() {
                    notes.push(printable(&format!(
                        "The new table stands beside {others}, whose rows are not relayed."
                    )));
                }
                draft.outboxes.push(standard(&schema, &answers));
                needs_table = true;
            }
        }
    }
    if let Some(address) = answers.get(&Flag::Listen).filter(|address| *address != "none") {
        draft.http.set(
            "listen",
            Value::text(address),
            "health checks and metrics; each relay on a host needs its own port",
        );
    }
    let config = parse(&draft, &secrets)?;
    let mut previews = Vec::new();
    for outbox in &config.outboxes {
        let is_source =
            |table: &&mut Table| matches!(&outbox.source, Source::Table(name) if *name == table.name);
        let Some(table) = tables.iter_mut().find(is_source) else { continue };
        if connector.is_some() {
            survey::sample(&sql, table).await?;
        }
        let pending = survey::count_pending(&sql, &table.name, outbox).await?;
        let mapping = fit(&sql, outbox).await.map_err(Error::Unfit)?;
        previews.push(Preview::new(table, &mapping, pending)?);
        if pending == Some(0) && !table.samples.is_empty() && !outbox.has_nothing_pending() {
            notes.push(
                "`pending` matches none of the table's rows. That is right only if all have been sent."
                    .into(),
            );
        }
    }
    let unset = draft.variables().into_iter().filter(|name| env::var_os(name).is_none()).collect();
    Ok(Plan { draft, config, sql, password, needs_table, notes, findings, previews, unset })
}

/// A flag comes first, then the connector, then the environment. Gives a password taken out of the flag.
fn servers(draft: &mut Draft, answers: &Answers, path: &Path) -> Result<Option<SecretString>, Error> {
    match answers.get(&Flag::Kafka) {
        Some(brokers) => draft.kafka.set("brokers", Value::text(brokers), ""),
        None if draft.kafka.has("brokers") => {}
        None => draft.kafka.set("brokers", Value::variable(BROKERS), ""),
    }
    let Some(url) = answers.get(&Flag::Postgres) else {
        if !draft.postgres.has("url") {
            draft.postgres.set("url", Value::variable(URL), "");
        }
        return Ok(None);
    };
    draft.postgres = Section::default();
    let password_in = |url: &str| {
        Database::parse_with(url, |name| (name == "PGUSER").then(|| "any".into()))
            .map(|it| it.password().cloned())
    };
    let password = password_in(url)?;
    let bare = if password.is_some() { without_password(url) } else { url.clone() };
    if password_in(&bare).is_ok_and(|left| left.is_none()) {
        draft.postgres.set("url", Value::text(bare), "");
    } else {
        return Err(Error::Unfit(format!(
            "the password cannot be kept out of the file; pass the URL in {URL} instead"
        )));
    }
    if let (Some(_), Some(name)) = (&password, password_file(path).file_name()) {
        draft.postgres.set(
            "password_file",
            Value::text(name.to_string_lossy()),
            "keep it out of version control",
        );
    }
    Ok(password)
}

fn without_password(conninfo: &str) -> String {
    static PASSWORD: LazyLock<Regex> = LazyLock::new(|| {
        let (login, query) =
            (r"^(\s*postgres(?:ql)?://[^:/]*):[^/]*(@)", r"(\?)password=[^&]*&?|&password=[^&]*");
        let keyword = r"(?:^|\s)password\s*=\s*(?:'(?:\\.|[^'\\])*'|(?:\\.|[^\s\\])*)";
        Regex::new(&[login, query, keyword].join("|")).expect("a valid pattern")
    });
    PASSWORD.replace_all(conninfo, "$1$2$3").trim().trim_end_matches('?').into()
}

/// Reads the draft as `run` would, with a stand-in for each variable that is not set yet.
fn parse(draft: &Draft, secrets: &Secrets) -> Result<Config, Error> {
    let referenced = draft.variables();
    let variable = |name: &str| {
        let known = secrets.get(name).cloned().or_else(|| env::var(name).ok());
        known.or_else(|| referenced.contains(name).then(|| "unset".into()))
    };
    Config::parse_with(&draft.to_string(), Path::new(""), &variable)
        .map_err(|error| Error::Unfit(error.message))
}

fn database(draft: &Draft, secrets: &Secrets) -> Result<Database, Error> {
    let mut probe = Draft { postgres: draft.postgres.clone(), ..Draft::default() };
    if let Some(name) =
        probe.variables().iter().find(|name| !secrets.contains_key(*name) && env::var_os(name).is_none())
    {
        let question = Flag::Postgres
            .ask(format!("{name} is not set: where is the database?"), "postgres://user@host/db");
        return Err(Error::Unclear(vec![question]));
    }
    probe.kafka = draft.kafka.clone();
    probe.outboxes.push(standard("public", &Answers::new()));
    Ok(parse(&probe, secrets)?.postgres.database)
}

/// The outbox's place in `tables`, or `None` where the `standard` table is to be created.
/// `chosen` is the table that `--table` names, or the name as typed if there is none.
fn choose(
    tables: &[Table],
    chosen: Option<Result<String, String>>,
    standard: &str,
) -> Result<Option<usize>, Error> {
    let position = |name: &str| tables.iter().position(|table| table.name == name);
    let ask = |text, example| Err(Error::Unclear(vec![Flag::Table.ask(text, example)]));
    let possible = guess::possible_outboxes(tables);
    match (chosen, guess::likely_outboxes(tables).as_slice()) {
        (Some(Err(typed)), _) if typed == standard => Ok(None),
        // The bare name may be meant for a table in another schema, or for one with a capital letter.
        (Some(Err(typed)), _) if typed == "outbox" && possible.is_empty() => Ok(None),
        (Some(Err(typed)), _) if typed == "outbox" => Err(Error::Unfit(format!(
            "{} To create a new one, pass --table {standard}",
            no_such_table(&typed, tables)
        ))),
        (Some(Ok(name) | Err(name)), _) => {
            position(&name).map(Some).ok_or_else(|| no_such_table(&name, tables))
        }
        (None, []) if possible.is_empty() => Ok(None),
        (None, []) => {
            let names = possible.join(", ");
            ask(
                format!("{names} may be an outbox: which table is meant ({standard} creates a new one)?"),
                possible[0],
            )
        }
        (None, [only]) => Ok(position(only)),
        (None, several) => ask(format!("which of {} is meant?", several.join(", ")), several[0]),
    }
}

fn no_such_table(typed: &str, tables: &[Table]) -> Error {
    let bare = typed.rsplit('.').next().unwrap_or(typed).to_lowercase();
    let mut near = guess::possible_outboxes(tables);
    near.extend(
        tables.iter().map(|table| table.name.as_str()).filter(|name| name.to_lowercase().contains(&bare)),
    );
    let advice = near
        .last()
        .map_or("leave out --table to create the standard one".into(), |name| format!("is it {name}?"));
    Error::Unfit(printable(&format!("--table {typed}: this database has no such table; {advice}")))
}

fn standard(schema: &str, answers: &Answers) -> Section {
    let mut section = Section::default();
    for (key, text, comment) in [
        ("table", format!("{schema}.outbox").as_str(), ""),
        ("topic", "{event_type}", ""),
        ("key", "{aggregate_id}", "events that share it stay in order"),
        ("headers_from", "headers", "each member becomes a header"),
        ("pending", "published_at IS NULL", "the rows that are still to be sent"),
        ("order_by", "created_at", ""),
    ] {
        section.set(key, Value::text(text), comment);
    }
    section.set("after_publish", Value::table([("set", Value::text("published_at = now()"))]), "");
    section.set("prune", Value::pruning("published_at"), "deletes delivered rows after a while");
    let marks = answers.get(&Flag::AfterPublish).is_none_or(|action| action != "keep");
    if marks && !answers.contains_key(&Flag::Pending) && !answers.contains_key(&Flag::IgnoreDelay) {
        section.set("deliver_at", Value::text("deliver_at"), "a row waits until this time");
    }
    answers::apply(answers, &mut section);
    section
}
