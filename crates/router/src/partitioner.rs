//! Where Kafka's clients put a key.

/// The hash that places keys. It must match the previous producer's, or a key changes partition at the switch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Partitioner {
    /// The Java client, Kafka Connect and franz-go.
    #[default]
    Murmur2,
    /// librdkafka and the clients built on it.
    Crc32,
    /// Sarama.
    Fnv1a,
}

impl Partitioner {
    /// Every partitioner with its name in the configuration.
    pub const NAMES: [(&str, Self); 3] =
        [("murmur2", Self::Murmur2), ("crc32", Self::Crc32), ("fnv1a", Self::Fnv1a)];

    /// The key's partition, or `None` where that client spreads such a key over all of them.
    pub fn partition(self, key: Option<&[u8]>, partitions: i32) -> Option<i32> {
        let key = key?;
        let hash = match self {
            Self::Murmur2 => murmur2(key) & 0x7fff_ffff,
            Self::Crc32 if key.is_empty() => return None,
            Self::Crc32 => crc32fast::hash(key),
            Self::Fnv1a => fnv1a(key).cast_signed().unsigned_abs(),
        };
        hash.checked_rem(partitions.try_into().ok()?).map(u32::cast_signed)
    }
}

fn murmur2(key: &[u8]) -> u32 {
    const SEED: u32 = 0x9747_b28c;
    const M: u32 = 0x5bd1_e995;
    let (words, tail) = key.as_chunks::<4>();
    let mut hash = words.iter().fold(SEED ^ key.len() as u32, |hash, word| {
        let word = u32::from_le_bytes(*word).wrapping_mul(M);
        hash.wrapping_mul(M) ^ (word ^ (word >> 24)).wrapping_mul(M)
    });
    if !tail.is_empty() {
        let word = tail.iter().rev().fold(0, |word, &byte| (word << 8) | u32::from(byte));
        hash = (hash ^ word).wrapping_mul(M);
    }
    hash = (hash ^ (hash >> 13)).wrapping_mul(M);
    hash ^ (hash >> 15)
}

fn fnv1a(key: &[u8]) -> u32 {
    key.iter().fold(0x811c_9dc5, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}
