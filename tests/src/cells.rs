//! JSON to SQL parameters, and SQL values back to JSON, so that tests name no SQL types.

use std::error::Error;
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::BytesMut;
use rust_decimal::Decimal;
use serde_json::{Value, json};
use tokio_postgres::types::{Format, FromSql, IsNull, Kind, ToSql, Type, to_sql_checked};

type Converted<T> = Result<T, Box<dyn Error + Sync + Send>>;

/// Anything that can stand for `$1`. It is read as the type that the statement expects there.
pub trait Param: Sync {
    fn json(&self) -> Value;
}

impl<T: serde::Serialize + Sync> Param for T {
    fn json(&self) -> Value {
        json!(self)
    }
}

/// One value on its way to or from the server. Times come back as seconds since 1970, and
/// `numeric` as a float: cast it to text to compare it exactly.
#[derive(Debug)]
pub(crate) struct Cell(pub Value);

fn literal(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => {
            format!("{{{}}}", items.iter().map(Value::to_string).collect::<Vec<_>>().join(","))
        }
        other => other.to_string(),
    }
}

impl ToSql for Cell {
    fn to_sql(&self, ty: &Type, out: &mut BytesMut) -> Converted<IsNull> {
        if self.0.is_null() {
            return Ok(IsNull::Yes);
        }
        let text =
            if matches!(*ty, Type::JSON | Type::JSONB) { self.0.to_string() } else { literal(&self.0) };
        out.extend_from_slice(text.as_bytes());
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

impl FromSql<'_> for Cell {
    fn from_sql(ty: &Type, raw: &[u8]) -> Converted<Self> {
        Ok(Cell(match *ty {
            Type::VOID => Value::Null,
            Type::BOOL => json!(bool::from_sql(ty, raw)?),
            Type::INT2 => json!(i16::from_sql(ty, raw)?),
            Type::INT4 => json!(i32::from_sql(ty, raw)?),
            Type::INT8 => json!(i64::from_sql(ty, raw)?),
            Type::OID => json!(u32::from_sql(ty, raw)?),
            Type::FLOAT8 => json!(f64::from_sql(ty, raw)?),
            Type::NUMERIC => serde_json::from_str(&Decimal::from_sql(ty, raw)?.normalize().to_string())?,
            Type::UUID => json!(uuid::Uuid::from_sql(ty, raw)?),
            Type::JSON | Type::JSONB => Value::from_sql(ty, raw)?,
            Type::TIMESTAMPTZ => {
                json!(SystemTime::from_sql(ty, raw)?.duration_since(UNIX_EPOCH)?.as_secs_f64())
            }
            Type::TEXT | Type::NAME | Type::VARCHAR | Type::CHAR => json!(std::str::from_utf8(raw)?),
            _ => match ty.kind() {
                Kind::Enum(_) => json!(std::str::from_utf8(raw)?),
                Kind::Domain(base) => Cell::from_sql(base, raw)?.0,
                Kind::Array(_) => Vec::<Cell>::from_sql(ty, raw)?.into_iter().map(|cell| cell.0).collect(),
                _ => return Err(format!("cast the {ty} to text, or wrap it in to_jsonb()").into()),
            },
        }))
    }

    fn from_sql_null(_: &Type) -> Converted<Self> {
        Ok(Cell(Value::Null))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}
