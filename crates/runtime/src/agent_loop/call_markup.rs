//! Tool calls in the markup that a model was trained on, which reaches us when its server has no parser for it.

use serde_json::{Map, Value};
use wire::json::parse_unambiguous;

use super::fences::leading_json;

/// What models put before, between and after their calls.
const WRAPPERS: [&str; 13] = [
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    "<|tool_call|>",
    "<function_calls>",
    "</function_calls>",
    "<minimax:tool_call>",
    "</minimax:tool_call>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
];
const DEEPSEEK_SEPARATOR: &str = "<｜tool▁sep｜>";
/// A tag with one of these among its letters marks a call, also in a markup that we can't read.
const CALL_TAG_WORDS: [&str; 9] = [
    "toolcall",
    "tooluse",
    "toolcode",
    "toolrequest",
    "functioncall",
    "functionname",
    "invokename",
    "pythontag",
    "startaction",
];
pub(super) const MAX_TAG_BYTES: usize = 100;
pub(super) const NAME_KEYS: [&str; 2] = ["name", "tool"];
pub(super) const ARGUMENT_KEYS: [&str; 4] = ["arguments", "parameters", "args", "input"];

/// The position of the first tag that opens a call. A tag that a sentence only mentions is skipped.
pub(super) fn first_call_tag(text: &str, tools: &[String]) -> Option<usize> {
    text.match_indices(['<', '[']).map(|(at, _)| at).find(|&at| {
        after_call_tag(&text[at..]).is_some_and(|body| {
            let next = body.trim_start_matches([' ', '\r']);
            at == 0
                || text[..at].ends_with('\n')
                || next.is_empty()
                || next.starts_with(['{', '[', '<', '\n'])
                || tools.iter().any(|tool| body.starts_with(tool))
        })
    })
}

/// The first line such as `Order_book {"title": "Emma"}`: its position, its tool, and the text from its brace on.
/// A small model writes the name as it would begin a sentence, so case is ignored.
pub(super) fn name_before_json<'a>(text: &'a str, tools: &'a [String]) -> Option<(usize, &'a str, &'a str)> {
    text.match_indices("{\"").find_map(|(brace, _)| {
        let before = text[..brace].trim_end_matches([':', ' ']);
        tools.iter().find_map(|tool| {
            let (earlier, name) = before.split_at_checked(before.len().checked_sub(tool.len())?)?;
            let is_call = name.eq_ignore_ascii_case(tool) && (earlier.is_empty() || earlier.ends_with('\n'));
            is_call.then_some((earlier.len(), tool.as_str(), &text[brace..]))
        })
    })
}

/// What follows the call tag that a text begins with, such as `<tool_call>` or `[TOOL_CALLS]`.
fn after_call_tag(text: &str) -> Option<&str> {
    let is_bracketed = text.starts_with('[');
    let inside = &text[1..text.floor_char_boundary(MAX_TAG_BYTES)];
    let tag = &inside[..inside.find(['>', ']', '<', '[', '\n'])?];
    let body = text[1 + tag.len()..].strip_prefix(if is_bracketed { ']' } else { '>' })?;
    if tag.starts_with(['/', ' ']) || is_bracketed && tag.contains(char::is_lowercase) {
        return None;
    }
    let letters = tag.replace(|letter: char| !letter.is_ascii_alphabetic(), "").to_lowercase();
    (tag.starts_with("function=") || CALL_TAG_WORDS.iter().any(|word| letters.contains(word))).then_some(body)
}

/// All the calls in a text that begins with a call tag, or `None` if any is broken, or if the text goes on to talk about them.
pub(super) fn calls_in_markup(mut text: &str) -> Option<Vec<(String, Value)>> {
    let mut calls = Vec::new();
    loop {
        text = text.trim_start();
        text = if let Some(after) = WRAPPERS.iter().find_map(|wrapper| text.strip_prefix(wrapper)) {
            after
        // The model has invented a result here, so the calls after it are ignored.
        } else if text.is_empty() || text.starts_with("<tool_response>") {
            return (!calls.is_empty()).then_some(calls);
        } else if let Some((value, after)) = leading_json(text) {
            calls.extend(as_calls(&value, false)?);
            after
        } else {
            let (name, arguments, after) = named_call(text)?;
            calls.push((name.to_owned(), arguments));
            after
        };
    }
}

/// A call whose name stands outside its arguments, and what follows it.
fn named_call(text: &str) -> Option<(&str, Value, &str)> {
    let (name, (arguments, after)) = if let Some(rest) = text.strip_prefix("<function=") {
        // Llama and Qwen-Coder
        let (name, rest) = rest.split_once('>')?;
        let in_json = rest
            .split_once("</function>")
            .and_then(|(json, after)| Some((parse_unambiguous(json).ok()?, after)));
        (
            name,
            in_json.or_else(|| {
                tagged_arguments(rest, ["<parameter=", ">", "", "</parameter>"], "</function>")
            })?,
        )
    } else if let Some(rest) = text.strip_prefix("<invoke name=\"") {
        // Claude and MiniMax
        let (name, rest) = rest.split_once("\">")?;
        (name, tagged_arguments(rest, ["<parameter name=\"", "\">", "", "</parameter>"], "</invoke>")?)
    } else if let Some(rest) =
        text.strip_prefix("function").and_then(|rest| rest.strip_prefix(DEEPSEEK_SEPARATOR))
    {
        // DeepSeek V3 and R1
        let (name, rest) = rest.split_once("\n```json")?;
        let (arguments, after) = leading_json(rest)?;
        (name, (arguments, after.trim_start().strip_prefix("```")?))
    } else {
        let (name, rest) = text.split_at(text.find(['<', '[', '\n'])?);
        match ["[ARGS]", DEEPSEEK_SEPARATOR].iter().find_map(|separator| rest.strip_prefix(separator)) {
            // Mistral, and DeepSeek V3.1
            Some(json) => (name, leading_json(json)?),
            // GLM
            None => (
                name,
                tagged_arguments(
                    rest,
                    ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
                    "</tool_call>",
                )?,
            ),
        }
    };
    (!name.is_empty() && !name.contains(char::is_whitespace)).then_some((name, arguments, after))
}

/// Arguments up to `end`, each with a pair of tags around its name and a pair around its value.
fn tagged_arguments<'a>(mut text: &'a str, tags: [&str; 4], end: &str) -> Option<(Value, &'a str)> {
    let [before_name, after_name, before_value, after_value] = tags;
    let mut arguments = Map::new();
    loop {
        if let Some(after) = text.trim_start().strip_prefix(end) {
            return Some((arguments.into(), after));
        }
        let (name, rest) = text.trim_start().strip_prefix(before_name)?.split_once(after_name)?;
        let (value, after) = rest.split_once(before_value)?.1.split_once(after_value)?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        if arguments.insert(name.to_owned(), value.strip_suffix('\n').unwrap_or(value).into()).is_some() {
            return None;
        }
        text = after;
    }
}

/// A call or a list of them, in any of the usual shapes.
pub(super) fn as_calls(value: &Value, needs_arguments: bool) -> Option<Vec<(String, Value)>> {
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
