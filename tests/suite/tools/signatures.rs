//! How a model's arguments reach a SQL function.

use pg_agents_tests::provider::Api;
use serde_json::json;

use crate::teams::actor::assert_says;
use crate::teams::team::Team;

const FUNCTIONS: &str = r#"
    CREATE DOMAIN zip AS int CHECK (VALUE > 0);
    CREATE TYPE address AS (street text, zip zip, floors int2[]);
    CREATE TYPE mood AS ENUM ('calm', 'cross');
    CREATE FUNCTION joined(glue text = ', ', VARIADIC words text[] = '{none}') RETURNS text RETURN array_to_string(words, glue);
    CREATE FUNCTION unnamed(int, OUT text, mood = 'cross', bigint = 2 + 3, text = NULL, int = 7) RETURN concat($1, $2, $3, $4, $5);
    CREATE FUNCTION ship(stops address[], weight numeric = 1, extra jsonb = '{}', boxes bigint = 1) RETURNS text
    RETURN concat_ws(' ', stops[1].zip, stops[1].floors, weight, extra, boxes);
    SELECT define_tool(f, jsonb_build_object('function', f)) FROM unnest('{joined,unnamed,ship}'::text[]) f"#;

#[tokio::test]
async fn a_skipped_argument_gets_its_default_a_whole_number_is_an_integer_and_no_field_is_dropped() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    team.alice.execute(FUNCTIONS).await;
    team.define("clerk", json!({"tools": ["joined", "unnamed", "ship"]})).await;
    let clerk = team.hire("clerk", "clerk").await;

    let stops = json!([{"street": "High", "zip": 10115.0, "floors": [1.0, 2]}]);
    for (tool, arguments, result) in [
        ("joined", json!({"words": ["a", "b"]}), "a, b"),
        ("joined", json!({"glue": null, "words": ["a", "b"]}), "a, b"),
        ("joined", json!({}), "none"),
        ("unnamed", json!({"arg1": 1.0, "arg5": 9}), "1cross59"),
        ("unnamed", json!({"arg1": 1, "arg3": 0}), "1cross07"),
        (
            "ship",
            json!({"stops": stops, "weight": 2.0, "extra": [3.0], "boxes": 3.0}),
            "10115 {1,2} 2.0 [3.0] 3",
        ),
    ] {
        assert_eq!(clerk.uses(tool, arguments).await, result);
    }
    assert_says(clerk.is_refused("unnamed", json!({"arg1": 1.5})).await, "integer");
    assert_says(clerk.is_refused("ship", json!({"stops": [{"zipcode": 1}]})).await, "zipcode");

    // The tool's schema still has the field.
    team.alice.execute("ALTER TYPE address RENAME ATTRIBUTE street TO road").await;
    assert_says(clerk.is_refused("ship", json!({"stops": stops})).await, r#"unknown field \"street\""#);
    team.assert_provider_accepted_all();
}
