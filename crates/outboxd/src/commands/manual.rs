//! `outboxd manual`: man pages and shell completions, for packaging.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

use super::Cli;

/// Where each shell looks, under a `share` folder.
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions"),
    (Shell::Zsh, "zsh/vendor-completions"),
    (Shell::Fish, "fish/vendor_completions.d"),
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A folder such as /usr/share or ~/.local/share
    share: PathBuf,
}

pub(crate) fn execute(Args { share }: Args) -> anyhow::Result<()> {
    write(&share).with_context(|| format!("cannot write under {share:?}"))
}

fn write(share: &Path) -> io::Result<()> {
    let folder = |name| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    clap_mangen::generate_to(Cli::command(), folder("man/man1")?)?;
    for (shell, name) in COMPLETIONS {
        clap_complete::generate_to(shell, &mut Cli::command(), "outboxd", folder(name)?)?;
    }
    Ok(())
}
