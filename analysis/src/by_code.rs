//! What a tool has worked out about each piece of code, kept under the code's id.

use std::ops::{Index, IndexMut};

#[derive(Default)]
pub struct ByCode<T>(Vec<T>);

impl<T: Default> ByCode<T> {
    /// Replaces what an earlier code of this id left.
    pub fn insert(&mut self, id: usize, value: T) {
        self.0.resize_with(self.0.len().max(id + 1), T::default);
        self.0[id] = value;
    }
}

impl<T> Index<usize> for ByCode<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: usize) -> &T {
        &self.0[id]
    }
}

impl<T> IndexMut<usize> for ByCode<T> {
    #[inline]
    fn index_mut(&mut self, id: usize) -> &mut T {
        &mut self.0[id]
    }
}
