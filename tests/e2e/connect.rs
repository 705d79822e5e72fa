//! SQL and replication connections must both do what psql does with the same string.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use outboxd_connect::{Database, Error, Secret, Socket, describe, quote_ident, quote_literal};
use outboxd_tests::*;

use Expect::{Plain, Refused, Tls};

const PASSWORD: &str = "hunter2";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Expect<'a> {
    Plain,
    Tls,
    /// For good, with this in the message.
    Refused(&'a str),
}

/// A server of its own, and a user with an empty home and no variables.
struct Client {
    postgres: Postgres,
    home: Scratch,
    env: Vec<(&'static str, String)>,
}

impl Client {
    /// Each rule of `hba` names a role, which gets `PASSWORD`.
    fn with_rules(hba: &str) -> Self {
        let postgres = Postgres::start();
        for rule in hba.lines().filter(|rule| !rule.trim().is_empty()) {
            let role = rule.split_whitespace().nth(2).unwrap();
            let hash = if rule.ends_with("md5") { "md5" } else { "scram-sha-256" };
            postgres.admin().execute(&format!(
                "SET password_encryption = '{hash}'; CREATE ROLE {role} LOGIN REPLICATION PASSWORD '{PASSWORD}'"
            ));
        }
        postgres.hba(hba);
        let home = Scratch::default();
        Self { postgres, env: vec![("HOME", home.path().display().to_string())], home }
    }

    /// Names get `hostaddr`, so nothing is looked up.
    fn conninfo(&self, rest: &str) -> String {
        format!("host=db.test hostaddr=127.0.0.1 port={} dbname=postgres {rest}", self.postgres.port)
    }

    fn parse(&self, conninfo: &str) -> Result<Database, Error> {
        Database::parse_with(conninfo, |name| {
            self.env.iter().rfind(|set| set.0 == name).map(|set| set.1.clone())
        })
    }

    #[track_caller]
    fn expect(&self, rest: &str, expected: Expect) {
        self.expect_of(&self.conninfo(rest), expected);
    }

    #[track_caller]
    fn expect_of(&self, conninfo: &str, expected: Expect) {
        let uses_tls = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
        let mut psql = self.postgres.program("psql");
        psql.env_clear().envs(self.env.clone());
        if self.postgres.major_version() < 15 {
            // Its libpq ignores HOME.
            psql.env("PGPASSFILE", self.home.path().join(".pgpass"));
            psql.env("PGSSLROOTCERT", self.home.path().join(".postgresql/root.crt"));
        }
        let psql = psql.args(["-XAtw", "-c", uses_tls, conninfo]).output().unwrap();
        let wanted = match expected {
            Plain => "f\n",
            Tls => "t\n",
            Refused(_) => "",
        };
        assert_eq!(String::from_utf8_lossy(&psql.stdout), wanted, "psql disagrees on {conninfo}: {psql:?}");

        let database = self.parse(conninfo).unwrap();
        assert!(!format!("{database} {database:?}").contains(PASSWORD));
        let sql =
            block_on(database.sql("test")).map(|sql| block_on(sql.query_one(uses_tls, &[])).unwrap().get(0));
        let wire =
            block_on(database.replication("test", &[])).map(|wire| matches!(wire.socket, Socket::Tls(_)));
        for outcome in [sql, wire] {
            match (outcome, expected) {
                (Ok(false), Plain) | (Ok(true), Tls) => {}
                (Err(error), Refused(text)) => assert_fails(error, text, false),
                (outcome, _) => panic!("{conninfo}: expected {expected:?}, got {outcome:?}"),
            }
        }
    }
}

#[track_caller]
fn assert_fails(error: Error, text: &str, transient: bool) {
    assert!(error.to_string().contains(text), "no {text:?} in: {error}");
    assert_eq!(error.is_transient(), transient, "{error}");
    assert!(!format!("{error} {error:?}").contains(PASSWORD), "{error:?}");
}

#[track_caller]
fn assert_both_fail(database: &Database, text: &str, transient: bool) {
    assert_fails(block_on(database.sql("test")).unwrap_err(), text, transient);
    assert_fails(block_on(database.replication("test", &[])).unwrap_err(), text, transient);
}

fn parse(conninfo: &str) -> Database {
    Database::parse_with(conninfo, |_| None).unwrap()
}

#[test]
fn every_password_method_from_every_source() {
    let mut client = Client::with_rules(
        "host all scram 127.0.0.1/32 scram-sha-256
         host all hashed 127.0.0.1/32 md5
         host all clear 127.0.0.1/32 password
         local all socket scram-sha-256",
    );
    for user in ["scram", "hashed", "clear"] {
        client.expect(&format!("user={user} password={PASSWORD}"), Plain);
        client.expect(&format!("user={user} password={PASSWORD}x"), Refused("check the user and password"));
    }
    client.expect("user=scram", Refused("none is set"));
    client.expect("user=stranger", Refused("pg_hba.conf"));
    client.expect("user=postgres dbname=absent", Refused("check the database name"));

    let (directory, port) = (client.postgres.socket_dir().display().to_string(), client.postgres.port);
    let socket = format!("host={directory} port={port} dbname=postgres user=socket password={PASSWORD}");
    client.expect_of(&format!("{socket} sslmode=verify-full"), Plain);
    let encoded = directory.replace('/', "%2F");
    client.expect_of(&format!("postgres://socket:{PASSWORD}@{encoded}:{port}/postgres"), Plain);
    assert!(matches!(block_on(parse(&socket).replication("test", &[])).unwrap().socket, Socket::Unix(_)));

    let passfile =
        client.home.write(".pgpass", format!("other:*:*:*:no\r\ndb.test:{port}:*:scram:{PASSWORD}\r\n"));
    client.expect("user=scram", Refused("chmod 600"));
    fs::set_permissions(passfile, Permissions::from_mode(0o600)).unwrap();
    client.expect("user=scram", Plain);

    client.postgres.admin().execute(r"ALTER ROLE clear PASSWORD 'p@ss/w:r?d #%&''\é'");
    client.expect(r"user = clear password = 'p@ss/w:r?d #%&\'\\é'", Plain);
    client.expect_of(&client.postgres.admin().url_as(r"clear:p%40ss%2Fw:r?d%20#%25&'\%C3%A9"), Plain);

    client.env.extend([("PGHOST", "127.0.0.1".into()), ("PGPORT", port.to_string())]);
    client.env.extend([("PGUSER", "hashed".into()), ("PGPASSWORD", PASSWORD.into())]);
    client.expect_of("postgres", Plain);
    client.expect_of("postgresql:///postgres?password=wrong", Refused("password authentication failed"));
}

#[test]
fn every_sslmode_against_right_and_wrong_names_and_roots() {
    let mut client = Client::with_rules(
        "host all either 127.0.0.1/32 trust
         hostssl all only_tls 127.0.0.1/32 trust
         hostnossl all only_plain 127.0.0.1/32 trust",
    );
    client.expect("user=either", Plain);
    client.expect("user=either sslmode=require", Refused("the server offers none"));
    client.expect("user=only_tls sslmode=allow", Refused("pg_hba.conf"));

    let (authority, other) = (Authority::default(), Authority::default());
    client.postgres.enable_tls(&authority, "db.test");
    let (hba, distrust, rootless) =
        (Refused("pg_hba.conf"), Refused("not trusted"), Refused("set sslrootcert"));
    let [right, wrong] =
        [&authority, &other].map(|by| format!("user=either sslrootcert={}", by.root.display()));
    let misnamed = format!("{right} host=other.test");
    for (rest, outcomes) in [
        ("user=either", [Plain, Plain, Tls, Tls, rootless, rootless]),
        ("user=only_tls", [hba, Tls, Tls, Tls, rootless, rootless]),
        ("user=only_plain", [Plain, Plain, Plain, hba, rootless, rootless]),
        (&right, [Plain, Plain, Tls, Tls, Tls, Tls]),
        (&wrong, [Plain, Plain, Plain, distrust, distrust, distrust]),
        (&misnamed, [Plain, Plain, Tls, Tls, Tls, Refused("hostname mismatch")]),
    ] {
        let modes = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];
        for (mode, expected) in modes.into_iter().zip(outcomes) {
            client.expect(&format!("{rest} sslmode={mode}"), expected);
        }
    }

    // psql would go on without checking anything.
    let mistyped = client.conninfo("user=either sslmode=require sslrootcert=absent.crt");
    assert_both_fail(&parse(&mistyped), "absent.crt", false);
    assert_both_fail(&parse(&client.conninfo("user=either sslrootcert=system")), "not trusted", false);

    fs::create_dir(client.home.path().join(".postgresql")).unwrap();
    client.home.write(".postgresql/root.crt", fs::read(&authority.root).unwrap());
    client.env.push(("PGSSLMODE", "verify-full".into()));
    client.expect("user=either", Tls);
    client.expect("user=either host=127.0.0.1", Refused("IP address mismatch"));
    client.postgres.enable_tls(&authority, "127.0.0.1");
    client.expect("user=either host=127.0.0.1", Tls);
    client.postgres.enable_tls(&authority, "*.db.test");
    client.expect("user=either host=a.db.test", Tls);
    client.expect("user=either host=a.b.db.test", Refused("hostname mismatch"));
}

#[test]
fn client_certificates_and_channel_binding() {
    let client = Client::with_rules(
        "hostssl all certified 127.0.0.1/32 trust clientcert=verify-full
         host all scram 127.0.0.1/32 scram-sha-256
         host all clear 127.0.0.1/32 password
         host all trusted 127.0.0.1/32 trust",
    );
    let authority = Authority::default();
    client.postgres.enable_tls(&authority, "db.test");
    let with = |identity: &Identity| {
        let (cert, key) = (identity.certificate.display(), identity.key.display());
        format!("user=certified sslmode=require sslcert={cert} sslkey={key}")
    };
    let (identity, misnamed) = (authority.issue("certified"), authority.issue("someone"));
    client.expect(&with(&identity), Tls);
    client.expect(&with(&misnamed), Refused("authentication failed"));
    client.expect(&with(&Authority::default().issue("certified")), Refused("sslcert"));
    client.expect("user=certified sslmode=require", Refused("requires a valid client certificate"));
    client.expect(&format!("{} sslkey={}", with(&identity), misnamed.key.display()), Refused("mismatch"));

    let key = openssl::pkey::PKey::private_key_from_pem(&fs::read(&identity.key).unwrap()).unwrap();
    let cipher = openssl::symm::Cipher::aes_128_cbc();
    fs::write(&identity.key, key.private_key_to_pem_pkcs8_passphrase(cipher, PASSWORD.as_bytes()).unwrap())
        .unwrap();
    client.expect(&format!("{} sslpassword={PASSWORD}", with(&identity)), Tls);
    client.expect(&format!("{} sslpassword=wrong", with(&identity)), Refused("sslpassword"));

    let unbound = Refused("channel_binding=require needs");
    for (rest, expected) in [
        ("user=scram", Tls),
        ("user=scram channel_binding=disable", Tls),
        ("user=scram sslmode=disable", unbound),
        ("user=clear", unbound),
        ("user=trusted", unbound),
    ] {
        client.expect(&format!("password={PASSWORD} channel_binding=require {rest}"), expected);
    }
}

#[test]
fn a_rotated_password_is_read_at_the_next_connection() {
    let client = Client::with_rules("host all scram 127.0.0.1/32 scram-sha-256");
    let file = client.home.path().join("password");
    let sources = [Secret::File(file.clone()), Secret::Command(format!("cat {}", file.display()))];
    let databases =
        sources.map(|source| parse(&client.conninfo("user=scram password=old")).with_password(source));
    for password in ["first", "second"] {
        client.postgres.admin().execute(&format!("ALTER ROLE scram PASSWORD '{password}'"));
        fs::write(&file, format!("{password}\n")).unwrap();
        for database in &databases {
            let sql = block_on(database.sql("test")).unwrap();
            block_on(sql.server().replication("test", &[])).unwrap();
        }
    }
}

#[test]
fn both_kinds_pass_over_standbys_and_dead_hosts_and_follow_a_promotion() {
    let primary = Postgres::start();
    let standby = primary.standby().start();
    let hosts = format!("127.0.0.1:{},{},{}", free_port(), standby.address(), primary.address());
    let database = parse(&format!("postgres://postgres@{hosts}/postgres"));
    let reaches = |server: &Postgres| {
        let sql = block_on(database.sql("test")).unwrap();
        assert_eq!(sql.server().to_string(), format!("postgres@{}/postgres", server.address()));
        assert_eq!(sql.version(), server.admin().value::<u32>("SHOW server_version_num"));
        let wire = block_on(database.replication("chosen", &[])).unwrap();
        let sender = format!(
            "pg_stat_replication WHERE application_name = 'chosen' AND pid = {}",
            wire.walsender.pid()
        );
        assert_eq!(server.admin().count(&sender), 1);
    };
    reaches(&primary);
    primary.stop();
    assert_both_fail(&database, "it is a standby", true);
    standby.promote();
    reaches(&standby);
}

#[test]
fn settings_are_pinned_over_those_of_the_user_role_and_database() {
    let f = Fixture::empty();
    let name = &f.name;
    f.db.execute(&format!(
        "CREATE ROLE {name} LOGIN;
         ALTER ROLE {name} SET TimeZone = 'Asia/Tokyo';
         ALTER DATABASE {name} SET DateStyle = 'German';
         ALTER DATABASE {name} SET bytea_output = 'escape';
         ALTER DATABASE {name} SET default_transaction_isolation = 'serializable'"
    ));
    let url = format!("{}?options=-c%20extra_float_digits%3D-5%20-c%20work_mem%3D7MB", f.db.url_as(name));
    let sql = block_on(parse(&url).sql("test")).unwrap();
    let text = r#"it's a \ "test""#;
    let values = format!(
        "SELECT concat_ws('|', to_timestamp(0), 'a'::bytea, pi(), current_setting('transaction_isolation'),
                          current_setting('work_mem'), {}) AS {}",
        quote_literal(text),
        quote_ident(text)
    );
    assert_eq!(
        block_on(sql.query_one(&values, &[])).unwrap().get::<_, &str>(text),
        format!(r"1970-01-01 00:00:00+00|\x61|3.141592653589793|read committed|7MB|{text}")
    );

    let raise = "DO $$ BEGIN RAISE E'two\\nlines' USING DETAIL = 'a row', HINT = 'mend it'; END $$";
    assert_eq!(describe(&block_on(sql.batch_execute(raise)).unwrap_err()), r"two\nlines (hint: mend it)");

    assert_fails(block_on(parse(&url).replication("test", &[])).unwrap_err(), "REPLICATION", false);
    let unusable = block_on(parse(&f.db.url()).replication("test", &[("wal_sender_timeout", "not a time")]));
    assert_fails(unusable.unwrap_err(), r#""not a time""#, false);

    f.db.execute(&format!("ALTER ROLE {name} CONNECTION LIMIT 1"));
    assert_fails(block_on(parse(&url).sql("test")).unwrap_err(), "too many connections", true);
    drop(sql);
    f.db.wait_until(&format!("NOT EXISTS (SELECT FROM pg_stat_activity WHERE usename = '{name}')"));
}

#[test]
fn a_silent_or_foreign_server_is_given_up_on() {
    let proxy = Postgres::shared().proxy();
    let database = parse(&format!("postgres://postgres@{}/postgres?connect_timeout=1", proxy.address()));
    proxy.stall();
    assert_both_fail(&database, "no login within 1s", true);

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let server = std::thread::spawn(move || {
        for mut stream in listener.incoming().take(4).flatten() {
            stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
            let _ = stream.read_to_end(&mut Vec::new());
        }
    });
    for mode in ["disable", "prefer"] {
        let database = parse(&format!("postgres://postgres@{address}/postgres?sslmode={mode}"));
        assert_both_fail(&database, "not the Postgres protocol", false);
    }
    server.join().unwrap();
}

#[test]
fn a_pooler_is_named_whether_it_refuses_or_strips_parameters() {
    let f = Fixture::empty();
    for ignored in ["extra_float_digits", "options,replication"] {
        let (_pooler, url) = f.pgbouncer(ignored);
        assert_both_fail(&parse(&url), "use a direct connection", false);
        f.config().set("postgres.url", url).run(&["run"]).exited(2).says("use a direct connection");
    }
}

#[test]
fn a_newer_server_takes_direct_tls_and_loses_its_transaction_timeout() {
    let postgres = Postgres::builder().version(18).setting("transaction_timeout", "1min").start();
    postgres.enable_tls(&Authority::default(), "db.test");
    let client = Client { postgres, home: Scratch::default(), env: Vec::new() };
    let direct = "user=postgres sslmode=require sslnegotiation=direct";
    client.expect(direct, Tls);
    let sql = block_on(parse(&client.conninfo(direct)).sql("test")).unwrap();
    assert_eq!(block_on(sql.query_one("SHOW transaction_timeout", &[])).unwrap().get::<_, &str>(0), "0");
}
