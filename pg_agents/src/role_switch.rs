//! Acting as another role, with some settings changed, for the length of a call.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};

use pgrx::pg_sys::{self, GucAction, GucContext, GucSource, Oid};

/// What to go back to. It has no `Drop`, because errors jump over the frames that hold it. None is needed:
/// the abort of a transaction or subtransaction restores both the role and the settings.
#[must_use]
pub struct RoleSwitch {
    user: Oid,
    security_context: c_int,
    nest_level: c_int,
}

impl RoleSwitch {
    /// `restrictions` are `SECURITY_*` flags, beyond that of a `SECURITY DEFINER` function.
    pub fn to(role: Oid, restrictions: u32) -> Self {
        let (mut user, mut security_context) = (pg_sys::InvalidOid, 0);
        let flags = (pg_sys::SECURITY_LOCAL_USERID_CHANGE | restrictions) as c_int;
        // SAFETY: these only read and write the backend's variables, and the two locals.
        let nest_level = unsafe {
            pg_sys::GetUserIdAndSecContext(&mut user, &mut security_context);
            pg_sys::SetUserIdAndSecContext(role, security_context | flags);
            pg_sys::NewGUCNestLevel()
        };
        Self { user, security_context, nest_level }
    }

    /// Changes a setting until the switch ends, even one that no role may set. `None` is its default.
    pub fn set(&self, name: &CStr, value: Option<&CStr>) {
        let value = value.map_or(std::ptr::null(), CStr::as_ptr);
        let (context, source) = (GucContext::PGC_INTERNAL, GucSource::PGC_S_SESSION);
        // SAFETY: the strings outlive the call, which copies them, and `self` has opened a nest level.
        unsafe {
            pg_sys::set_config_option(
                name.as_ptr(),
                value,
                context,
                source,
                GucAction::GUC_ACTION_SAVE,
                true,
                0,
                false,
            )
        };
    }

    /// Also undoes every `SET` since the switch began, so that none reaches the caller's session.
    pub fn end(self) {
        // SAFETY: this puts back what `to` saved, and closes the nest level that it opened.
        unsafe {
            pg_sys::AtEOXact_GUC(false, self.nest_level);
            pg_sys::SetUserIdAndSecContext(self.user, self.security_context);
        }
    }
}
