//! The `pg-agents` program.
#![allow(dead_code)]

mod db;
mod ids;
mod prices;
mod secret;

fn main() {}
