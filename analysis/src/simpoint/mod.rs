//! The SimPoint 3 method: project the slices' block vectors, cluster them, pick one of each kind.

mod kmeans;
mod slices;

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use self::kmeans::{Clustering, squared_distance};
pub use self::slices::Slices;

pub const DEFAULT_SEED: u64 = 493_575_226;
pub const DEFAULT_MAX_K: usize = 20;
/// The most clusters that may be asked for.
pub const K_LIMIT: usize = 1000;
/// The share of the range of scores that the chosen clustering must reach.
const SCORE_THRESHOLD: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Clusters {
    /// Search for the fewest that describe the run well.
    AtMost(usize),
    /// Those that end up empty are still left out.
    Exactly(usize),
}

/// The slice that stands for a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point {
    pub cluster: usize,
    pub slice: usize,
    pub weight: f64,
    /// If slices differ in length: how many times its own length its whole cluster has.
    pub multiplier: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    /// In the order of their clusters, which are numbered as they first occur. Weights sum to 1.
    pub points: Vec<Point>,
    /// The cluster of each slice. That of an empty slice means nothing.
    pub labels: Vec<usize>,
}

/// Clusters the slices; `None` if they hold no instruction.
pub fn select(slices: &Slices, clusters: Clusters) -> Option<Selection> {
    let candidates = slices.full();
    let vectors: Vec<_> = candidates.iter().map(|&slice| slices.vectors[slice]).collect();
    if vectors.is_empty() {
        return None;
    }
    let possible = |k: usize| k.clamp(1, vectors.len().min(K_LIMIT));
    let cluster = |k| kmeans::best_of_starts(&vectors, k, slices.seed);
    let clustering = match clusters {
        Clusters::Exactly(k) => cluster(possible(k)),
        Clusters::AtMost(k) => search(possible(k), cluster),
    };
    Some(pick(slices, &candidates, &clustering))
}

/// Bisects for the smallest k whose score is near the best.
fn search(max_k: usize, cluster: impl Fn(usize) -> Clustering) -> Clustering {
    let mut tried = BTreeMap::from([(1, cluster(1))]);
    tried.entry(max_k).or_insert_with(|| cluster(max_k));
    let (mut low, mut high) = (1, max_k);
    while high - low > 1 {
        let middle = (low + high) / 2;
        tried.insert(middle, cluster(middle));
        if tried[&middle].score >= threshold(&tried) { high = middle } else { low = middle }
    }
    let threshold = threshold(&tried);
    tried.into_values().find(|run| run.score >= threshold).expect("the best reaches the threshold")
}

fn threshold(tried: &BTreeMap<usize, Clustering>) -> f64 {
    let scores = || tried.values().map(|run| run.score);
    let (lowest, highest) = (scores().fold(f64::MAX, f64::min), scores().fold(f64::MIN, f64::max));
    highest - (1.0 - SCORE_THRESHOLD) * (highest - lowest)
}

/// Gives each cluster the candidate nearest its centre. A short slice only adds weight.
fn pick(slices: &Slices, candidates: &[usize], clustering: &Clustering) -> Selection {
    let mut centres = Vec::new();
    let mut numbers = BTreeMap::new();
    let mut members: Vec<Vec<usize>> = Vec::new();
    let mut labels = vec![0; slices.vectors.len()];
    for (&slice, &label) in candidates.iter().zip(&clustering.labels) {
        labels[slice] = *numbers.entry(label).or_insert_with(|| {
            centres.push(clustering.centres[label]);
            members.push(Vec::new());
            members.len() - 1
        });
        members[labels[slice]].push(slice);
    }
    let mut sizes: Vec<f64> = members.iter().map(|slices| slices.len() as f64).collect();
    if let Some((slice, share)) = slices.short_last() {
        labels[slice] = kmeans::nearest(&slices.vectors[slice], &centres).label;
        sizes[labels[slice]] += share;
    }
    let total: f64 = sizes.iter().sum();
    let point = |cluster: usize| {
        let distance = |&slice: &usize| squared_distance(&slices.vectors[slice], &centres[cluster]);
        let least = members[cluster].iter().map(distance).fold(f64::MAX, f64::min);
        // Of slices that are alike, the first runs on cold caches: take the middle one.
        let nearest: Vec<_> = members[cluster].iter().filter(|s| distance(s) <= least).collect();
        Point {
            cluster,
            slice: *nearest[nearest.len() / 2],
            weight: sizes[cluster] / total,
            multiplier: None,
        }
    };
    Selection { points: (0..centres.len()).map(point).collect(), labels }
}

impl Selection {
    /// Weighs each cluster by its instructions and not by its slices, and sets the multipliers.
    pub fn weigh_by_length(&mut self, lengths: &[u64]) {
        let total = lengths.iter().sum::<u64>() as f64;
        for point in &mut self.points {
            let members =
                self.labels.iter().zip(lengths).filter(|(label, _)| **label == point.cluster);
            let own = members.map(|(_, length)| length).sum::<u64>() as f64;
            (point.weight, point.multiplier) =
                (own / total, Some(own / lengths[point.slice] as f64));
        }
    }

    /// Keeps the heaviest points that together cover `share` of the run, and scales their weights
    /// to sum to 1 again. Returns the share that they do cover.
    pub fn keep_coverage(&mut self, share: f64) -> f64 {
        self.points.sort_by(|a, b| b.weight.total_cmp(&a.weight));
        let mut covered = 0.0;
        self.points.retain(|point| {
            let needed = covered == 0.0 || covered < share - 1e-12;
            covered += if needed { point.weight } else { 0.0 };
            needed
        });
        self.points.iter_mut().for_each(|point| {
            point.weight /= covered;
            point.multiplier = point.multiplier.map(|it| it / covered);
        });
        self.points.sort_by_key(|point| point.cluster);
        covered
    }

    /// The `.simpoints` file: `SLICE CLUSTER`.
    pub fn write_simpoints(&self, out: &mut impl Write) -> io::Result<()> {
        self.points.iter().try_for_each(|point| writeln!(out, "{} {}", point.slice, point.cluster))
    }

    /// The `.weights` file: `WEIGHT CLUSTER`, to six significant digits.
    pub fn write_weights(&self, out: &mut impl Write) -> io::Result<()> {
        self.points.iter().try_for_each(|point| {
            let weight: f64 = format!("{:.5e}", point.weight).parse().map_err(io::Error::other)?;
            writeln!(out, "{weight} {}", point.cluster)
        })
    }
}
