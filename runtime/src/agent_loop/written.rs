//! What a reply's text plainly means: the answer after a thought, the JSON in a fence, or tool calls that the
//! server did not parse. Whatever could be read in two ways is left for the model to say again.

use pg_agents_wire::json::parse_unambiguous;
use serde_json::{Map, Value, json};

use super::coercion::coerce;
use super::structured::{FAILURE_FIELD, has_room_for_failure};
use crate::host::is_work_tool;

const THOUGHTS: [(&str, &str); 4] = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
    ("[THINK]", "[/THINK]"),
];
/// What Hermes and Qwen, Mistral, Llama and Granite put before a call's JSON.
const CALL_MARKS: [&str; 4] = ["<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<|tool_call|>"];
/// Llama's and Qwen-Coder's other form, which has the name in the tag.
const FUNCTION_MARK: &str = "<function=";
/// What models put in a field that they mean to leave empty.
const NO_FAILURE: [&str; 6] = ["", "null", "none", "n/a", "no", "false"];
/// How many places in one reply are tried as the start of a call.
const MOST_TRIES: usize = 100;
const NAME_KEYS: [&str; 2] = ["name", "tool"];
const ARGUMENT_KEYS: [&str; 4] = ["arguments", "parameters", "args", "input"];

/// A reply without the thought that it opens with. One that never closes its thought says nothing.
pub fn after_thought(text: &str) -> &str {
    let text = text.trim();
    for (opening, closing) in THOUGHTS {
        if let Some(thought) = text.strip_prefix(opening) {
            return thought.split_once(closing).map_or("", |(_, answer)| answer.trim());
        }
    }
    // Some chat templates put the opening tag in the prompt.
    match text.split_once("</think>") {
        Some((thought, answer))
            if (thought.is_empty() || thought.ends_with('\n')) && !thought.contains("<think>") =>
        {
            answer.trim()
        }
        _ => text,
    }
}

/// The JSON that a reply is, or else the one value in its Markdown fences.
pub(super) fn json_in(text: &str) -> Option<Value> {
    whole_json(text).or_else(|| {
        let mut values = fenced_json(text);
        values.dedup();
        values.pop().filter(|last| values.is_empty() && last.is_some()).flatten()
    })
}

/// The JSON that is all of a reply, fenced or not.
fn whole_json(text: &str) -> Option<Value> {
    let fenced = text.strip_prefix("```").and_then(|rest| rest.strip_suffix("```"));
    parse_unambiguous(fenced.and_then(without_language).unwrap_or(text)).ok()
}

/// A fence's content, unless it is marked as another language than JSON.
fn without_language(fence: &str) -> Option<&str> {
    let content = fence.trim_start_matches(|letter: char| letter.is_ascii_alphabetic());
    let language = &fence[..fence.len() - content.len()];
    (language.is_empty() || language.eq_ignore_ascii_case("json")).then_some(content)
}

/// What each fence of JSON holds, or `None` for one that is broken.
fn fenced_json(text: &str) -> Vec<Option<Value>> {
    let (mut values, mut rest) = (Vec::new(), text);
    while let Some((_, fence)) = rest.split_once("```") {
        let content = without_language(fence);
        // The JSON is read first, since its strings may hold backticks.
        let whole = content.and_then(leading_json).filter(|(_, after)| after.trim_start().starts_with("```"));
        let after = whole.as_ref().map_or(fence, |(_, after)| after);
        rest = after.split_once("```").map_or("", |(_, rest)| rest);
        values.extend(content.map(|_| whole.map(|(value, _)| value)));
    }
    values
}

/// The JSON that a text begins with, and what follows it.
fn leading_json(text: &str) -> Option<(Value, &str)> {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<serde::de::IgnoredAny>();
    stream.next()?.ok()?;
    let (json, after) = text.split_at(stream.byte_offset());
    Some((parse_unambiguous(json).ok()?, after))
}

#[derive(Debug, PartialEq)]
pub(super) enum Written {
    /// Each one's name and arguments.
    Calls(Vec<(String, Value)>),
    /// It may be a call, so it is no answer, but it is broken or may only be quoted.
    Unclear,
    NoCall,
}

/// What tells an agent's calls from its answers.
pub struct Vocabulary {
    tools: Vec<String>,
    has_work_tools: bool,
    /// Its results are objects with a key such as `arguments`, so bare JSON is never a call.
    result_resembles_call: bool,
    /// It may have been asked for structured output, with the field that reports a failure.
    has_failure_field: bool,
}

impl Vocabulary {
    pub fn new<'a>(tools: impl IntoIterator<Item = &'a str>, output_schema: Option<&Value>) -> Vocabulary {
        let has_key =
            |schema: &Value| ARGUMENT_KEYS.iter().any(|key| schema["properties"].get(key).is_some());
        let tools: Vec<_> = tools.into_iter().map(String::from).collect();
        let has_work_tools = tools.iter().any(|tool| is_work_tool(tool));
        Vocabulary {
            result_resembles_call: output_schema.is_some_and(has_key),
            has_failure_field: !has_work_tools && output_schema.is_some_and(has_room_for_failure),
            has_work_tools,
            tools,
        }
    }

    /// The call of `report_failure` that a structured reply stands for, if it fills that field.
    pub(super) fn failure_in(&self, text: &str) -> Option<(String, Value)> {
        let reply = (self.has_failure_field && text.contains(FAILURE_FIELD)).then(|| json_in(text))??;
        let reason = match &reply[FAILURE_FIELD] {
            Value::Bool(true) => "the model says that the task is impossible",
            Value::String(reason) if !NO_FAILURE.contains(&reason.trim().to_lowercase().as_str()) => reason,
            _ => return None,
        };
        Some(("report_failure".into(), json!({"message": reason})))
    }

    /// The result that a reply stands for.
    pub(super) fn result_in(&self, text: &str, schema: &Value) -> Option<Value> {
        let is_choice =
            || schema["enum"].as_array().is_some_and(|choices| choices.iter().any(|choice| choice == text));
        let mut result = if is_choice() { text.into() } else { json_in(text)? };
        if let Some(fields) = result.as_object_mut().filter(|_| self.has_failure_field) {
            fields.shift_remove(FAILURE_FIELD);
        }
        coerce(&mut result, schema);
        Some(result)
    }

    pub(super) fn calls_in(&self, text: &str) -> Written {
        if let Some(value) = whole_json(text) {
            let otherwise = if self.resembles_call(&value) { Written::Unclear } else { Written::NoCall };
            return self.own_calls(&value).map_or(otherwise, Written::Calls);
        }
        let marks = CALL_MARKS.iter().chain([&FUNCTION_MARK]);
        let first_mark = marks.flat_map(|mark| text.match_indices(mark).take(MOST_TRIES)).map(|(at, _)| at);
        if let Some(at) = first_mark.filter(|&at| opens_call(&text[at..])).min() {
            let (before, marked) = text.split_at(at);
            let is_quoted =
                before.matches("```").count() % 2 == 1 || !(before.is_empty() || before.ends_with('\n'));
            return marked_calls(marked).filter(|_| !is_quoted).map_or(Written::Unclear, Written::Calls);
        }
        let squeezed: String = text.chars().filter(|letter| !letter.is_whitespace()).take(100).collect();
        let mut objects =
            text.match_indices('{').take(MOST_TRIES).filter_map(|(at, _)| leading_json(&text[at..]));
        let begins_call = |tool: &String| {
            text.starts_with(&format!("{tool}("))
                || text.contains(&format!("[called {tool} with "))
                || NAME_KEYS.iter().any(|key| squeezed.starts_with(&format!(r#"{{"{key}":"{tool}""#)))
        };
        match objects.any(|(value, _)| self.own_calls(&value).is_some()) || self.tools.iter().any(begins_call)
        {
            true => Written::Unclear,
            false => Written::NoCall,
        }
    }

    /// Whether JSON may be a call that went wrong: it has keys to spare, or the agent misnamed one of its tools.
    fn resembles_call(&self, value: &Value) -> bool {
        let Some(name) = NAME_KEYS.iter().find_map(|key| value[key].as_str()) else { return false };
        !self.result_resembles_call
            && ARGUMENT_KEYS.iter().any(|key| value[key].is_object())
            && (self.has_work_tools || self.tools.iter().any(|tool| tool == name))
    }

    /// Unmarked JSON is a call only if it names one of the agent's tools.
    fn own_calls(&self, value: &Value) -> Option<Vec<(String, Value)>> {
        let is_own = |(name, _): &(String, Value)| self.tools.contains(name);
        as_calls(value, true).filter(|calls| !self.result_resembles_call && calls.iter().any(is_own))
    }
}

/// Whether a mark at the start of this text is followed by a call, and is not just being talked about.
fn opens_call(text: &str) -> bool {
    let Some(body) = CALL_MARKS.iter().find_map(|mark| text.strip_prefix(mark)) else {
        return text.contains("</function>");
    };
    body.trim().is_empty()
        || body.trim_start().starts_with(['{', '[', '<'])
        || body.starts_with('\n')
        || body.contains("[ARGS]")
}

/// All the calls in a text that begins with a mark, or `None` if any is broken, or if the text goes on to talk about them.
fn marked_calls(mut text: &str) -> Option<Vec<(String, Value)>> {
    let mut calls = Vec::new();
    loop {
        let body = CALL_MARKS.iter().find_map(|mark| text.strip_prefix(mark)).unwrap_or(text).trim_start();
        let after = if let Some(tagged) = body.strip_prefix(FUNCTION_MARK) {
            let (name, rest) = tagged.split_once('>')?;
            let (arguments, after) = rest.split_once("</function>")?;
            calls.push((name.to_owned(), tagged_arguments(arguments.trim())?));
            after
        } else {
            let (value, after) = leading_json(body)?;
            calls.extend(as_calls(&value, false)?);
            after
        };
        text = after.trim_start().trim_start_matches("</tool_call>").trim_start();
        // What follows a made-up result rests on it.
        if text.is_empty() || text.starts_with("<tool_response>") {
            return Some(calls);
        }
    }
}

/// JSON, or a `<parameter=NAME>` tag for each argument.
fn tagged_arguments(text: &str) -> Option<Value> {
    if text.starts_with('{') {
        return parse_unambiguous(text).ok();
    }
    let argument = |tag: &str| {
        let (name, value) = tag.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        Some((name.to_owned(), Value::from(value.strip_suffix('\n').unwrap_or(value))))
    };
    text.split_terminator("</parameter>").map(argument).collect::<Option<Map<_, _>>>().map(Value::Object)
}

/// A call or a list of them, in any of the usual shapes.
fn as_calls(value: &Value, needs_arguments: bool) -> Option<Vec<(String, Value)>> {
    let as_call = |call: &Value| {
        let call = call.get("function").unwrap_or(call).as_object()?;
        let name = NAME_KEYS.iter().find_map(|key| call.get(*key)?.as_str())?;
        let arguments = ARGUMENT_KEYS.iter().find_map(|key| call.get(*key));
        let others = call.keys().filter(|key| !["id", "type"].contains(&key.as_str())).count();
        let is_whole =
            others == 1 + usize::from(arguments.is_some()) && (arguments.is_some() || !needs_arguments);
        is_whole.then(|| (name.to_owned(), arguments.cloned().unwrap_or_default()))
    };
    match value.get("tool_calls").unwrap_or(value) {
        Value::Array(calls) if !calls.is_empty() => calls.iter().map(as_call).collect(),
        call => as_call(call).map(|call| vec![call]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_leading_thought_is_dropped() {
        for (text, answer) in [
            (" <think>a</think>\n\nb", "b"),
            ("a\n</think>\n\nb", "b"),
            ("<think>never closed", ""),
            ("[THINK]a[/THINK]b", "b"),
            ("It ends with </think> always", "It ends with </think> always"),
            ("Write:\n<think>\na\n</think>\nb", "Write:\n<think>\na\n</think>\nb"),
        ] {
            assert_eq!(after_thought(text), answer);
        }
    }

    #[test]
    fn fenced_json_is_read_unless_there_is_a_choice() {
        for (text, value) in [
            ("Here:\n```JSON\n[1]\n```\nMore?", Some(json!([1]))),
            ("From\n```sql\nSELECT 2\n```\ncomes\n```\n[1]\n```", Some(json!([1]))),
            ("So: ```json\n[\"a ``` b\"]\n```", Some(json!(["a ``` b"]))),
            ("```json\n[1]\n```\nor\n```json\n[2]\n```", None),
            ("```json\n[1]\n```\nor rather\n```json\n[2,\n```", None),
            ("Not [1]", None),
            (r#"{"n": 1, "n": 2}"#, None),
        ] {
            assert_eq!(json_in(text), value, "{text}");
        }
    }

    #[test]
    fn a_written_call_is_run_sent_back_or_taken_as_an_answer() {
        let vocabulary = Vocabulary::new(["sql"], None);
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
            r#"<function=sql>{"query": "</tool_call>"}</function>"#.to_owned(),
            "<tool_call>\n<function=sql>\n<parameter=query>\n</tool_call>\n</parameter>\n</function>\n</tool_call>".to_owned(),
        ] {
            assert_eq!(vocabulary.calls_in(&text), Written::Calls(vec![meant()]), "{text}");
        }
        let twice = format!("<tool_call>{call}</tool_call>\n").repeat(2);
        assert_eq!(vocabulary.calls_in(&twice), Written::Calls(vec![meant(), meant()]));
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
        ] {
            assert_eq!(vocabulary.calls_in(&text), Written::Unclear, "{text}");
        }
        for text in [
            "Qwen marks calls with the <tool_call> tag.".to_owned(),
            r#"{"name": "sql"}"#.to_owned(),
            json!({"example": format!("<tool_call>{call}")}).to_string(),
        ] {
            assert_eq!(vocabulary.calls_in(&text), Written::NoCall, "{text}");
        }
        assert_eq!(Vocabulary::new(["submit"], None).calls_in(call), Written::NoCall);
        let extractor = Vocabulary::new(["sql"], Some(&json!({"properties": {"arguments": {}}})));
        assert_eq!(extractor.calls_in(call), Written::NoCall);
    }
}
