//! The native half of the extension: validation, a batch's memo and the session guard.
//!
//! The rules themselves are SQL, in `sql/`, which also declares the functions exported here.

mod context;
mod guard;
mod json;
mod memo;
mod notifications;
mod refusal;
mod schema;

pgrx::pg_module_magic!();

#[pgrx::pg_guard]
pub extern "C-unwind" fn _PG_init() {
    guard::install();
}
