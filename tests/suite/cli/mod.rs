//! The command line, as a person or a script uses it.

mod applying;
mod connecting;
mod documented;
mod people;
pub mod program;
mod running;
mod setting_up;
