//! `anekit cache`

use anekit::{CacheEntry, Result};
use clap::{Args, Subcommand};
use indicatif::{HumanBytes, HumanDuration};
use serde_json::json;

use crate::terminal::Terminal;

#[derive(Args)]
pub struct Cache {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// List the compiled models (the default)
    List,
    /// Remove them all; downloads stay in the Hugging Face cache
    Clear,
}

impl Cache {
    pub fn execute(self, terminal: &Terminal) -> Result<()> {
        let cache = anekit::Cache::default();
        let folder = cache.folder().to_string_lossy();
        if let Some(Action::Clear) = self.action {
            let freed = cache.clear()?;
            return terminal.result(
                &json!({ "folder": folder, "freed_bytes": freed }),
                &format!("freed {} in {folder}\n", HumanBytes(freed)),
            );
        }
        let entries = cache.entries()?;
        let total: u64 = entries.iter().map(|entry| entry.bytes).sum();
        let described = |entry: &CacheEntry| json!({ "path": entry.path.to_string_lossy(), "description": entry.description, "bytes": entry.bytes });
        let line = |entry: &CacheEntry| {
            let (size, age) = (
                HumanBytes(entry.bytes).to_string(),
                HumanDuration(entry.created.elapsed().unwrap_or_default()),
            );
            format!(
                "{size:>11}  {}, made {age} ago\n",
                entry.description.as_deref().unwrap_or("a damaged entry")
            )
        };
        let lines: String = entries.iter().map(line).collect();
        terminal.result(
            &json!({ "folder": folder, "entries": entries.iter().map(described).collect::<Vec<_>>(), "bytes": total }),
            &format!("{lines}{} compiled model(s), {}, in {folder}\n", entries.len(), HumanBytes(total)),
        )
    }
}
