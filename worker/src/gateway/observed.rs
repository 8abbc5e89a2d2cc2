//! Telling the operator of an attempt, as the ledger will have it.

use std::time::Duration;

use pg_agents_wire::reply::Usage;
use rust_decimal::Decimal;

use super::bidding::Reservation;
use super::call::{Answer, Call};
use super::ledger::Settlement;
use crate::telemetry::{ModelCall, Observation, observe};

impl Call {
    pub(super) fn observe(
        &self,
        reservation: &Reservation,
        settlement: &Settlement,
        answer: Option<&Answer>,
    ) {
        let Reservation { cap, plan, model, provider, .. } = reservation;
        let cost_usd = match settlement.input_usd.zip(settlement.output_usd) {
            Some((input, output)) => input.0 + output.0,
            None => {
                let (input, per_output_token) = model.worst_case(plan.input_tokens);
                input.0 + per_output_token.0 * Decimal::from(*cap)
            }
        };
        observe(Observation::ModelCalled(ModelCall {
            run: self.client.pass.run_id,
            provider: &provider.name,
            model: &model.name,
            upstream_model: &model.upstream_model,
            output_cap: *cap,
            status_code: settlement.status_code,
            succeeded: matches!(answer, Some(Answer::Reply { .. })),
            usage: settlement.input_tokens.map(|input| Usage {
                input,
                cache_read: settlement.cached_input_tokens.unwrap_or_default(),
                cache_write: settlement.cache_write_tokens.unwrap_or_default(),
                output: settlement.output_tokens.unwrap_or_default(),
            }),
            cost_usd,
            took: Duration::from_millis(settlement.latency_ms.unwrap_or_default().unsigned_abs().into()),
        }));
    }
}
