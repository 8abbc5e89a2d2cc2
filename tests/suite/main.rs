//! The black-box tests: one binary, one module a topic.

mod bad_input;
mod builtin_loop;
mod callbacks;
mod catalogue;
mod conformance;
mod db_roles;
mod definitions;
mod dumps;
mod edges;
mod end_users;
mod external_runs;
mod gateway;
mod grants;
mod manual;
mod messages;
mod open_transactions;
mod programs;
mod review;
mod scheduling;
mod scripted;
mod sealed;
mod session_guard;
mod spawning;
mod teams;
mod waits;
mod worker_setup;
