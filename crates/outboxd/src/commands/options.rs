//! The options that several commands share.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::Arc;

use outboxd_base::Error;
use outboxd_config::Config;
use outboxd_relay::Deployment;
use serde::Serialize;

use crate::terminal;

const DEFAULT_FILE: &str = "outboxd.toml";

#[derive(clap::Args)]
pub(super) struct ConfigFile {
    /// The configuration file
    #[arg(
        long = "config",
        short = 'c',
        value_name = "FILE",
        global = true,
        env = "OUTBOXD_CONFIG",
        default_value = DEFAULT_FILE
    )]
    pub(super) path: PathBuf,
}

impl ConfigFile {
    pub(super) fn load(&self) -> Result<Arc<Config>, Error> {
        Config::load(&self.path).map(Arc::new).map_err(|error| Error::Config(error.to_string()))
    }

    pub(super) async fn connect(&self) -> Result<Deployment, Error> {
        Deployment::connect(self.load()?).await
    }

    /// What a suggested command needs in order to use this file too.
    pub(super) fn flag(&self) -> Option<String> {
        (self.path.as_os_str() != DEFAULT_FILE).then(|| format!("--config={}", self.path.display()))
    }
}

#[derive(clap::Args, Clone, Copy)]
pub(super) struct Consent {
    /// Do not ask first
    #[arg(long)]
    pub(super) yes: bool,
}

impl Consent {
    /// Asks before publishing again or destroying. Without a terminal, only `--yes` will do.
    pub(super) fn confirm(self, question: &str) -> anyhow::Result<()> {
        if self.yes {
            return Ok(());
        }
        if !io::stdin().is_terminal() {
            let advice = format!("{question} There is no terminal to ask on, so pass --yes");
            return Err(Error::Config(advice).into());
        }
        terminal::insist(question)
    }
}

#[derive(clap::Args, Clone, Copy)]
pub(super) struct Output {
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub(super) json: bool,
}

impl Output {
    /// Prints one of two forms of a result.
    pub(super) fn print(self, json: &impl Serialize, text: impl Display) -> anyhow::Result<()> {
        if self.json { terminal::print_json(json) } else { terminal::print(text) }
    }
}
