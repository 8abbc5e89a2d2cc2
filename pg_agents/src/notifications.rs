//! Whether a transaction has notifications to send, which SQL can't tell.
#![allow(unsafe_code)]

use pgrx::pg_sys::ffi::pg_guard_ffi_boundary;
use pgrx::{PgSqlErrorCode, PgTryBuilder, pg_extern};

unsafe extern "C-unwind" {
    /// It does nothing but raise an error if the transaction has run `NOTIFY`, `LISTEN` or `UNLISTEN`.
    fn AtPrepare_Notify();
}

#[pg_extern]
fn has_notified() -> bool {
    PgTryBuilder::new(|| {
        // SAFETY: it holds and changes nothing, so its error may be caught without a rollback.
        unsafe { pg_guard_ffi_boundary(|| AtPrepare_Notify()) };
        false
    })
    .catch_when(PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED, |_| true)
    .execute()
}
