//! What one run knows of the stored items. Each piece of JSON is stored once and gets the next id, so a
//! request is stored as an outline: JSON whose placeholders name a few ranges of ids, however long its conversation is.

use std::collections::{HashMap, VecDeque};
use std::fmt::Write;
use std::sync::Arc;

use runtime::transcript::Entry;
use store::ledger::{Items, NewEvent};
use uuid::Uuid;
use wire::items::without_breakpoints;
use wire::json::{clean, parse_unambiguous};
use wire::screen::Findings;

use crate::hash::Hash;
use crate::media_plan::MediaItem;
use crate::repeats::Previous;

/// Encloses ranges in an outline, and begins an index item. Valid JSON never holds it.
const MARK: char = '\u{1}';
/// A field shorter than this stays in the outline.
const SHORTEST_ITEM: usize = 256;
const RANGES_IN_AN_INDEX: usize = 16;
const REMEMBERED_ITEMS: usize = 200_000;
/// How many of a program's latest questions and replies are remembered, though no request has repeated them.
const REMEMBERED_UNREPEATED: usize = 256;
const REMEMBERED_PREFIXES: usize = 16;
/// A block of ids is split into parts of this size: a program's items, their indexes, and the built-in loop's indexes.
const BLOCK_PART: i64 = 1 << 22;
/// The ids from here up are hashes, and name items that agents share (`sql/transcripts/shared_items.sql`).
const FIRST_SHARED_ID: i64 = 1 << 62;

static NOTHING: Findings = Findings::NONE;

/// A busy run has many of these, so they are kept small.
#[repr(Rust, packed)]
struct Slot {
    id: i64,
    is_stored: bool,
    is_screened: bool,
    is_repeated: bool,
}

impl Slot {
    fn new(id: i64) -> Slot {
        Slot { id, is_stored: false, is_screened: false, is_repeated: false }
    }
}

/// The items that go with a reservation or a settlement, because they are not known to be stored.
#[derive(Clone, Debug, Default)]
pub struct NewItems(Vec<(i64, Hash, Arc<str>)>);

impl NewItems {
    pub fn bodies(&self) -> Items {
        self.0.iter().map(|(id, _, body)| (*id, body.clone())).collect()
    }

    pub(crate) fn hashes(&self) -> impl Iterator<Item = Hash> {
        self.0.iter().map(|&(_, hash, _)| hash)
    }
}

pub struct ItemStore {
    first_id: i64,
    next_id: i64,
    next_index_id: i64,
    slots: HashMap<Hash, Slot>,
    /// The latest questions and replies of a program, oldest first.
    latest: VecDeque<Hash>,
    /// For the few screened items that have any.
    findings: HashMap<Hash, Findings>,
    /// For the items that have a cache breakpoint, their hashes without it.
    unmarked: HashMap<Hash, Hash>,
    /// The items that have attachments. Each is stored as its stand-in.
    pub(crate) media: HashMap<Hash, Arc<MediaItem>>,
    /// The token counts that the provider gave for recent requests.
    prefixes: VecDeque<(Hash, u64)>,
    pub(crate) previous: Option<Previous>,
    /// The server's epoch when it last started over. Before that, the run's epoch applies.
    pub epoch: Option<i64>,
    /// The index that the built-in loop expects its next reply to take.
    pub next_seq: Option<i32>,
    is_transcript: bool,
    /// Set if all that comes before the conversation is shared with the other agents of this holder.
    holder: Option<Hash>,
}

impl ItemStore {
    pub(crate) fn in_block(block: i64) -> ItemStore {
        ItemStore::new(block, block + BLOCK_PART)
    }

    /// The built-in loop's items go on from its agent's last one.
    pub fn for_transcript(next_id: i64, run_block: i64, holder: Option<Uuid>) -> ItemStore {
        let holder = holder.map(|holder| Hash::of_bytes(holder.as_bytes()));
        ItemStore { is_transcript: true, holder, ..ItemStore::new(next_id, run_block + 2 * BLOCK_PART) }
    }

    fn new(next_id: i64, next_index_id: i64) -> ItemStore {
        ItemStore {
            first_id: next_id,
            next_id,
            next_index_id,
            slots: HashMap::new(),
            latest: VecDeque::new(),
            findings: HashMap::new(),
            unmarked: HashMap::new(),
            media: HashMap::new(),
            prefixes: VecDeque::new(),
            previous: None,
            epoch: None,
            next_seq: None,
            is_transcript: false,
            holder: None,
        }
    }

    /// After a crash or a failover, any item may be gone, so all are sent again. A program's block of ids may be
    /// handed out again too, so it takes a new one. The built-in loop's came with its run, and lasts as long.
    pub(crate) fn start_over(&mut self, epoch: i64, new_block: i64) {
        if self.epoch == Some(epoch) {
            return;
        } else if self.is_transcript {
            self.slots.values_mut().for_each(|slot| slot.is_stored = false);
        } else {
            *self = ItemStore::in_block(new_block);
        }
        self.epoch = Some(epoch);
    }

    pub fn next_id(&self) -> i64 {
        self.next_id
    }

    /// Whether a program has made so many items that it should start over, in another block.
    pub(crate) fn is_full(&self) -> bool {
        self.slots.len() > REMEMBERED_ITEMS || self.next_id - self.first_id > BLOCK_PART / 2
    }

    /// Remembers an event's items, which are in the database. `ranges` is as `3-3,7-9`.
    pub fn learn(&mut self, ranges: &str, items: &[String]) {
        let bounds = ranges.split(',').filter_map(|range| range.split_once('-'));
        let ids = bounds.filter_map(|(first, last)| Some(first.parse::<i64>().ok()?..=last.parse().ok()?));
        for (id, item) in ids.flatten().zip(items) {
            if id == self.next_id {
                self.next_id += 1;
            }
            self.slots.entry(Hash::of(item)).or_insert(Slot { is_stored: true, ..Slot::new(id) });
        }
    }

    pub fn learn_prefix(&mut self, hex: &str, tokens: u64) {
        self.prefixes.truncate(REMEMBERED_PREFIXES - 1);
        self.prefixes.push_front((Hash::from_hex(hex), tokens));
    }

    pub(crate) fn tokens_of(&self, prefix: Hash) -> Option<u64> {
        self.prefixes.iter().find(|(known, _)| *known == prefix).map(|&(_, tokens)| tokens)
    }

    pub(crate) fn mark_stored(&mut self, items: &NewItems) {
        for (id, hash, _) in &items.0 {
            if let Some(slot) = self.slots.get_mut(hash).filter(|slot| slot.id == *id) {
                slot.is_stored = true;
            }
        }
    }

    /// A program that makes unrelated calls never sends these items again, so remembering them all would grow the
    /// worker by each call. One that comes back after it was forgotten is stored once more.
    pub(crate) fn forget_unless_repeated(&mut self, items: impl Iterator<Item = Hash>) {
        if self.is_transcript {
            return;
        }
        self.latest.extend(items);
        for hash in self.latest.drain(..self.latest.len().saturating_sub(REMEMBERED_UNREPEATED)) {
            if self.slots.get(&hash).is_some_and(|slot| !slot.is_repeated) && !self.media.contains_key(&hash)
            {
                self.slots.remove(&hash);
                self.findings.remove(&hash);
                self.unmarked.remove(&hash);
            }
        }
    }

    fn slot(&mut self, text: &str, hash: Hash) -> &mut Slot {
        let next = if text.starts_with(MARK) { &mut self.next_index_id } else { &mut self.next_id };
        self.slots.entry(hash).or_insert_with(|| {
            *next += 1;
            Slot::new(*next - 1)
        })
    }

    /// Gives a part of the prompt its shared id, if this run shares its prompt.
    pub(crate) fn share(&mut self, hash: Hash) {
        if let Some(holder) = self.holder {
            let id = FIRST_SHARED_ID | holder.then(hash).low_bits() & (FIRST_SHARED_ID - 1);
            let slot = self.slots.entry(hash).or_insert(Slot::new(id));
            if !slot.is_stored {
                slot.id = id;
            }
        }
    }

    fn id_of(&mut self, text: &str, hash: Hash, new: &mut NewItems) -> i64 {
        let Slot { id, is_stored, .. } = *self.slot(text, hash);
        // A reply is named twice, by its event and by its ledger row.
        if !is_stored && !new.0.iter().rev().take(8).any(|(other, ..)| *other == id) {
            let text = self.media.get(&hash).map_or(text, |item| &item.stand_in);
            new.0.push((id, hash, clean(text).into()));
        }
        id
    }

    /// An item of a conversation is parsed the first time that it comes, and never again.
    pub(crate) fn screen(&mut self, item: &str, hash: Hash) -> serde_json::Result<&Findings> {
        let slot = self.slot(item, hash);
        slot.is_repeated |= slot.is_screened || slot.is_stored;
        if !slot.is_screened {
            let (mut findings, parsed) = (Findings::default(), parse_unambiguous(item)?);
            findings.item(&parsed);
            slot.is_screened = true;
            self.unmarked.extend(without_breakpoints(parsed).map(|text| (hash, Hash::of(&text))));
            self.findings.extend((findings != NOTHING).then_some((hash, findings)));
        }
        Ok(self.findings.get(&hash).unwrap_or(&NOTHING))
    }

    /// A screened item's hash in a prefix. A breakpoint is not a token, and moves to the end with each request.
    pub(crate) fn hash_in_prefix(&self, hash: Hash) -> Hash {
        self.unmarked.get(&hash).copied().unwrap_or(hash)
    }

    /// An entry as it is stored, with ranges of ids in place of its items.
    pub(crate) fn event_for(&mut self, entry: &Entry, new: &mut NewItems) -> NewEvent {
        let ranges = self.ranges(entry.items.iter().map(|item| (item.as_str(), Hash::of(item))), new);
        NewEvent { event_type: entry.event_type, item_ranges: ranges.join(","), detail: entry.detail.clone() }
    }

    /// The ranges of ids that name these items, in order.
    fn ranges<'a>(
        &mut self,
        items: impl Iterator<Item = (&'a str, Hash)>,
        new: &mut NewItems,
    ) -> Vec<String> {
        let mut ranges: Vec<(i64, i64)> = Vec::new();
        for (item, hash) in items {
            let id = self.id_of(item, hash, new);
            match ranges.last_mut() {
                Some((_, last)) if *last + 1 == id => *last = id,
                _ => ranges.push((id, id)),
            }
        }
        ranges.iter().map(|(first, last)| format!("{first}-{last}")).collect()
    }

    /// What stands for a list of items in an outline. A program that rewrites each reply breaks its
    /// conversation into many ranges, so all but the last few go into index items, which are kept once too.
    pub(crate) fn placeholder<'a>(
        &mut self,
        items: impl Iterator<Item = (&'a str, Hash)>,
        new: &mut NewItems,
    ) -> String {
        let ranges = self.ranges(items, new);
        let settled = ranges.len().saturating_sub(2) / RANGES_IN_AN_INDEX * RANGES_IN_AN_INDEX;
        let indexes: Vec<_> = ranges[..settled]
            .chunks(RANGES_IN_AN_INDEX)
            .map(|chunk| format!("{MARK}{}", chunk.join(",")))
            .collect();
        let mut all = self.ranges(indexes.iter().map(|index| (index.as_str(), Hash::of(index))), new);
        all.extend_from_slice(&ranges[settled..]);
        format!("{MARK}{}{MARK}", all.join(","))
    }

    /// Adds a field's value to an outline: itself, or a placeholder if it is long.
    pub(crate) fn write_value(&mut self, outline: &mut String, value: &str, new: &mut NewItems) {
        self.write_field(outline, value, false, new);
    }

    /// The same for a request's field, which is part of its prompt.
    pub(crate) fn write_prompt_value(&mut self, outline: &mut String, value: &str, new: &mut NewItems) {
        self.write_field(outline, value, true, new);
    }

    fn write_field(&mut self, outline: &mut String, value: &str, is_prompt: bool, new: &mut NewItems) {
        if value.len() < SHORTEST_ITEM {
            return outline.push_str(&clean(value));
        }
        let hash = Hash::of(value);
        if is_prompt {
            self.share(hash);
        }
        self.slots.entry(hash).and_modify(|slot| slot.is_repeated = true);
        let id = self.id_of(value, hash, new);
        let _ = write!(outline, "{MARK}{id}-{id}{MARK}");
    }
}
