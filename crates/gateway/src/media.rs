//! Finding a request's attachments before it is planned, and reading them just before it is sent. In between, a call
//! that waits for its turn holds only what is known of them.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;

use base::ids::{AgentId, RunId};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use parking_lot::Mutex;
use serde_json::Value;
use store::media::{MediaFile, Need, PdfFacts};
use store::model::Model;
use store::tickets::RunInfo;
use tokio::task::spawn_blocking;
use uuid::Uuid;
use wire::Api;
use wire::json::{Fields, elements, parse_unambiguous, storable_text};
use wire::media::{
    Attachment, Inline, PDF, REFERENCE, REFERENCE_START, attachments_in, replace_inline, visit_parts,
};

use crate::gateway::{Gateway, MEDIA_KIB};
use crate::hash::Hash;
use crate::items::ItemStore;
use crate::media_plan::{Media, MediaItem, MediaPlan};
use crate::media_rules::MediaRules;
use crate::pdf::{self, Problem};
use crate::refusal::{Refusal, RefusalKind};
use crate::request::Request;

/// Each is a call to Postgres, before anything is reserved.
const MAX_FILES: u64 = 1_500;
/// How many attachments of earlier tasks and of tools outlast a summary.
const MAX_CARRIED: usize = 8;
const USUAL_CONTEXT: u64 = 128_000;

fn gone() -> Refusal {
    RefusalKind::Unavailable.because("an attachment was deleted while the call was being made")
}

fn id_of(attachment: &Attachment) -> Uuid {
    attachment.id.parse().unwrap_or_default()
}

impl Gateway {
    /// Stores the files that a request holds, and looks up those that it refers to.
    pub(crate) async fn find_media(
        &self,
        run: &RunInfo,
        request: &mut Request<'_>,
        stored: &Mutex<ItemStore>,
        may_leave_out: bool,
    ) -> Result<(), Refusal> {
        let (mut holders, mut count) = (Vec::new(), 0);
        {
            let mut stored = stored.lock();
            for &(item, hash) in request.items.iter().flatten() {
                // Planning reports an item that can't be read.
                let files = stored.screen(item, hash).map_or(0, |found| found.attachments);
                count += files;
                holders.extend((files > 0).then(|| (item, hash, stored.media.get(&hash).cloned())));
            }
        }
        if holders.is_empty() {
            return Ok(());
        } else if count > MAX_FILES {
            return Err(RefusalKind::TooLarge
                .because(format!("a request may have {MAX_FILES} images and files at most")));
        }
        let mut media = Media { may_leave_out, ..Media::default() };
        for (item, hash, known) in holders {
            let read = match known {
                Some(known) => known,
                None => Arc::new(Box::pin(self.read_item(run.run_id, item)).await?),
            };
            stored.lock().media.insert(hash, read.clone());
            media.items.push((hash, read));
        }
        media.files = Box::pin(self.describe(run.agent_id(), media.ids().collect())).await?;
        // A failover may have lost what was stored. The next try stores it again.
        if media.items.iter().flat_map(|(_, item)| &item.inline).any(|id| !media.files.contains_key(id)) {
            stored.lock().media.clear();
            return Err(gone());
        }
        request.media = media;
        Ok(())
    }

    async fn read_item(&self, run: RunId, item: &str) -> Result<MediaItem, Refusal> {
        let (mut value, mut read) = (parse_unambiguous(item).unwrap_or_default(), MediaItem::default());
        let mut files = Vec::new();
        visit_parts(&mut value, &mut |part| {
            if part["type"] == REFERENCE {
                read.referenced.push(part["id"].as_str().and_then(|id| id.parse().ok()).unwrap_or_default());
            }
            let name = |file: &Inline| file.name.map(|name| storable_text(name.as_bytes()));
            files.extend(Inline::of(part).map(|file| (BASE64_STANDARD.decode(file.base64), name(&file))));
        });
        let mut outcomes = Vec::new();
        for (content, name) in files {
            outcomes.push(match content {
                Ok(content) => self.store.store_attachment(run, &content, name.as_deref()).await?,
                Err(error) => Err(format!("its data is not base64: {error}")),
            });
        }
        let mut outcomes = outcomes.into_iter();
        visit_parts(&mut value, &mut |part: &mut Value| {
            let Some(is_image) = Inline::of(part).map(|file| file.is_image) else { return };
            let kind = part["type"].as_str().unwrap_or_default().to_owned();
            match outcomes.next() {
                // The provider would go by the part's type, and the bound by the content.
                Some(Ok(attachment)) if is_image == (attachment.media_type == PDF) => {
                    read.unread.push((kind, format!("it holds {}", attachment.media_type)));
                }
                Some(Ok(attachment)) => {
                    read.inline.push(id_of(&attachment));
                    replace_inline(part, &attachment);
                }
                Some(Err(reason)) if !is_image => read.unread.push((kind, reason)),
                // A provider may know more kinds of image, and any image has a bound.
                _ => {}
            }
        });
        read.findings.item(&value);
        read.stand_in = if read.inline.is_empty() { item.to_owned() } else { value.to_string() };
        Ok(read)
    }

    async fn describe(&self, agent: AgentId, ids: Vec<Uuid>) -> Result<HashMap<Uuid, MediaFile>, Refusal> {
        let mut files = self.store.describe_attachments(agent, &ids).await?;
        for file in files.iter_mut().filter(|file| file.is_pdf() && file.pdf == PdfFacts::default()) {
            let permit = self.pdf_readers.clone().acquire_owned().await;
            let content = self.store.attachment_content(file.id).await?.ok_or_else(gone)?;
            let measure = move || {
                // The thread goes on even if this call is dropped, so it holds the permit.
                let _permit = permit;
                pdf::measure(&content)
            };
            let measured = spawn_blocking(measure).await;
            let panicked = |_| Err(Problem::Broken("it could not be parsed".into()));
            file.pdf = measured.unwrap_or_else(panicked).unwrap_or_else(PdfFacts::from);
            self.store.note_pdf(file.id, &file.pdf).await?;
        }
        Ok(files.into_iter().map(|file| (file.id, file)).collect())
    }

    /// Reads the files that a request refers to, so that `Request::body` has them. It may wait for memory, which the
    /// plan then holds until it is dropped.
    pub(crate) async fn load_media(
        &self,
        request: &Request<'_>,
        plan: &mut MediaPlan,
    ) -> Result<(), Refusal> {
        self.expand_items(request.api, &request.media, request.items.as_deref().unwrap_or_default(), plan)
            .await
    }

    pub(crate) async fn warn_of_media(&self, run: RunId, plan: &MediaPlan) -> Result<(), Refusal> {
        for note in plan.notes.values() {
            self.store.warn_of_run(run, note).await?;
        }
        Ok(())
    }

    /// A stored request of the built-in loop's, with its files in place of its references. It needs no live run.
    pub async fn expand_attachments(
        &self,
        api: Api,
        agent: AgentId,
        model: &Model,
        body: String,
    ) -> Result<String, Refusal> {
        if !body.contains(REFERENCE_START) {
            return Ok(body);
        }
        let conversation = Fields::parse(&body).ok().and_then(|fields| fields.get(api.conversation()));
        let items: Vec<_> = conversation
            .and_then(elements)
            .into_iter()
            .flatten()
            .map(|item| (item, Hash::of(item)))
            .collect();
        let mut media = Media { may_leave_out: true, ..Media::default() };
        for &(item, hash) in &items {
            let referenced = attachments_in(&[item.to_owned()]).iter().map(id_of).collect();
            media.items.push((hash, Arc::new(MediaItem { referenced, ..MediaItem::default() })));
        }
        media.files = self.describe(agent, media.ids().collect()).await?;
        let mut plan = media.plan(MediaRules { model, dialect: self.providers.dialect_of(model) })?;
        self.expand_items(api, &media, &items, &mut plan).await?;
        let (mut expanded, mut copied) = (String::new(), 0);
        for (item, with_files) in
            items.iter().filter_map(|(item, hash)| Some((item, plan.expanded.get(hash)?)))
        {
            let start = item.as_ptr().addr() - body.as_ptr().addr();
            expanded.extend([&body[copied..start], with_files.as_str()]);
            copied = start + item.len();
        }
        Ok(expanded + &body[copied..])
    }

    async fn expand_items(
        &self,
        api: Api,
        media: &Media,
        items: &[(&str, Hash)],
        plan: &mut MediaPlan,
    ) -> Result<(), Refusal> {
        let wanted: Vec<_> = media.to_load(plan).map(|file| (file.id, file.bytes)).collect();
        let kib = wanted.iter().map(|(_, bytes)| bytes.div_ceil(1024)).sum::<u64>().min(MEDIA_KIB.into());
        plan.memory = self.media_memory.clone().acquire_many_owned(kib as u32).await.ok();
        let mut base64 = HashMap::new();
        for (id, _) in wanted {
            if let Entry::Vacant(place) = base64.entry(id) {
                place.insert(
                    BASE64_STANDARD.encode(self.store.attachment_content(id).await?.ok_or_else(gone)?),
                );
            }
        }
        for &(item, hash) in items {
            if plan.bounds.get(&hash).is_some_and(|(_, read)| !read.referenced.is_empty()) {
                let expanded = media.expand(api, item, plan, &base64);
                plan.expanded.insert(hash, expanded);
            }
        }
        Ok(())
    }

    /// Which of a conversation's attachments follow its summary: those of its open tasks, and as many of the latest
    /// others as leave half of the model's context free. Both lists are oldest first.
    pub async fn attachments_to_carry(
        &self,
        agent: AgentId,
        model: &Model,
        mut attachments: Vec<Attachment>,
    ) -> Result<Vec<Attachment>, Refusal> {
        let files = self.describe(agent, attachments.iter().map(id_of).collect()).await?;
        let rules = MediaRules { model, dialect: self.providers.dialect_of(model) };
        let mut kept: Vec<_> = files.values().filter(|file| file.need == Need::Required).collect();
        let (room, most) = (model.context_window.unwrap_or(USUAL_CONTEXT) / 2, kept.len() + MAX_CARRIED);
        for file in attachments.iter().rev().filter_map(|attachment| files.get(&id_of(attachment))) {
            if file.need == Need::Optional
                && kept.len() < most
                && kept.iter().all(|other| other.id != file.id)
            {
                kept.push(file);
                if kept.iter().map(|file| rules.tokens(file)).sum::<u64>() > room
                    || rules.excess(&kept).is_some()
                {
                    kept.pop();
                }
            }
        }
        attachments.retain(|attachment| {
            kept.iter().position(|file| file.id == id_of(attachment)).map(|at| kept.swap_remove(at)).is_some()
        });
        Ok(attachments)
    }
}
