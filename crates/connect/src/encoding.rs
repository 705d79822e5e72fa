//! Learns the database's encoding.
//!
//! The characters come from Postgres's own `convert`. Libraries follow the web's or glibc's tables, which
//! differ from it, and a key that is converted differently no longer finds its row.

use outboxd_decoder::Encoding;
use parking_lot::Mutex;
use tokio_postgres::{Client, Error, SimpleQueryMessage};

/// Converting every character of a large encoding takes Postgres up to a second, so it is done once.
static KNOWN: Mutex<Vec<Encoding>> = Mutex::new(Vec::new());

/// Has Postgres convert every character that the database can hold. Beyond single bytes, those are the
/// two-byte codes of EUC, alone or after a shift.
const CHARACTERS: &str = r"DO $$
    DECLARE
        width int := pg_encoding_max_length(pg_char_to_encoding(getdatabaseencoding()));
        code bytea;
        pairs text[] := '{}';
    BEGIN
        FOR code IN
            WITH high AS (SELECT n, decode(to_hex(n), 'hex') AS byte FROM generate_series(128, 255) n)
            SELECT byte FROM high WHERE width = 1
            UNION ALL SELECT decode(shift, 'hex') || a.byte || b.byte
            FROM unnest(string_to_array(',8f,8ea1,8ea2,8ea3,8ea4,8ea5,8ea6,8ea7', ',')) shift, high a, high b
            WHERE length(shift) / 2 + 2 <= width AND (a.n > 160 OR a.n = 142 AND shift = '') AND b.n > 160
        LOOP
            BEGIN
                pairs := array_append(pairs,
                    encode(code, 'hex') || '=' || encode(convert(code, getdatabaseencoding(), 'UTF8'), 'hex'));
            EXCEPTION WHEN data_exception THEN
            END;
        END LOOP;
        PERFORM set_config('outboxd.characters', array_to_string(pairs, ' '), true);
    END $$; SHOW outboxd.characters";

/// `None` for UTF8.
pub async fn server_encoding(sql: &Client) -> Result<Option<Encoding>, Error> {
    let name: String = sql.query_typed_one("SHOW server_encoding", &[]).await?.try_get(0)?;
    if name != "UTF8" && KNOWN.lock().iter().all(|encoding| *encoding.name != name) {
        for message in sql.simple_query(CHARACTERS).await? {
            if let SimpleQueryMessage::Row(row) = message {
                KNOWN.lock().push(Encoding::new(&name, row.try_get(0)?.unwrap_or_default()));
            }
        }
    }
    Ok(KNOWN.lock().iter().find(|encoding| *encoding.name == name).cloned())
}
