//! Connection strings, without a server.

use outboxd_connect::{Database, Error};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn parse(conninfo: &str) -> Result<Database, Error> {
    let env = [("PGHOST", "envhost"), ("PGUSER", "envuser")];
    Database::parse_with(conninfo, |name| env.iter().find(|set| set.0 == name).map(|set| set.1.into()))
}

#[test]
fn both_syntaxes_fill_their_gaps_from_the_environment() {
    for (conninfo, meaning) in [
        ("", "envuser@envhost:5432/envuser"),
        ("shop\r\n", "envuser@envhost:5432/shop"),
        ("postgresql://", "envuser@envhost:5432/envuser"),
        ("postgres://ann:p@ss@db/my%20shop", "ann@db:5432/my shop"),
        ("postgres://a:1,[::1],[::2]:3/shop?ssl=true", "envuser@a:1,[::1]:5432,[::2]:3/shop"),
        ("postgres://a/shop?host=/run/pg&port=6&user=ann@corp", "ann@corp@/run/pg:6/shop"),
        ("host=a,b port=6\n dbname = 'my shop'user=a\\ b", "a b@a:6,b:6/my shop"),
        ("host='' hostaddr=192.0.2.1 password=a://b", "envuser@192.0.2.1:5432/envuser"),
    ] {
        assert_eq!(parse(conninfo).unwrap().to_string(), meaning, "{conninfo}");
    }
}

#[test]
fn mistakes_are_named_without_the_password() {
    for (conninfo, advice) in [
        ("postgres://db/shop?sslmod=require", "did you mean `sslmode`"),
        ("postgres://ann:hunter2@db/shop?schema=public", "unknown keyword `schema`"),
        ("jdbc:postgresql://db/shop?password=hunter2", "must start with postgres://"),
        ("postgres://ann:12/hunter2@db/shop", "percent-encode"),
        ("postgres://ann:hunter2%@db/shop", "percent-encode"),
        ("postgres://ann:hunter2/shop", "port must be a number"),
        ("postgres://db/shop?password=a&hunter2=b", "part of the password"),
        ("password=a hunter2 host=db", "part of the password"),
        ("password='hunter2", "closing quote"),
        ("Host=db;Username=ann;Password=hunter2", "did you mean `host`"),
        ("host=db;password=hunter2", "separate keywords with spaces"),
        ("host=ann:hunter2@db", "separate keywords with spaces"),
        ("sslmode=hunter2", "one of: disable, allow"),
        ("sslrootcert=system sslmode=require", "needs sslmode=verify-full"),
        ("host=a,b,c port=1,2", "one for each"),
        ("target_session_attrs=standby", "one of: any, primary"),
        ("service=shop", "not supported"),
    ] {
        let error = parse(conninfo).unwrap_err();
        let shown = format!("{error} {error:?}");
        assert!(shown.contains(advice) && !shown.contains("hunter2"), "{conninfo}: {shown}");
        assert!(!error.is_transient());
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..<_>::default() })]

    #[test]
    fn no_string_panics(conninfo in r"(postgres://)?(host|port|password|[]\[=@:/?&,%' \\é\x000a])*") {
        let _ = parse(&conninfo);
    }

    #[test]
    fn a_password_that_was_not_encoded_is_never_shown(before in "[0-9a@:/?&#%,]{0,4}", after in "[a@:/?&=#%,]{0,4}") {
        let shown = match parse(&format!("postgres://ann:{before}hunter2{after}@db/shop")) {
            Ok(database) => format!("{database} {database:?}"),
            Err(error) => format!("{error} {error:?}"),
        };
        prop_assert!(!shown.contains("hunter2"), "{shown}");
    }
}
