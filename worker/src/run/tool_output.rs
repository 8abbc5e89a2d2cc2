//! What a tool call gives back.

use store::events::StoredEvent;

use crate::servers::ToolOutput;

pub(super) enum Output {
    /// With the call's effect.
    Recorded(Vec<StoredEvent>),
    /// Of a call that left the database, or only read it.
    Unrecorded(ToolOutput),
}
