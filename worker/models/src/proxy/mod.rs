//! Serves the requests that a command-line agent writes: as they are where the provider speaks their API, and else
//! translated.

mod forward;
mod live;
mod request;
mod restrict;
mod translate;
mod writer;

pub use self::forward::{Forwarded, forward};
pub use self::live::Sink;
pub use self::request::{AgentRequest, Origin, local_answer, without_stamps};
pub use self::writer::ResponseWriter;
