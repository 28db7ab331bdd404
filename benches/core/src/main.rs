//! Replays a workload through one index, and prints its CPU nanoseconds per block as JSON.
//!
//! `python -m benches core` writes the workload and runs this.

mod clock;
mod dynamo;
mod ours;
mod replay;
mod smg;
mod workload;

use std::error::Error;

use crate::replay::replay;
use crate::workload::Workload;

/// What Dynamo's own best figures use.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [index, threads, path] = arguments.as_slice() else {
        return Err("usage: kvconductor-core-bench kvconductor|dynamo|smg THREADS WORKLOAD".into());
    };
    let threads = threads.parse()?;
    let workload = Workload::parse(&std::fs::read(path)?).ok_or("the workload is cut short")?;
    let cost = match index.as_str() {
        "kvconductor" => replay::<ours::Ours>(&workload, threads),
        "dynamo" => replay::<dynamo::Dynamo>(&workload, threads),
        "smg" => replay::<smg::Smg>(&workload, threads),
        _ => return Err(format!("no index is called {index}").into()),
    };
    if cost.wrong > 0 {
        return Err(format!("{index} gave {} wrong answers", cost.wrong).into());
    }
    let (looked_up, changed) = workload.blocks();
    let per_block = |time: std::time::Duration, blocks: usize| time.as_nanos() as f64 / blocks as f64;
    println!(
        r#"{{"all": {}, "lookups": {}, "events": {}}}"#,
        per_block(cost.lookups + cost.events, looked_up + changed),
        per_block(cost.lookups, looked_up),
        per_block(cost.events, changed),
    );
    Ok(())
}
