//! Random grants, tokens and revocations, held against a model that is too simple to be wrong.

use std::collections::BTreeSet;

use pg_agents_tests::{Param, Postgres, Session};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use uuid::Uuid;

const READ: &str = "read_transcript";
const SEND: &str = "send_messages";
const ADMINISTER: &str = "administer_grants";
const CAPABILITIES: [&str; 3] = [READ, SEND, ADMINISTER];

/// Agent 0 is the target of every grant, and agent 1 is its parent.
const AGENTS: usize = 6;
const TARGET: Who = Some(0);

/// An agent by its number, or the owner.
type Who = Option<usize>;

#[derive(Clone, Copy, Debug)]
struct Grant {
    from: Who,
    to: usize,
    capability: &'static str,
    token: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
struct Token {
    maker: Who,
    capability: &'static str,
    is_revoked: bool,
    /// Its maker lost the capability, and getting that back does not revive the token.
    is_void: bool,
}

/// Each change returns whether it is allowed.
#[derive(Debug)]
struct Model {
    grants: Vec<Grant>,
    tokens: Vec<Token>,
}

impl Model {
    fn holds(&self, who: Who, capability: &str) -> bool {
        let mut holders = BTreeSet::from([None]);
        holders.extend((capability != ADMINISTER).then_some(TARGET));
        for grant in self.grants.iter().cycle().take(self.grants.len() * AGENTS) {
            if grant.capability == capability && holders.contains(&grant.from) {
                holders.insert(Some(grant.to));
            }
        }
        holders.contains(&who)
    }

    fn may_share(&self, who: Who, capability: &str) -> bool {
        self.holds(who, capability) && (who == TARGET || self.holds(who, ADMINISTER))
    }

    /// Removes these grants, and then whatever stood on them.
    fn remove(&mut self, is_doomed: impl Fn(&Grant) -> bool) {
        self.grants.retain(|grant| !is_doomed(grant));
        self.grants = self.grants.iter().filter(|g| self.holds(g.from, g.capability)).copied().collect();
        let void = |token: &Token| token.is_void || !self.holds(token.maker, token.capability);
        self.tokens = self.tokens.iter().map(|token| Token { is_void: void(token), ..*token }).collect();
    }

    fn grant(&mut self, from: Who, to: usize, capability: &'static str) -> bool {
        let allowed = self.may_share(from, capability);
        self.grants.extend(allowed.then_some(Grant { from, to, capability, token: None }));
        allowed
    }

    /// On itself, an agent takes back only what it gave.
    fn revoke(&mut self, by: Who, to: usize, capability: &str) -> bool {
        let allowed = by == TARGET || self.holds(by, ADMINISTER);
        self.remove(|g| {
            allowed && (g.to, g.capability) == (to, capability) && (by != TARGET || g.from == by)
        });
        allowed
    }

    fn create_token(&mut self, maker: Who, capability: &'static str) -> bool {
        let allowed = self.may_share(maker, capability);
        self.tokens.extend(allowed.then_some(Token { maker, capability, is_revoked: false, is_void: false }));
        allowed
    }

    fn redeem(&mut self, to: usize, token: usize) -> bool {
        let Token { maker, capability, is_revoked, is_void } = self.tokens[token];
        let allowed = !is_revoked && !is_void;
        self.grants.extend(allowed.then_some(Grant { from: maker, to, capability, token: Some(token) }));
        allowed
    }

    fn revoke_token(&mut self, by: Who, token: usize) -> bool {
        let Token { maker, is_revoked, .. } = self.tokens[token];
        let allowed = !is_revoked && (by == maker || self.holds(by, ADMINISTER));
        self.tokens[token].is_revoked |= allowed;
        self.remove(|grant| allowed && grant.token == Some(token));
        allowed
    }
}

/// The call's value, or `None` if it is not allowed.
async fn attempt(session: &Session, call: &str, params: &[&dyn Param]) -> Option<Value> {
    let rows = session.try_rows(&format!("SELECT to_jsonb({call}::text) AS value"), params).await;
    rows.inspect_err(|refusal| _ = refusal.is("42501")).ok().map(|rows| rows[0]["value"].clone())
}

/// Whether the agent can use the capability, found by trying.
async fn can(session: &Session, capability: &str, target: Uuid) -> bool {
    let call = match capability {
        READ => "get_status($1)",
        SEND => "send_text($1, 'Hi')",
        _ => "cancel_agent($1)",
    };
    session.execute("BEGIN").await;
    let allowed = attempt(session, call, &[&target]).await.is_some();
    session.execute("ROLLBACK").await;
    allowed
}

async fn play(db: &Postgres, alice: &Session, seed: u64) -> BTreeSet<(&'static str, bool)> {
    let random = &mut StdRng::seed_from_u64(seed);
    let mut agents = Vec::new();
    for _ in 1..AGENTS {
        agents.push(alice.live_agent(db, json!({}), json!({})).await);
    }
    agents.insert(0, alice.live_agent(db, json!({}), json!({"parent_id": agents[0].agent_id})).await);
    let target = agents[0].agent_id;
    let on_spawn = CAPABILITIES.map(|capability| Grant { from: None, to: 1, capability, token: None });
    let mut model = Model { grants: on_spawn.into(), tokens: Vec::new() };
    let (mut secrets, mut outcomes) = (Vec::new(), BTreeSet::new());

    for step in 0..150 {
        let who = random.random_bool(0.9).then(|| random.random_range(0..AGENTS));
        let session = who.map_or(alice, |agent| &agents[agent].session);
        let other = random.random_range(0..AGENTS);
        let capability = *CAPABILITIES.choose(random).expect("a capability");
        let access: [&dyn Param; 3] = [&target, &agents[other].agent_id, &capability];
        let token = (!secrets.is_empty()).then(|| random.random_range(0..secrets.len()));
        let (action, expected, actual) = match (random.random_range(0..12), token) {
            (0..3, _) => {
                let actual = attempt(session, "revoke_access($1, $2, $3)", &access).await;
                ("revoke", model.revoke(who, other, capability), actual)
            }
            (3, _) => {
                let secret = attempt(session, "create_token($1, $2)", &[&target, &[capability]]).await;
                secrets.extend(secret.clone());
                ("create_token", model.create_token(who, capability), secret)
            }
            (4..6, Some(token)) => {
                let actual = attempt(&agents[other].session, "redeem_token($1)", &[&secrets[token]]).await;
                ("redeem", model.redeem(other, token), actual)
            }
            (6, Some(token)) => {
                let actual = attempt(session, "revoke_token($1)", &[&secrets[token]]).await;
                ("revoke_token", model.revoke_token(who, token), actual)
            }
            _ => {
                let actual = attempt(session, "grant_access($1, $2, $3)", &access).await;
                ("grant", model.grant(who, other, capability), actual)
            }
        };
        let story =
            format!("seed {seed}, step {step}: {action} by {who:?}, {other}, {capability}\n{model:?}");
        assert_eq!(actual.is_some(), expected, "{story}");
        outcomes.insert((action, expected));

        let listed = "SELECT grantee_agent_id || capability FROM agent_grants WHERE target_agent_id = $1";
        let listed: BTreeSet<String> =
            serde_json::from_value(alice.column(listed, &[&target]).await).unwrap();
        let modelled = model.grants.iter().map(|g| format!("{}{}", agents[g.to].agent_id, g.capability));
        assert_eq!(listed, modelled.collect(), "{story}");
        let tried = random.random_range(1..AGENTS);
        let allowed = can(&agents[tried].session, capability, target).await;
        assert_eq!(allowed, model.holds(Some(tried), capability), "agent {tried} after {story}");
    }
    outcomes
}

#[tokio::test]
async fn random_grants_tokens_and_revocations_agree_with_a_simple_model() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    let mut outcomes = BTreeSet::new();
    for seed in 0..10 {
        outcomes.extend(play(&db, &alice, seed).await);
    }
    assert_eq!(outcomes.len(), 10, "some action was never allowed, or never refused: {outcomes:?}");
}
