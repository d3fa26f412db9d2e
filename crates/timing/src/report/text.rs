//! The summary for the terminal.

use std::fmt::{Result, Write};

use super::Report;
use super::figures::{Figures, Run};

/// These keep the summary to about a screen of 100 columns.
const LISTED: usize = 8;
const BAR_WIDTH: usize = 24;
const TEXT_WIDTH: usize = 72;

fn scaled(value: f64, step: f64, units: &[&str]) -> String {
    let power = (1..units.len())
        .take_while(|&power| value >= step.powi(power as i32))
        .count();
    let value = value / step.powi(power as i32);
    let decimals = if power == 0 || value >= 100.0 {
        0
    } else {
        1 + usize::from(value < 10.0)
    };
    format!("{value:.decimals$} {}", units[power])
}

pub(super) fn time(ns: f64) -> String {
    scaled(ns, 1e3, &["ns", "us", "ms", "s"])
}

fn bytes(count: f64) -> String {
    scaled(count, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

fn percent(part: f64, whole: f64) -> String {
    format!("{:.0}%", 100.0 * part / whole.max(f64::MIN_POSITIVE))
}

fn bar(part: f64, whole: f64) -> String {
    let filled = ((part / whole.max(1.0) * BAR_WIDTH as f64).round() as usize).min(BAR_WIDTH);
    "#".repeat(filled) + &".".repeat(BAR_WIDTH - filled)
}

/// A name from a file stays on its own line.
pub(super) fn one_line(text: &str) -> String {
    text.replace('\n', "\\n")
}

fn shortened(text: &str) -> String {
    text.char_indices()
        .nth(TEXT_WIDTH)
        .map_or_else(|| text.into(), |(end, _)| format!("{}...", &text[..end]))
}

impl Report {
    pub fn to_text(&self) -> String {
        let figures = Figures::of(self);
        let mut text = String::new();
        let sections = [
            Figures::headline,
            Figures::units,
            Figures::critical,
            Figures::collectives,
            Figures::costliest,
            Figures::classes,
        ];
        sections
            .iter()
            .try_for_each(|section| section(&figures, &mut text))
            .expect("a string takes any text");
        text
    }
}

impl Figures {
    fn collectives(&self, out: &mut String) -> Result {
        if !self.collectives.is_empty() {
            writeln!(
                out,
                "\ncollectives (uncalibrated; the other ranks are taken to be on time)"
            )?;
        }
        let mut costliest = Vec::from_iter(&self.collectives);
        costliest
            .sort_by(|a, b| (b.each_ns * b.count as f64).total_cmp(&(a.each_ns * a.count as f64)));
        costliest.into_iter().take(LISTED).try_for_each(|it| {
            let size = bytes(it.bytes as f64);
            let each = time(it.each_ns);
            writeln!(
                out,
                "  {} x {each}  {} of {size} among {} ranks, by {}",
                it.count, it.kind, it.ranks, it.algorithm
            )
        })
    }

    fn headline(&self, out: &mut String) -> Result {
        let Run {
            total_ns,
            compute_span_ns,
            instructions,
            ..
        } = self.modelled;
        let chip = self.chip;
        let cores = self.cores;
        let plural = if self.cores == 1 { "" } else { "s" };
        let name = if self.program.is_empty() {
            String::new()
        } else {
            one_line(&self.program) + ": "
        };
        writeln!(
            out,
            "{name}{chip}, {cores} core{plural}, {instructions} instructions\n"
        )?;
        writeln!(
            out,
            "time        {} modelled, of which the compute span is {}",
            time(total_ns),
            time(compute_span_ns)
        )?;
        if let Some(trace) = &self.trace {
            let run = &trace.run;
            let on = one_line(&trace.instance_type);
            let total = time(run.total_ns);
            let span = time(run.compute_span_ns);
            writeln!(
                out,
                "trace       {total} {}, of which the compute span is {span} ({on})",
                run.time
            )?;
        }
        writeln!(out, "bound by    {}", self.bound_by_meaning)?;
        let read = self.hbm_read_bytes as f64;
        let written = self.hbm_written_bytes as f64;
        let rate = (read + written) / total_ns.max(1.0);
        let speed = self.flops / total_ns.max(1.0);
        let of_peak = percent(rate, self.peak_hbm_bytes_per_ns);
        writeln!(
            out,
            "HBM         {} read, {} written, {rate:.0} GB/s ({of_peak} of the peak)",
            bytes(read),
            bytes(written)
        )?;
        if self.flops > 0.0 {
            let flops = scaled(
                self.flops,
                1e3,
                &["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"],
            );
            let of_peak = percent(speed, self.peak_flops_per_ns);
            writeln!(
                out,
                "matmuls     {flops}, {:.2} TFLOP/s ({of_peak} of the 16-bit peak)",
                speed / 1e3
            )?;
        }
        let peak = bytes(self.sbuf_peak_bytes.into());
        let size = bytes(self.sbuf_bytes.into());
        writeln!(out, "SBUF peak   {peak} of {size} in each partition")?;
        if let Some(caution) = &self.caution {
            writeln!(out, "caution     {caution}")?;
        }
        Ok(())
    }

    fn units(&self, out: &mut String) -> Result {
        let traced = self.trace.as_ref().map(|trace| &trace.run);
        writeln!(
            out,
            "\nactive time{}",
            if traced.is_some() {
                ", modelled and in the trace"
            } else {
                ""
            }
        )?;
        let total = self.modelled.total_ns;
        let units = self.modelled.units.iter().enumerate();
        let works = |core| {
            self.modelled
                .units
                .iter()
                .any(|it| it.core == core && it.count > usize::from(it.unit != "dma"))
        };
        for (position, unit) in units.filter(|(_, unit)| unit.core == 0 || works(unit.core)) {
            let core = if self.cores > 1 {
                format!("core {} ", unit.core)
            } else {
                String::new()
            };
            let active = unit.active_ns;
            let share = percent(unit.active_ns, total);
            write!(
                out,
                "  {core}{:<5} {} {share:>4} {:>9}",
                unit.unit,
                bar(active, total),
                time(active)
            )?;
            if let Some((run, unit)) = traced.and_then(|run| Some((run, run.units.get(position)?)))
            {
                write!(
                    out,
                    "   {:>4} {:>9}",
                    percent(unit.active_ns, run.total_ns),
                    time(unit.active_ns)
                )?;
            }
            writeln!(out)?;
        }
        Ok(())
    }

    fn critical(&self, out: &mut String) -> Result {
        writeln!(out, "\ncritical path")?;
        let total = self.modelled.total_ns;
        self.critical_path.iter().try_for_each(|it| {
            writeln!(
                out,
                "  {:<12} {} {:>4} {:>9}",
                it.cause,
                bar(it.ns, total),
                percent(it.ns, total),
                time(it.ns)
            )
        })
    }

    fn costliest(&self, out: &mut String) -> Result {
        if !self.costliest_sources.is_empty() {
            writeln!(
                out,
                "\ncostliest source lines\n  {:>9} {:>9} {:>12}",
                "critical", "busy", "instructions"
            )?;
        }
        for it in self.costliest_sources.iter().take(LISTED) {
            let critical = time(it.critical_ns);
            let busy = time(it.busy_ns);
            writeln!(
                out,
                "  {critical:>9} {busy:>9} {:>12}  {}",
                it.instructions,
                one_line(&it.source)
            )?;
        }
        writeln!(out, "\ncostliest instructions on the critical path")?;
        self.costliest_instructions
            .iter()
            .take(LISTED)
            .try_for_each(|it| {
                let place = format!("{}:{}:{}", it.core, it.engine, it.index);
                writeln!(
                    out,
                    "  {:>9}  {place:<12} {}",
                    time(it.critical_ns),
                    shortened(&one_line(&it.text))
                )
            })
    }

    fn classes(&self, out: &mut String) -> Result {
        write!(
            out,
            "\n{:<42} {:>8} {:>9} {:>9} {:>9}",
            "instruction classes", "count", "busy", "critical", "mean"
        )?;
        writeln!(
            out,
            "{}",
            if self.trace.is_some() {
                "  in trace   error"
            } else {
                ""
            }
        )?;
        for it in &self.classes {
            let from = if it.unit == it.engine {
                String::new()
            } else {
                format!(" from {}", it.engine)
            };
            let forms = match it.forms.join(", ") {
                plain if plain.is_empty() => plain,
                forms => format!(" ({forms})"),
            };
            let name = format!(
                "{:<4} {}{from}{forms}{}",
                it.unit,
                it.opcode,
                if it.calibrated { "" } else { " *" }
            );
            let [busy, critical, mean] = [it.busy_ns, it.critical_ns, it.mean_ns].map(time);
            write!(
                out,
                "  {name:<40} {:>8} {busy:>9} {critical:>9} {mean:>9}",
                it.count
            )?;
            it.trace_mean_ns
                .iter()
                .try_for_each(|&traced| write!(out, " {:>9}", time(traced)))?;
            it.error
                .iter()
                .try_for_each(|error| write!(out, " {:>+6.0}%", (100.0 * error).round() + 0.0))?;
            writeln!(out)?;
        }
        Ok(())
    }
}
