//! The dashboard, over HTTP and in a browser.

mod access;
pub mod browser;
mod crowds;
mod pages;
mod shop;

pub use pg_agents_tests::visitor;
