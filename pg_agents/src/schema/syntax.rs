//! Rewrites what JavaScript's and Python's patterns have, and Rust's parser lacks, into forms that it reads.

/// A look-around becomes a group with one of these names and a number. In the order of `LOOK_AROUNDS`.
const GROUP_NAMES: [&str; 4] = ["__ahead", "__not_ahead", "__behind", "__not_behind"];
const LOOK_AROUNDS: [&str; 4] = ["?=", "?!", "?<=", "?<!"];
const ANY_CHARACTER: &str = r"(?:.|[\n\r\x{2028}\x{2029}])";

#[derive(Clone, Copy)]
pub struct LookAround {
    pub is_ahead: bool,
    pub is_negated: bool,
}

impl LookAround {
    pub fn of_group(name: &str) -> Option<LookAround> {
        let name = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let kind = GROUP_NAMES.iter().position(|known| *known == name)?;
        Some(LookAround { is_ahead: kind < 2, is_negated: kind % 2 == 1 })
    }
}

#[derive(Default)]
pub struct Rewritten {
    pub text: String,
    pub has_flags: bool,
    pub ignores_case: bool,
}

/// The flags that change how the pattern is read.
#[derive(Clone, Copy, Default)]
struct Flags {
    dot_matches_all: bool,
    has_comments: bool,
}

struct Scanner<'a> {
    rest: &'a str,
    output: Rewritten,
    flags: Flags,
    /// The flags to go back to as each open group closes.
    outer_flags: Vec<Flags>,
}

pub fn rewrite(pattern: &str) -> Rewritten {
    let mut scanner = Scanner {
        rest: pattern,
        output: Rewritten::default(),
        flags: Flags::default(),
        outer_flags: Vec::new(),
    };
    while !scanner.rest.is_empty() {
        scanner.read_item();
    }
    scanner.output
}

/// JavaScript writes a character past U+FFFF as two escapes. `text` follows the first backslash.
fn surrogate_pair(text: &str) -> Option<(char, &str)> {
    let (high, rest) = text.strip_prefix('u')?.split_at_checked(4)?;
    let (low, rest) = rest.strip_prefix(r"\u")?.split_at_checked(4)?;
    let units = [u16::from_str_radix(high, 16).ok()?, u16::from_str_radix(low, 16).ok()?];
    let letter = char::decode_utf16(units).next()?.ok()?;
    (letter.len_utf16() == 2).then_some((letter, rest))
}

impl Scanner<'_> {
    fn replace(&mut self, old: &str, new: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(old) else { return false };
        self.rest = rest;
        self.output.text.push_str(new);
        true
    }

    fn copy(&mut self) -> Option<char> {
        let letter = self.rest.chars().next()?;
        self.rest = &self.rest[letter.len_utf8()..];
        self.output.text.push(letter);
        Some(letter)
    }

    fn copy_through(&mut self, end: char) {
        while self.copy().is_some_and(|letter| letter != end) {}
    }

    fn read_item(&mut self) {
        let after = |start: &str| self.rest.strip_prefix(start);
        let is_literal_brace = after("{").is_some_and(|rest| {
            !rest.starts_with(|letter: char| letter.is_ascii_digit() || letter.is_whitespace())
        });
        // JavaScript's "any character", unless it opens Python's [^]...], which has a ] in it.
        let is_empty_negation =
            after("[^]").is_some_and(|rest| rest.chars().find(|letter| "[]".contains(*letter)) != Some(']'));
        // Python's {,2}.
        let has_no_minimum = after("{,")
            .is_some_and(|rest| rest.trim_start_matches(|it: char| it.is_ascii_digit()).starts_with('}'));
        if self.replace(r"\Z", r"\z")
            || has_no_minimum && self.replace("{,", "{0,")
            || is_literal_brace && self.replace("{", r"\{")
            || is_empty_negation && self.replace("[^]", ANY_CHARACTER)
            || self.flags.dot_matches_all && self.replace(".", ANY_CHARACTER)
        {
            return;
        }
        match self.copy() {
            Some('\\') => _ = self.read_escape(),
            Some('[') => self.read_class(),
            Some('(') => self.open_group(),
            Some(')') => self.flags = self.outer_flags.pop().unwrap_or_default(),
            Some('#') if self.flags.has_comments => self.copy_through('\n'),
            _ => {}
        }
    }

    /// Returns whether it stands for a class of characters.
    fn read_escape(&mut self) -> bool {
        if let Some((letter, rest)) = surrogate_pair(self.rest) {
            self.output.text.push_str(&format!("x{{{:X}}}", u32::from(letter)));
            self.rest = rest;
            return false;
        }
        let Some(letter) = self.copy() else { return false };
        if "pPxuUb".contains(letter) && self.rest.starts_with('{') {
            self.copy_through('}');
        }
        "dDsSwWpP".contains(letter)
    }

    /// A hyphen beside a class, as in `[\w-.]`, is a hyphen and no range.
    fn read_class(&mut self) {
        self.replace("^", "^");
        self.replace("]", "]");
        let (mut is_first, mut follows_class) = (true, false);
        loop {
            let is_inner_hyphen = !is_first && !self.rest.starts_with("-]") && !self.rest.starts_with("--");
            let precedes_class =
                ["-\\d", "-\\D", "-\\s", "-\\S", "-\\w", "-\\W"].iter().any(|it| self.rest.starts_with(it));
            if is_inner_hyphen && (follows_class || precedes_class) {
                self.replace("-", r"\-");
            }
            is_first = false;
            follows_class = match self.copy() {
                None | Some(']') => return,
                Some(letter) => letter == '\\' && self.read_escape(),
            };
        }
    }

    fn open_group(&mut self) {
        self.outer_flags.push(self.flags);
        let number = self.output.text.len();
        if LOOK_AROUNDS
            .iter()
            .zip(GROUP_NAMES)
            .any(|(old, name)| self.replace(old, &format!("?P<{name}{number}>")))
        {
            return;
        }
        let Some(rest) = self.rest.strip_prefix('?') else { return };
        let (letters, rest) =
            rest.split_at(rest.find(|it: char| !"imsxuUR-".contains(it)).unwrap_or(rest.len()));
        let (on, off) = letters.split_once('-').unwrap_or((letters, ""));
        let set = |flag: char, old: bool| !off.contains(flag) && (old || on.contains(flag));
        self.output.has_flags |= !letters.is_empty();
        self.output.ignores_case |= on.contains('i');
        self.flags = Flags {
            dot_matches_all: set('s', self.flags.dot_matches_all),
            has_comments: set('x', self.flags.has_comments),
        };
        // (?s) holds for the rest of the group that it stands in.
        if rest.starts_with(')') {
            self.outer_flags.pop();
            self.copy_through(')');
        }
    }
}
