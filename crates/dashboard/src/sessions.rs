//! Who is logged in. Sessions are in this worker's memory alone, since each holds a password.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::HeaderMap;
use axum::http::header::COOKIE;
use base::secret::Secret;
use parking_lot::Mutex;

use crate::security::header;

const LIFETIME: Duration = Duration::from_secs(12 * 3600);
const SESSIONS_PER_ROLE: usize = 100;

pub struct Session {
    pub role: String,
    pub password: Secret,
    /// Every form carries this, which no other site can read.
    pub form_token: Secret,
    began: Instant,
}

pub struct Sessions {
    cookie_name: String,
    by_key_hash: Mutex<HashMap<[u8; 32], Arc<Session>>>,
}

impl Session {
    pub fn new(role: &str, password: Secret) -> Arc<Session> {
        Arc::new(Session {
            role: role.to_owned(),
            password,
            form_token: Secret::random(),
            began: Instant::now(),
        })
    }
}

impl Sessions {
    /// A cookie goes to every port of its host, so two dashboards there need different names.
    pub fn on_port(port: u16) -> Sessions {
        Sessions { cookie_name: format!("pg_agents_{port}"), by_key_hash: Mutex::default() }
    }

    /// Returns the `Set-Cookie` header.
    pub fn open(&self, session: Arc<Session>, request: &HeaderMap) -> String {
        let (key, mut sessions) = (Secret::random(), self.by_key_hash.lock());
        let mut others: Vec<_> = sessions
            .iter()
            .filter(|(_, it)| it.role == session.role)
            .map(|(key, it)| (it.began, *key))
            .collect();
        others.sort();
        others.iter().rev().skip(SESSIONS_PER_ROLE - 1).for_each(|(_, oldest)| _ = sessions.remove(oldest));
        sessions.insert(key.hash(), session);
        // Behind a proxy that ends TLS, only the browser's `Origin` shows that TLS is in use.
        let is_secure = header(request, "origin").is_some_and(|origin| origin.starts_with("https:"));
        self.cookie(key.expose(), LIFETIME) + if is_secure { "; Secure" } else { "" }
    }

    pub fn find(&self, request: &HeaderMap) -> Option<Arc<Session>> {
        let mut sessions = self.by_key_hash.lock();
        sessions.retain(|_, session| session.began.elapsed() < LIFETIME);
        let lines = request.get_all(COOKIE).iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
        lines.collect::<Vec<_>>().join(";").split(';').find_map(|cookie| {
            let key = cookie.trim().strip_prefix(&self.cookie_name)?.strip_prefix('=')?;
            sessions.get(&Secret::new(key).hash()).cloned()
        })
    }

    /// Returns the `Set-Cookie` header that makes the browser forget it too.
    pub fn close(&self, session: &Arc<Session>) -> String {
        self.by_key_hash.lock().retain(|_, other| !Arc::ptr_eq(other, session));
        self.cookie("", Duration::ZERO)
    }

    fn cookie(&self, value: &str, lifetime: Duration) -> String {
        format!(
            "{}={value}; Path=/; HttpOnly; SameSite=Lax; Max-Age={}",
            self.cookie_name,
            lifetime.as_secs()
        )
    }
}
