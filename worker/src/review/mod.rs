//! `pg-agents review`: importing snapshots, and running and reporting on the review kit.
