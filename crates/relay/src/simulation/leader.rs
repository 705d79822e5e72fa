//! One session of the pipeline, cut into steps at every point where the real one waits.

use std::time::Instant;
use std::vec;

use outboxd_checkpoint::{Ledger, Position, Progress};
use outboxd_publisher::{Flight, Lane};

use super::broker::{Broker, PARTITIONS};
use super::database::{self, Database, Effect, Row};
use crate::parking::store::Waiting;
use crate::parking::{Address, Cause, Holds, Lot, Obstacle, Pass, Step};

/// Records that a partition may have in flight.
const WINDOW: usize = 4;

pub(super) struct Leader {
    is_mended: bool,
    next_event: usize,
    ledger: Ledger<Option<Effect>>,
    lot: Lot,
    /// Holds each record's partition.
    flight: Flight<usize>,
    lanes: [Lane<(usize, usize)>; PARTITIONS],
    now: Instant,
    batch: Vec<Effect>,
    round: Round,
    /// The ledger's safe prefix is all in the checkpoint.
    is_stored: bool,
    pass: Option<Pass>,
    pass_is_due: bool,
    phase: Phase,
}

enum Round {
    Idle,
    Marking(Progress, Vec<Effect>),
    Storing(Progress, Vec<Effect>),
    Confirming(Position),
}

enum Phase {
    Streaming,
    AwaitingPage,
    Judging {
        page: vec::IntoIter<Waiting>,
        is_last: bool,
    },
    EndingPass,
    Stopping,
    /// Sends nothing more, and stores what has been acknowledged.
    Salvaging,
}

impl Leader {
    pub(super) fn start(database: &Database, broker: &mut Broker, is_mended: bool) -> Self {
        broker.connect();
        let mut lot = Lot::default();
        database.parked.values().for_each(|row| lot.add(&row.obstacle.address, 1));
        Self {
            is_mended,
            // Postgres starts at the slot's position if that is the later one.
            next_event: database::events_before(database.stored.position.max(database.confirmed)),
            ledger: Ledger::new(database.stored),
            pass_is_due: lot.events > 0,
            lot,
            flight: Flight::default(),
            lanes: Default::default(),
            now: Instant::now(),
            batch: Vec::new(),
            round: Round::Idle,
            is_stored: true,
            pass: None,
            phase: Phase::Streaming,
        }
    }

    pub(super) fn topics_changed(&mut self) {
        self.pass_is_due = true;
    }

    pub(super) fn stop(&mut self) {
        if matches!(self.phase, Phase::Streaming) {
            self.phase = Phase::Stopping;
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        matches!(self.phase, Phase::Salvaging)
    }

    pub(super) fn has_ended(&self) -> bool {
        match self.phase {
            Phase::Stopping => self.is_settled(),
            Phase::Salvaging => self.is_stored && matches!(self.round, Round::Idle),
            _ => false,
        }
    }

    pub(super) fn is_at_rest(&self, database: &Database) -> bool {
        let is_idle = matches!(self.phase, Phase::Streaming) && self.pass.is_none() && !self.pass_is_due;
        is_idle && self.is_settled() && self.next_event == database.log.len() && !database.has_requests()
    }

    fn is_settled(&self) -> bool {
        self.flight.is_empty()
            && self.ledger.is_empty()
            && self.is_stored
            && matches!(self.round, Round::Idle)
    }

    /// Takes one event from the log or from the parked ones.
    pub(super) fn advance(&mut self, database: &Database, broker: &mut Broker) {
        let is_settled = self.is_settled();
        match &mut self.phase {
            Phase::Streaming => {
                if self.next_event < database.log.len() {
                    self.accept(database, broker);
                }
                if self.pass.is_none() && std::mem::take(&mut self.pass_is_due) && self.lot.events > 0 {
                    self.pass = Some(Pass::default());
                }
                if self.pass.is_some() {
                    self.phase = Phase::AwaitingPage;
                }
            }
            Phase::AwaitingPage if is_settled => {
                assert_eq!(self.lot.events, database.parked.len() as u64, "the count has drifted");
                let page = database.page(self.pass.as_ref().unwrap().after);
                let is_last = Pass::ends_with(&page, self.ledger.latest());
                self.phase = Phase::Judging { page: page.into_iter(), is_last };
            }
            Phase::Judging { page, is_last } => match page.next() {
                Some(waiting) => self.judge(&waiting, database, broker),
                None => self.phase = if *is_last { Phase::EndingPass } else { Phase::Streaming },
            },
            Phase::EndingPass if is_settled => (self.pass, self.phase) = (None, Phase::Streaming),
            _ => {}
        }
        self.gather();
    }

    fn accept(&mut self, database: &Database, broker: &mut Broker) {
        let event = self.next_event;
        self.next_event += 1;
        let progress = database::place(event).pass(self.ledger.latest());
        if let Some(obstacle) = self.dispatch(event, progress, None, database, broker) {
            let parked = progress.parked + 1;
            self.lot.add(&obstacle.address, 1);
            let row = Row { event, obstacle: *obstacle, request: None };
            self.ledger.append(Progress { parked, ..progress }, Some(Effect::Park(parked, row)));
        }
    }

    fn judge(&mut self, waiting: &Waiting, database: &Database, broker: &mut Broker) {
        let mut pass = self.pass.take().unwrap();
        let verdict = match pass.examine(&mut self.lot, waiting) {
            Step::Decided(verdict) => verdict,
            Step::Resend(row) => {
                let event = database::events_before(Position::before(row.place.origin().unwrap()));
                let obstacle =
                    self.dispatch(event, self.ledger.latest(), Some(&pass.staying), database, broker);
                pass.conclude(&mut self.lot, waiting, obstacle)
            }
        };
        self.ledger
            .append(self.ledger.latest(), verdict.map(|verdict| Effect::Verdict(waiting.seq, verdict)));
        self.pass = Some(pass);
    }

    fn dispatch(
        &mut self,
        number: usize,
        progress: Progress,
        ahead: Option<&Holds>,
        database: &Database,
        broker: &mut Broker,
    ) -> Option<Box<Obstacle>> {
        let event = database.log[number];
        let topic = event.topic.or(self.is_mended.then_some(0));
        let address = Address { topic: topic.map(|it| it.to_string()), key: event.key.map(|key| vec![key]) };
        let hindrance = || self.lot.hindrance(address.topic.as_deref()?, address.key.as_deref(), ahead);
        let (cause, reason) = match (topic, hindrance()) {
            (None, _) => (Cause::Refused, "no topic".to_owned()),
            (_, Some(hindrance)) => hindrance,
            (Some(topic), _) if !broker.has_topic[topic] => (Cause::Topic, "forbidden".to_owned()),
            _ if event.is_large && !broker.takes_large => (Cause::Refused, "too large".to_owned()),
            (Some(topic), _) => {
                let partition = 2 * topic + event.key.map_or(number, usize::from) % 2;
                let slot =
                    self.flight.insert(self.ledger.open(progress, Some(Effect::Mark(number))), partition);
                match self.lanes[partition].try_send(1, WINDOW, self.now) {
                    true => broker.produce(partition, number, slot),
                    false => self.lanes[partition].enqueue((number, slot), 1),
                }
                return None;
            }
        };
        Some(Box::new(Obstacle { cause, reason, id: None, address }))
    }

    /// Takes one delivery report.
    pub(super) fn collect(&mut self, broker: &mut Broker) {
        let Some((slot, outcome)) = broker.report() else { return };
        match self.flight.handle_report(slot, outcome, |ticket| _ = self.ledger.acknowledge(ticket)).unwrap()
        {
            (partition, Ok(())) => {
                self.lanes[partition].handle_ack(1, self.now);
                while let Some((event, slot)) = self.lanes[partition].poll_send(WINDOW, self.now) {
                    broker.produce(partition, event, slot);
                }
            }
            (_, Err(())) => {
                self.lanes.iter_mut().for_each(Lane::clear);
                self.phase = Phase::Salvaging;
            }
        }
        self.gather();
    }

    fn gather(&mut self) {
        while let Some(effect) = self.ledger.poll_safe() {
            self.batch.extend(effect);
            self.is_stored = false;
        }
    }

    /// Takes the keeper's round one step further.
    pub(super) fn keep(&mut self, database: &mut Database) {
        self.round = match std::mem::replace(&mut self.round, Round::Idle) {
            Round::Idle if !self.is_stored => {
                self.is_stored = true;
                Round::Marking(self.ledger.safe(), std::mem::take(&mut self.batch))
            }
            Round::Idle => {
                self.pass_is_due |= database.has_requests() && self.pass.is_none();
                Round::Idle
            }
            Round::Marking(progress, effects) => {
                database.mark(&effects);
                Round::Storing(progress, effects)
            }
            Round::Storing(progress, effects) => {
                database.store(progress, effects);
                Round::Confirming(progress.position)
            }
            Round::Confirming(position) => {
                database.confirmed = position.lsn.into();
                Round::Idle
            }
        };
    }
}
