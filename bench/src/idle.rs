//! What a relay costs the database while no event comes.

use std::thread::sleep;
use std::time::Duration;

use crate::arena::Arena;
use crate::relays::{Links, Running, adopting, as_init_writes};
use crate::results::{Figures, Measure};
use crate::workload::Backlog;

/// The relay looks at a new pipeline more often at first.
const SETTLING: Duration = Duration::from_secs(70);

pub(crate) fn run(arena: &mut Arena, backlog: &Backlog, seconds: u64) -> Figures {
    backlog.reset();
    let (links, slot, db) = (Links::new(arena, backlog), backlog.copy_slot(), &backlog.fixture.db);
    let mut config = as_init_writes(adopting(links.outboxd(arena, backlog, &slot), &slot), backlog);
    for table in backlog.workload.further_tables() {
        config = config.with(&format!(
            "[[outbox]]\ntable = '{table}'\ntopic = '{{event_type}}'\nkey = '{{aggregate_id}}'"
        ));
        config = as_init_writes(config, backlog);
    }
    db.execute(&format!("ALTER DATABASE {} SET log_statement = 'all'", backlog.fixture.name));
    let mut running = Running::outboxd(&config);
    backlog.assert_arrived();
    sleep(SETTLING);

    let mut sample = || {
        let is_statement = |line: &&str| line.contains("LOG:  statement:") || line.contains("LOG:  execute");
        let statements = arena.postgres.log().lines().filter(is_statement).count() as f64;
        (statements, running.usage(arena).cpu, arena.cpu().0)
    };
    let (statements_before, own_before, postgres_before) = sample();
    sleep(Duration::from_secs(seconds));
    let (statements, own, postgres) = sample();
    running.stop();
    let share = |used: Duration| 100.0 * used.as_secs_f64() / seconds as f64;
    Figures::from([
        (Measure::Statements, (statements - statements_before) / seconds as f64),
        (Measure::CpuShare, share(own - own_before)),
        (Measure::PostgresCpuShare, share(postgres.saturating_sub(postgres_before))),
    ])
}
