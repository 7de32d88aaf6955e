//! Counts the instructions that ran, by mnemonic: `instruction_mix PINBALL`.

use std::collections::HashMap;

use pinball::iced_x86::Mnemonic;
use pinball::{Code, Guest, Pinball, Tool, Wants};

#[derive(Default)]
struct Mix {
    codes: HashMap<usize, Vec<Mnemonic>>,
    counts: HashMap<Mnemonic, u64>,
}

impl Tool for Mix {
    fn wants(&self) -> Wants {
        Wants::default().counts()
    }

    fn code(&mut self, code: &Code, _: &Guest) {
        self.codes.insert(code.id, code.instructions.iter().map(|it| it.mnemonic()).collect());
    }

    fn ran(&mut self, id: usize, instructions: usize, times: u64) {
        for &mnemonic in &self.codes[&id][..instructions] {
            *self.counts.entry(mnemonic).or_default() += times;
        }
    }
}

fn main() -> Result<(), String> {
    let dir = std::env::args_os().nth(1).ok_or("usage: instruction_mix PINBALL")?;
    let mut mix = Mix::default();
    Pinball::open(dir)
        .and_then(|pinball| pinball.replay_with(pinball.first_process(), &mut mix))
        .map_err(|error| error.to_string())?;
    let mut counts: Vec<_> = mix.counts.into_iter().collect();
    counts.sort_by_key(|&(mnemonic, count)| (std::cmp::Reverse(count), mnemonic));
    for (mnemonic, count) in counts {
        println!("{count} {}", format!("{mnemonic:?}").to_lowercase());
    }
    Ok(())
}
