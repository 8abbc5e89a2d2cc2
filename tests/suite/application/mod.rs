//! Chats, people in the loop, and automation.
