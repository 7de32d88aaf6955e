//! k-means, with Hamerly's bounds to skip the distances that cannot change a label.

use std::f64::consts::TAU;

use rayon::prelude::*;

use crate::random::{Draws, Purpose};

pub const DIMENSIONS: usize = 15;
const STARTS: u64 = 5;
const MAX_ROUNDS: usize = 100;
/// Slices that differ by a ten-thousandth count as alike. Without a floor, the score would
/// reward splitting a steady loop by where each slice happens to cut it.
const MIN_VARIANCE: f64 = 1e-8;

pub type Vector = [f64; DIMENSIONS];

pub struct Clustering {
    pub centres: Vec<Vector>,
    pub labels: Vec<usize>,
    /// The Bayesian information criterion: higher is better.
    pub score: f64,
}

/// A vector's centre, with bounds on how far that one and any other are.
pub struct Assignment {
    pub label: usize,
    own_at_most: f64,
    others_at_least: f64,
}

/// Summed in several parts, so that no addition waits for the one before.
#[inline]
pub fn squared_distance(a: &Vector, b: &Vector) -> f64 {
    let mut parts = [0.0; 4];
    for (at, (a, b)) in a.iter().zip(b).enumerate() {
        parts[at % 4] += (a - b) * (a - b);
    }
    (parts[0] + parts[2]) + (parts[1] + parts[3])
}

pub fn nearest(vector: &Vector, centres: &[Vector]) -> Assignment {
    let (mut label, mut best, mut second) = (0, f64::INFINITY, f64::INFINITY);
    for (index, centre) in centres.iter().enumerate() {
        let distance = squared_distance(vector, centre);
        if distance < best {
            (label, best, second) = (index, distance, best);
        } else if distance < second {
            second = distance;
        }
    }
    Assignment { label, own_at_most: best.sqrt(), others_at_least: second.sqrt() }
}

pub fn best_of_starts(vectors: &[Vector], k: usize, seed: u64) -> Clustering {
    let run = |start| {
        let chosen = Draws::new(seed, Purpose::Centres, start).distinct(k, vectors.len());
        refine(vectors, chosen.into_iter().map(|index| vectors[index]).collect())
    };
    let runs: Vec<_> = (0..STARTS).into_par_iter().map(run).collect();
    runs.into_iter().max_by(|a, b| a.score.total_cmp(&b.score)).expect("there is a start")
}

fn refine(vectors: &[Vector], mut centres: Vec<Vector>) -> Clustering {
    let mut assignments: Vec<_> = vectors.iter().map(|vector| nearest(vector, &centres)).collect();
    for _ in 0..MAX_ROUNDS {
        let moves = recentre(vectors, &assignments, &mut centres);
        if !reassign(vectors, &mut assignments, &centres, &moves) {
            break;
        }
    }
    let labels: Vec<_> = assignments.iter().map(|assignment| assignment.label).collect();
    Clustering { score: score(vectors, &labels, &centres), centres, labels }
}

/// Moves each centre to the mean of its vectors, and returns how far each went.
fn recentre(vectors: &[Vector], assignments: &[Assignment], centres: &mut [Vector]) -> Vec<f64> {
    let mut sums = vec![([0.0; DIMENSIONS], 0usize); centres.len()];
    for (vector, assignment) in vectors.iter().zip(assignments) {
        let (sum, members) = &mut sums[assignment.label];
        sum.iter_mut().zip(vector).for_each(|(sum, part)| *sum += part);
        *members += 1;
    }
    let shift = |(centre, (sum, members)): (&mut Vector, (Vector, usize))| {
        let mean = if members == 0 { *centre } else { sum.map(|part| part / members as f64) };
        squared_distance(&std::mem::replace(centre, mean), &mean).sqrt()
    };
    centres.iter_mut().zip(sums).map(shift).collect()
}

/// The other centres with their distances from `own`, the nearest first.
fn neighbours(own: usize, centres: &[Vector]) -> Vec<(f64, usize)> {
    let gap = |other: usize| (squared_distance(&centres[own], &centres[other]).sqrt(), other);
    let mut others = Vec::from_iter((0..centres.len()).filter(|&other| other != own).map(gap));
    others.sort_by(|a, b| a.0.total_cmp(&b.0));
    others
}

impl Assignment {
    /// Finds the nearest centre. By the triangle inequality, a centre that is far from the present
    /// one is far from `vector` too, which ends the search. `own_at_most` must be exact.
    fn search_neighbours(
        &mut self,
        vector: &Vector,
        centres: &[Vector],
        neighbours: &[(f64, usize)],
    ) {
        let own = self.own_at_most;
        let (mut best, mut second) = (own * own, f64::INFINITY);
        for &(gap, other) in neighbours {
            if gap > own && (gap - own).powi(2) >= second {
                break;
            }
            let distance = squared_distance(vector, &centres[other]);
            self.label = if distance < best { other } else { self.label };
            (best, second) = (best.min(distance), second.min(best.max(distance)));
        }
        (self.own_at_most, self.others_at_least) = (best.sqrt(), second.sqrt());
    }
}

/// Returns whether any label changed.
fn reassign(
    vectors: &[Vector],
    assignments: &mut [Assignment],
    centres: &[Vector],
    moves: &[f64],
) -> bool {
    let farthest = moves.iter().copied().fold(0.0, f64::max);
    let neighbours = Vec::from_iter((0..centres.len()).map(|own| neighbours(own, centres)));
    let mut changed = false;
    for (vector, assignment) in vectors.iter().zip(assignments) {
        let label = assignment.label;
        assignment.own_at_most += moves[label];
        assignment.others_at_least -= farthest;
        if assignment.own_at_most > assignment.others_at_least {
            assignment.own_at_most = squared_distance(vector, &centres[label]).sqrt();
        }
        if assignment.own_at_most > assignment.others_at_least {
            assignment.search_neighbours(vector, centres, &neighbours[label]);
            changed |= assignment.label != label;
        }
    }
    changed
}

fn score(vectors: &[Vector], labels: &[usize], centres: &[Vector]) -> f64 {
    let (n, d, k) = (vectors.len() as f64, DIMENSIONS as f64, centres.len() as f64);
    let mut shares = vec![0.0; centres.len()];
    let mut distortion = 0.0;
    for (vector, &label) in vectors.iter().zip(labels) {
        shares[label] += 1.0 / n;
        distortion += squared_distance(vector, &centres[label]);
    }
    let variance = (distortion / (n * d)).max(MIN_VARIANCE);
    let mixing: f64 = shares.iter().filter(|&&share| share > 0.0).map(|w: &f64| w * w.ln()).sum();
    n * (mixing - d / 2.0 * ((TAU * variance).ln() + 1.0)) - k * (d + 1.0) / 2.0 * n.ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bounds_never_hide_a_nearer_centre() {
        let mut draws = Draws::new(1, Purpose::Baseline, 0);
        let vectors: Vec<Vector> =
            (0..2000).map(|_| std::array::from_fn(|_| draws.signed_unit())).collect();
        let clustering = best_of_starts(&vectors, 9, 1);
        for (vector, &label) in vectors.iter().zip(&clustering.labels) {
            assert_eq!(nearest(vector, &clustering.centres).label, label);
        }
    }
}
