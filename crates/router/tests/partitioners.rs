//! Placement against values from the clients themselves.

use outboxd_router::Partitioner::{Crc32, Fnv1a, Murmur2};

#[test]
fn murmur2_agrees_with_the_java_client() {
    let place = |key: &str, partitions| Murmur2.partition(Some(key.as_bytes()), partitions);
    assert_eq!(place("354afe16-939a-4ea8-8e17-8bb0840b6886", 10), Some(4));
    assert_eq!(place("f562ac3b-2224-4e25-a0ab-56094e10c239", 10), Some(5));
    for (key, partition) in [("", 9), ("1", 3), ("42", 4), ("c-7", 9), ("ключ-😀", 5)] {
        assert_eq!(place(key, 12), Some(partition), "{key}");
    }
}

#[test]
fn crc32_is_unsigned_and_fnv1a_is_signed() {
    assert_eq!(Crc32.partition(Some(b"123456789"), 1000), Some((0xcbf4_3926_u32 % 1000).cast_signed()));
    assert_eq!(Fnv1a.partition(Some(b"a"), 1000), Some(-(0xe40c_292c_u32.cast_signed() % 1000)));
}

#[test]
fn keys_that_a_client_spreads_have_no_partition() {
    for partitioner in [Murmur2, Crc32, Fnv1a] {
        assert_eq!(partitioner.partition(None, 3), None);
        assert_eq!(partitioner.partition(Some(b""), 3).is_none(), partitioner == Crc32);
        assert_eq!(partitioner.partition(Some(b"k"), 0), None);
    }
}
