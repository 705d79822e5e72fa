//! An event's trace context reaches Kafka unchanged, and with `OTEL_*` set gets a publish span.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};

use memchr::memmem;
use outboxd_tests::{Fixture, PATIENCE, free_port};

const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";
const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT: &str = "00f067aa0ba902b7";

fn insert(f: &Fixture, count: u32, traceparent: &str) {
    f.db.execute(&format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload, headers)
         SELECT 'test', 'key', '{}', '\"private\"', jsonb_build_object('traceparent', '{traceparent}')
         FROM generate_series(1, {count})",
        f.events()
    ));
}

fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, url)
}

/// An OTLP/HTTP endpoint that passes on the body of each request.
fn collector() -> (Receiver<Vec<u8>>, String) {
    let ((listener, url), (sender, bodies)) = (listen(), channel());
    std::thread::spawn(move || {
        for socket in listener.incoming() {
            let mut socket = BufReader::new(socket.unwrap());
            let head: Vec<_> =
                (&mut socket).lines().map(Result::unwrap).take_while(|it| !it.is_empty()).collect();
            assert_eq!(head[0], "POST /v1/traces HTTP/1.1");
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let mut body = vec![0; length.unwrap()];
            socket.read_exact(&mut body).unwrap();
            sender.send(body).unwrap();
            socket
                .get_mut()
                .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
                .unwrap();
        }
    });
    (bodies, url)
}

#[test]
fn a_sampled_event_gets_one_span_in_its_trace_and_keeps_its_header() {
    let (f, (bodies, url)) = (Fixture::new(), collector());
    let mut relay = f.config().env(ENDPOINT, &url).start();
    let sent = [format!("00-{TRACE}-{PARENT}-01"), format!("00-{TRACE}-{PARENT}-00"), "nonsense".to_owned()];
    sent.iter().for_each(|traceparent| insert(&f, 1, traceparent));
    let records = f.records(3);
    assert_eq!(records.iter().map(|it| it.header("traceparent").unwrap()).collect::<Vec<_>>(), sent);
    relay.stop();

    let body = bodies.recv_timeout(PATIENCE).unwrap();
    let count = |bytes: &[u8]| memmem::find_iter(&body, bytes).count();
    // In a protobuf span, field 1 is the trace and field 4 the parent.
    assert_eq!(count(&hex::decode(format!("0a10{TRACE}")).unwrap()), 1);
    assert_eq!(count(&hex::decode(format!("2208{PARENT}")).unwrap()), 1);
    assert_eq!(count(format!("publish {}", f.events()).as_bytes()), 1);
    assert_eq!((count(records[0].id().as_bytes()), count(b"private")), (1, 0));
    assert!(bodies.try_recv().is_err());
}

#[test]
fn a_collector_that_is_absent_or_silent_holds_up_no_event_and_costs_little_memory() {
    const EVENTS: u32 = 40_000;
    let relay_with = |endpoint: &str| {
        let f = Fixture::new();
        let mut relay = f.config().env(ENDPOINT, endpoint).start();
        insert(&f, EVENTS, &format!("00-{TRACE}-{PARENT}-01"));
        f.wait_until_confirmed();
        assert_eq!(f.kafka.written(&f.events()), u64::from(EVENTS));
        if endpoint.contains('@') {
            relay.wait_for_log("the collector did not take the spans");
        }
        relay.stop()
    };
    let untraced = relay_with("");
    let (_never_accepts, silent) = listen();
    for endpoint in [format!("http://user:hunter2@127.0.0.1:{}", free_port()), silent] {
        let traced = relay_with(&endpoint);
        assert!(
            traced.peak_rss < untraced.peak_rss + (16 << 20),
            "{} against {}",
            traced.peak_rss,
            untraced.peak_rss
        );
        assert!(!traced.stderr.contains("hunter2"));
    }
}

#[test]
fn an_unsupported_protocol_stops_only_the_spans() {
    let (f, (_listener, url)) = (Fixture::new(), listen());
    let relay = f.config().env(ENDPOINT, &url).env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc").start();
    assert_eq!(relay.logged("no spans are exported"), 1);
}
