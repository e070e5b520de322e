//! `anekit doctor`

use std::process::ExitCode;

use anekit::{Error, Result};
use anekit_base::Reporter;
use anekit_runtime::Settings;
use anekit_runtime::doctor::{
    Check, Difference, EngineIdentity, Figures, Power, Report, RouteReport, Scaling, SelfTest, Status,
    SymbolGroup, Verdict, examine,
};
use clap::Args;

use super::STAND_IN_BANNER;
use crate::terminal::Terminal;

const PAGE_WIDTH: usize = 100;

#[derive(Args)]
#[command(after_help = "Example:\n  anekit doctor --json > report.json")]
pub struct Doctor {
    /// Also try the ops known only from the e5rt route on the other routes; each refusal costs 15 s
    #[arg(long)]
    all_routes: bool,
}

impl Doctor {
    pub fn execute(self, terminal: &Terminal) -> Result<ExitCode> {
        let progress = terminal.progress.clone();
        let settings = Settings {
            reporter: Reporter::new(move |event| progress.show(event)),
            self_test_command: super::SelfTest::command(),
            ..Settings::default()
        };
        let report = examine(&settings, self.all_routes)?;
        let json = serde_json::to_value(&report)
            .map_err(|error| Error::internal(format!("cannot write the report: {error}")))?;
        terminal.result(&json, &page(&report))?;
        Ok(ExitCode::from(u8::from(report.verdict.is_failure())))
    }
}

fn page(report: &Report) -> String {
    let Report { version, system, available, .. } = report;
    let mut lines = vec![format!("anekit {version} on {} ({})", system.os, system.architecture)];
    if report.stand_in {
        lines.push(STAND_IN_BANNER.into());
    }
    lines.extend(report.engine.iter().map(identity));
    if !report.symbols.is_empty() {
        lines.push("\nClasses, selectors and functions".into());
        lines.extend(report.symbols.iter().flat_map(symbols));
    } else if report.engine.is_some() {
        lines.push("\nClasses, selectors and functions: not checked, as the survey failed".into());
    }
    lines.extend(report.power.iter().flat_map(power));
    lines.extend(report.routes.iter().flat_map(route));
    lines.push(format!("\nVerdict: {}", report.summary));
    if report.verdict != Verdict::Usable {
        let chips = available.sim_chips.join(", ");
        lines.extend([
            "\nAvailable instead".into(),
            format!("  --device sim  the engine's arithmetic, simulated; sim:CHIP for {chips}"),
            "  --device cpu  fp32".into(),
            format!("  Both run on {} thread(s), with {} SIMD.", available.threads, available.simd),
        ]);
    }
    if report.verdict.is_failure() {
        lines.push("\nThis page holds nothing personal. Please attach it to a bug report.".into());
    }
    lines.join("\n") + "\n"
}

fn identity(engine: &EngineIdentity) -> String {
    let EngineIdentity { processor, os_version, os_build, .. } = engine;
    let chip = engine.chip.as_deref().unwrap_or("new to anekit");
    let machine = if engine.virtual_machine { ", in a virtual machine" } else { "" };
    let architecture = engine.architecture.as_deref().unwrap_or("unknown");
    let cores = engine.cores.map_or("unknown".into(), |cores| cores.to_string());
    let details =
        if engine.present { format!("architecture {architecture}, cores {cores}") } else { "none".into() };
    format!("\nChip    {processor} ({chip}){machine}\nEngine  {details}\nOS      {os_version} ({os_build})")
}

fn symbols(group: &SymbolGroup) -> Vec<String> {
    let total = group.found.len() + group.missing.len() + group.other_encoding.len();
    let mut lines = vec![format!("  {:<27}{} of {total} found", group.purpose, group.found.len())];
    lines.extend(group.missing.iter().map(|name| format!("    missing: {name}")));
    let other = group.other_encoding.iter();
    lines.extend(other.map(|other| format!("    another encoding: {} is {}", other.name, other.encoding)));
    lines
}

fn power(power: &Power) -> Vec<String> {
    let mut lines = vec!["\nClock and power channels".to_owned()];
    lines.extend(power.channels.iter().map(|channel| {
        let path = [&channel.group, &channel.subgroup, &channel.name].map(String::as_str);
        let path: Vec<&str> = path.into_iter().filter(|part| !part.is_empty()).collect();
        format!("  {:<13}{} ({})", channel.kind, path.join(" / "), channel.unit)
    }));
    lines.push(match (&power.reason, power.counts_energy) {
        (Some(reason), _) => format!("  Power is unavailable: {reason}"),
        (None, Some(true)) => "  The energy counter moved while the checks ran.".into(),
        (None, _) => "  Whether the energy counter moves was not checked, as nothing ran.".into(),
    });
    lines
}

fn route(route: &RouteReport) -> Vec<String> {
    let outcome = match route.self_test {
        SelfTest::Passed => "self-test passed",
        SelfTest::Failed => "self-test FAILED",
        SelfTest::NotChecked => "not checked",
    };
    let reason = route.reason.as_ref().map_or(String::new(), |reason| format!(": {reason}"));
    let mut lines = vec![format!("\nRoute {}: {outcome}{reason}", route.route)];
    // Checks with the same finding share an entry, which keeps a healthy page short.
    let mut entries: Vec<((&str, String), Vec<&str>)> = Vec::new();
    for check in &route.checks {
        let finding = (label(check), finding(check));
        match entries.iter_mut().find(|(known, _)| *known == finding) {
            Some((_, names)) => names.push(check.name),
            None => entries.push((finding, vec![check.name])),
        }
    }
    for ((label, finding), names) in entries {
        lines.extend(wrapped(label, &format!("{}: {finding}", names.join(", "))));
    }
    lines
}

fn label(check: &Check) -> &'static str {
    match check.status {
        Status::Passed => "passed",
        Status::Differs if check.wrong => "WRONG",
        Status::Differs => "differs",
        Status::Refused => "refused",
        Status::NotChecked => "not checked",
    }
}

fn finding(check: &Check) -> String {
    match (&check.figures, &check.scaling) {
        (Some(figures), _) => comparison(figures),
        (_, Some(figures)) => scaling(figures),
        _ => check.reason.clone().unwrap_or_default(),
    }
}

fn comparison(figures: &Figures) -> String {
    if figures.differing == 0 {
        return "the same bits as the simulator".into();
    }
    let place = |Difference { error, index, input, expected, found }: Difference| {
        let at = input.map_or(format!("element {index}"), |input| format!("x = {}", input.0));
        format!("{:.1e} at {at} ({} for {})", error.0, found.0, expected.0)
    };
    let mut parts = vec![format!("{} of {} differ", figures.differing, figures.elements)];
    parts.extend(figures.worst.map(|worst| format!("worst error {}", place(worst))));
    let at_limits =
        figures.worst_at_limits.filter(|far| far.error.0 > figures.tolerance || figures.worst.is_none());
    parts.extend(at_limits.map(|worst| format!("at the limits of fp16 or of the op, {}", place(worst))));
    parts.join("; ")
}

fn scaling(scaling: &Scaling) -> String {
    let outcome = match scaling.survives {
        Some(true) => "survives the compiler",
        Some(false) => "the compiler folds it away",
        None => "like neither outcome",
    };
    let [error, kept, folded] =
        [scaling.error, scaling.error_if_kept, scaling.error_if_folded].map(|it| it.0);
    format!("{outcome}; error {error:.1e} ({kept:.1e} if kept, {folded:.1e} if folded)")
}

/// `text` in a column to the right of `label`.
fn wrapped(label: &str, text: &str) -> Vec<String> {
    let (mut lines, mut line) = (Vec::new(), format!("  {label:<12}"));
    let margin = line.len();
    for word in text.split(' ') {
        if line.len() > margin && line.len() + word.len() >= PAGE_WIDTH {
            lines.push(std::mem::replace(&mut line, " ".repeat(margin + 2)));
        }
        line.extend([" ", word]);
    }
    lines.push(line);
    lines
}
