//! Translates a Debezium outbox connector.
//!
//! Every setting gets a verdict. Where records would differ from Debezium's in a way that docs/replace-debezium.md
//! does not list, the translation is refused.

mod connection;
mod encoding;
mod leftovers;
mod router;
mod scope;
mod settings;

pub(crate) use connection::Secrets;
use router::EventRouter;
use settings::Settings;
pub use settings::{Finding, Translation};

use crate::{Answers, Draft, Error, Flag, Table, Value, answers};

/// What the database holds.
#[derive(Debug, Clone, Default)]
pub struct Surroundings {
    /// Every table that is not a partition, without samples.
    pub tables: Vec<Table>,
    /// The connector's slot, if it exists.
    pub slot: Option<Slot>,
    pub publication_exists: bool,
}

#[derive(Debug, Clone)]
pub struct Slot {
    pub plugin: String,
}

/// A connector whose connection is translated. The rest needs a look at its database.
pub struct Connector {
    settings: Settings,
    router: EventRouter,
    router_name: String,
    decodes_messages: bool,
    pub slot: String,
    pub publication: String,
    pub draft: Draft,
    pub(crate) secrets: Secrets,
}

impl Connector {
    pub fn parse(connector: &str, worker: Option<&str>) -> Result<Self, Error> {
        let worker = worker.map(|text| settings::parse(text, "worker")).transpose()?;
        let mut settings =
            Settings::new(settings::parse(connector, "connector")?, worker.unwrap_or_default());
        let class = settings.take_or("connector.class", "");
        if !class.trim_end_matches("Connector").ends_with("Postgres") {
            return Err(Error::Unfit(if class.is_empty() {
                "the connector file has no connector.class; give the JSON from GET /connectors/NAME, or a .properties file".into()
            } else {
                format!(
                    "connector.class is {class:.80?}, not io.debezium.connector.postgresql.PostgresConnector"
                )
            }));
        }
        let (router_name, decodes_messages) = transforms(&mut settings);
        let Some(router_name) = router_name else {
            settings.refuse(
                "transforms",
                "it has no io.debezium.transforms.outbox.EventRouter, so this is no outbox connector",
            );
            return Err(Error::Refused(settings.findings()));
        };
        let (mut draft, mut secrets) = (Draft::default(), Secrets::new());
        connection::postgres(&mut settings, &mut draft, &mut secrets);
        connection::kafka(&mut settings, &mut draft, &mut secrets);
        let on_worker =
            settings.take_from_worker("exactly.once.source.support").is_some_and(|it| it == "enabled");
        if settings.take_or("exactly.once.support", "") == "required" || on_worker {
            draft.top.set("delivery", Value::text("exactly-once"), "");
        }
        Ok(Self {
            router: EventRouter::read(&mut settings, &router_name),
            slot: settings.take_or("slot.name", "debezium"),
            publication: settings.take_or("publication.name", "dbz_publication"),
            settings,
            router_name,
            decodes_messages,
            draft,
            secrets,
        })
    }

    fn ensure_translatable(&self) -> Result<Vec<Finding>, Error> {
        let findings = self.settings.findings();
        if findings.iter().any(|it| it.verdict == Translation::Refused) {
            Err(Error::Refused(findings))
        } else {
            Ok(findings)
        }
    }

    /// Completes the draft. An answer to `--table` must be the table's name as [`Table`] has it.
    pub fn translate(&mut self, database: &Surroundings, answers: &Answers) -> Result<Vec<Finding>, Error> {
        let Self { settings, router, router_name, .. } = self;
        let chosen = answers.get(&Flag::Table).map(String::as_str);
        let tables = scope::outboxes(settings, router, router_name, &database.tables, chosen);
        let prefixes = scope::message_prefixes(settings, self.decodes_messages);
        if tables.is_empty() && prefixes.is_empty() {
            let text = "no table that the connector captures has the router's columns: which is the outbox?";
            return Err(Error::Unclear(vec![Flag::Table.ask(text, "public.outbox")]));
        }
        scope::ensure_columns_untouched(settings, router, &tables);
        let pending = self.starting_point(database, answers.contains_key(&Flag::Pending));

        let of_tables = tables.iter().map(|table| {
            let mut section = self.router.table_section(table)?;
            if let Some(pending) = pending {
                section.set(
                    "pending",
                    Value::text(pending.to_string()),
                    "from snapshot.mode, as no slot is adopted",
                );
            }
            if pending == Some(true) {
                section.set("order_by", Value::text("ctid"), "the order of a snapshot");
            }
            answers::apply(answers, &mut section);
            Ok(section)
        });
        self.draft.outboxes.clear();
        for section in of_tables.chain(prefixes.iter().map(|prefix| self.router.message_section(prefix))) {
            match section {
                Ok(section) => self.draft.outboxes.push(section),
                Err((setting, detail)) => self.settings.refuse(&setting, detail),
            }
        }
        leftovers::judge(&mut self.settings, &format!("transforms.{}.", self.router_name));
        self.ensure_translatable()
    }

    /// Adopts the slot, or else says whether existing rows are to be sent.
    fn starting_point(&mut self, database: &Surroundings, user_decides: bool) -> Option<bool> {
        const MODE: &str = "snapshot.mode";
        const DROP: &str = "slot.drop.on.stop";
        let settings = &mut self.settings;
        let mode = settings.take_or(MODE, "initial").to_lowercase();
        let dropped_on_stop = settings.take_flag(DROP);
        match &database.slot {
            Some(slot) if slot.plugin == "pgoutput" && !dropped_on_stop => {
                if !database.publication_exists {
                    settings.refuse(
                        "publication.name",
                        "the slot exists but this publication does not, so it cannot be read",
                    );
                }
                let comment = "adopted: stop the connector before `outboxd run`";
                self.draft.postgres.set("slot", Value::text(&self.slot), comment);
                self.draft.postgres.set("publication", Value::text(&self.publication), "");
                settings.note(
                    MODE,
                    Translation::WithoutEffect,
                    "the slot is adopted, so existing rows count as sent",
                );
                return None;
            }
            Some(_) if !user_decides => settings.refuse(
                if dropped_on_stop { DROP } else { "plugin.name" },
                "only a pgoutput slot that outlives the connector can be adopted; \
                 give --pending false, and start outboxd before stopping the connector",
            ),
            Some(_) => {
                settings.note("slot.name", Translation::WithoutEffect, "outboxd makes a slot of its own")
            }
            None => {
                let detail =
                    format!("this database has no slot {} to adopt, so the first start makes one", self.slot);
                settings.note("slot.name", Translation::Translated, detail);
                for (key, name) in [("slot", &self.slot), ("publication", &self.publication)] {
                    if settings.connector.contains_key(&format!("{key}.name")) {
                        self.draft.postgres.set(key, Value::text(name), "");
                    }
                }
            }
        }
        let partial = ["snapshot.select.statement.overrides", "snapshot.include.collection.list"];
        let partial = partial.into_iter().find(|key| settings.connector.contains_key(*key));
        match (mode.as_str(), partial) {
            _ if user_decides => {}
            ("no_data" | "never" | "schema_only", _) => return Some(false),
            ("initial" | "always" | "when_needed" | "exported", None) => {
                settings.note(
                    MODE,
                    Translation::Translated,
                    "the first start sends every row now in the table; --pending false skips them",
                );
                return Some(true);
            }
            _ => settings
                .refuse(partial.unwrap_or(MODE), "say with --pending which existing rows are to be sent"),
        }
        None
    }
}

/// The event router's name in the chain, and whether messages are decoded for it.
fn transforms(settings: &mut Settings) -> (Option<String>, bool) {
    let (mut router, mut decodes_messages) = (None, false);
    for name in settings.take_list("transforms") {
        let key = format!("transforms.{name}.type");
        match settings.take_or(&key, "").as_str() {
            "io.debezium.transforms.outbox.EventRouter" if router.is_none() => router = Some(name),
            class if class.ends_with(".DecodeLogicalDecodingMessageContent") && router.is_none() => {
                decodes_messages = true
            }
            _ => settings.refuse(
                &key,
                "this transform may change records; remove it here, then give its effect in outboxd.toml",
            ),
        }
    }
    (router, decodes_messages)
}
