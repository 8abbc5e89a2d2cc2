//! The review kit.
