//! What a model is shown of an MCP tool's result.

use rmcp::model::CallToolResult;
use serde_json::{Value, json};

/// The text of each block, and then `structuredContent`, unless the text has said all that.
pub fn text_of(result: &CallToolResult) -> String {
    let text_in = |block| {
        let block = json!(block);
        let text = block["text"].as_str().or(block["resource"]["text"].as_str()).or(block["uri"].as_str());
        text.map_or_else(|| format!("[content of the type {} is left out]", block["type"]), str::to_owned)
    };
    let mut texts: Vec<String> = result.content.iter().map(text_in).collect();
    let structured = result.structured_content.as_ref().filter(|data| !is_repeated(data, &texts));
    texts.extend(structured.map(Value::to_string));
    texts.join("\n")
}

/// Python's SDK wraps what is no object in `{"result": ...}`, and gives each item of a list a block of its own.
fn is_repeated(data: &Value, texts: &[String]) -> bool {
    let spells = |text: &String, value: &Value| {
        value == text || serde_json::from_str::<Value>(text).is_ok_and(|it| it == *value)
    };
    let wrapped = data.as_object().filter(|fields| fields.len() == 1).and_then(|fields| fields.get("result"));
    let is_item_by_item = wrapped.and_then(Value::as_array).is_some_and(|items| {
        !items.is_empty()
            && items.len() == texts.len()
            && texts.iter().zip(items).all(|(text, item)| spells(text, item))
    });
    is_item_by_item
        || texts.iter().any(|text| spells(text, data) || wrapped.is_some_and(|value| spells(text, value)))
}
