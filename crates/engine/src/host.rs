//! All that the engine needs of the world. The relay supplies Postgres and Kafka, and the simulator models of them.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Instant;

use outboxd_base::{Activity, Result, Runtime};
use outboxd_decoder::{Lsn, System};
use outboxd_publisher::{Error as KafkaError, Transactional};
use outboxd_router::Record;

use crate::alarms::{Alarm, Alarms};
use crate::parking::{Disposition, Parked, ParkedIndex, StoredEvent, TopicHold};
use crate::{
    Chunks, KnownTopic, Mark, Metrics, Place, Position, Progress, Reply, Slot, Source, State, Sweeper,
};

pub trait Host: Sized + 'static {
    type Runtime: Runtime;
    type Producer: Transactional<Runtime = Self::Runtime>;
    type Database: Database<Self>;
    type Store: LeaderStore;
    type Links: Links;
    type Log: Log;
    type Backfill: Source;
    type Chunks: Chunks;
    type Sweeper: Sweeper;

    async fn connect(&self) -> Result<Self::Database>;
    async fn connect_kafka(&self, transactional_id: Option<&str>) -> Result<Self::Producer, KafkaError>;
    /// Closes a gap that a failover alone has left.
    async fn recover_after_failover(&self) -> Result<()>;
    /// Stores why this process has failed, unless a process with another term is leading.
    async fn record_trouble(&self, term: Option<i64>, trouble: &str) -> Result<()>;
}

/// The connection of a process that does not lead yet.
pub trait Database<H: Host> {
    fn is_closed(&self) -> bool;
    /// The slot that a first start would create or adopt.
    fn planned_slot(&self) -> &str;
    /// `None` before the first start.
    async fn state(&self) -> Result<Option<State>>;
    async fn slot(&self, name: &str) -> Result<Option<Slot>>;
    async fn system(&self) -> Result<System>;
    /// Takes the set-up lock, which keeps every other process from leading. Postgres ends the connection, and
    /// with it the lock, if this process then falls silent.
    async fn try_lock(&self) -> Result<bool>;
    /// Fails on a configuration with which this process could not take over.
    async fn ensure_could_lead(&self) -> Result<()>;
    /// Upgrades the state, or completes the first start under this `id`. It needs the lock.
    async fn set_up(&mut self, id: &str) -> Result<()>;
    /// Follows a configuration that has gained, lost or renamed an outbox. It needs the lock.
    async fn prepare_tables(&self, state: &State) -> Result<()>;
    /// Has the slot free the log that slices have covered. It needs the lock.
    async fn release_log(&self, slot: &str) -> Result<()>;
    /// Takes the slot, gives up the lock, and claims the lease for `term`. `None` if another process was quicker.
    async fn take_over(self, state: &State, term: i64, alarms: &Alarms) -> Result<Option<Term<H>>>;
}

/// What a process holds while it leads.
pub struct Term<H: Host> {
    /// As it stood once the lease was claimed.
    pub state: State,
    /// As it stood between taking it and claiming the lease. Any later, and the next leader may have moved it.
    pub slot: Option<Slot>,
    pub system: System,
    pub store: H::Store,
    pub links: Arc<H::Links>,
    /// Both sources begin at the stored progress.
    pub log: H::Log,
    pub backfill: H::Backfill,
    /// What sweeps have placed in the log.
    pub chunks: H::Chunks,
    /// `None` where rows go out only at their inserts.
    pub sweeper: Option<H::Sweeper>,
}

/// The events of the pipeline's slot. Dropping it frees the slot.
pub trait Log: Source {
    /// From now on a long backlog may come from slices, which other backends decode side by side. The log then ends
    /// where they do, which after a failure can be inside a transaction. It takes a new term to go on.
    fn allow_slices(&mut self);
    /// Sends the last confirmation, and waits briefly until the slot is free.
    async fn close(self);
}

/// The leader's connection to the database. It holds the lease.
pub trait LeaderStore: Send + Sync + 'static {
    /// Starts the upkeep that lasts as long as this store. Call it before confirming anything.
    fn start_chores(&mut self, state: &State, system: &System, metrics: &Arc<Metrics>) -> impl Reply<()>;
    /// Fails if the lease is lost. That is checked at every write too.
    fn ensure_leading(&self) -> impl Reply<()>;
    /// Fails if Postgres may have kept rows out of the stream.
    fn check_guards(&mut self, alarms: &Alarms) -> impl Reply<()>;
    /// Marks the rows that can be marked at once, and returns the others.
    fn mark(&self, marks: Vec<Mark>) -> impl Reply<Vec<Mark>>;
    /// Tries the pending marks that are due, or with `all` every one.
    fn retry_marks(&self, all: bool, alarms: &Alarms) -> impl Reply<()>;
    /// All or nothing, and nothing once the lease is lost. After an error it is unknown which.
    fn write(&mut self, write: Write) -> impl Reply<()>;
    /// Brings the stored trouble up to date, and reads what is asked of the leader.
    fn exchange(&self, trouble: Option<String>) -> impl Reply<Requests>;
    fn parked_index(&self) -> impl Reply<ParkedIndex>;
    /// The next parked events after this number, as many as fit a page. Unless `every_row` is set, it leaves
    /// out the rows of those that are to be dropped, and of those that were refused and are not to be retried.
    fn parked_page(&self, after: i64, every_row: bool) -> impl Reply<Vec<StoredEvent>>;
    fn parked_places(&self, numbers: RangeInclusive<i64>) -> impl Reply<Vec<Place>>;
    /// What is stored of these topics, or with `None` of all.
    fn topics(&self, names: Option<Vec<String>>) -> impl Reply<HashMap<String, KnownTopic>>;
    fn log_end(&self) -> impl Reply<Lsn>;
}

/// Every change that a leader makes to the state.
pub enum Write {
    /// A position, with all that the events before it have left to store.
    Checkpoint {
        progress: Progress,
        parked: Vec<Parked>,
        dispositions: Vec<(i64, Disposition)>,
        pending_marks: Vec<Mark>,
    },
    /// Parked events, ahead of their checkpoint.
    Park(Vec<Parked>),
    /// Deletes the parked events with higher numbers, which will be read again.
    ForgetParkedAfter(i64),
    /// Nothing past this position has gone, or will go, to the topics of these holds.
    AcknowledgeHolds(Vec<i64>, Position),
    /// Tells the next leader which producer to fence.
    TransactionalId(Option<String>),
    Topics(Vec<(String, KnownTopic)>),
    /// Moves to the next publication, and ends the lease. The stored position must lie between transactions.
    SwitchPublication,
}

/// What operators and other commands have left for the leader.
#[derive(Default)]
pub struct Requests {
    /// Some parked event is to be retried or dropped.
    pub on_parked: bool,
    pub topic_holds: Vec<TopicHold>,
    pub next_publication_at: Option<Lsn>,
    /// The deleted topics that nobody has restored or given up yet, each with its message.
    pub topic_faults: Vec<(String, String)>,
}

/// One of the leader's connections to Postgres.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Link {
    Store,
    /// It looks up the tables that the log describes.
    Catalog,
    Log,
}

/// What can be done about the leader's connections while they are busy.
pub trait Links: Send + Sync + 'static {
    /// Lets Postgres forget every transaction that committed before `lsn`.
    fn confirm(&self, lsn: Lsn);
    /// Fails once the slot may have passed to another process.
    fn ensure_held(&self) -> Result<()>;
    /// Since when the connection has been waiting for the server, if it is.
    fn silent_since(&self, link: Link) -> Option<Instant>;
    fn activity(&self, link: Link) -> impl Future<Output = Activity> + Send;
    /// Fails if Postgres takes the relay for a synchronous standby.
    fn ensure_asynchronous(&self) -> impl Reply<()>;
    /// `false` while a checkpoint has the state locked.
    fn store_alarms(&self, alarms: &[Alarm]) -> impl Reply<bool>;
}

/// Starts a span for a record about to be sent. It is dropped when Kafka acknowledges the record.
pub trait Tracer: Send + Sync {
    fn begin(&self, record: &Record<'_>) -> Option<Box<dyn Send>>;
}
