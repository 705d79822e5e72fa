//! Which faults strike, and which together. The seed decides it all.

use std::time::Duration;

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub(crate) enum Fault {
    KillRelay,
    StopRelay,
    FreezeRelay,
    /// Freeze the leader until another has taken over and moved on, then wake it
    ReplaceFrozenRelay,
    KillBroker,
    StopBroker,
    FreezeBroker,
    MoveLeaders,
    CrashPostgres,
    RestartPostgres,
    CutPostgresLink,
    StallPostgresLink,
    CutKafkaLink,
    StallKafkaLink,
    /// Let records through, hold back their acknowledgements, then cut the link
    LoseAcknowledgements,
    /// Stall one of the leader's connections to Postgres, until the relay has got by without it
    StallOneConnection,
    /// Stop the broker that has a partition's only replica, until that partition's events are parked
    LosePartition,
    /// Write events that their topic refuses, then raise its limit and retry them
    RefuseEvents,
    /// Alter the outbox table, and alter it back
    Migrate,
    /// Restart each relay in turn with a configuration that has one more outbox
    RollConfiguration,
    /// Stop every relay and write a long backlog, then kill the leader or its workers while it reads slices
    InterruptSlices,
}

/// Each suffers one fault at a time. So at most one broker is down, which Kafka promises to survive.
#[derive(Clone, Copy, PartialEq)]
enum Victim {
    Relay,
    Cluster,
    Postgres,
    PostgresLink,
    KafkaLink,
}

impl Fault {
    /// The victims, and a weight that makes slow faults rare. A server that a fault needs counts as a victim.
    fn traits(self) -> (&'static [Victim], usize) {
        use Victim::*;
        match self {
            Self::KillRelay => (&[Relay], 18),
            Self::StopRelay | Self::FreezeRelay => (&[Relay], 5),
            Self::ReplaceFrozenRelay => (&[Relay], 1),
            Self::KillBroker => (&[Cluster], 4),
            Self::StopBroker | Self::FreezeBroker | Self::LosePartition => (&[Cluster], 2),
            Self::MoveLeaders => (&[Cluster], 10),
            Self::CrashPostgres => (&[Postgres], 5),
            Self::RestartPostgres => (&[Postgres], 3),
            Self::CutPostgresLink | Self::StallPostgresLink => (&[PostgresLink], 10),
            Self::CutKafkaLink | Self::StallKafkaLink | Self::LoseAcknowledgements => (&[KafkaLink], 8),
            Self::StallOneConnection => (&[Postgres, PostgresLink], 2),
            Self::RefuseEvents => (&[Postgres, Cluster], 4),
            Self::Migrate => (&[Postgres], 10),
            Self::RollConfiguration | Self::InterruptSlices => (&[Postgres, Relay], 3),
        }
    }

    fn shares_victim_with(self, other: Self) -> bool {
        self.traits().0.iter().any(|victim| other.traits().0.contains(victim))
    }

    pub(crate) fn name(self) -> String {
        self.to_possible_value().unwrap().get_name().to_owned()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Strike {
    pub(crate) fault: Fault,
    /// From the start of the wave.
    pub(crate) after: Duration,
    /// For faults that last.
    pub(crate) lasting: Duration,
    pub(crate) broker: i32,
    /// Picks among a fault's variants.
    pub(crate) choice: usize,
}

/// Waves of faults that overlap. Every kind strikes once before any strikes twice.
pub(crate) fn waves(kinds: &[Fault], count: usize, seed: u64) -> Vec<Vec<Strike>> {
    let mut random = fastrand::Rng::with_seed(seed);
    let weighted: Vec<_> = kinds.iter().flat_map(|&kind| vec![kind; kind.traits().1]).collect();
    let mut deck = kinds.to_vec();
    random.shuffle(&mut deck);
    deck.resize_with(count, || weighted[random.usize(..weighted.len())]);
    random.shuffle(&mut deck);

    let mut waves = Vec::new();
    while !deck.is_empty() {
        let (size, mut wave) = (random.usize(1..=5), Vec::<Strike>::new());
        deck.retain(|&fault| {
            let waits = wave.len() == size || wave.iter().any(|other| other.fault.shares_victim_with(fault));
            if !waits {
                let after = Duration::from_millis(random.u64(..1200));
                let lasting = Duration::from_millis(random.u64(100..1500));
                wave.push(Strike {
                    fault,
                    after,
                    lasting,
                    broker: random.i32(1..=3),
                    choice: random.usize(..1000),
                });
            }
            waits
        });
        waves.push(wave);
    }
    waves
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_repeats_has_every_kind_and_breaks_one_broker_at_a_time() {
        let kinds = Fault::value_variants();
        for (seed, count) in (0..100).zip([kinds.len(), 200].into_iter().cycle()) {
            let plan = waves(kinds, count, seed);
            assert_eq!(plan, waves(kinds, count, seed));
            let strikes = plan.concat();
            assert_eq!(strikes.len(), count);
            assert!(kinds.iter().all(|kind| strikes.iter().any(|strike| strike.fault == *kind)));
            for wave in plan {
                assert!(
                    wave.iter().filter(|strike| strike.fault.traits().0.contains(&Victim::Cluster)).count()
                        <= 1
                );
            }
        }
    }
}
