//! Weights by call stack. Its size follows the number of distinct stacks.

use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node {
    /// The caller's node, which comes earlier in the list. The root is its own parent.
    pub parent: usize,
    /// A number that the tree's owner has for the frame; `None` for the root.
    pub frame: Option<usize>,
    /// What belongs to exactly this stack.
    pub weight: u64,
}

#[derive(Clone, Debug)]
pub struct CallTree {
    nodes: Vec<Node>,
    callees: FxHashMap<(usize, usize), usize>,
}

impl Default for CallTree {
    fn default() -> Self {
        let root = Node { parent: Self::ROOT, frame: None, weight: 0 };
        Self { nodes: vec![root], callees: FxHashMap::default() }
    }
}

impl CallTree {
    pub const ROOT: usize = 0;

    /// The node for `frame` when the node `parent` calls it.
    pub fn callee(&mut self, parent: usize, frame: usize) -> usize {
        *self.callees.entry((parent, frame)).or_insert_with(|| {
            self.nodes.push(Node { parent, frame: Some(frame), weight: 0 });
            self.nodes.len() - 1
        })
    }

    #[inline]
    pub fn add(&mut self, node: usize, weight: u64) {
        self.nodes[node].weight = self.nodes[node].weight.saturating_add(weight);
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The frames of a node's stack, the innermost first.
    pub fn stack(&self, node: usize) -> impl Iterator<Item = usize> {
        let nodes = std::iter::successors(Some(self.nodes[node]), |it| Some(self.nodes[it.parent]));
        nodes.map_while(|node| node.frame)
    }

    /// The weight of each node with that of all that it called.
    pub fn totals(&self) -> Vec<u64> {
        let mut totals: Vec<_> = self.nodes.iter().map(|node| node.weight).collect();
        for (index, node) in self.nodes.iter().enumerate().skip(1).rev() {
            totals[node.parent] = totals[node.parent].saturating_add(totals[index]);
        }
        totals
    }

    /// The same for each of so many `functions`. Only outermost calls count, because of recursion.
    pub fn totals_by(&self, functions: usize, function_of: impl Fn(usize) -> usize) -> Vec<u64> {
        let under = self.totals();
        let mut callees = vec![Vec::new(); self.nodes.len()];
        for (index, node) in self.nodes.iter().enumerate().skip(1) {
            callees[node.parent].push(index);
        }
        let function = |node: usize| self.nodes[node].frame.map(&function_of);
        let (mut totals, mut depths) = (vec![0; functions], vec![0_u32; functions]);
        let mut path = vec![Self::ROOT];
        while let Some(&node) = path.last() {
            if let Some(callee) = callees[node].pop() {
                function(callee).into_iter().for_each(|function| depths[function] += 1);
                path.push(callee);
                continue;
            }
            path.pop();
            if let Some(function) = function(node) {
                depths[function] -= 1;
                totals[function] += if depths[function] == 0 { under[node] } else { 0 };
            }
        }
        totals
    }
}
