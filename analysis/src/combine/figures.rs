//! What `combine` reports. The field names are the keys of its JSON.

use serde::Serialize;

#[derive(Debug, PartialEq, Serialize)]
pub struct Combined {
    pub regions: usize,
    pub cpi: Option<f64>,
    /// 1 / `cpi`.
    pub ipc: Option<f64>,
    /// Every other figure.
    pub means: Vec<Mean>,
    /// The columns that hold no number.
    pub ignored: Vec<String>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Mean {
    pub name: String,
    pub value: f64,
}
