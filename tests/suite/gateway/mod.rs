//! The model gateway, as programs and the built-in loop meet it.

mod bad_requests;
mod budgets;
mod caller;
mod ledger;
mod loop_on_each_api;
mod overspending;
mod passing_through;
mod prices;
mod providers;
mod real_model;
mod renewal;
mod rig;
mod scripted_provider;
mod sdks;
mod unbounded;
mod upstream_faults;
