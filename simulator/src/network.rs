//! Requests from a relay to a server, and the faults that strike a process.

use std::future::pending;
use std::time::Duration;

use tokio::sync::oneshot;

use crate::faults::Fault;
use crate::runtime::{self, Process, chance, millis, sleep};
use crate::trace::trace;
use crate::world::{World, strikes, world};

/// How long Postgres lets a silent process hold the slot or the set-up lock.
const SILENCE: Duration = Duration::from_secs(15);

/// What may go wrong with a request, beyond being slow or lost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// It has a time limit of its own, outside the engine.
    Bounded,
    /// Only the engine keeps it from taking for ever.
    Unbounded,
    /// As `Unbounded`, and it changes something, so faults around it are the most telling.
    Change,
}

/// The server applies `effect` even if the sender has died or given up meanwhile. `None` if no answer comes.
pub(crate) async fn request<T: 'static>(
    what: &'static str,
    kind: Kind,
    effect: impl FnOnce(&mut World) -> T + 'static,
) -> Option<T> {
    let weight = if kind == Kind::Change { 8.0 } else { 0.5 };
    let hits = move |fault, sender: Option<Process>| {
        let hits = strikes(fault, weight);
        if hits {
            trace!("{fault:?} strikes {what} of relay {}", sender.unwrap_or_default());
        }
        hits
    };
    let sender = runtime::current();
    if strike(sender, weight) {
        sleep(millis(0..1)).await;
    }
    let (answer, reply) = oneshot::channel();
    runtime::spawn(None, async move {
        let delay = |fault| {
            if hits(fault, sender) { millis(0..runtime::pick(&[300, 5_000, 25_000])) } else { millis(0..2) }
        };
        sleep(delay(Fault::SlowRequest)).await;
        if kind != Kind::Bounded && hits(Fault::Hang, sender) {
            pending::<()>().await;
        } else if !hits(Fault::LostRequest, sender) {
            let outcome = world(effect);
            strike(sender, weight);
            sleep(delay(Fault::SlowReply)).await;
            if !hits(Fault::LostReply, sender) {
                let _ = answer.send(outcome);
            }
        }
    });
    reply.await.ok()
}

/// May crash or freeze the process, and says whether it did.
pub(crate) fn strike(process: Option<Process>, weight: f64) -> bool {
    let Some(process) = process else { return false };
    if strikes(Fault::Crash, weight) {
        trace!("Crash strikes relay {process}");
        runtime::kill(process);
    } else if strikes(Fault::Freeze, weight) && runtime::freeze(process) {
        let length = millis(0..runtime::pick(&[1_000, 20_000, 60_000]));
        trace!("Freeze strikes relay {process}, for {length:.1?}");
        runtime::spawn(None, async move {
            sleep(length.min(SILENCE)).await;
            if length >= SILENCE {
                world(|world| world.postgres.time_out(process));
                sleep(length - SILENCE).await;
            }
            let is_gone = chance(0.2);
            trace!("relay {process} {}", if is_gone { "is gone" } else { "wakes" });
            if is_gone { runtime::kill(process) } else { runtime::thaw(process) }
        });
    } else {
        return false;
    }
    true
}
