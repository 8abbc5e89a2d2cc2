//! The review kit.

mod end_to_end;
mod guide;
mod held_out;
mod importing;
pub mod lab;
pub mod models;
mod real_model;
mod scoring;
