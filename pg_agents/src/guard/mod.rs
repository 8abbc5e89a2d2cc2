//! The session guard: an agent's login may query and write rows, and do nothing of lasting harm.
//!
//! Each agent role loads this library as it connects. The guard checks nothing while another role's rights
//! are in force, as they are in our entry points and in an owner's `SECURITY DEFINER` function.
#![allow(unsafe_code)]

mod analyze;
mod backend;
mod statements;

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use backend::{runs_as_agent, text};
use pgrx::pg_sys::panic::pgrx_extern_c_guard;
use pgrx::pg_sys::{self, GucContext, GucSource, ObjectAccessType, Oid};

use crate::refusal::{OrRaise, Refusal};

/// The hooks that were there before ours.
struct Next {
    utility: pg_sys::ProcessUtility_hook_type,
    object_access: pg_sys::object_access_hook_type,
}

static NEXT: OnceLock<Next> = OnceLock::new();

// The bare symbol: pgrx's wrapper would catch a statement's error and raise a copy that lacks some fields.
unsafe extern "C-unwind" {
    fn standard_ProcessUtility(
        statement: *mut pg_sys::PlannedStmt,
        query: *const c_char,
        read_only_tree: bool,
        context: pg_sys::ProcessUtilityContext::Type,
        parameters: pg_sys::ParamListInfo,
        environment: *mut pg_sys::QueryEnvironment,
        destination: *mut pg_sys::DestReceiver,
        completion: *mut pg_sys::QueryCompletion,
    );
}

/// Guards this session if an agent logged in. Any other session gets no hooks at all.
pub fn install() {
    // The name is not read from the port: pgrx lays that struct out wrongly for Postgres 17.
    // SAFETY: the port is null in a background process. A client's backend has a user, and loads libraries in a transaction.
    let login = unsafe {
        (!pg_sys::libpq::be::MyProcPort.is_null())
            .then(|| text(pg_sys::GetUserNameFromId(pg_sys::GetAuthenticatedUserId(), true)))
    };
    if !login.is_some_and(|login| rules::is_agent_role(&login)) {
        return;
    }
    check_startup_options();
    analyze::install();
    // SAFETY: a backend has one thread, and Postgres never unloads a library.
    unsafe {
        let (name, level) = (c"default_transaction_isolation", c"read committed");
        pg_sys::SetConfigOption(
            name.as_ptr(),
            level.as_ptr(),
            GucContext::PGC_SUSET,
            GucSource::PGC_S_OVERRIDE,
        );
        let next = Next { utility: pg_sys::ProcessUtility_hook, object_access: pg_sys::object_access_hook };
        if NEXT.set(next).is_ok() {
            pg_sys::ProcessUtility_hook = Some(on_utility);
            pg_sys::object_access_hook = Some(on_object_access);
        }
    }
}

/// Reads what the options did rather than their text, since Postgres has many spellings for each.
fn check_startup_options() {
    // SAFETY: Postgres returns that many valid settings, and nothing here adds one.
    unsafe {
        #[cfg(feature = "pg15")]
        let (settings, count) = (pg_sys::get_guc_variables(), pg_sys::GetNumConfigOptions());
        #[cfg(not(feature = "pg15"))]
        let (settings, count) = {
            let mut count = 0;
            (pg_sys::get_guc_variables(&mut count), count)
        };
        for &setting in std::slice::from_raw_parts(settings, count as usize) {
            if (*setting).reset_source == GucSource::PGC_S_CLIENT {
                let value = text(pg_sys::GetConfigOption((*setting).name, false, false));
                rules::check_setting(&text((*setting).name), Some(&value)).or_raise();
            }
        }
    }
}

#[allow(clippy::too_many_arguments)]
unsafe extern "C-unwind" fn on_utility(
    statement: *mut pg_sys::PlannedStmt,
    query: *const c_char,
    read_only_tree: bool,
    context: pg_sys::ProcessUtilityContext::Type,
    parameters: pg_sys::ParamListInfo,
    environment: *mut pg_sys::QueryEnvironment,
    destination: *mut pg_sys::DestReceiver,
    completion: *mut pg_sys::QueryCompletion,
) {
    // SAFETY: Postgres's arguments are passed on as they came. Errors jump over this frame, which holds
    // nothing to drop.
    unsafe {
        pgrx_extern_c_guard(|| {
            if runs_as_agent() {
                statements::check((*statement).utilityStmt).or_raise();
            }
        });
        let next = NEXT.get().and_then(|next| next.utility).unwrap_or(standard_ProcessUtility);
        next(statement, query, read_only_tree, context, parameters, environment, destination, completion);
    }
}

unsafe extern "C-unwind" fn on_object_access(
    access: ObjectAccessType::Type,
    class: Oid,
    object: Oid,
    part: c_int,
    detail: *mut c_void,
) {
    // SAFETY: as in `on_utility`. The name is null or a copy that is ours to free.
    unsafe {
        pgrx_extern_c_guard(|| match access {
            ObjectAccessType::OAT_POST_CREATE if runs_as_agent() => {
                Refusal::from(rules::refuse_creation()).raise()
            }
            ObjectAccessType::OAT_FUNCTION_EXECUTE
                if u32::from(object) < pg_sys::FirstNormalObjectId && runs_as_agent() =>
            {
                let name = pg_sys::get_func_name(object);
                if !name.is_null() {
                    rules::check_builtin_function(&text(name)).or_raise();
                    pg_sys::pfree(name.cast());
                }
            }
            _ => {}
        });
        if let Some(next) = NEXT.get().and_then(|next| next.object_access) {
            next(access, class, object, part, detail);
        }
    }
}
