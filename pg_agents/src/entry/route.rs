//! Finding the private function that a public one stands for.

use std::ffi::CStr;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, FmgrInfo, Oid};

use crate::refusal::Refusal;
use crate::role_switch::RoleSwitch;

pub struct Route {
    pub owner: Oid,
    pub is_procedure: bool,
    pub identify: FmgrInfo,
    pub private: FmgrInfo,
}

impl Route {
    /// Looks the route up on the first call, and keeps it for as long as Postgres keeps `public`.
    ///
    /// # Safety
    /// `public` must describe a function whose symbol is `entry`.
    pub unsafe fn of(public: *mut FmgrInfo) -> *mut Route {
        // SAFETY: `fn_extra` is ours alone, and is set only once the route, in `fn_mcxt`, is whole.
        unsafe {
            if (*public).fn_extra.is_null() {
                let route = pg_sys::MemoryContextAlloc((*public).fn_mcxt, size_of::<Route>()).cast::<Route>();
                route.write(Route::find(&Function::read((*public).fn_oid), (*public).fn_mcxt));
                (*public).fn_extra = route.cast();
            }
            (*public).fn_extra.cast()
        }
    }

    /// # Safety
    /// `memory` must be a live memory context.
    unsafe fn find(public: &Function, memory: pg_sys::MemoryContext) -> Route {
        // The invoker has no right to look into the private schema.
        let switch = RoleSwitch::to(public.owner, 0);
        let identify = private_functions(c"identify")
            .find(|function| function.arguments == [pg_sys::OIDOID, pg_sys::NAMEARRAYOID])
            .unwrap_or_else(|| missing(c"identify"));
        let private = private_functions(&public.name)
            .filter(|function| function.serves(public, identify.result))
            .max_by_key(|function| function.arguments.len())
            .unwrap_or_else(|| missing(&public.name));
        switch.end();

        let [identify, private] = [identify, private].map(|function| {
            let mut info = FmgrInfo::default();
            // SAFETY: it fills in `info`, which holds no pointer into itself and so may be moved.
            unsafe { pg_sys::fmgr_info_cxt(function.oid, &mut info, memory) };
            info
        });
        Route { owner: public.owner, is_procedure: public.is_procedure, identify, private }
    }
}

/// A row of `pg_proc`.
struct Function {
    oid: Oid,
    name: std::ffi::CString,
    owner: Oid,
    arguments: Vec<Oid>,
    result: Oid,
    returns_set: bool,
    is_strict: bool,
    is_procedure: bool,
}

impl Function {
    fn read(oid: Oid) -> Function {
        // SAFETY: a row of this cache has the layout of `FormData_pg_proc`, and is copied while it is pinned.
        unsafe {
            let tuple = pg_sys::SearchSysCache1(pg_sys::SysCacheIdentifier::PROCOID as _, oid.into());
            assert!(!tuple.is_null(), "cache lookup failed for function {oid:?}");
            let row = &*pg_sys::GETSTRUCT(tuple).cast::<pg_sys::FormData_pg_proc>();
            let function = Function {
                oid,
                name: CStr::from_ptr(row.proname.data.as_ptr()).to_owned(),
                owner: row.proowner,
                arguments: row.proargtypes.values.as_slice(row.pronargs as usize).to_vec(),
                result: row.prorettype,
                returns_set: row.proretset,
                is_strict: row.proisstrict,
                is_procedure: row.prokind as u8 == pg_sys::PROKIND_PROCEDURE,
            };
            pg_sys::ReleaseSysCache(tuple);
            function
        }
    }

    /// Datums are passed on unconverted, so the types must be the very same.
    fn serves(&self, public: &Function, caller_type: Oid) -> bool {
        self.arguments
            .split_first()
            .is_some_and(|(first, rest)| *first == caller_type && public.arguments.starts_with(rest))
            && (self.result, self.returns_set) == (public.result, public.returns_set)
            && !self.is_strict
            && !self.is_procedure
    }
}

fn private_functions(name: &CStr) -> impl Iterator<Item = Function> {
    // SAFETY: the lookup only reads the two strings. It returns a linked list in the current memory context.
    let first = unsafe {
        let path = [c"agents_private", name].iter().fold(null_mut(), |list, part| {
            pg_sys::lappend(list, pg_sys::makeString(part.as_ptr().cast_mut()).cast())
        });
        pg_sys::FuncnameGetCandidates(path, -1, null_mut(), false, false, false, false).as_ref()
    };
    // SAFETY: each link is null or leads to another candidate.
    std::iter::successors(first, |candidate| unsafe { candidate.next.as_ref() })
        .map(|candidate| Function::read(candidate.oid))
}

fn missing(name: &CStr) -> ! {
    Refusal::wrong_state(
        format!("there is no function agents_private.{} that fits this call", name.to_string_lossy()),
        "The extension's library and its SQL are out of step. Run ALTER EXTENSION pg_agents UPDATE.",
    )
    .raise()
}
