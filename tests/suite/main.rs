//! The black-box tests: one binary, one module a topic.

mod gateway;
