//! Instructions by call stack. Its size follows the number of distinct stacks.

use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node {
    /// The caller's node, which comes earlier in the list. The root is its own parent.
    pub parent: usize,
    /// An index into the profile's functions; `None` for the root.
    pub function: Option<usize>,
    /// The instructions that ran with exactly this stack.
    pub instructions: u64,
}

#[derive(Clone, Debug)]
pub struct CallTree {
    nodes: Vec<Node>,
    callees: FxHashMap<(usize, usize), usize>,
}

impl Default for CallTree {
    fn default() -> Self {
        let root = Node { parent: Self::ROOT, function: None, instructions: 0 };
        Self { nodes: vec![root], callees: FxHashMap::default() }
    }
}

impl CallTree {
    pub const ROOT: usize = 0;

    /// The node for `function` when the node `parent` calls it.
    pub fn callee(&mut self, parent: usize, function: usize) -> usize {
        *self.callees.entry((parent, function)).or_insert_with(|| {
            self.nodes.push(Node { parent, function: Some(function), instructions: 0 });
            self.nodes.len() - 1
        })
    }

    #[inline]
    pub fn add(&mut self, node: usize, instructions: u64) {
        self.nodes[node].instructions += instructions;
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The instructions of each node with those of all that it called.
    pub fn totals(&self) -> Vec<u64> {
        let mut totals: Vec<_> = self.nodes.iter().map(|node| node.instructions).collect();
        for (index, node) in self.nodes.iter().enumerate().skip(1).rev() {
            totals[node.parent] += totals[index];
        }
        totals
    }
}
