//! The dashboard, over HTTP and in a browser.

mod access;
mod browser;
mod crowds;
mod pages;
mod shop;
pub mod visitor;
