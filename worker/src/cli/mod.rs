//! The commands that people run, as their own Postgres role.
