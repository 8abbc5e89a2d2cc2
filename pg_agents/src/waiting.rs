//! The mark of a session that is in one of our waits, and so is spared the worker's SQL time-out.
//!
//! It is a lock on the extension with oid 0, which no SQL command can take, and which an error releases.
#![allow(unsafe_code)]

use pgrx::{pg_extern, pg_sys};

const MODE: pg_sys::LOCKMODE = pg_sys::AccessShareLock as _;

#[pg_extern]
fn mark_waiting(waiting: bool) {
    if waiting == is_marked() {
        return;
    }
    // SAFETY: a SQL function runs on the backend's thread, in a transaction, so both owners are valid.
    // After an error, the abort resets `CurrentResourceOwner`.
    unsafe {
        // Only a lock's owner may release it, and the two calls may come from different portals.
        let portal_owner = pg_sys::CurrentResourceOwner;
        pg_sys::CurrentResourceOwner = pg_sys::CurTransactionResourceOwner;
        if waiting {
            pg_sys::LockDatabaseObject(pg_sys::ExtensionRelationId, pg_sys::InvalidOid, 0, MODE);
        } else {
            pg_sys::UnlockDatabaseObject(pg_sys::ExtensionRelationId, pg_sys::InvalidOid, 0, MODE);
        }
        pg_sys::CurrentResourceOwner = portal_owner;
    }
}

fn is_marked() -> bool {
    let tag = pg_sys::LOCKTAG {
        // SAFETY: set once, before any SQL runs.
        locktag_field1: unsafe { pg_sys::MyDatabaseId }.into(),
        locktag_field2: pg_sys::ExtensionRelationId.into(),
        locktag_field3: 0,
        locktag_field4: 0,
        locktag_type: pg_sys::LockTagType::LOCKTAG_OBJECT as _,
        locktag_lockmethodid: pg_sys::DEFAULT_LOCKMETHOD as _,
    };
    // SAFETY: it only looks the tag up in the backend's own table of locks.
    unsafe {
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        return pg_sys::LockHeldByMe(&tag, MODE);
        #[cfg(not(any(feature = "pg15", feature = "pg16")))]
        return pg_sys::LockHeldByMe(&tag, MODE, false);
    }
}
