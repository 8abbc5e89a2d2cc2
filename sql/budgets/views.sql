-- The public views of the ledger.

CREATE VIEW agents.llm_requests WITH (security_invoker) AS
SELECT l.id, l.agent_id, l.run_id AS agent_run_id, l.model, expand(l.request) AS request_body,
       expand(l.response) AS response_body, l.status_code, l.input_tokens, l.cached_input_tokens,
       l.cache_write_tokens, l.output_tokens, trim_scale(l.input_usd + l.output_usd) AS cost_usd, l.estimated,
       l.latency_ms, l.created_at
FROM ledger l;
COMMENT ON VIEW agents.llm_requests IS
    'Each call that went to a provider, whole. An estimated one was charged the most that it could have cost.';

CREATE VIEW agents.llm_request_costs WITH (security_invoker) AS
SELECT l.id, l.agent_id, l.run_id AS agent_run_id, l.model, l.input_tokens, l.cached_input_tokens,
       l.cache_write_tokens, l.output_tokens, l.input_usd AS input_cost_usd, l.output_usd AS output_cost_usd,
       trim_scale(l.input_usd + l.output_usd) AS cost_usd, l.estimated, l.created_at,
       shown_owner(l.owner, (SELECT changed_names())) AS owner, r.path[1] AS root_id, d.id AS definition_id
FROM ledger l LEFT JOIN runs r ON r.id = l.run_id LEFT JOIN definitions d ON d.ref = r.definition_ref;
COMMENT ON VIEW agents.llm_request_costs IS 'The tokens and the cost of each call, at the price of its day.';

CREATE VIEW agents.llm_run_costs WITH (security_invoker) AS
SELECT r.id AS agent_run_id, l.agent_id, count(*) AS request_count, sum(l.input_tokens) AS input_tokens,
       sum(l.cached_input_tokens) AS cached_input_tokens, sum(l.cache_write_tokens) AS cache_write_tokens,
       sum(l.output_tokens) AS output_tokens, trim_scale(sum(l.input_usd + l.output_usd)) AS cost_usd
-- The ledger has no index by run, so a run's calls are found among its agent's. With a plain "=", a filter on agent_id
-- would reach both tables, and each run of a long chat could read all of that chat's calls.
FROM ledger l JOIN runs r ON r.id = l.run_id AND l.agent_id = ANY (ARRAY[r.agent_id]) GROUP BY r.id, l.agent_id;
COMMENT ON VIEW agents.llm_run_costs IS 'The tokens and the cost of each run that called a model.';

CREATE VIEW agents.agent_costs WITH (security_invoker) AS
SELECT a.id AS agent_id, trim_scale(coalesce(c.own_usd, 0)) AS own_cost_usd,
       trim_scale(coalesce(c.total_usd, 0)) AS tree_cost_usd, trim_scale(coalesce(c.reserved_usd, 0)) AS reserved_usd,
       a.budget_usd, a.budget_period,
       trim_scale(a.budget_usd - coalesce(spent_in(c, a.budget_period) + c.reserved_usd, 0)) AS remaining_usd
FROM agents a LEFT JOIN accounts c ON c.id = a.id;
COMMENT ON VIEW agents.agent_costs IS
    'What each agent and its tree have spent, and what is left of its own budget in this period, less reservations.';
