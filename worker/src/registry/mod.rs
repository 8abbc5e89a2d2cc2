//! Pushing agents' images to a registry, by digest.
