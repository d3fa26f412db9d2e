//! Lets collectives run beside other work.
//!
//! A collective takes no engine, but each engine keeps to its order and SBUF is given out in the
//! order of the steps, so the back end can move work only a little way. Here a large collective and
//! the matmul beside it are cut into pieces (`pieces`), and the steps are then ordered so that each
//! collective starts early and its readers come late (`order`).
//!
//! The collectives keep their order, by which the ranks pair them.

mod order;
mod pieces;

use opentrn_backend::cost::Prices;
use opentrn_backend::ir::Chip;

use crate::cores::price::Time;
use crate::nest::{self, Exchange, Program, ProgramStep};
use crate::{Options, Show, our_fault};

/// `is_on_all_ranks` says whether the graph is known to be that of every rank.
pub fn run(
    program: &mut Program,
    chip: &'static Chip,
    options: &Options,
    is_on_all_ranks: bool,
    show: Show,
) -> opentrn_hlo::Result<()> {
    if !(program.steps.iter()).any(|step| matches!(step, ProgramStep::Exchange(_))) {
        return Ok(());
    }
    if is_on_all_ranks {
        pieces::run(program, chip, options.split_seed);
    }
    order::run(program, chip, 1 + usize::from(options.two_cores));
    show("overlap.nest", program);
    nest::verify(program).map_err(|why| our_fault("overlap", why))
}

/// Of one of so many pieces.
fn time_of(exchange: &Exchange, pieces: usize, chip: &'static Chip) -> Time {
    let elements = exchange.src.1.max(exchange.dst.1) / pieces;
    let bytes = elements * exchange.src.0.element.bytes();
    Prices(chip).collective(exchange.kind, &exchange.ranks, bytes as u64) as Time
}
