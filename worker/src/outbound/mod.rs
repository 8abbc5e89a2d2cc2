//! Calls to the outside that the operator has allowed.
