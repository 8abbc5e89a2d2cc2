//! Chats, people in the loop, and automation.

mod approvals;
mod chats;
mod daemons;
mod restoring;
mod schedules;
mod triggers;
pub mod webhooks;
