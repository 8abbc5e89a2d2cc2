//! What the clients of the public SQL API share: calling it as the user, and formatting what it returns.

pub mod database;
pub mod format;
pub mod leaderboard;
pub mod limit;
pub mod newest;
pub mod progress;
pub mod review;
pub mod rows;
pub mod status;
pub mod table;
pub mod terminal;
pub mod volumes;
pub mod waits;
