//! The embeddings of a scripted model. Each word adds to one dimension, so texts that share words lie close together.

use serde_json::{Value, json};

use super::script::BYTES_PER_TOKEN;

/// For a model with no `dimensions`.
const USUAL_LENGTH: u64 = 64;
const MAX_LENGTH: u64 = 16_000;

fn vector_of(text: &str, length: usize) -> Vec<f32> {
    let mut vector = vec![0.0_f32; length];
    for word in text.to_lowercase().split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()) {
        let [a, b, c, ..] = *blake3::hash(word.as_bytes()).as_bytes();
        vector[u32::from_le_bytes([a, b, c, 0]) as usize % length] += 1.0;
    }
    let norm = vector.iter().map(|x| x * x).sum::<f32>().sqrt().max(1.0);
    vector.iter().map(|x| x / norm).collect()
}

pub fn response(request: &Value, dimensions: Option<u64>) -> Value {
    let length = request["dimensions"].as_u64().or(dimensions).unwrap_or(USUAL_LENGTH).clamp(1, MAX_LENGTH);
    let inputs = request["input"].as_array().map_or(std::slice::from_ref(&request["input"]), Vec::as_slice);
    let texts: Vec<_> = inputs.iter().map(|input| input.as_str().unwrap_or_default()).collect();
    let entry = |(index, text): (usize, &&str)| json!({"object": "embedding", "index": index, "embedding": vector_of(text, length as usize)});
    let data: Vec<_> = texts.iter().enumerate().map(entry).collect();
    let tokens: usize = texts.iter().map(|text| text.len().div_ceil(BYTES_PER_TOKEN)).sum();
    json!({"object": "list", "model": request["model"], "data": data,
           "usage": {"prompt_tokens": tokens, "total_tokens": tokens}})
}
