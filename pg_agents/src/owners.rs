//! Whose trees a role shares. Every call and every policy asks, so it is read from the catalog's caches.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};

use pgrx::pg_extern;
use pgrx::pg_sys::{self, Datum, Oid};

/// They own nothing on their members' behalf.
const GROUP_ROLES: [&CStr; 2] = [c"agents_user", c"agents_admin"];

/// A role, and the roles whose rights it inherits, nearest first.
#[pg_extern]
fn owners_of(role: &str) -> Vec<String> {
    let mut owners = vec![role.to_owned()];
    let Some(oid) = CString::new(role).ok().and_then(|name| role_named(&name)) else { return owners };
    let groups = GROUP_ROLES.map(role_named);
    let (mut reached, mut next) = (vec![oid], 0);
    while let Some(&member) = reached.get(next) {
        for granted in roles_granted_to(member) {
            if !groups.contains(&Some(granted)) && !reached.contains(&granted) {
                reached.push(granted);
            }
        }
        next += 1;
    }
    // SAFETY: it only reads the catalog.
    let inherited = reached[1..].iter().filter(|&&other| unsafe { pg_sys::has_privs_of_role(oid, other) });
    owners.extend(inherited.filter_map(|&other| name_of(other)));
    owners
}

fn role_named(name: &CStr) -> Option<Oid> {
    // SAFETY: it only reads the string and the catalog.
    Some(unsafe { pg_sys::get_role_oid(name.as_ptr(), true) }).filter(|&oid| oid != Oid::INVALID)
}

fn name_of(role: Oid) -> Option<String> {
    // SAFETY: it returns NULL or a string in the current memory context.
    unsafe {
        let name = pg_sys::GetUserNameFromId(role, true);
        (!name.is_null()).then(|| CStr::from_ptr(name).to_str().ok().map(str::to_owned)).flatten()
    }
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
