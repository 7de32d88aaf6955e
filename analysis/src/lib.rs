//! Tools over a replay. Internal to `pinball`.
