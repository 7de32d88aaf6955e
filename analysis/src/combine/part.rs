//! The things that a simulator was run on: regions or, where they were traced apart, their threads.

use crate::summary::Region;

pub struct Part {
    /// `ID`, or `ID.tTHREAD` for a thread that is not its region's busiest.
    pub id: String,
    /// What a message calls it.
    pub path: String,
    /// Its share of all the weight.
    pub weight: f64,
}

/// With `by_thread`, a region that has several traces is as many parts.
pub fn parts(regions: &[Region], by_thread: bool) -> Vec<Part> {
    let total: f64 = regions.iter().map(|region| region.weight).sum();
    let part = |path: &str, weight: f64| Part {
        id: id_in(path).into(),
        path: path.into(),
        weight: weight / total,
    };
    let of_region = |region: &Region| match by_thread && region.traces.len() > 1 {
        true => region.traces.iter().map(|trace| part(&trace.file, trace.weight)).collect(),
        false => vec![part(&region.path, region.weight)],
    };
    regions.iter().flat_map(of_region).collect()
}

/// The id of the part that a path or a name stands for, whatever its endings.
pub fn id_in(path: &str) -> &str {
    let file = path.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or("");
    let mut pieces = file.split('.');
    let region = pieces.next().unwrap_or("");
    let is_thread =
        |piece: &&str| piece.strip_prefix('t').is_some_and(|it| it.parse::<u32>().is_ok());
    &file[..region.len() + pieces.next().filter(is_thread).map_or(0, |thread| 1 + thread.len())]
}

pub fn is_thread(id: &str) -> bool {
    id.contains('.')
}
