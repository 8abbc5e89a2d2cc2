//! Short forms of the calls that nearly every test makes.

use serde_json::{Value, json};
use uuid::Uuid;

use crate::{Param, Postgres, Refusal, Session};

/// The id in a JSON string.
#[track_caller]
pub fn uuid(value: &Value) -> Uuid {
    value.as_str().and_then(|text| text.parse().ok()).unwrap_or_else(|| panic!("{value} is not a uuid"))
}

/// A live run that the test drives by hand.
pub struct ExternalRun {
    pub agent_id: Uuid,
    pub run_id: Uuid,
    /// The run's database password, which is also its key at the gateway.
    pub key: String,
    /// Logged in as the run's role.
    pub session: Session,
}

impl Session {
    /// The notices and warnings that a statement gives this role in psql.
    pub fn notices_of(&self, db: &Postgres, statement: &str) -> String {
        let ran =
            db.client("psql").args(["-X", "-U", &self.role, "-c", statement]).output().expect("psql starts");
        let said = String::from_utf8_lossy(&ran.stderr).into_owned();
        assert!(ran.status.success(), "{statement}: {said}");
        said
    }

    /// Lets this session see and act on the trees of all end users.
    pub async fn for_all_users(self) -> Session {
        self.execute("SET agents.all_users = on").await;
        self
    }

    /// Calls `define_agent`, and returns the hash.
    pub async fn define(&self, name: &str, spec: Value) -> String {
        // A session with an end user may define nothing. An agent's has no such setting.
        let user_id = self.value("SELECT nullif(current_setting('agents.user_id', true), '')", &[]).await;
        if user_id.is_string() {
            self.execute("RESET agents.user_id").await;
        }
        let hash = self.value("SELECT define_agent($1, $2)", &[&name, &spec]).await;
        if user_id.is_string() {
            self.rows("SELECT set_config('agents.user_id', $1, false)", &[&user_id]).await;
        }
        hash.as_str().expect("a hash").to_owned()
    }

    /// Calls `spawn_agent`, with an object's entries as its named arguments.
    pub async fn try_spawn(&self, arguments: Value) -> Result<Uuid, Refusal> {
        let arguments = arguments.as_object().expect("named arguments");
        let names: Vec<_> = arguments.keys().zip(1..).map(|(name, n)| format!("{name} => ${n}")).collect();
        let values: Vec<_> = arguments.values().map(|value| value as &dyn Param).collect();
        let rows = self.try_rows(&format!("SELECT spawn_agent({}) AS id", names.join(", ")), &values).await?;
        Ok(uuid(&rows[0]["id"]))
    }

    pub async fn spawn(&self, arguments: Value) -> Uuid {
        let spawned = self.try_spawn(arguments.clone()).await;
        spawned.unwrap_or_else(|error| panic!("{} could not spawn {arguments}\n{error:?}", self.role))
    }

    /// The error of a spawn that must fail.
    pub async fn refused_spawn(&self, arguments: Value) -> Refusal {
        let spawned = self.try_spawn(arguments.clone()).await;
        spawned.err().unwrap_or_else(|| panic!("{} was allowed to spawn {arguments}", self.role))
    }

    /// The agent's `agent_result` as it stands.
    pub async fn status(&self, agent: Uuid) -> Value {
        self.row("SELECT * FROM get_status($1)", &[&agent]).await
    }

    /// Waits for the agent to end, well or badly, and returns its `agent_result`.
    pub async fn result(&self, agent: Uuid) -> Value {
        let result = self.row("SELECT * FROM await_completion($1, 80)", &[&agent]).await;
        assert_ne!(result["error_code"], "await_timeout", "the agent never ended: {result}");
        result
    }

    /// Waits for the agent to complete, and returns its `final_result`.
    pub async fn completed(&self, agent: Uuid) -> Value {
        let result = self.result(agent).await;
        if result["status"] != "completed" {
            let runs = self.rows("SELECT * FROM agent_runs WHERE agent_id = $1", &[&agent]).await;
            panic!("the agent did not complete: {result:#}\nits runs: {:#}", json!(runs));
        }
        result["final_result"].clone()
    }

    /// Spawns an agent, and waits for its `agent_result`.
    pub async fn run(&self, arguments: Value) -> Value {
        self.result(self.spawn(arguments).await).await
    }

    /// Starts a run of an `external` agent, and logs in as it.
    pub async fn start_run(&self, db: &Postgres, agent_id: Uuid) -> ExternalRun {
        let run = self.row("CALL start_external_run($1)", &[&agent_id]).await;
        let key = run["password"].as_str().expect("a password").to_owned();
        let role = run["role_name"].as_str().expect("a role");
        let session = db.login_with_password(role, &key).await.expect("the run's role logs in");
        ExternalRun { agent_id, run_id: uuid(&run["run_id"]), key, session }
    }

    /// A live agent in one step: defines `spec` as external, spawns it with `arguments` (with a
    /// prompt, if they have none) and starts its run.
    pub async fn live_agent(&self, db: &Postgres, mut spec: Value, mut arguments: Value) -> ExternalRun {
        spec["sandbox"] = json!("external");
        arguments["definition"] = json!(self.define("live", spec).await);
        if arguments["prompt"].is_null() && arguments["input"].is_null() {
            arguments["prompt"] = json!("Do as the test says");
        }
        self.start_run(db, self.spawn(arguments).await).await
    }

    pub async fn end_run(&self, run: &ExternalRun, exit_code: i32) {
        self.rows("CALL end_external_run($1, $2)", &[&run.agent_id, &exit_code]).await;
    }
}
