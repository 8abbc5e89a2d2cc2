//! A request's attachments: which of them go to a model, what they may cost, and the items that carry them there.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::json;
use store::media::{MediaFile, Need};
use tokio::sync::OwnedSemaphorePermit;
use uuid::Uuid;
use wire::Api;
use wire::json::parse_unambiguous;
use wire::media::{file_part, replace_references};
use wire::screen::Findings;

use crate::hash::Hash;
use crate::media_rules::MediaRules;
use crate::refusal::{Refusal, RefusalKind};

/// More than the note that stands for an attachment that is left out.
const NOTE_TOKENS: u64 = 600;
const ID_LENGTH: usize = uuid::fmt::Hyphenated::LENGTH;

/// An item of a conversation that holds files, or refers to them.
#[derive(Default)]
pub struct MediaItem {
    /// The item as it is stored, with a reference in place of each file.
    pub stand_in: String,
    /// Of the stand-in.
    pub findings: Findings,
    pub inline: Vec<Uuid>,
    pub referenced: Vec<Uuid>,
    /// For each file that is no attachment, its part's type and the reason. Only an admin can allow it.
    pub unread: Vec<(String, String)>,
}

#[derive(Default)]
pub struct Media {
    /// In the order of the conversation.
    pub items: Vec<(Hash, Arc<MediaItem>)>,
    pub files: HashMap<Uuid, MediaFile>,
    /// The built-in loop can't change its past, so it goes on without the attachments that no open task needs.
    pub may_leave_out: bool,
}

#[derive(Default)]
pub struct MediaPlan {
    /// The bound on each item that has attachments, with what screening found in it.
    pub bounds: HashMap<Hash, (u64, Arc<MediaItem>)>,
    /// What the model and the owner are told of each attachment that is left out.
    pub notes: HashMap<Uuid, String>,
    /// The items with references as they are sent, once `load_media` has read their files.
    pub expanded: HashMap<Hash, String>,
    pub memory: Option<OwnedSemaphorePermit>,
}

enum Decision<'a> {
    Send(&'a MediaFile),
    /// With the note that stands for it.
    LeaveOut(String),
}

fn label(file: &MediaFile) -> String {
    file.name.as_ref().map_or_else(|| file.id.to_string(), |name| format!("\"{name}\""))
}

impl Media {
    pub fn ids(&self) -> impl Iterator<Item = Uuid> {
        self.items.iter().flat_map(|(_, item)| item.inline.iter().chain(&item.referenced)).copied()
    }

    /// A note must not change from one call to the next, since caches and signed reasoning depend on all before them.
    fn decide(&self, id: Uuid, rules: MediaRules) -> Result<Decision<'_>, Refusal> {
        let is_wanted =
            |file: &&MediaFile| !self.may_leave_out || matches!(file.need, Need::Required | Need::Optional);
        let Some(file) = self.files.get(&id).filter(is_wanted) else {
            return match self.may_leave_out {
                true => Ok(Decision::LeaveOut(format!(
                    "The attachment {id} is left out: its task failed, or it has been erased."
                ))),
                false => Err(Refusal::bad(format!("there is no attachment {id} that this agent may read"))),
            };
        };
        match rules.problem(file) {
            None => Ok(Decision::Send(file)),
            Some(problem) if self.may_leave_out && file.need != Need::Required => {
                Ok(Decision::LeaveOut(format!("The attachment {} is left out: {problem}.", label(file))))
            }
            Some(problem) => Err(RefusalKind::BadAttachment
                .because(format!("the attachment {} can't be sent: {problem}.", label(file)))),
        }
    }

    pub fn plan(&self, rules: MediaRules) -> Result<MediaPlan, Refusal> {
        let (mut plan, mut sent) = (MediaPlan::default(), Vec::new());
        for (hash, item) in &self.items {
            if let Some((kind, reason)) = item.unread.iter().find(|(kind, _)| !rules.model.allows(kind)) {
                return Err(RefusalKind::BadAttachment
                    .because(format!("a part of the type {kind} is refused: {reason}")));
            }
            let mut tokens = 0;
            for &id in item.inline.iter().chain(&item.referenced) {
                match self.decide(id, rules)? {
                    Decision::Send(file) => {
                        tokens += rules.tokens(file);
                        sent.push(file);
                    }
                    Decision::LeaveOut(note) => {
                        tokens += NOTE_TOKENS;
                        plan.notes.insert(id, note);
                    }
                }
            }
            plan.bounds.insert(*hash, (tokens, item.clone()));
        }
        rules.excess(&sent).map_or(Ok(plan), |excess| Err(RefusalKind::TooLarge.because(excess)))
    }

    /// The files that must be read to send the request, once for each reference.
    pub fn to_load<'a>(&'a self, plan: &'a MediaPlan) -> impl Iterator<Item = &'a MediaFile> {
        let referenced = self.items.iter().flat_map(|(_, item)| &item.referenced);
        referenced.filter(|id| !plan.notes.contains_key(id)).filter_map(|id| self.files.get(id))
    }

    /// An item with its files in place of its references. Base64 needs no escaping, so it is put in last, at a marker.
    pub fn expand(&self, api: Api, item: &str, plan: &MediaPlan, base64: &HashMap<Uuid, String>) -> String {
        let (mut item, marker) = (parse_unambiguous(item).unwrap_or_default(), Uuid::new_v4().to_string());
        replace_references(api, &mut item, |id| {
            let id = id.parse().unwrap_or_default();
            match self.files.get(&id).filter(|_| base64.contains_key(&id)) {
                Some(file) => {
                    file_part(api, &file.media_type, file.name.as_deref(), &format!("{marker}{id}"))
                }
                None => {
                    json!({"type": "text", "text": format!("[{}]", plan.notes.get(&id).map_or("", String::as_str))})
                }
            }
        });
        let item = item.to_string();
        let mut pieces = item.split(&marker);
        let mut expanded = pieces.next().unwrap_or_default().to_owned();
        for (id, rest) in pieces.map(|piece| piece.split_at(ID_LENGTH)) {
            expanded.extend([
                id.parse().ok().and_then(|id: Uuid| base64.get(&id)).map_or("", String::as_str),
                rest,
            ]);
        }
        expanded
    }
}
