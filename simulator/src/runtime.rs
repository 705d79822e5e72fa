//! A scheduler on a virtual clock. It runs one task at a time, picked by the seed.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use outboxd_base::Runtime;

/// One life of a relay. A restart makes another.
pub(crate) type Process = usize;

/// Each poll takes this long, so that time passes even for a task that never waits.
const POLL_TIME: Duration = Duration::from_micros(5);

thread_local!(static SCHEDULER: RefCell<Scheduler> = RefCell::new(Scheduler::new(0)));

struct Scheduler {
    start: Instant,
    elapsed: Duration,
    rng: fastrand::Rng,
    tasks: Vec<Option<Task>>,
    ready: Vec<usize>,
    timers: BTreeMap<(Duration, u64), Waker>,
    timers_made: u64,
    /// Whose task is running. `None` is the world outside the relays.
    current: Option<Process>,
    frozen: Vec<Process>,
    /// Tasks that would be ready if their process were not frozen.
    held_back: Vec<usize>,
    killed: Vec<Process>,
}

struct Task {
    process: Option<Process>,
    future: Pin<Box<dyn Future<Output = ()>>>,
    waker: Waker,
}

struct TaskId(usize);

impl Wake for TaskId {
    fn wake(self: Arc<Self>) {
        with(|it| it.ready.extend((!it.ready.contains(&self.0)).then_some(self.0)));
    }
}

impl Scheduler {
    fn new(seed: u64) -> Self {
        let (elapsed, tasks, ready, timers, timers_made, current, frozen, held_back, killed) =
            Default::default();
        let (start, rng) = (Instant::now(), fastrand::Rng::with_seed(seed));
        Self { start, elapsed, rng, tasks, ready, timers, timers_made, current, frozen, held_back, killed }
    }

    fn next_task(&mut self) -> Option<(usize, Task)> {
        while !self.ready.is_empty() {
            let id = self.ready.swap_remove(self.rng.usize(..self.ready.len()));
            match &self.tasks[id] {
                Some(task) if task.process.is_some_and(|it| self.frozen.contains(&it)) => {
                    self.held_back.push(id)
                }
                Some(task) => {
                    (self.current, self.elapsed) = (task.process, self.elapsed + POLL_TIME);
                    return self.tasks[id].take().map(|task| (id, task));
                }
                None => {}
            }
        }
        None
    }

    /// With nothing else to do, it moves the clock on to the next timer.
    fn due_timer(&mut self) -> Option<Waker> {
        let timer =
            self.timers.first_entry().filter(|it| it.key().0 <= self.elapsed || self.ready.is_empty())?;
        self.elapsed = self.elapsed.max(timer.key().0);
        Some(timer.remove())
    }

    fn take_tasks(&mut self, is_wanted: impl Fn(&Task) -> bool) -> Vec<Task> {
        self.tasks.iter_mut().filter_map(|slot| slot.take_if(|task| is_wanted(task))).collect()
    }
}

fn with<T>(access: impl FnOnce(&mut Scheduler) -> T) -> T {
    SCHEDULER.with_borrow_mut(access)
}

pub(crate) fn reset(seed: u64) {
    with(|it| *it = Scheduler::new(seed));
}

/// Runs one task until it waits, and says whose it was. So whatever happens between two steps happens at an await.
pub(crate) fn step() -> Option<Process> {
    while let Some(waker) = with(Scheduler::due_timer) {
        waker.wake();
    }
    while let Some(process) = with(|it| it.killed.pop()) {
        drop(with(|it| it.take_tasks(|task| task.process == Some(process))));
    }
    let (id, mut task) = with(Scheduler::next_task)?;
    if task.future.as_mut().poll(&mut Context::from_waker(&task.waker)).is_pending() {
        with(|it| it.tasks[id] = Some(task));
    }
    with(|it| it.current.take())
}

/// Drops every task, while the models that their destructors use are still there.
pub(crate) fn shut_down() {
    while !with(|it| it.take_tasks(|_| true)).is_empty() {}
}

pub(crate) fn spawn(process: Option<Process>, future: impl Future<Output = ()> + 'static) {
    with(|it| {
        let id = it.tasks.len();
        it.tasks.push(Some(Task { process, future: Box::pin(future), waker: Arc::new(TaskId(id)).into() }));
        it.ready.push(id);
    });
}

pub(crate) fn current() -> Option<Process> {
    with(|it| it.current)
}

/// `false` if it is frozen already.
pub(crate) fn freeze(process: Process) -> bool {
    with(|it| {
        !it.frozen.contains(&process) && {
            it.frozen.push(process);
            true
        }
    })
}

pub(crate) fn thaw(process: Process) {
    with(|it| {
        it.frozen.retain(|other| *other != process);
        it.ready.append(&mut it.held_back);
    });
}

/// None of its tasks runs again.
pub(crate) fn kill(process: Process) {
    with(|it| it.killed.push(process));
}

pub(crate) fn elapsed() -> Duration {
    with(|it| it.elapsed)
}

pub(crate) fn chance(probability: f64) -> bool {
    probability > 0.0 && with(|it| it.rng.f64()) < probability
}

pub(crate) fn number(range: Range<usize>) -> usize {
    with(|it| it.rng.usize(range))
}

pub(crate) fn pick<T: Copy>(choices: &[T]) -> T {
    choices[number(0..choices.len())]
}

pub(crate) fn millis(range: Range<usize>) -> Duration {
    Duration::from_micros(number(range.start * 1000..range.end * 1000) as u64)
}

pub(crate) fn sleep(duration: Duration) -> Sleep {
    with(|it| {
        it.timers_made += 1;
        Sleep((it.elapsed + duration, it.timers_made))
    })
}

pub(crate) struct Sleep((Duration, u64));

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if elapsed() >= self.0.0 {
            return Poll::Ready(());
        }
        with(|it| it.timers.insert(self.0, context.waker().clone()));
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        with(|it| it.timers.remove(&self.0));
    }
}

pub(crate) struct Virtual;

impl Runtime for Virtual {
    fn now() -> Instant {
        with(|it| it.start + it.elapsed)
    }

    fn unix_micros() -> i64 {
        1_800_000_000_000_000 + elapsed().as_micros() as i64
    }

    fn random() -> u64 {
        with(|it| it.rng.u64(..))
    }

    fn sleep(duration: Duration) -> impl Future<Output = ()> + Send {
        sleep(duration)
    }

    fn yield_now() -> impl Future<Output = ()> + Send {
        sleep(POLL_TIME)
    }

    fn detach(task: impl Future<Output = ()> + Send + 'static) {
        spawn(current(), task);
    }
}
