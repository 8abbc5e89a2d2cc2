//! Takes secrets out of text and of streams, in the forms in which servers and programs echo them.

use std::sync::Arc;

use base::secret::Secret;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde_json::Value;

/// No secret is shorter than this, so it fits in the place of any.
pub(crate) const REDACTED: &str = "[secret]";
/// What may come between two characters: the other half of UTF-16, or the line break of wrapped base64.
const GAPS: [&[u8]; 4] = [b"\0", b"\n", b"\r\n", b"\\n"];
/// A line break counts as a gap only after this many characters, or a stream would hold back the end of most lines.
const UNBROKEN_CHARACTERS: usize = 4;

/// The ways to write one character.
type Spellings = Vec<Vec<u8>>;

/// It ignores the case of ASCII letters, and changes no byte outside a secret. The default one changes nothing.
#[derive(Clone, Default)]
pub struct Redactor(Option<Arc<Forms>>);

struct Forms {
    forms: Vec<Vec<Spellings>>,
    /// Which pairs of bytes can begin a form, so that most of a large download is passed over at one look a byte.
    begins: Vec<bool>,
}

/// What is found at the start of some bytes.
#[derive(Default)]
struct Found {
    length: Option<usize>,
    /// The bytes end partway through a form.
    is_cut: bool,
}

fn spellings(character: char) -> Spellings {
    let (plain, code) = (character.to_string(), u32::from(character));
    let in_json = |text: &str| {
        let quoted = Value::from(text).to_string();
        quoted[1..quoted.len() - 1].to_owned()
    };
    let mut all = vec![
        in_json(&in_json(&plain)),
        in_json(&plain),
        plain.bytes().map(|byte| format!("%{byte:02x}")).collect(),
        // In a URL that is a parameter of another, as after a redirect to a login page.
        plain.bytes().map(|byte| format!("%25{byte:02x}")).collect(),
        plain.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect(),
        format!("&#{code};"),
        format!("&#x{code:x};"),
        plain,
    ];
    if character.is_ascii_punctuation() || character == ' ' {
        // As shells and Python escape it, and that once more in JSON or SQL.
        all.extend([format!("\\{character}"), format!("\\\\{character}")]);
    }
    let others: &[&str] = match character {
        ' ' => &["+", "%2b"],
        '\n' => &["\r\n"],
        '&' => &["&amp;"],
        '<' => &["&lt;"],
        '>' => &["&gt;"],
        '"' => &["&quot;"],
        '\'' => &["''", r"'\''", r#"'"'"'"#, "&apos;", "&#039;"],
        _ => &[],
    };
    all.extend(others.iter().map(ToString::to_string));
    all.sort();
    all.dedup();
    all.into_iter().map(String::into_bytes).collect()
}

fn encodings(value: &str) -> Vec<String> {
    let mut all = vec![value.to_owned(), value.bytes().map(|byte| format!("{byte:02x}")).collect()];
    // Inside longer base64, it may begin at any of three offsets.
    for bytes in (0..3).filter_map(|skipped| value.as_bytes().get(skipped..)) {
        let standard = STANDARD_NO_PAD.encode(&bytes[..bytes.len() / 3 * 3]);
        all.extend([standard.replace('+', "-").replace('/', "_"), standard]);
    }
    all.retain(|it| it.len() >= REDACTED.len());
    all.dedup();
    all
}

fn pair_index(first: u8, second: u8) -> usize {
    usize::from(first.to_ascii_lowercase()) << 8 | usize::from(second.to_ascii_lowercase())
}

impl Found {
    /// Where each of these texts ends, if it stands at one of `starts`.
    fn step(&mut self, bytes: &[u8], starts: &[usize], texts: &[impl AsRef<[u8]>], ends: &mut Vec<usize>) {
        for &start in starts {
            for text in texts.iter().map(AsRef::as_ref) {
                let there = &bytes[start..bytes.len().min(start + text.len())];
                if !there.eq_ignore_ascii_case(&text[..there.len()]) {
                    continue;
                } else if there.len() < text.len() {
                    self.is_cut = true;
                } else if !ends.contains(&(start + text.len())) {
                    ends.push(start + text.len());
                }
            }
        }
    }
}

impl Forms {
    fn new(forms: Vec<Vec<Spellings>>) -> Forms {
        let mut begins = vec![false; 1 << 16];
        for form in &forms {
            for first in &form[0] {
                for second in form[1].iter().map(|it| it[0]).chain([0]) {
                    begins[pair_index(first[0], first.get(1).copied().unwrap_or(second))] = true;
                }
            }
        }
        Forms { forms, begins }
    }

    fn next_candidate(&self, bytes: &[u8]) -> usize {
        let pair = bytes.windows(2).position(|pair| self.begins[pair_index(pair[0], pair[1])]);
        pair.unwrap_or(bytes.len().saturating_sub(1))
    }

    /// Follows every spelling at once, since trying each in turn takes exponential time on a run of backslashes.
    fn find_at_start(&self, bytes: &[u8]) -> Found {
        let (mut found, mut starts, mut ends) = (Found::default(), Vec::new(), Vec::new());
        for form in &self.forms {
            ends.clear();
            ends.push(0);
            for (index, spellings) in form.iter().enumerate() {
                starts.clone_from(&ends);
                if index > 0 {
                    let gaps = if index < UNBROKEN_CHARACTERS { &GAPS[..1] } else { &GAPS[..] };
                    found.step(bytes, &ends, gaps, &mut starts);
                }
                ends.clear();
                found.step(bytes, &starts, spellings, &mut ends);
                if ends.is_empty() {
                    break;
                }
            }
            found.length = found.length.max(ends.iter().max().copied());
        }
        found
    }
}

impl Redactor {
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a Secret>) -> Redactor {
        let texts = secrets.into_iter().flat_map(|secret| encodings(secret.expose()));
        let forms: Vec<Vec<_>> = texts.map(|text| text.chars().map(spellings).collect()).collect();
        Redactor((!forms.is_empty()).then(|| Arc::new(Forms::new(forms))))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn redact(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.redact_bytes(text.as_bytes())).into_owned()
    }

    pub fn redact_bytes(&self, bytes: &[u8]) -> Vec<u8> {
        RedactedStream { held: bytes.to_vec(), ..self.stream() }.finish()
    }

    /// In its strings, its keys and its numbers.
    pub fn redact_json(&self, value: &mut Value) {
        match value {
            _ if self.is_empty() => {}
            Value::String(text) => *text = self.redact(text),
            Value::Number(number) if self.redact(number.as_str()) != number.as_str() => {
                *value = REDACTED.into()
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.redact_json(item)),
            Value::Object(fields) => {
                for (key, mut field) in std::mem::take(fields) {
                    self.redact_json(&mut field);
                    fields.insert(self.redact(&key), field);
                }
            }
            _ => {}
        }
    }

    pub fn stream(&self) -> RedactedStream {
        RedactedStream { redactor: self.clone(), held: Vec::new(), keeps_length: false }
    }

    /// It pads each `[secret]` with asterisks, so that `Content-Length` and the lengths in git's packets stay right.
    pub fn stream_keeping_length(&self) -> RedactedStream {
        RedactedStream { keeps_length: true, ..self.stream() }
    }
}

pub struct RedactedStream {
    redactor: Redactor,
    held: Vec<u8>,
    keeps_length: bool,
}

impl RedactedStream {
    /// Returns what can be passed on. It holds back only an end that could be the start of a secret.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(bytes);
        self.release(false)
    }

    /// Returns what was held back.
    pub fn finish(&mut self) -> Vec<u8> {
        self.release(true)
    }

    fn release(&mut self, is_last: bool) -> Vec<u8> {
        let Some(forms) = &self.redactor.0 else { return std::mem::take(&mut self.held) };
        let (mut rest, mut clean) = (&self.held[..], Vec::with_capacity(self.held.len()));
        while !rest.is_empty() {
            let (before, candidate) = rest.split_at(forms.next_candidate(rest));
            clean.extend_from_slice(before);
            rest = candidate;
            match forms.find_at_start(rest) {
                Found { is_cut: true, .. } if !is_last => break,
                Found { length: Some(length), .. } => {
                    let end = clean.len() + if self.keeps_length { length } else { REDACTED.len() };
                    clean.extend_from_slice(REDACTED.as_bytes());
                    clean.resize(end, b'*');
                    rest = &rest[length..];
                }
                Found { length: None, .. } => {
                    clean.push(rest[0]);
                    rest = &rest[1..];
                }
            }
        }
        self.held = rest.to_vec();
        clean
    }
}

#[cfg(test)]
mod tests {
    use base64::engine::general_purpose::{STANDARD, URL_SAFE};

    use super::*;

    const SECRET: &str = "hunter2/Top+S\u{e9}cret=\"42\"?~~~";

    fn redactor() -> Redactor {
        Redactor::new([&Secret::new(SECRET)])
    }

    #[test]
    fn each_form_is_found_wherever_a_stream_is_cut() {
        let json = Value::from(SECRET).to_string();
        let forms = [
            SECRET.to_owned(),
            SECRET.to_uppercase().replace('\u{c9}', "\\u00E9"),
            json[1..json.len() - 1].replace('/', "\\/"),
            SECRET.replace('"', "\\\\\\\""),
            SECRET.replace('"', "&quot;").replace('+', "&#43;"),
            url::form_urlencoded::byte_serialize(SECRET.as_bytes()).collect(),
            SECRET.bytes().map(|byte| format!("{byte:02X}")).collect(),
        ];
        for text in forms.map(|form| format!("hunt {form} hunter2")) {
            for cut in 0..=text.len() {
                let (mut stream, (first, second)) = (redactor().stream(), text.as_bytes().split_at(cut));
                let clean = [stream.push(first), stream.push(second), stream.finish()].concat();
                assert_eq!(String::from_utf8_lossy(&clean), "hunt [secret] hunter2", "{text} at {cut}");
            }
        }
    }

    #[test]
    fn it_is_found_inside_base64_at_any_offset_and_over_a_line_break() {
        for text in ["a:", "ab:", "abc:"].map(|user| format!("{user}{SECRET}\n")) {
            let standard = STANDARD.encode(&text);
            let wrapped = format!("{}\n{}", &standard[..20], &standard[20..]);
            for encoded in [standard, wrapped, URL_SAFE.encode(&text)] {
                let clean = redactor().redact(&encoded);
                assert!(clean.contains(REDACTED) && clean.len() <= REDACTED.len() + 16, "{clean}");
            }
        }
    }

    #[test]
    fn a_secret_of_digits_is_found_in_a_json_number() {
        let mut value = serde_json::json!({"pin": 120_034_005_600_u64, "count": 1200});
        Redactor::new([&Secret::new("120034005600")]).redact_json(&mut value);
        assert_eq!(value, serde_json::json!({"pin": REDACTED, "count": 1200}));
    }

    #[test]
    fn other_bytes_pass_unchanged_and_a_whole_line_is_not_held_back() {
        let line: Vec<u8> = (0..=255).chain(*b"\\u0041 %41 h\n").collect();
        assert_eq!(redactor().stream().push(&line), line);
        assert_eq!(Redactor::default().redact(SECRET), SECRET);

        let padded = redactor().stream_keeping_length().push(format!("{SECRET}\n").as_bytes());
        assert_eq!(padded, format!("{REDACTED:*<0$}\n", SECRET.len()).into_bytes());
    }
}
