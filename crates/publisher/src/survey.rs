//! Asks the cluster about topics, and about the brokers that lead their partitions.

use std::collections::BTreeSet;
use std::time::Instant;

use outboxd_base::Runtime;

use crate::{Error, TopicFacts, Transport, Unavailable};

pub(crate) struct Question {
    pub(crate) topic: String,
    /// Whether to have the broker create the topic if it is missing.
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

pub(crate) async fn ask<T: Transport>(
    transport: &T,
    Question { topic, may_create }: Question,
) -> Result<Answer, Error> {
    let asked_at = T::Runtime::now();
    let facts = transport.describe(&topic).await?;
    let asked_to_create =
        may_create && facts == Err(Unavailable::Missing) && transport.request_creation(&topic).await?;
    Ok(Answer { topic, facts, asked_at, asked_to_create })
}

/// Also tries each of the `brokers` that leads a partition of these topics. It ends at the first failure,
/// since an outage of the cluster is noticed through the records that it holds up.
pub(crate) async fn survey(
    transport: impl Transport,
    questions: Vec<Question>,
    mut brokers: BTreeSet<i32>,
) -> Survey {
    let mut survey = Survey::default();
    for question in questions {
        let Ok(answer) = ask(&transport, question).await else { break };
        let layout = answer.facts.as_ref().map_or(&[][..], |facts| &facts.layout);
        for (partition, replicas) in (0..).zip(layout) {
            if brokers.remove(&replicas.leader) {
                survey
                    .brokers
                    .push((replicas.leader, transport.leader_answers(&answer.topic, partition).await));
            }
        }
        survey.answers.push(answer);
    }
    survey
}
