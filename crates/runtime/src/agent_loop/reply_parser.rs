//! Parses a reply's text as a result, a report of failure, a summary, or tool calls that the server did not
//! parse. If the text is ambiguous, the model is asked again.

use serde_json::{Value, json};
use wire::items::Said;

use super::call_markup::{
    ARGUMENT_KEYS, NAME_KEYS, as_calls, calls_in_markup, first_call_tag, name_before_json,
};
use super::coercion::coerce;
use super::fences::{MAX_TRIES, json_in, leading_json, whole_json};
use super::structured::{FAILURE_FIELD, can_add_failure_field};
use super::thoughts::after_thought;
use crate::host::{RunContext, is_work_tool};

/// What models put in a field that they mean to leave empty.
const NO_FAILURE: [&str; 6] = ["", "null", "none", "n/a", "no", "false"];

/// Why a reply is not a result. The model reads it.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum NoResult {
    #[error("the reply hit the output limit")]
    CutShort,
    #[error("the reply is empty, or has no final answer")]
    Empty,
    #[error("the reply is not a whole tool call")]
    PartialCall,
    #[error("the result must be one JSON value that fits its schema")]
    NotJson,
    #[error(
        "it holds a tool call as text, which was not run. To run it, make that call and nothing else. If the text is your answer, pass it to submit"
    )]
    UnclearCall,
    #[error(
        "it is unclear where your thought ends and your answer begins. If the closing tag is part of your answer, put it in backticks"
    )]
    UnclearThought,
    #[error(
        "the field \"impossible\" must be left out, or be a string that says why the task cannot be done"
    )]
    UnclearFailure,
}

/// What a result's failure field says.
#[derive(PartialEq)]
pub(super) enum Feasibility {
    Possible,
    Impossible(String),
    Unclear,
}

#[derive(Debug, PartialEq)]
pub(super) enum TextCalls {
    /// Each one's name and arguments.
    Calls(Vec<(String, Value)>),
    /// It may be a call, so it is no answer, but it is broken or may only be quoted.
    Unclear,
    NoCall,
}

/// Knows the agent's tools and output schema, by which it tells calls from answers.
pub struct ReplyParser {
    tools: Vec<String>,
    has_work_tools: bool,
    /// Its results are objects with a key such as `arguments`, so bare JSON is never a call.
    result_resembles_call: bool,
    /// It may have been asked for structured output, with the field that reports a failure.
    has_failure_field: bool,
}

impl ReplyParser {
    pub fn new<'a>(tools: impl IntoIterator<Item = &'a str>, output_schema: Option<&Value>) -> ReplyParser {
        let has_key =
            |schema: &Value| ARGUMENT_KEYS.iter().any(|key| schema["properties"].get(key).is_some());
        let tools: Vec<_> = tools.into_iter().map(String::from).collect();
        let has_work_tools = tools.iter().any(|tool| is_work_tool(tool));
        ReplyParser {
            result_resembles_call: output_schema.is_some_and(has_key),
            has_failure_field: !has_work_tools && output_schema.is_some_and(can_add_failure_field),
            has_work_tools,
            tools,
        }
    }

    pub(super) fn of(context: &RunContext) -> ReplyParser {
        ReplyParser::new(context.tools.iter().map(|tool| tool.name.as_str()), context.output_schema.as_ref())
    }

    /// Takes the failure field out of a result, of which it is never a part.
    pub(super) fn take_feasibility(&self, result: &mut Value) -> Feasibility {
        let fields = result.as_object_mut().filter(|_| self.has_failure_field);
        feasibility_in(&fields.and_then(|fields| fields.shift_remove(FAILURE_FIELD)).unwrap_or_default())
    }

    /// The call of `report_failure` that a structured reply stands for, if it fills that field.
    pub(super) fn failure_in(&self, text: &str) -> Option<(String, Value)> {
        let mut reply = (self.has_failure_field && text.contains(FAILURE_FIELD)).then(|| json_in(text))??;
        let Feasibility::Impossible(reason) = self.take_feasibility(&mut reply) else { return None };
        Some(("report_failure".into(), json!({"message": reason})))
    }

    /// The result that a reply gives.
    pub(super) fn result_in(&self, text: &str, schema: &Value) -> Result<Value, NoResult> {
        let is_choice =
            schema["enum"].as_array().is_some_and(|choices| choices.iter().any(|choice| choice == text));
        let result = if is_choice { Some(text.into()) } else { json_in(text) };
        let mut result = result.ok_or(NoResult::NotJson)?;
        coerce(&mut result, schema);
        if self.take_feasibility(&mut result) == Feasibility::Possible {
            Ok(result)
        } else {
            Err(NoResult::UnclearFailure)
        }
    }

    /// The summary that a reply gives. It may mention calls, but a reply that makes one is not a summary.
    pub fn summary_in<'a>(&self, said: &'a Said) -> Option<&'a str> {
        let text = after_thought(said.answer()).filter(|text| !text.is_empty())?;
        let last = text.rsplit("\n\n").next()?;
        let ends_in_markup =
            last.starts_with('{') || last.ends_with(['}', ']', '>', ')']) || last.ends_with("```");
        let makes_call = !said.calls.is_empty()
            || first_call_tag(text, &self.tools).is_some_and(|at| ends_at_unfenced_line_start(&text[..at]))
            || ends_in_markup && self.calls_in(last) != TextCalls::NoCall;
        (!makes_call).then_some(text)
    }

    pub(super) fn calls_in(&self, text: &str) -> TextCalls {
        if let Some(value) = whole_json(text) {
            let otherwise = if self.resembles_call(&value) { TextCalls::Unclear } else { TextCalls::NoCall };
            return self.own_calls(&value).map_or(otherwise, TextCalls::Calls);
        }
        if let Some(at) = first_call_tag(text, &self.tools) {
            let (before, markup) = text.split_at(at);
            return calls_in_markup(markup)
                .filter(|_| ends_at_unfenced_line_start(before))
                .map_or(TextCalls::Unclear, TextCalls::Calls);
        }
        if let Some((at, tool, arguments)) = name_before_json(text, &self.tools) {
            let call = |arguments| TextCalls::Calls(vec![(tool.to_owned(), arguments)]);
            return whole_json(arguments).filter(|_| at == 0).map_or(TextCalls::Unclear, call);
        }
        let compact: String = text.chars().filter(|letter| !letter.is_whitespace()).take(100).collect();
        let mut objects =
            text.match_indices('{').take(MAX_TRIES).filter_map(|(at, _)| leading_json(&text[at..]));
        let begins_call = |tool: &String| {
            has_unsupported_call(text, tool)
                || NAME_KEYS.iter().any(|key| compact.starts_with(&format!(r#"{{"{key}":"{tool}""#)))
        };
        match objects.any(|(value, _)| self.own_calls(&value).is_some()) || self.tools.iter().any(begins_call)
        {
            true => TextCalls::Unclear,
            false => TextCalls::NoCall,
        }
    }

    /// Whether JSON may be a call that went wrong: it has extra keys, or the agent misnamed one of its tools.
    fn resembles_call(&self, value: &Value) -> bool {
        let Some(name) = NAME_KEYS.iter().find_map(|key| value[key].as_str()) else { return false };
        !self.result_resembles_call
            && ARGUMENT_KEYS.iter().any(|key| value[key].is_object())
            && (self.has_work_tools || self.tools.iter().any(|tool| tool == name))
    }

    /// JSON without call tags is a call only if it names one of the agent's tools.
    fn own_calls(&self, value: &Value) -> Option<Vec<(String, Value)>> {
        let is_own = |(name, _): &(String, Value)| self.tools.contains(name);
        as_calls(value, true).filter(|calls| !self.result_resembles_call && calls.iter().any(is_own))
    }
}

/// Whether a text has a call of this tool in a form that we don't read: Python's, ReAct's, gpt-oss's, the tool's
/// name in a tag or in brackets, or the one in which the loop shows calls as prose.
pub(super) fn has_unsupported_call(text: &str, tool: &str) -> bool {
    text.match_indices(tool).any(|(at, _)| {
        let (before, after) = (&text[..at], &text[at + tool.len()..]);
        let prefixes = ["functions.", "default_api.", "print(", "[", "<"];
        let lead = prefixes.iter().fold(before, |lead, prefix| lead.strip_suffix(prefix).unwrap_or(lead));
        let starts_line = lead.is_empty() || lead.trim_end_matches(' ').ends_with('\n');
        let is_of_name = |letter: char| letter.is_alphanumeric() || letter.is_whitespace() || letter == '_';
        if let Some(arguments) = after.strip_prefix('(') {
            let are_named =
                arguments.starts_with('{') || arguments.trim_start_matches(is_of_name).starts_with('=');
            return lead.is_empty() || before.ends_with('[') || starts_line && are_named;
        }
        starts_line && before.ends_with('<') && after.starts_with('>')
            || before.ends_with('[') && is_bracketed_call(tool, after, starts_line)
            || before.is_empty()
                && tool == "report_failure"
                && (after.is_empty() || after.starts_with([':', ' ', '\n']))
            || before.ends_with("Action: ") && after.trim_start().starts_with("Action Input:")
            || before.ends_with("to=functions.")
            || before.ends_with("[called ") && after.starts_with(" with ")
    })
}

/// Whether `[tool` and what follows it is a call, and not a link or a heading. A name that may be a plain word, such
/// as `sleep`, must have arguments, and begin its line.
fn is_bracketed_call(tool: &str, after: &str, starts_line: bool) -> bool {
    let (inside, rest) = after.split_once(']').unwrap_or((after, ""));
    let has_only_name = inside.is_empty() || inside.starts_with([' ', ':', '{', '\n']);
    let is_marked = tool.contains('_') || starts_line && inside.contains([':', '=', '"', '{']);
    has_only_name && is_marked && !rest.starts_with(['(', '['])
}

/// Whether the text ends at the start of a line, outside any Markdown fence.
fn ends_at_unfenced_line_start(before: &str) -> bool {
    before.matches("```").count().is_multiple_of(2) && (before.is_empty() || before.ends_with('\n'))
}

fn feasibility_in(field: &Value) -> Feasibility {
    match field {
        Value::Null | Value::Bool(false) => Feasibility::Possible,
        Value::Bool(true) => Feasibility::Impossible("the model says that the task is impossible".into()),
        Value::String(word) if NO_FAILURE.contains(&word.trim().to_lowercase().as_str()) => {
            Feasibility::Possible
        }
        Value::String(reason) => Feasibility::Impossible(reason.clone()),
        Value::Array(items) if items.len() <= 1 => {
            items.first().map_or(Feasibility::Possible, feasibility_in)
        }
        Value::Object(fields) if fields.len() <= 1 => {
            fields.values().next().map_or(Feasibility::Possible, feasibility_in)
        }
        _ => Feasibility::Unclear,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_written_call_is_run_sent_back_or_taken_as_an_answer() {
        let parser = ReplyParser::new(["sql"], None);
        let call = r#"{"name": "sql", "arguments": {"query": "</tool_call>"}}"#;
        let meant = || ("sql".to_owned(), json!({"query": "</tool_call>"}));
        for text in [
            call.to_owned(),
            format!("```json\n{call}\n```"),
            format!("Let me look.\n<tool_call>\n{call}\n</tool_call>"),
            format!("<tool_call>{call}"),
            format!("<tool_call>{call}</tool_call><tool_response>1</tool_response><tool_call>{call}</tool_call>"),
            format!("[TOOL_CALLS] [{call}]"),
            format!("<|python_tag|>{}", call.replace("arguments", "parameters")),
            format!(r#"{{"type": "function", "function": {call}}}"#),
            "<tool_call>sql\n<arg_key>query</arg_key>\n<arg_value></tool_call></arg_value>\n</tool_call>".to_owned(),
            r#"[TOOL_CALLS]sql[ARGS]{"query": "</tool_call>"}"#.to_owned(),
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>sql\n```json\n{\"query\": \"</tool_call>\"}\n```<｜tool▁call▁end｜>".to_owned(),
            r#"<function=sql>{"query": "</tool_call>"}</function>"#.to_owned(),
            "<tool_call>\n<function=sql>\n<parameter=query>\n</tool_call>\n</parameter>\n</function>\n</tool_call>".to_owned(),
        ] {
            assert_eq!(parser.calls_in(&text), TextCalls::Calls(vec![meant()]), "{text}");
        }
        let twice = format!("<tool_call>{call}</tool_call>\n").repeat(2);
        assert_eq!(parser.calls_in(&twice), TextCalls::Calls(vec![meant(), meant()]));
        for text in [
            format!("I could send {call}, if you like."),
            format!("The row says:\n```\n<tool_call>{call}</tool_call>\n```"),
            format!("<tool_call>{}", &call[..30]),
            call[..30].to_owned(),
            format!("The row says <tool_call>{call}</tool_call>"),
            format!("Like this:\n<tool_call>{call}</tool_call>\nShall I?"),
            call.replace("sql", "run_query"),
            call.replacen('{', r#"{"thought": "Hm", "#, 1),
            r#"sql(query="SELECT 1")"#.to_owned(),
            "I will look.\n```tool_code\nprint(default_api.sql(query='SELECT 1'))\n```".to_owned(),
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.sql:0".to_owned(),
            "<|channel|>commentary to=functions.sql <|message|>{}".to_owned(),
            "Action: sql\nAction Input: SELECT 1".to_owned(),
            "I will look.\n<sql>\n<query>SELECT 1</query>\n</sql>".to_owned(),
            "<tool_call>sql\n<arg_key>query</arg_key>\n<arg_value>DELETE FROM t".to_owned(),
            "<tool_call>".to_owned(),
        ] {
            assert_eq!(parser.calls_in(&text), TextCalls::Unclear, "{text}");
        }
        for text in [
            "Qwen marks calls with the <tool_call> tag.".to_owned(),
            r#"{"name": "sql"}"#.to_owned(),
            "[Tool calls](calls.md) says that a < b, and that mysql(host=h) connects.".to_owned(),
            json!({"example": format!("<tool_call>{call}")}).to_string(),
        ] {
            assert_eq!(parser.calls_in(&text), TextCalls::NoCall, "{text}");
        }
        assert_eq!(ReplyParser::new(["submit"], None).calls_in(call), TextCalls::NoCall);
        let extractor = ReplyParser::new(["sql"], Some(&json!({"properties": {"arguments": {}}})));
        assert_eq!(extractor.calls_in(call), TextCalls::NoCall);
    }
}
