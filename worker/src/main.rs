//! The `pg-agents` program.
#![allow(dead_code)]

mod ids;
mod secret;

fn main() {}
