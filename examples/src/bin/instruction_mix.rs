//! Counts the instructions that ran, by mnemonic: `instruction_mix PINBALL`.

use std::collections::HashMap;

use pinball::iced_x86::Mnemonic;
use pinball::{Block, Pinball, Tool, Wants};

#[derive(Default)]
struct Mix(HashMap<Mnemonic, u64>);

impl Tool for Mix {
    fn wants(&self) -> Wants {
        Wants::default().blocks()
    }

    fn block(&mut self, block: &Block) {
        for instruction in block.instructions {
            *self.0.entry(instruction.mnemonic()).or_default() += 1;
        }
    }
}

fn main() -> Result<(), String> {
    let dir = std::env::args_os().nth(1).ok_or("usage: instruction_mix PINBALL")?;
    let mut mix = Mix::default();
    Pinball::open(dir)
        .and_then(|pinball| pinball.replay_with(pinball.first_process(), &mut mix))
        .map_err(|error| error.to_string())?;
    let mut counts: Vec<_> = mix.0.into_iter().collect();
    counts.sort_by_key(|&(mnemonic, count)| (std::cmp::Reverse(count), mnemonic));
    for (mnemonic, count) in counts {
        println!("{count} {}", format!("{mnemonic:?}").to_lowercase());
    }
    Ok(())
}
