//! Whose trees a role shares. Every call and every policy asks, so it is read from the catalog's caches.
//!
//! Names stay C strings, since in a SQL_ASCII database they need not be UTF-8.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum, FunctionCallInfo, Oid};
use pgrx::{pg_getarg_datum_raw, pg_guard};

/// They own nothing on their members' behalf.
const GROUP_ROLES: [&CStr; 2] = [c"agents_user", c"agents_admin"];

#[unsafe(no_mangle)]
extern "C" fn pg_finfo_owners_of_wrapper() -> &'static pg_sys::Pg_finfo_record {
    &pg_sys::Pg_finfo_record { api_version: 1 }
}

/// `owners_of(role text) RETURNS text[]`: that role, and then those whose rights it inherits.
#[pg_guard]
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn owners_of_wrapper(call: FunctionCallInfo) -> Datum {
    // SAFETY: the SQL declaration is STRICT and has those types. Every name is in the current memory context.
    unsafe {
        let role = pg_sys::text_to_cstring(pg_getarg_datum_raw(call, 0).cast_mut_ptr());
        let inherited = role_named(CStr::from_ptr(role)).map(inherited_by).unwrap_or_default();
        let names = inherited.into_iter().map(|other| pg_sys::GetUserNameFromId(other, true));
        let list = [role].into_iter().chain(names.filter(|name| !name.is_null()));
        pg_sys::strlist_to_textarray(list.fold(null_mut(), |list, name| pg_sys::lappend(list, name.cast())))
            .into()
    }
}

/// The nearest first, and of two that are granted to one role, the older.
fn inherited_by(role: Oid) -> Vec<Oid> {
    let groups = GROUP_ROLES.map(role_named);
    let (mut reached, mut next) = (vec![role], 0);
    while let Some(&member) = reached.get(next) {
        for granted in roles_granted_to(member) {
            if !groups.contains(&Some(granted)) && !reached.contains(&granted) {
                reached.push(granted);
            }
        }
        next += 1;
    }
    // SAFETY: it only reads the catalog.
    reached.retain(|&other| other != role && unsafe { pg_sys::has_privs_of_role(role, other) });
    reached
}

fn role_named(name: &CStr) -> Option<Oid> {
    // SAFETY: it only reads the string and the catalog.
    Some(unsafe { pg_sys::get_role_oid(name.as_ptr(), true) }).filter(|&oid| oid != Oid::INVALID)
}

fn roles_granted_to(member: Oid) -> Vec<Oid> {
    const ROLE_COLUMN: pg_sys::AttrNumber = if cfg!(feature = "pg15") { 1 } else { 2 };
    let cache = pg_sys::SysCacheIdentifier::AUTHMEMMEMROLE as _;
    // SAFETY: the list holds `n_members` rows of pg_auth_members, which are read while it is pinned.
    unsafe {
        let list = pg_sys::SearchSysCacheList(cache, 1, member.into(), Datum::null(), Datum::null());
        let role = |&row: &*mut pg_sys::CatCTup| {
            let role = pg_sys::SysCacheGetAttr(cache, &raw mut (*row).tuple, ROLE_COLUMN, &mut false);
            Oid::from(role.value() as u32)
        };
        let roles = (*list).members.as_slice((*list).n_members as usize).iter().map(role).collect();
        pg_sys::ReleaseCatCacheList(list);
        roles
    }
}
