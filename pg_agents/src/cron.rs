//! Cron lines, on the wall clock. Time zones are left to Postgres, whose rules the user can see.

use chrono::{NaiveDate, NaiveDateTime, NaiveTime, TimeDelta};
use croner::Cron;
use croner::parser::{CronParser, Year};
use pgrx::pg_extern;
use pgrx::prelude::Timestamp;

use crate::refusal::{OrRaise, Refusal, excerpt};

const HINT: &str = "Write five fields (minute, hour, day, month, weekday), as in '0 9 * * MON-FRI'. \
                    A sixth in front is the second. An interval is from '1 second' to '59 seconds'.";

#[pg_extern]
fn next_cron_time(cron: &str, after: Timestamp) -> Timestamp {
    next(cron, after.into_inner())
        .map(Timestamp::saturating_from_raw)
        .map_err(|why| {
            Refusal::bad_input(format!("the cron line \"{}\" is wrong: {why}", excerpt(cron)), HINT)
        })
        .or_raise()
}

/// Times are microseconds from 2000, as Postgres counts them.
fn next(cron: &str, after: i64) -> Result<i64, String> {
    const NEVER: &str = "it has no next time";
    let epoch = NaiveDateTime::new(NaiveDate::from_ymd_opt(2000, 1, 1).ok_or(NEVER)?, NaiveTime::MIN);
    let after = TimeDelta::try_seconds(after.div_euclid(1_000_000));
    let after = after.and_then(|after| epoch.checked_add_signed(after)).ok_or(NEVER)?;
    let line = parse(cron)?;
    let next = line.find_next_occurrence(&after, false).map_err(|_| NEVER)?;
    Ok((next - epoch).num_microseconds().ok_or(NEVER)?)
}

fn parse(cron: &str) -> Result<Cron, String> {
    let mut fields: Vec<String> = cron.split_whitespace().map(str::to_owned).collect();
    let mut needs_both_days = false;
    if let [.., day, _month, weekday] = &mut fields[..] {
        // pg_cron's spelling of a month's last day.
        *day = day.replace('$', "L");
        // Vixie's rule: either field may match, unless one begins with a star, as */2 does.
        needs_both_days = day.starts_with('*') || weekday.starts_with('*');
    }
    let parser =
        CronParser::builder().year(Year::Disallowed).sloppy_ranges(true).dom_and_dow(needs_both_days);
    parser.build().parse(&fields.join(" ")).map_err(|error| error.to_string())
}
