//! The command line, as a person or a script uses it.

mod applying;
mod documented;
mod people;
pub mod program;
mod setting_up;
