//! Routing allocates nothing once warm, and a huge row's memory is given back.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use outboxd_router::{Column, Content, HeadersFrom, Mapping, Rewrite, Scratch, Template};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn template(text: &str) -> Template {
    text.parse().unwrap()
}

fn column(name: &str, type_oid: u32) -> Column {
    Column { name: name.into(), type_oid }
}

#[test]
fn a_warm_router_allocates_nothing() {
    let mapping = Mapping {
        topic_rewrite: Some(Rewrite::new(r"(\w+)\.(\w+)", &template("{2}-{1}")).unwrap()),
        allowed_topics: Some(vec!["order-*".into()]),
        key: Some(Content::Template(template("{payload.a.b}:{bin|base64}"))),
        value: Content::Object(vec![
            ("data".into(), Content::Template(template("{payload|expand}"))),
            ("sum".into(), Content::Template(template("{sum|connect_decimal}"))),
        ]),
        headers: vec![("time".into(), template("{at|rfc3339}"))],
        headers_from: Some(HeadersFrom::Object(template("{payload.headers}"))),
        timestamp: Some(template("{at}")),
        ..Mapping::new(template("shop.{kind}"))
    };
    let columns = [("kind", 25), ("payload", 3802), ("bin", 17), ("at", 1184), ("sum", 1700)]
        .map(|(name, oid)| column(name, oid));
    let payload = r#"{"a": {"b": "x\ny"}, "headers": {"h": "\"", "n": [1]}}"#;
    let row = ["order", payload, r"\x00ff", "2024-03-01 10:00:00+00", "12.50"].map(|it| Some(it.as_bytes()));
    let router = mapping.compile(&columns).unwrap();
    let mut scratch = Scratch::default();
    let mut route = || assert_eq!(router.route(&row, &mut scratch).unwrap().unwrap().topic, "order-shop");
    route();
    let before = ALLOCATIONS.get();
    (0..100).for_each(|_| route());
    assert_eq!(ALLOCATIONS.get(), before);
}

#[test]
fn a_lone_column_is_borrowed() {
    let router = Mapping::new(template("t")).compile(&[column("id", 20), column("payload", 3802)]).unwrap();
    let payload = b"{}".as_slice();
    let mut scratch = Scratch::default();
    let value = router.route(&[Some(b"1"), Some(payload)], &mut scratch).unwrap().unwrap().value;
    assert!(std::ptr::eq(value.unwrap(), payload));
    assert_eq!(scratch.capacity(), 0);
}

#[test]
fn memory_is_given_back_after_a_huge_row() {
    let mapping =
        Mapping { value: Content::Template(template("<{payload}>")), ..Mapping::new(template("t")) };
    let router = mapping.compile(&[column("id", 20), column("payload", 25)]).unwrap();
    let mut scratch = Scratch::default();
    router.route(&[Some(b"1"), Some(&vec![b'x'; 8 << 20])], &mut scratch).unwrap();
    assert!(scratch.capacity() > 8 << 20);
    router.route(&[Some(b"2"), Some(b"x")], &mut scratch).unwrap();
    assert!(scratch.capacity() < 1024);
}
