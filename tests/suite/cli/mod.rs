//! The command line, as a person or a script uses it.

pub mod program;
mod setting_up;
