//! A slot whose stream the relay cannot follow stops it with a remedy, and is not retried for ever.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use outboxd_tests::{Fixture, Postgres};

use crate::recover::deliver_and_stop;

fn create_two_phase_slot(f: &Fixture, name: &str) {
    f.db.execute(&format!("SELECT pg_create_logical_replication_slot('{name}', 'pgoutput', false, true)"));
}

fn prepare(f: &Fixture, name: &str) {
    f.begin_insert(name, "{}").execute(&format!("PREPARE TRANSACTION '{name}'"));
}

#[test]
fn a_two_phase_slot_is_not_adopted_and_its_copy_gives_only_what_commits() {
    let f = Fixture::with_own_postgres();
    f.db.execute("CREATE PUBLICATION theirs FOR TABLE outbox");
    create_two_phase_slot(&f, "theirs");
    prepare(&f, "committed");
    // The slot's last reader has passed this transaction's rows, but not its commit.
    f.db.execute("SELECT pg_replication_slot_advance('theirs', pg_current_wal_flush_lsn())");
    prepare(&f, "undone");
    let config = f.config().set("postgres.slot", "theirs").set("postgres.publication", "theirs");
    config.run(&["check"]).exited(1).says("two_phase");
    let refusal = config.run(&["run"]).exited(2).stderr;

    let remedy = refusal.split_once("run SELECT").unwrap().1.split_once(", and set").unwrap().0;
    f.db.execute(&format!("SELECT{remedy}"));
    let _relay = config.set("postgres.slot", "outboxd_adopted").start();
    f.db.execute("ROLLBACK PREPARED 'undone'");
    f.db.execute("COMMIT PREPARED 'committed'");
    f.delivered().exactly_once();
}

#[test]
fn recover_gets_a_pipeline_off_a_two_phase_slot_with_every_event() {
    let f = Fixture::with_own_postgres();
    let config = f.config().set("replay.window", "0s");
    deliver_and_stop(&f, &config);
    // As if an earlier version had adopted the slot.
    f.db.execute(&format!("SELECT pg_drop_replication_slot('{}')", f.name));
    create_two_phase_slot(&f, &f.name);
    f.db.execute(&format!("UPDATE outboxd.pipeline SET lsn = '{}', ordinal = 0", f.confirmed()));
    prepare(&f, "committed");
    f.db.execute("COMMIT PREPARED 'committed'");
    // Only the slot still has the event.
    f.db.execute("DELETE FROM outbox WHERE aggregate_id = 'committed'");

    config.run(&["run"]).exited(3).says("two_phase").says("outboxd recover");
    assert_eq!(config.json(&["recover", "--yes"])["from_log"], 1);
    let _relay = config.start();
    prepare(&f, "later");
    f.db.execute("COMMIT PREPARED 'later'");
    assert_eq!(f.records(22).iter().filter(|it| ["committed", "later"].contains(&it.key_text())).count(), 2);
}

/// Forwards to `postgres`, and spoils the kind of each column in the log whose value is `"poison"`.
fn spoiling_proxy(postgres: &Postgres) -> String {
    let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), postgres.address());
    let address = listener.local_addr().unwrap().to_string();
    let connect = move |mut client: TcpStream| {
        let mut server = TcpStream::connect(&target)?;
        let (mut requests, mut onward) = (client.try_clone()?, server.try_clone()?);
        thread::spawn(move || (io::copy(&mut requests, &mut onward), onward.shutdown(Shutdown::Both)));
        thread::spawn(move || {
            let (mut buffer, mut is_log) = (vec![0; 1 << 20], false);
            while let Ok(length @ 1..) = server.read(&mut buffer) {
                // The log follows a CopyBothResponse. Staged rows can hold the same bytes.
                is_log |= buffer.starts_with(b"W\0\0\0\x07");
                if is_log && let Some(at) = memchr::memmem::find(&buffer[..length], b"t\0\0\0\x08\"poison\"")
                {
                    buffer[at] = b'?';
                }
                client.write_all(&buffer[..length])?;
            }
            client.shutdown(Shutdown::Both)
        });
        io::Result::Ok(())
    };
    thread::spawn(move || listener.incoming().flatten().try_for_each(connect));
    address
}

#[test]
fn data_that_is_malformed_on_every_attempt_stops_the_relay_and_recover_gets_past_it() {
    let f = Fixture::new();
    let url = f.db.url().replace(&f.postgres.address(), &spoiling_proxy(&f.postgres));
    let config = f.config().set("postgres.url", url);
    deliver_and_stop(&f, &config);
    f.insert("k", r#""poison""#);
    f.write(10);
    config.run(&["run"]).exited(3).says("malformed replication data").says("outboxd recover");
    config.run(&["recover", "--yes"]).success();
    f.delivered();
}
