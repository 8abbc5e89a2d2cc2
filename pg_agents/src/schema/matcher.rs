//! Matches patterns that have look-around, in time linear in the text.
//!
//! Each look-around gets one pass over the text, which marks every position where it holds: a look-behind runs
//! forward, and a look-ahead backward. The pattern around it then only reads those marks.

use std::collections::HashMap;

use regex_syntax::hir::{Class, ClassUnicode, Hir, HirKind, Look, Repetition};

use super::syntax::LookAround;

pub struct Matcher {
    states: Vec<State>,
    /// A look-around comes before whatever holds it, so the whole pattern is last.
    passes: Vec<Pass>,
}

struct Pass {
    start: usize,
    is_backward: bool,
}

/// Each `usize` is a state that follows.
enum State {
    Accept,
    Letter(char, usize),
    Class(ClassUnicode, usize),
    Either(Vec<usize>),
    Anchor(Look, usize),
    Marked { pass: usize, is_negated: bool, next: usize },
}

const ACCEPT: usize = 0;
const ANCHORS: [Look; 6] =
    [Look::Start, Look::End, Look::StartLF, Look::EndLF, Look::WordUnicode, Look::WordUnicodeNegate];

impl Matcher {
    /// `None` if it has an anchor that neither JavaScript nor Python has.
    pub fn new(pattern: &Hir) -> Option<Matcher> {
        if !pattern.properties().look_set().iter().all(|look| ANCHORS.contains(&look)) {
            return None;
        }
        let matcher = Matcher { states: vec![State::Accept], passes: Vec::new() };
        let mut compiler = Compiler { matcher, pass_of_group: HashMap::new() };
        compiler.add_pass(pattern, false);
        Some(compiler.matcher)
    }

    pub fn is_match(&self, text: &str) -> bool {
        let letters: Vec<char> = text.chars().collect();
        let mut search = Search {
            states: &self.states,
            letters: &letters,
            marks: Vec::new(),
            visits: vec![0; self.states.len()],
            turn: 0,
        };
        for pass in &self.passes {
            search.run(pass);
        }
        search.marks.last().is_some_and(|ends| ends.contains(&true))
    }
}

struct Compiler {
    matcher: Matcher,
    /// The copies of a repeated look-around share a pass.
    pass_of_group: HashMap<u32, usize>,
}

impl Compiler {
    fn push(&mut self, state: State) -> usize {
        self.matcher.states.push(state);
        self.matcher.states.len() - 1
    }

    fn add_pass(&mut self, pattern: &Hir, is_backward: bool) -> usize {
        let start = self.add(pattern, is_backward, ACCEPT);
        self.matcher.passes.push(Pass { start, is_backward });
        self.matcher.passes.len() - 1
    }

    /// Returns the state that matches the pattern and then goes on to `next`.
    fn add(&mut self, pattern: &Hir, is_backward: bool, next: usize) -> usize {
        match pattern.kind() {
            HirKind::Empty => next,
            HirKind::Literal(literal) => {
                let letters = last_read_first(String::from_utf8_lossy(&literal.0).chars(), is_backward);
                letters.into_iter().fold(next, |next, letter| self.push(State::Letter(letter, next)))
            }
            HirKind::Class(Class::Unicode(class)) => self.push(State::Class(class.clone(), next)),
            HirKind::Class(Class::Bytes(class)) => {
                self.push(State::Class(class.to_unicode_class().unwrap_or_else(ClassUnicode::empty), next))
            }
            HirKind::Look(look) => self.push(State::Anchor(*look, next)),
            HirKind::Repetition(repetition) => self.add_repetition(repetition, is_backward, next),
            HirKind::Concat(parts) => last_read_first(parts.iter(), is_backward)
                .into_iter()
                .fold(next, |next, part| self.add(part, is_backward, next)),
            HirKind::Alternation(branches) => {
                let starts = branches.iter().map(|branch| self.add(branch, is_backward, next)).collect();
                self.push(State::Either(starts))
            }
            HirKind::Capture(group) => match group.name.as_deref().and_then(LookAround::of_group) {
                None => self.add(&group.sub, is_backward, next),
                Some(LookAround { is_ahead, is_negated }) => {
                    let known = self.pass_of_group.get(&group.index).copied();
                    let pass = known.unwrap_or_else(|| self.add_pass(&group.sub, is_ahead));
                    self.pass_of_group.insert(group.index, pass);
                    self.push(State::Marked { pass, is_negated, next })
                }
            },
        }
    }

    fn add_repetition(&mut self, repetition: &Repetition, is_backward: bool, next: usize) -> usize {
        let Repetition { min, max, sub, .. } = repetition;
        let (tail, copies_left) = match max {
            Some(max) => {
                let optional = |tail, _| {
                    let copy = self.add(sub, is_backward, tail);
                    self.push(State::Either(vec![copy, next]))
                };
                ((*min..*max).fold(next, optional), *min)
            }
            None => {
                let again = self.push(State::Either(Vec::new()));
                let copy = self.add(sub, is_backward, again);
                self.matcher.states[again] = State::Either(vec![copy, next]);
                if *min == 0 { (again, 0) } else { (copy, min - 1) }
            }
        };
        (0..copies_left).fold(tail, |tail, _| self.add(sub, is_backward, tail))
    }
}

/// The order in which a sequence is compiled, since each state names the one after it.
fn last_read_first<T>(items: impl DoubleEndedIterator<Item = T>, is_backward: bool) -> Vec<T> {
    if is_backward { items.collect() } else { items.rev().collect() }
}

struct Search<'a> {
    states: &'a [State],
    letters: &'a [char],
    /// For each pass so far, whether it accepted at each position.
    marks: Vec<Vec<bool>>,
    /// The turn in which each state was last visited. A turn is one position of one pass.
    visits: Vec<usize>,
    turn: usize,
}

impl Search<'_> {
    /// Starts a match at every position, and follows them all at once.
    fn run(&mut self, pass: &Pass) {
        let length = self.letters.len();
        let (mut accepted, mut current, mut following) = (vec![false; length + 1], Vec::new(), Vec::new());
        for step in 0..=length {
            let position = if pass.is_backward { length - step } else { step };
            let before = position.checked_sub(1).map(|index| self.letters[index]);
            let after = self.letters.get(position).copied();
            let letter = if pass.is_backward { before } else { after };
            self.turn += 1;
            current.push(pass.start);
            while let Some(state) = current.pop() {
                if std::mem::replace(&mut self.visits[state], self.turn) == self.turn {
                    continue;
                }
                match &self.states[state] {
                    State::Accept => accepted[position] = true,
                    State::Letter(wanted, next) if letter == Some(*wanted) => following.push(*next),
                    State::Class(class, next) if letter.is_some_and(|it| contains(class, it)) => {
                        following.push(*next)
                    }
                    State::Either(branches) => current.extend(branches),
                    State::Anchor(look, next) if holds(*look, before, after) => current.push(*next),
                    State::Marked { pass, is_negated, next }
                        if self.marks[*pass][position] != *is_negated =>
                    {
                        current.push(*next)
                    }
                    _ => {}
                }
            }
            std::mem::swap(&mut current, &mut following);
        }
        self.marks.push(accepted);
    }
}

fn contains(class: &ClassUnicode, letter: char) -> bool {
    let ranges = class.ranges();
    ranges
        .get(ranges.partition_point(|range| range.end() < letter))
        .is_some_and(|range| range.start() <= letter)
}

fn holds(anchor: Look, before: Option<char>, after: Option<char>) -> bool {
    let is_word = |letter: Option<char>| letter.is_some_and(|it| it.is_alphanumeric() || it == '_');
    match anchor {
        Look::Start => before.is_none(),
        Look::End => after.is_none(),
        Look::StartLF => before.is_none_or(|letter| letter == '\n'),
        Look::EndLF => after.is_none_or(|letter| letter == '\n'),
        _ => (is_word(before) != is_word(after)) == (anchor == Look::WordUnicode),
    }
}
