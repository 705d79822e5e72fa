use crate::{Lsn, Malformed};

/// What identifies a server's log.
#[derive(Debug, Clone)]
pub struct System {
    pub id: String,
    pub history: History,
    /// The end of the log at the time of connecting.
    pub flushed: Lsn,
}

impl System {
    /// Up to where the log of this cluster and timeline is also this server's. `None` if no part of it is.
    pub fn shares_until(&self, system_id: &str, timeline: u32) -> Option<Lsn> {
        self.history.shared_until(timeline).filter(|_| system_id == self.id)
    }

    /// Whether the log of this cluster and timeline, up to `lsn`, is also this server's.
    pub fn holds(&self, system_id: &str, timeline: u32, lsn: Lsn) -> bool {
        self.shares_until(system_id, timeline).is_some_and(|until| lsn <= until)
    }
}

/// A server's timeline and those it descends from. A promotion starts a new timeline, which reuses
/// the LSNs after the switch point for different transactions.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct History {
    current: u32,
    /// Each ancestor with the LSN at which it was left, oldest first.
    ancestors: Vec<(u32, Lsn)>,
}

impl History {
    /// Reads a timeline history file, whose lines are `timeline <tab> switch point <tab> reason`.
    pub fn parse(current: u32, file: &str) -> Result<Self, Malformed> {
        let ancestor = |line: &str| {
            let mut fields = line.split_whitespace();
            Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
        };
        let lines = file.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let ancestors = lines.map(ancestor).collect::<Option<_>>().ok_or(Malformed("timeline history"))?;
        Ok(Self { current, ancestors })
    }

    pub fn current(&self) -> u32 {
        self.current
    }

    /// How far this server shares the log of `timeline`; `None` if it does not descend from it.
    pub fn shared_until(&self, timeline: u32) -> Option<Lsn> {
        if timeline == self.current {
            return Some(Lsn(u64::MAX));
        }
        self.ancestors.iter().find(|(ancestor, _)| *ancestor == timeline).map(|(_, left_at)| *left_at)
    }

    /// The timeline on which the record at `lsn` was written.
    pub fn timeline_at(&self, lsn: Lsn) -> u32 {
        self.ancestors
            .iter()
            .find(|(_, left_at)| lsn < *left_at)
            .map_or(self.current, |(timeline, _)| *timeline)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn knows_its_ancestors_and_no_other_branch() {
        let history = History::parse(4, "1\t0/100\tno recovery target\n\n3\t0/200\tbefore 2024\n").unwrap();
        assert_eq!([0xFF, 0x100, 0x200].map(|lsn| history.timeline_at(Lsn(lsn))), [1, 3, 4]);
        assert_eq!(history.shared_until(1), Some(Lsn(0x100)));
        assert_eq!(history.shared_until(2), None);
        assert!(History::parse(2, "1 nonsense").is_err());
    }
}
