//! Keeps the reference in docs/commands.md the same as the command line.

use std::fmt::Write;

use clap::{Arg, Command, CommandFactory};

use super::Cli;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/commands.md");
const START: &str =
    "<!-- From the command line's own help; OUTBOXD_BLESS=1 scripts/test reference rewrites it. -->\n";

fn describe(command: &Command, path: &str, page: &mut String) {
    let about = command.get_about().map(ToString::to_string).unwrap_or_default();
    writeln!(page, "\n## `{path}`\n\n{about}.").unwrap();
    let rows: Vec<_> = command.get_arguments().filter(|argument| !argument.is_hide_set()).map(row).collect();
    if !rows.is_empty() {
        writeln!(page, "\n| option | meaning |\n|---|---|\n{}", rows.join("\n")).unwrap();
    }
    for subcommand in command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
        describe(subcommand, &format!("{path} {}", subcommand.get_name()), page);
    }
}

fn row(argument: &Arg) -> String {
    let flag = argument.get_long().map(|long| format!("--{long}"));
    let value = argument.get_value_names().filter(|_| argument.get_action().takes_values());
    let usage: Vec<_> = flag.into_iter().chain(value.map(|names| names[0].to_string())).collect();
    let mut meaning = argument.get_help().map(ToString::to_string).unwrap_or_default();
    if let Some(variable) = argument.get_env() {
        write!(meaning, " [env: {}]", variable.display()).unwrap();
    }
    if let [default] = argument.get_default_values() {
        write!(meaning, " [default: {}]", default.display()).unwrap();
    }
    format!("| `{}` | {} |", usage.join(" ").replace('|', "\\|"), meaning.replace('|', "\\|"))
}

#[test]
fn the_reference_has_every_command_and_option() {
    let page = std::fs::read_to_string(PAGE).unwrap();
    let mut expected = format!("{}{START}", page.split(START).next().unwrap());
    describe(&Cli::command(), "outboxd", &mut expected);
    if std::env::var_os("OUTBOXD_BLESS").is_some() {
        std::fs::write(PAGE, &expected).unwrap();
    }
    assert_eq!(std::fs::read_to_string(PAGE).unwrap(), expected);
}
