//! The few classes of Postgres type that encodings tell apart.

/// What a value holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Text, and the text form of every type not listed here.
    Text,
    Bytes,
    Boolean,
    Integer,
    Float,
    Numeric,
    Date,
    /// With or without a time zone; one without is taken as UTC.
    Timestamp,
    /// A `json` or `jsonb` column.
    Json,
    /// JSON that a filter has written, which later filters must not encode again.
    Encoded,
    Array(&'static Kind),
}

impl Kind {
    /// Classifies a built-in type by its OID, which is the same on every server.
    pub fn of(type_oid: u32) -> Self {
        match type_oid {
            16 => Self::Boolean,
            17 => Self::Bytes,
            20 | 21 | 23 | 26 => Self::Integer,
            114 | 3802 => Self::Json,
            700 | 701 => Self::Float,
            1082 => Self::Date,
            1114 | 1184 => Self::Timestamp,
            1700 => Self::Numeric,
            1000 => Self::Array(&Self::Boolean),
            1005 | 1007 | 1016 => Self::Array(&Self::Integer),
            199 | 3807 => Self::Array(&Self::Json),
            1021 | 1022 => Self::Array(&Self::Float),
            1231 => Self::Array(&Self::Numeric),
            1009 | 1014 | 1015 | 2951 => Self::Array(&Self::Text),
            _ => Self::Text,
        }
    }

    pub(crate) fn can_hold_json(self) -> bool {
        matches!(self, Self::Text | Self::Bytes | Self::Json | Self::Encoded)
    }

    pub(crate) fn can_hold_time(self) -> bool {
        matches!(self, Self::Text | Self::Integer | Self::Date | Self::Timestamp)
    }
}
