//! Past events, for `replay` and `verify`: which are meant, how to read them again, and how to send them safely.

pub(crate) mod events;
pub mod hold;
pub(crate) mod range;
pub mod request;
pub(crate) mod sender;
pub(crate) mod sent;
