//! The dashboard: pages rendered on the server, read as the role that logged in.
