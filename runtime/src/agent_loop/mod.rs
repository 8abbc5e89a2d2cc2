//! The built-in loop.

use crate::host::{Ending, Host, Stopped};

pub async fn run(host: &impl Host) -> Result<(), Stopped> {
    host.end(Ending::Done).await
}
