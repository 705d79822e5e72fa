//! A relay: the engine with the models as its host, under a service manager that restarts it.

use std::time::Duration;

use outboxd_base::{Error, Result, Runtime};
use outboxd_decoder::System;
use outboxd_engine::alarms::Alarms;
use outboxd_engine::{Database, Engine, Host, Slot, State, Term};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::faults::Fault;
use crate::kafka::Producer;
use crate::network::Kind;
use crate::postgres::{Backfill, Chunks, Links, Log, Session, Store, Sweeper};
use crate::runtime::{self, Process, Virtual, millis, pick, sleep};
use crate::trace::trace;
use crate::world::{strikes, world};

/// Keeps one relay running. Its processes are numbered 100, 101 and so on for the first machine.
pub(crate) async fn keep_running(machine: usize) {
    for process in (machine + 1) * 100.. {
        let (stop, (alive, mut ended)) = (CancellationToken::new(), oneshot::channel::<()>());
        let run = run(process, stop.clone());
        runtime::spawn(Some(process), async move {
            run.await;
            drop(alive);
        });
        while Virtual::timeout(Duration::from_secs(1), &mut ended).await.is_none() {
            if strikes(Fault::Rollout, 1.0) {
                sleep(millis(0..1000)).await;
                trace!("relay {process} is asked to stop");
                stop.cancel();
            }
        }
        sleep(millis(0..pick(&[100, 5_000]))).await;
    }
}

async fn run(process: Process, stop: CancellationToken) {
    let settings = world(|world| world.settings);
    let engine = Engine { host: Models, settings, metrics: Default::default(), tracer: None, stop };
    match engine.run().await {
        Ok(()) => trace!("has stopped"),
        Err(Error::Failed(why)) if !settings.may_park => trace!("exits: {why}"),
        Err(error) => world(|world| world.violate(format!("relay {process} gave up: {error}"))),
    }
}

struct Models;

impl Host for Models {
    type Runtime = Virtual;
    type Producer = Producer;
    type Database = Session;
    type Store = Store;
    type Links = Links;
    type Log = Log;
    type Backfill = Backfill;
    type Chunks = Chunks;
    type Sweeper = Sweeper;

    async fn connect(&self) -> Result<Session> {
        Session::open().await
    }

    async fn connect_kafka(
        &self,
        transactional_id: Option<&str>,
    ) -> Result<Producer, outboxd_publisher::Error> {
        Producer::connect(transactional_id).await
    }

    async fn recover_after_failover(&self) -> Result<()> {
        Err(Error::Config("the model of Postgres never fails over".into()))
    }

    async fn record_trouble(&self, _: Option<i64>, trouble: &str) -> Result<()> {
        world(|world| world.check(world.may_give_up(trouble)));
        world(|world| world.failures += 1);
        Session::open().await.map(drop)
    }
}

impl Database<Models> for Session {
    fn is_closed(&self) -> bool {
        self.is_closed()
    }

    fn planned_slot(&self) -> &str {
        ""
    }

    async fn state(&self) -> Result<Option<State>> {
        self.call("reading the state", Kind::Unbounded, |world| Ok(Some(world.postgres.state.clone()))).await
    }

    async fn slot(&self, _: &str) -> Result<Option<Slot>> {
        self.call("reading the slot", Kind::Unbounded, |world| Ok(Some(world.postgres.slot()))).await
    }

    async fn system(&self) -> Result<System> {
        self.call("identifying the server", Kind::Unbounded, |world| Ok(world.postgres.system())).await
    }

    async fn try_lock(&self) -> Result<bool> {
        self.try_lock().await
    }

    // These four may rightly take any time, so the engine leaves it to the connection to notice a dead link.
    async fn ensure_could_lead(&self) -> Result<()> {
        self.call("checking the tables", Kind::Bounded, |_| Ok(())).await
    }

    async fn set_up(&mut self, _: &str) -> Result<()> {
        self.call("setting up", Kind::Bounded, |_| Ok(())).await
    }

    async fn prepare_tables(&self, _: &State) -> Result<()> {
        self.call("preparing the tables", Kind::Bounded, |_| Ok(())).await
    }

    async fn release_log(&self, _: &str) -> Result<()> {
        self.call("releasing the log", Kind::Bounded, |_| Ok(())).await
    }

    async fn take_over(self, state: &State, term: i64, _: &Alarms) -> Result<Option<Term<Models>>> {
        let taken = self.take_over(state, term).await?;
        Ok(taken.map(|(state, slot, system, store, links, log, backfill, chunks, sweeper)| Term {
            state,
            slot: Some(slot),
            system,
            store,
            links,
            log,
            backfill,
            chunks,
            sweeper: world(|world| world.shape.marks).then_some(sweeper),
        }))
    }
}
