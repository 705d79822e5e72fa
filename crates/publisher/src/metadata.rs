//! The topics that a publisher has met, kept fresh in the background.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures_util::FutureExt;
use outboxd_base::{Runtime, Task};

use crate::facts::Stalls;
use crate::survey::{Answer, Question, Survey, ask, survey};
use crate::topic::{Partition, Topic};
use crate::{Error, Placement, TopicFacts, Transport, Unavailable};

const REFRESH_HEALTHY: Duration = Duration::from_secs(30);
const REFRESH_UNHEALTHY: Duration = Duration::from_secs(2);
const REFRESH_AT_ONCE: usize = 64;
/// Kafka's own controller replaces a dead leader within about this long, so only a longer wait needs explaining.
const SUSPICIOUS: Duration = Duration::from_secs(10);

/// What a look at a topic has shown.
#[derive(Debug, Clone)]
pub struct TopicUpdate {
    pub topic: String,
    /// `None` if the topic is missing, and a record needs it.
    pub facts: Option<TopicFacts>,
    /// This publisher has asked the broker to create it.
    pub was_requested: bool,
}

pub(crate) struct Metadata<T: Transport> {
    pub(crate) transport: T,
    indexes: HashMap<String, usize>,
    pub(crate) topics: Vec<Topic<T::Topic>>,
    survey: Option<Task<Survey>>,
    /// The topics that the broker must not be asked to create.
    pub(crate) protected: HashSet<String>,
    /// An unavailable topic or partition has become available.
    pub(crate) healed: bool,
}

impl<T: Transport> Metadata<T> {
    pub(crate) fn new(transport: T, protected: HashSet<String>) -> Self {
        Self {
            transport,
            indexes: HashMap::default(),
            topics: Vec::new(),
            survey: None,
            protected,
            healed: false,
        }
    }

    #[inline]
    pub(crate) fn index_of(&self, name: &str) -> Option<usize> {
        self.indexes.get(name).copied()
    }

    pub(crate) async fn look_up(&mut self, name: &str, stalls: &mut Stalls) -> Result<usize, Error> {
        let index = self.learn(ask(&self.transport, self.question(name, true)).await?, stalls)?;
        let topic = &mut self.topics[index];
        topic.is_wanted = topic.facts.is_err();
        Ok(index)
    }

    /// Takes in the last background survey, and starts the next if a topic is due. `late` is the oldest
    /// record and how long it has waited, if Kafka is slow to acknowledge it.
    pub(crate) fn refresh(
        &mut self,
        now: Instant,
        late: Option<(Placement, Duration)>,
        stalls: &mut Stalls,
    ) -> Result<(), Error> {
        let stalled = late.filter(|(_, waited)| *waited > SUSPICIOUS).map(|(placement, _)| placement);
        stalls.partitions.extend(stalled.map(|it| (self.topics[it.topic].name.clone(), it.partition)));
        if let Some(running) = &mut self.survey {
            let Some(survey) = running.now_or_never() else { return Ok(()) };
            self.survey = None;
            self.handle_survey(survey, stalls)?;
        }

        let due_at = |(index, topic): &(usize, &Topic<_>)| {
            let is_fine = topic.is_healthy() && late.is_none_or(|(placement, _)| placement.topic != *index);
            topic.checked + if is_fine { REFRESH_HEALTHY } else { REFRESH_UNHEALTHY }
        };
        let mut due: Vec<_> = self.topics.iter().enumerate().filter(|topic| due_at(topic) <= now).collect();
        due.sort_by_key(due_at);
        let questions: Vec<_> = due
            .iter()
            .take(REFRESH_AT_ONCE)
            .map(|(_, topic)| self.question(&topic.name, topic.is_wanted))
            .collect();
        self.survey = (!questions.is_empty()).then(|| {
            let leader = |it: Placement| {
                Some(self.topics[it.topic].facts.as_ref().ok()?.layout.get(it.partition as usize)?.leader)
            };
            let brokers =
                stalls.brokers.iter().copied().chain(stalled.and_then(leader).filter(|id| *id >= 0));
            T::Runtime::spawn(survey(self.transport.clone(), questions, brokers.collect()))
        });
        Ok(())
    }

    /// Tries the brokers that have been silent and that lead a partition of this topic.
    pub(crate) async fn probe_leaders(&mut self, name: &str, stalls: &mut Stalls) -> Result<(), Error> {
        if stalls.brokers.is_empty() {
            return Ok(());
        }
        let survey = survey(self.transport.clone(), vec![self.question(name, false)], stalls.brokers.clone());
        self.handle_survey(survey.await, stalls)
    }

    fn handle_survey(
        &mut self,
        Survey { answers, brokers }: Survey,
        stalls: &mut Stalls,
    ) -> Result<(), Error> {
        for (broker, answers) in brokers {
            if answers {
                stalls.brokers.remove(&broker);
            } else {
                stalls.brokers.insert(broker);
            }
        }
        answers.into_iter().try_for_each(|answer| self.learn(answer, stalls).map(drop))
    }

    pub(crate) fn take_updates(&mut self) -> Vec<TopicUpdate> {
        let is_telling = |topic: &Topic<_>| {
            topic.facts.is_ok() || topic.is_wanted && topic.facts == Err(Unavailable::Missing)
        };
        let update = |topic: &mut Topic<_>| {
            (std::mem::take(&mut topic.is_unreported) && is_telling(topic)).then(|| TopicUpdate {
                topic: topic.name.clone(),
                facts: topic.facts.clone().ok(),
                was_requested: topic.was_requested,
            })
        };
        self.topics.iter_mut().filter_map(update).collect()
    }

    fn question(&self, name: &str, is_wanted: bool) -> Question {
        Question { topic: name.to_owned(), may_create: is_wanted && !self.protected.contains(name) }
    }

    fn learn(&mut self, answer: Answer, stalls: &mut Stalls) -> Result<usize, Error> {
        let Answer { topic: name, facts, asked_at, asked_to_create } = answer;
        let is_new = !self.indexes.contains_key(&name);
        let index = *self.indexes.entry(name.clone()).or_insert_with(|| {
            self.topics.push(Topic::new(name.clone(), asked_at, self.transport.limits().batch));
            self.topics.len() - 1
        });
        let topic = &mut self.topics[index];
        topic.was_requested |= asked_to_create;
        if asked_at < topic.checked {
            return Ok(index);
        }
        if let Ok(facts) = &facts {
            self.healed |= !is_new && topic.facts.is_err();
            if !topic.facts.as_ref().is_ok_and(|known| known.id == facts.id) {
                topic.replaced = topic.handle.is_some().then_some(asked_at);
                topic.reset_lanes();
            }
            topic
                .partitions
                .resize_with(topic.partitions.len().max(facts.partitions as usize), Partition::default);
            for (number, partition) in (0..).zip(&mut topic.partitions) {
                let outage = facts.outage(&name, number, stalls);
                self.healed |= std::mem::replace(&mut partition.outage, outage).is_some() && outage.is_none();
            }
            stalls.partitions.retain(|(stalled, number)| {
                *stalled != name
                    || topic.partitions.get(*number as usize).is_some_and(|it| it.outage.is_some())
            });
            if topic.handle.is_none() {
                topic.handle = Some(
                    self.transport.open(&name).map_err(|reason| Error::Delivery { topic: name, reason })?,
                );
            }
            topic.is_wanted = false;
        }
        (topic.facts, topic.checked, topic.is_unreported) = (facts, asked_at, true);
        Ok(index)
    }
}
