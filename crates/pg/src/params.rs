//! Typed parameters, so that a call needs no round trip to prepare it.

use base::ids::{AgentId, RunId, WorkerId};
use serde_json::Value;
use tokio_postgres::types::{Json, ToSql, Type};
use uuid::Uuid;

pub trait Param: ToSql + Sync {
    const TYPE: Type;
}

/// What an array may hold.
pub trait Element: ToSql + Sync {
    const ARRAY: Type;
}

macro_rules! typed {
    ($($sql:ident, $array:ident: $($rust:ty),*;)*) => { $($(
        impl Param for $rust { const TYPE: Type = Type::$sql; }
        impl Element for $rust { const ARRAY: Type = Type::$array; }
    )*)* };
}

typed! {
    BOOL, BOOL_ARRAY: bool;
    INT4, INT4_ARRAY: i32;
    INT8, INT8_ARRAY: i64;
    FLOAT4, FLOAT4_ARRAY: f32;
    FLOAT8, FLOAT8_ARRAY: f64;
    NUMERIC, NUMERIC_ARRAY: rust_decimal::Decimal;
    TEXT, TEXT_ARRAY: &str, String;
    UUID, UUID_ARRAY: Uuid, AgentId, RunId, WorkerId;
    JSONB, JSONB_ARRAY: Value;
    BYTEA, BYTEA_ARRAY: &[u8], Vec<u8>;
}

impl<T: Element> Element for &T {
    const ARRAY: Type = T::ARRAY;
}

impl<T: Param> Param for &T {
    const TYPE: Type = T::TYPE;
}

impl<T: Element> Param for &[T] {
    const TYPE: Type = T::ARRAY;
}

impl<T: Element> Param for Vec<T> {
    const TYPE: Type = T::ARRAY;
}

impl<T: Param> Param for Option<T> {
    const TYPE: Type = T::TYPE;
}

impl<T: serde::Serialize + std::fmt::Debug + Sync> Param for Json<T> {
    const TYPE: Type = Type::JSONB;
}

pub fn typed<T: Param>(value: &T) -> (&(dyn ToSql + Sync), Type) {
    (value, T::TYPE)
}

#[macro_export]
macro_rules! params {
    ($($value:expr),* $(,)?) => { &[$($crate::typed(&$value)),*] };
}
