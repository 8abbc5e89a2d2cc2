//! `pg-agents volume`: putting a folder in, and getting files out.
