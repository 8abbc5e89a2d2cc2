//! The passwords and keys that the worker makes itself.

use base::secret::Secret;
use uuid::Uuid;

pub(crate) fn random_secret() -> Secret {
    Secret::new(format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple()))
}
