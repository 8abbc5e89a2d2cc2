//! One row that is kept from one call to the next, so that a batch looks things up once.
//!
//! It is forgotten when the client sends its next query, when the transaction writes anything, and when what
//! it wrote is rolled back. Other sessions' commits go unnoticed, so its user must bound its age.
#![allow(unsafe_code)]

use std::cell::RefCell;

use pgrx::{pg_extern, pg_sys};

/// Every kind of row comes and goes as its bytes, which hold no pointers.
struct Kept {
    key: Vec<u8>,
    row: Vec<u8>,
    moment: Moment,
}

#[derive(PartialEq)]
struct Moment {
    statement: pg_sys::TimestampTz,
    /// That of the innermost savepoint.
    transaction: pg_sys::TransactionId,
    command: pg_sys::CommandId,
}

thread_local! {
    static KEPT: RefCell<Option<Kept>> = const { RefCell::new(None) };
}

impl Moment {
    fn now() -> Moment {
        // SAFETY: these only read the backend's variables.
        unsafe {
            Moment {
                statement: pg_sys::GetCurrentStatementStartTimestamp(),
                transaction: pg_sys::GetCurrentTransactionIdIfAny(),
                command: pg_sys::GetCurrentCommandId(false),
            }
        }
    }
}

/// Call it after a write, since only that gives the transaction an id.
#[pg_extern]
fn keep(key: Vec<u8>, row: Vec<u8>) {
    KEPT.set(Some(Kept { key, row, moment: Moment::now() }));
}

#[pg_extern]
fn take_kept(key: &[u8]) -> Option<Vec<u8>> {
    KEPT.take().filter(|kept| kept.key == key && kept.moment == Moment::now()).map(|kept| kept.row)
}
