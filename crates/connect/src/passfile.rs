//! libpq's password file: lines of `host:port:database:user:password`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use secrecy::SecretString;

use crate::Failure;
use crate::options::{Host, Options, SOCKET_DIRECTORIES};

pub(crate) fn lookup(options: &Options, host: &Host) -> Result<SecretString, Failure> {
    let path = options.passfile.as_ref().filter(|path| path.is_file()).ok_or(Failure::NoPassword)?;
    let unusable = |reason: String| Failure::Passfile { path: path.clone(), reason };
    let metadata = fs::metadata(path).map_err(|error| unusable(error.to_string()))?;
    if metadata.permissions().mode() & 0o077 != 0 {
        return Err(unusable("others have access to it; run chmod 600 on it".into()));
    }
    let text = fs::read_to_string(path).map_err(|error| unusable(error.to_string()))?;
    let port = host.port.to_string();
    let find_for = |name| find(&text, [name, &port, &options.dbname, &options.user]);
    find_for(&host.name)
        .or_else(|| SOCKET_DIRECTORIES.contains(&&*host.name).then(|| find_for("localhost"))?)
        .map(SecretString::from)
        .ok_or(Failure::NoPassword)
}

fn find(text: &str, wanted: [&str; 4]) -> Option<String> {
    text.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#')).find_map(|line| {
        let fields = split(line);
        let matches = fields.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted);
        fields.into_iter().nth(4).filter(|_| matches)
    })
}

fn split(line: &str) -> Vec<String> {
    let (mut fields, mut field) = (Vec::new(), String::new());
    let mut chars = line.chars();
    while let Some(c) = chars.next() {
        match c {
            '\\' => field.push(chars.next().unwrap_or('\\')),
            ':' => fields.push(std::mem::take(&mut field)),
            c => field.push(c),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    use super::find;

    #[test]
    fn the_first_matching_line_wins() {
        let text = "\u{feff}db:5432:shop:ann:first\r\n#*:*:*:*:no\r\nshort:*\r\n\\:\\:1:*:*:*:a\\:b\\\\\r\n*:*:*:ann:last";
        assert_eq!(find(text, ["db", "5432", "shop", "ann"]).as_deref(), Some("first"));
        assert_eq!(find(text, ["::1", "5432", "shop", "ann"]).as_deref(), Some("a:b\\"));
        assert_eq!(find(text, ["short", "5433", "shop", "ann"]).as_deref(), Some("last"));
        assert_eq!(find(text, ["db", "5432", "shop", "bob"]), None);
    }
}
