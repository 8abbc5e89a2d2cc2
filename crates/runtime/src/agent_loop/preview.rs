//! What a person is shown of a reply while it is written: its words, without thoughts, tool calls or JSON around them.
//! What may still turn out to be one of those is held back, so that the text only grows.

use wire::items::Said;
use wire::json::{clean, storable_text};

use super::call_markup::{ARGUMENT_KEYS, MAX_TAG_BYTES, NAME_KEYS, first_call_tag, name_before_json};
use super::reply_parser::has_unsupported_call;
use super::thoughts::{after_thought, begins_in_thought, may_open_thought};

/// Keys that a call in JSON may begin with, besides its name and its arguments.
const WRAPPER_KEYS: [&str; 3] = [r#""function":{"#, r#""tool_calls":"#, r#""type":"function""#];

pub struct Preview {
    pub tools: Vec<String>,
    /// The agent's results are JSON, so only what it says beside them is text.
    pub has_output_schema: bool,
    /// Each reply was asked to be one call in JSON.
    pub calls_in_json: bool,
    /// The model's last reply began inside a thought, so this one's text is a thought until that is closed.
    pub expects_thought: bool,
}

impl Preview {
    /// Whether a whole reply began inside a thought, with no tag to open it.
    pub fn began_in_thought(said: &Said) -> bool {
        begins_in_thought(&said.text)
    }

    /// With `is_whole`, no more will come.
    pub fn text_of(&self, said: &Said, is_whole: bool) -> String {
        let written = if said.answer().is_empty() { &said.text } else { said.answer() };
        let text = self.after_thought(written, is_whole);
        let (words, call) = text.split_at(self.call_start(text, is_whole));
        let submit = said.calls.iter().find(|call| call.name == "submit").map(|call| call.arguments.as_str());
        let result = submit.or_else(|| submit_arguments(call)).and_then(result_so_far);
        let shown = result.as_deref().filter(|it| !it.is_empty() && !self.has_output_schema).unwrap_or(words);
        // The next event may bring a character's other half.
        let shown = shown.strip_suffix(char::REPLACEMENT_CHARACTER).filter(|_| !is_whole).unwrap_or(shown);
        storable_text(shown.as_bytes())
    }

    fn after_thought<'a>(&self, text: &'a str, is_whole: bool) -> &'a str {
        let (answer, trimmed) = (after_thought(text).unwrap_or_default(), text.trim());
        let may_be_thought =
            may_open_thought(answer) || self.expects_thought && answer.len() == trimmed.len();
        if answer.is_empty() || may_be_thought && !is_whole {
            return "";
        }
        // An answer runs to the text's end. This keeps the space after its last word.
        &text[text.trim_end().len() - answer.len()..]
    }

    /// Where a call or a result in JSON begins or may begin, or else the text's length.
    fn call_start(&self, text: &str, is_whole: bool) -> usize {
        let is_json = |at: usize| self.has_output_schema && (at == 0 || text[..at].ends_with('\n'));
        let in_json = text.match_indices(['{', '[']).map(|(at, _)| at).find(|&at| {
            is_json(at)
                || self.calls_in_json && text[at..].starts_with('{')
                || self.may_be_call(&text[at..], is_whole)
        });
        let starts = [
            in_json.map(|at| open_fence(&text[..at]).unwrap_or(at)),
            first_call_tag(text, &self.tools),
            name_before_json(text, &self.tools).map(|(at, ..)| at),
            self.unsupported_call(text),
            // A small model may put its call in the tags that its template lists the tools in.
            ["<|", "<tools>"].iter().any(|tag| text.starts_with(tag)).then_some(0),
            open_tag(text).filter(|_| !is_whole),
            self.open_bracketed_name(text).filter(|_| !is_whole),
            open_fence(text).filter(|_| !is_whole),
        ];
        starts.into_iter().flatten().min().unwrap_or(text.len())
    }

    /// Whether a text begins as a call in JSON does, or a list of them, as far as it goes.
    fn may_be_call(&self, text: &str, is_whole: bool) -> bool {
        let compact: String = text.chars().take(200).filter(|letter| !letter.is_whitespace()).collect();
        let object = compact.strip_prefix('[').unwrap_or(&compact);
        let Some(fields) = object.strip_prefix('{') else { return object.is_empty() && !is_whole };
        let named = NAME_KEYS
            .iter()
            .flat_map(|key| self.tools.iter().map(move |tool| format!(r#""{key}":"{tool}""#)));
        let mut openings = named
            .chain(ARGUMENT_KEYS.map(|key| format!(r#""{key}":{{"#)))
            .chain(WRAPPER_KEYS.map(String::from));
        openings.any(|opening| fields.starts_with(&opening) || !is_whole && opening.starts_with(fields))
    }

    /// The start of a bracket that the text breaks off in, if a tool's name may begin it.
    fn open_bracketed_name(&self, text: &str) -> Option<usize> {
        let at = text.rfind('[')?;
        let inside = &text[at + 1..];
        let may_name = |tool: &String| tool.starts_with(inside) || inside.starts_with(tool.as_str());
        (!inside.contains([']', '\n']) && self.tools.iter().any(may_name)).then_some(at)
    }

    /// The start of the first line that names a tool which the text calls in a form that the loop does not run.
    fn unsupported_call(&self, text: &str) -> Option<usize> {
        let called = self.tools.iter().filter(|tool| has_unsupported_call(text, tool));
        let at = called.filter_map(|tool| text.find(tool.as_str())).min()?;
        let line = text[..at].rfind('\n').map_or(0, |end| end + 1);
        Some(open_fence(&text[..line]).unwrap_or(line))
    }
}

/// The start of a tag that the text breaks off in.
fn open_tag(text: &str) -> Option<usize> {
    let at = text.rfind(['<', '[', '>', ']', '\n']).filter(|at| text.len() - at < MAX_TAG_BYTES)?;
    let (bracket, name) = text[at..].split_at(1);
    let may_be_tag = bracket == "<" || bracket == "[" && !name.contains(char::is_lowercase);
    (may_be_tag && !name.starts_with(' ')).then_some(at)
}

/// The start of a Markdown fence that the text ends in, if nothing is inside it yet.
fn open_fence(text: &str) -> Option<usize> {
    let line = text.trim_end().rfind('\n').map_or(0, |end| end + 1);
    let (before, last) = text.split_at(line);
    let is_fence = match last.trim_end().strip_prefix("```") {
        Some(language) => language.chars().all(|letter| letter.is_ascii_alphabetic() || letter == '_'),
        None => ["`", "``"].contains(&last),
    };
    (is_fence && before.matches("```").count().is_multiple_of(2)).then_some(line)
}

/// What follows a key's colon.
fn value_of<'a>(json: &'a str, key: &str) -> Option<&'a str> {
    Some(json.split_once(&format!("\"{key}\""))?.1.trim_start().strip_prefix(':')?.trim_start())
}

/// What follows the name of a call that is written as JSON, if it calls `submit`.
fn submit_arguments(call: &str) -> Option<&str> {
    let name = NAME_KEYS.iter().filter_map(|key| value_of(call, key)).max_by_key(|rest| rest.len())?;
    name.strip_prefix("\"submit\"")
}

/// As much as has come of the string `result`, in arguments that may break off anywhere.
fn result_so_far(arguments: &str) -> Option<String> {
    let quoted = value_of(arguments, "result").filter(|value| value.starts_with('"'))?;
    let (bytes, mut end) = (quoted.as_bytes(), 1);
    loop {
        let length = match bytes[end..] {
            [] | [b'"', ..] => break,
            [b'\\', b'u', ..] => 6,
            [b'\\', ..] => 2,
            _ => 1,
        };
        if end + length > bytes.len() {
            break;
        }
        end += length;
    }
    serde_json::from_str(&clean(&format!("{}\"", quoted.get(..end)?))).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plain() -> Preview {
        let tools = ["sql", "submit"].map(String::from).into();
        Preview { tools, has_output_schema: false, calls_in_json: false, expects_thought: false }
    }

    /// What is shown at the end. At no earlier character is anything shown that this does not begin with.
    #[track_caller]
    fn shown(preview: &Preview, reply: &str) -> String {
        let text_of = |text: &str, is_whole| {
            preview.text_of(&Said::of(&[wire::items::text("assistant", text)]), is_whole)
        };
        let whole = text_of(reply, true);
        for (end, _) in reply.char_indices() {
            let so_far = text_of(&reply[..end], false);
            assert!(whole.starts_with(&so_far), "{:?} shows {so_far:?}", &reply[..end]);
        }
        whole
    }

    #[test]
    fn thoughts_and_calls_never_show() {
        let call = r#"{"name": "sql", "arguments": {"query": "SELECT 1 AS \"result\""}}"#;
        for (reply, words) in [
            ("<think>a {b}</think>\n\nHello ".to_owned(), "Hello "),
            ("◁think▷a◁/think▷Hello".to_owned(), "Hello"),
            ("[THINK]a[/THINK]<thought>b</thought>Hello".to_owned(), "Hello"),
            ("<|channel|>analysis<|message|>a<|end|><|channel|>final<|message|>Hello".to_owned(), "Hello"),
            ("<think>never closed".to_owned(), ""),
            (call.to_owned(), ""),
            (format!("```json\n{call}\n```"), ""),
            (format!("[TOOL_CALLS] [{call}]"), ""),
            (format!("Let me look.\n<tool_call>\n{call}\n</tool_call>"), "Let me look.\n"),
            (format!("Let me look.\n```json\n[{call}]"), "Let me look.\n"),
            (r#"<function=sql>{"query": "1"}</function>"#.to_owned(), ""),
            (format!("<tools>\n{call}\n</tools>"), ""),
            ("Let me look.\n[sql query=1]".to_owned(), "Let me look.\n"),
        ] {
            assert_eq!(shown(&plain(), &reply), words);
        }
        assert_eq!(shown(&Preview { expects_thought: true, ..plain() }, "Hm.\n</think>\n\nHello"), "Hello");
        assert_eq!(shown(&Preview { has_output_schema: true, ..plain() }, "So:\n```json\n[1]\n```"), "So:\n");
    }

    #[test]
    fn what_only_looks_like_markup_shows() {
        for reply in [
            r#"{"name": "Bob"}"#,
            "If a < b, see [1] or <b>this</b> {",
            "Use the <tool_call> tag:\n```sql\nTABLE t\n```",
        ] {
            assert_eq!(shown(&plain(), reply), reply);
        }
    }

    #[test]
    fn a_submitted_result_shows_without_its_envelope() {
        let reply = r#"{"tool": "submit", "arguments": {"result": "a \"b\"\n\ud83d\ude00 é\u0000!"}}"#;
        assert_eq!(shown(&Preview { calls_in_json: true, ..plain() }, reply), "a \"b\"\n😀 é\u{FFFD}!");
        assert_eq!(shown(&Preview { has_output_schema: true, ..plain() }, reply), "");
    }
}
