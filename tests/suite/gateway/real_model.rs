//! The real llama.cpp.
