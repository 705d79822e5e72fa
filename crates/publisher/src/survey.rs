//! Asks the cluster about topics, on a thread that may block.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::{Error, Producer, TopicFacts, Unavailable};

/// How long the second connection is kept after its last use.
const CREATOR_IDLE: Duration = Duration::from_secs(10);

pub(crate) struct Question {
    pub(crate) topic: String,
    /// Whether to have the broker create the topic if it is missing, and if the broker does that.
    pub(crate) may_create: bool,
}

pub(crate) struct Answer {
    pub(crate) topic: String,
    pub(crate) facts: Result<TopicFacts, Unavailable>,
    pub(crate) asked_at: Instant,
    pub(crate) asked_to_create: bool,
}

/// The answers to several questions, and for each broker that was tried whether it answers.
#[derive(Default)]
pub(crate) struct Survey {
    pub(crate) answers: Vec<Answer>,
    pub(crate) brokers: Vec<(i32, bool)>,
}

#[derive(Clone)]
pub(crate) struct Surveyor {
    pub(crate) producer: Producer,
    /// A connection on which asking about a topic creates it. The producer's own must not be one, or its
    /// routine requests would bring back a deleted topic with the broker's default settings.
    creator: Arc<Mutex<Option<(Producer, Instant)>>>,
}

impl Surveyor {
    pub(crate) fn new(producer: Producer) -> Self {
        Self { producer, creator: Arc::default() }
    }

    pub(crate) fn ask(&self, Question { topic, may_create }: Question) -> Result<Answer, Error> {
        let asked_at = Instant::now();
        let facts = self.producer.describe_blocking(&topic)?;
        let asked_to_create =
            may_create && facts == Err(Unavailable::Missing) && self.ask_to_create(&topic)?;
        Ok(Answer { topic, facts, asked_at, asked_to_create })
    }

    /// Also tries each of the `doubtful` brokers that leads a partition of these topics. It ends at the
    /// first failure, since an outage of the cluster is noticed through the records that it holds up.
    pub(crate) fn survey(&self, questions: Vec<Question>, mut doubtful: HashSet<i32>) -> Survey {
        let mut survey = Survey::default();
        for answer in questions.into_iter().map_while(|question| self.ask(question).ok()) {
            for (partition, replicas) in (0..).zip(answer.facts.iter().flat_map(|facts| &facts.layout)) {
                if doubtful.remove(&replicas.leader) {
                    survey
                        .brokers
                        .push((replicas.leader, self.producer.leader_answers(&answer.topic, partition)));
                }
            }
            survey.answers.push(answer);
        }
        survey
    }

    pub(crate) fn close_idle_creator(&self) {
        let idle = self
            .creator
            .try_lock()
            .ok()
            .and_then(|mut it| it.take_if(|(_, used)| used.elapsed() > CREATOR_IDLE));
        if let Some(idle) = idle {
            // Closing a client waits for its threads.
            tokio::task::spawn_blocking(move || drop(idle));
        }
    }

    /// `false` if the configuration forbids it.
    fn ask_to_create(&self, topic: &str) -> Result<bool, Error> {
        let mut creator = self.creator.lock().unwrap_or_else(PoisonError::into_inner);
        let producer = match (creator.take(), self.producer.cluster.creating_topics()) {
            (Some((producer, _)), _) => producer,
            (None, Some(cluster)) => Producer::connect_blocking(&cluster, None)?,
            (None, None) => return Ok(false),
        };
        creator.insert((producer, Instant::now())).0.metadata(Some(topic)).map(|_| true)
    }
}
