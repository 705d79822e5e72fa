//! The commands beside the relay. Each has a module, and `past` and `survey` hold what several of them share.

pub mod check;
mod narrow;
pub mod past;
pub mod recover;
pub mod replay;
pub mod status;
mod survey;
mod tail;
pub mod teardown;
pub mod verify;

pub use narrow::narrow;
pub use tail::tail;
