//! Notes, each kept once with a count, in bounded memory.

use std::collections::BTreeMap;

use crate::event::Topic;
use crate::manifest::Note;

const MAX_TEXTS_PER_TOPIC: usize = 200;
const MAX_TEXT_BYTES: usize = 512;
const OVERFLOW: &str = "(others)";

#[derive(Clone, Default)]
pub struct Notes(BTreeMap<Topic, BTreeMap<String, u64>>);

impl Notes {
    pub fn add(&mut self, topic: Topic, text: &str) {
        let texts = self.0.entry(topic).or_default();
        let text = &text[..text.floor_char_boundary(MAX_TEXT_BYTES)];
        let fits = texts.len() < MAX_TEXTS_PER_TOPIC || texts.contains_key(text);
        *texts.entry(if fits { text } else { OVERFLOW }.to_owned()).or_default() += 1;
    }

    pub fn add_unless_known(&mut self, note: &Note) {
        self.0.entry(note.topic).or_default().entry(note.text.clone()).or_insert(note.count);
    }

    pub fn to_list(&self) -> Vec<Note> {
        let mut list = Vec::new();
        for (&topic, texts) in &self.0 {
            list.extend(texts.iter().map(|(text, &count)| Note {
                topic,
                text: text.clone(),
                count,
            }));
        }
        list
    }
}
