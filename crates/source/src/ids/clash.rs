//! Whether two tables can send the same id to the same topic. Pure.

use outboxd_router::Mapping;

use super::counter::{Counter, Sequence};

/// Two tables whose ids can meet.
#[derive(Debug, derive_more::Display)]
#[display(
    "{first} and {second} take their ids from two sequences and can share a topic, so an inbox would drop events of one \
     as repeats of the other; set id = {new_id:?} in the [[outbox]] of {second}, or keep their topics apart with allowed_topics"
)]
pub struct Clash {
    pub first: String,
    pub second: String,
    /// A value for the second one's `id` that keeps them apart.
    pub new_id: String,
}

/// At most one clash for each table, with the first one before it that it clashes with.
pub(super) fn among(counters: &[Counter<'_>]) -> Vec<Clash> {
    let clash = |(index, second): (usize, &Counter<'_>)| {
        let first = counters[..index].iter().find(|first| {
            first.form == second.form
                && can_give_same_number(&first.sequence, &second.sequence)
                && can_share_topic(&first.outbox.config.mapping, &second.outbox.config.mapping)
        })?;
        let name = second.table.name.replace('"', "");
        Some(Clash {
            first: first.table.name.clone(),
            second: second.table.name.clone(),
            new_id: second.id_with_prefix(name.strip_prefix("public.").unwrap_or(&name)),
        })
    };
    counters.iter().enumerate().filter_map(clash).collect()
}

/// One sequence serves two tables well. So do two with ranges of their own, or that take turns.
fn can_give_same_number(a: &Sequence, b: &Sequence) -> bool {
    let take_turns = a.step == b.step && a.start.rem_euclid(a.step) != b.start.rem_euclid(b.step);
    a.identity != b.identity && a.start <= b.max && b.start <= a.max && !take_turns
}

/// In doubt, they can.
fn can_share_topic(a: &Mapping, b: &Mapping) -> bool {
    let overlap =
        |ours: &[Names<'_>], theirs: &[Names<'_>]| ours.iter().any(|x| theirs.iter().any(|y| x.overlap(y)));
    limits(a).iter().all(|ours| limits(b).iter().all(|theirs| overlap(ours, theirs)))
}

/// A topic of this mapping is among the names of each list.
fn limits(mapping: &Mapping) -> Vec<Vec<Names<'_>>> {
    let by_template = mapping.topic_rewrite.is_none().then(|| vec![Names::new(mapping.topic.as_str())]);
    let allowed =
        mapping.allowed_topics.as_ref().map(|names| names.iter().map(|it| Names::new(it)).collect());
    by_template.into_iter().chain(allowed).collect()
}

/// The topics that a template or an entry of `allowed_topics` stands for.
enum Names<'a> {
    One(&'a str),
    Between { prefix: &'a str, suffix: &'a str },
}

impl<'a> Names<'a> {
    fn new(pattern: &'a str) -> Self {
        match pattern.split_once(['{', '*']).zip(pattern.rsplit_once(['}', '*'])) {
            Some(((prefix, _), (_, suffix))) => Self::Between { prefix, suffix },
            None => Self::One(pattern),
        }
    }

    fn overlap(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::One(a), Self::One(b)) => a == b,
            (Self::One(name), Self::Between { prefix, suffix })
            | (Self::Between { prefix, suffix }, Self::One(name)) => {
                name.starts_with(prefix) && name.ends_with(suffix)
            }
            (Self::Between { prefix: a, suffix: x }, Self::Between { prefix: b, suffix: y }) => {
                (a.starts_with(b) || b.starts_with(a)) && (x.ends_with(y) || y.ends_with(x))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn topics_are_apart_only_where_their_text_or_the_allowed_names_prove_it() {
        let mapping = |topic: &str, allowed: Option<&str>| Mapping {
            allowed_topics: allowed.map(|name| vec![name.to_owned()]),
            ..Mapping::new(topic.parse().unwrap())
        };
        let cases = [
            (("orders", None), ("orders", None), true),
            (("orders", None), ("bills", None), false),
            (("orders", None), ("{kind}", None), true),
            (("shop.{kind}", None), ("shop.order.{kind}", None), true),
            (("shop.{kind}", None), ("bank.{kind}", None), false),
            (("{kind}.v1", None), ("{kind}.v2", None), false),
            (("{kind}", Some("shop.*")), ("{kind}", None), true),
            (("{kind}", Some("shop.*")), ("{kind}", Some("bank.*")), false),
            (("{kind}", Some("shop.*")), ("bills", None), false),
        ];
        for (a, b, can_share) in cases {
            assert_eq!(can_share_topic(&mapping(a.0, a.1), &mapping(b.0, b.1)), can_share, "{a:?} and {b:?}");
        }
    }
}
