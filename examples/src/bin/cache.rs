//! Simulates a data cache of 32 KiB, 8 ways and least-recently-used lines: `cache PINBALL`.

use pinball::{Block, Pinball, Tool, Wants};

const LINE_BYTES: u64 = 64;
const SETS: usize = 64;
const WAYS: usize = 8;

struct Cache {
    /// The lines of each set, the most recently used first.
    sets: [[Option<u64>; WAYS]; SETS],
    hits: u64,
    misses: u64,
}

impl Cache {
    fn touch(&mut self, line: u64) {
        let set = &mut self.sets[line as usize % SETS];
        let way = set.iter().position(|&held| held == Some(line));
        *if way.is_some() { &mut self.hits } else { &mut self.misses } += 1;
        set[..=way.unwrap_or(WAYS - 1)].rotate_right(1);
        set[0] = Some(line);
    }
}

impl Tool for Cache {
    fn wants(&self) -> Wants {
        Wants::default().accesses()
    }

    fn block(&mut self, block: &Block) {
        for access in block.accesses() {
            let last = access.address.saturating_add(u64::from(access.size.max(1)) - 1);
            (access.address / LINE_BYTES..=last / LINE_BYTES).for_each(|line| self.touch(line));
        }
    }
}

fn main() -> Result<(), String> {
    let dir = std::env::args_os().nth(1).ok_or("usage: cache PINBALL")?;
    let mut cache = Cache { sets: [[None; WAYS]; SETS], hits: 0, misses: 0 };
    Pinball::open(dir)
        .and_then(|pinball| pinball.replay_with(pinball.first_process(), &mut cache))
        .map_err(|error| error.to_string())?;
    println!("{} hits, {} misses", cache.hits, cache.misses);
    Ok(())
}
