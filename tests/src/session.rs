//! One database connection, which answers in JSON and fails the test on an unexpected error.

use serde_json::Value;
use tokio_postgres::{Client, Config, NoTls};

use crate::cells::{Cell, Param};
use crate::{eventually, promptly};

/// An error from the server. `code` is its SQLSTATE, and is empty if the connection broke.
#[derive(Debug, Default)]
pub struct Refusal {
    pub code: String,
    pub message: String,
    pub detail: String,
    pub hint: String,
}

impl Refusal {
    /// Asserts the SQLSTATE, and that the error comes with a hint.
    #[track_caller]
    pub fn is(&self, code: &str) -> &Self {
        assert_eq!(self.code, code, "{self:?}");
        assert!(!self.hint.is_empty(), "no hint in {self:?}");
        self
    }

    /// Asserts that the message, the detail or the hint contains `words`.
    #[track_caller]
    pub fn mentions(&self, words: &str) -> &Self {
        let parts = [&self.message, &self.detail, &self.hint];
        assert!(parts.iter().any(|part| part.contains(words)), "no {words:?} in {self:?}");
        self
    }
}

impl From<tokio_postgres::Error> for Refusal {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(error) = error.as_db_error() else {
            return Refusal { message: format!("{error:?}"), ..Refusal::default() };
        };
        Refusal {
            code: error.code().code().to_owned(),
            message: error.message().to_owned(),
            detail: error.detail().unwrap_or_default().to_owned(),
            hint: error.hint().unwrap_or_default().to_owned(),
        }
    }
}

pub struct Session {
    pub client: Client,
    pub role: String,
}

impl Session {
    pub(crate) async fn connect(config: &Config) -> Result<Session, Refusal> {
        let (client, connection) = config.connect(NoTls).await?;
        tokio::spawn(connection);
        Ok(Session { client, role: config.get_user().expect("a user").to_owned() })
    }

    /// Runs statements separated by semicolons.
    pub async fn execute(&self, script: &str) {
        self.try_execute(script).await.unwrap_or_else(|error| panic!("{}: {script}\n{error:?}", self.role));
    }

    pub async fn try_execute(&self, script: &str) -> Result<(), Refusal> {
        Ok(promptly(script, self.client.batch_execute(script)).await?)
    }

    pub async fn try_rows(&self, sql: &str, params: &[&dyn Param]) -> Result<Vec<Value>, Refusal> {
        let cells: Vec<Cell> = params.iter().map(|param| Cell(param.json())).collect();
        let cells: Vec<_> = cells.iter().map(|cell| cell as _).collect();
        let rows = promptly(sql, self.client.query(sql, &cells)).await?;
        let object = |row: &tokio_postgres::Row| {
            let names = row.columns().iter().map(|column| column.name());
            names.enumerate().map(|(index, name)| (name, row.get::<_, Cell>(index).0)).collect()
        };
        Ok(rows.iter().map(object).collect())
    }

    /// Every row, each as an object.
    pub async fn rows(&self, sql: &str, params: &[&dyn Param]) -> Vec<Value> {
        self.try_rows(sql, params).await.unwrap_or_else(|error| panic!("{}: {sql}\n{error:?}", self.role))
    }

    /// The only row.
    pub async fn row(&self, sql: &str, params: &[&dyn Param]) -> Value {
        let mut rows = self.rows(sql, params).await;
        assert_eq!(rows.len(), 1, "{}: {sql}\n{rows:?}", self.role);
        rows.remove(0)
    }

    /// The first column of the only row.
    pub async fn value(&self, sql: &str, params: &[&dyn Param]) -> Value {
        first_column(&self.row(sql, params).await)
    }

    /// The first column of every row, as an array.
    pub async fn column(&self, sql: &str, params: &[&dyn Param]) -> Value {
        self.rows(sql, params).await.iter().map(first_column).collect()
    }

    /// The error of a statement that must fail.
    pub async fn refused(&self, sql: &str, params: &[&dyn Param]) -> Refusal {
        match self.try_rows(sql, params).await {
            Ok(rows) => panic!("{} was allowed: {sql}\n{rows:?}", self.role),
            Err(refusal) => refusal,
        }
    }

    /// Waits until a query's first column is true in some row.
    pub async fn until(&self, sql: &str, params: &[&dyn Param]) {
        eventually(sql, async || self.rows(sql, params).await.iter().any(|row| first_column(row) == true))
            .await;
    }
}

fn first_column(row: &Value) -> Value {
    row.as_object().and_then(|columns| columns.values().next()).expect("a column").clone()
}
