//! Chooses how a nest with a product runs on the Tensor Engine.
//!
//! | Module | Job |
//! |---|---|
//! | `schedule` | the choices, as a value |
//! | `arranged` | what the axes and boxes of a schedule are |
//! | `propose` | the schedules that there are |
//! | `price` | what one costs in a `setting`, by the back end's prices |
//!
//! The search prices each arrangement, and then improves the best of them one knob at a time. It
//! spends no longer than the matmul will take to emit, and searches equal nests once. A poor choice
//! costs time and never changes a value, but for the order in which a sum is rounded.

mod arranged;
mod price;
mod propose;
mod schedule;
mod setting;

use std::fmt;

use opentrn_hlo::ElementType;
use rustc_hash::FxHashMap;

pub(crate) use self::arranged::{Arranged, Cell};
pub(crate) use self::price::Quote;
use self::price::{Epilogue, Pricer};
use self::propose::{Choices, Knob, Proposer, arrangements};
use self::schedule::Extents;
pub(crate) use self::schedule::{Feed, MatmulSchedule, Multiplicand};
pub(crate) use self::setting::{Newcomer, Setting, Site, sbuf_room};
use crate::nest::{Axis, Nest, PerAxis, Slide};

/// Improving one arrangement takes about as long as compiling so many statements.
const STATEMENTS_FOR_A_DESCENT: usize = 64;
const STATEMENTS_FOR_A_LEAP: usize = 6 * STATEMENTS_FOR_A_DESCENT;
/// A setting that costs this many times the best is not followed up. A guess.
const FURTHEST_LEAP: f64 = 1.5;
/// A matmul of fewer statements waits for its transfers to start and end, whatever its schedule.
const LEAST_STATEMENTS: usize = 12;
/// Rooms that differ by less than this are taken as equal, so that more nests are.
const ROOM_GRAIN: usize = 4 << 10;

/// For tests: after so many random schedules that do not fit SBUF, the best is taken.
const MOST_DRAWS: usize = 8;

/// All that a price depends on, within one kernel.
#[derive(PartialEq, Eq, Hash)]
struct Problem {
    axes: PerAxis<Axis>,
    accesses: Vec<(ElementType, PerAxis<i64>, Site)>,
    /// How many of them are stores, and the place of the product's.
    roles: [usize; 2],
    slides: Vec<Slide>,
    epilogue: Epilogue,
    rooms: [usize; 2],
}

pub(crate) struct Search {
    known: FxHashMap<Problem, (MatmulSchedule, Quote)>,
    /// What has been chosen so far: each matmul's name, axes, schedule and price.
    chosen: Vec<(String, Extents, MatmulSchedule, f64)>,
    /// How many share HBM.
    pub cores: usize,
    /// For tests: the state of a generator that picks any schedule in place of the best.
    lottery: Option<u64>,
}

impl Search {
    pub fn new(cores: usize, lottery: Option<u64>) -> Search {
        Search {
            known: FxHashMap::default(),
            chosen: Vec::new(),
            cores,
            lottery,
        }
    }

    /// Keeps a choice for the listing.
    pub fn note(
        &mut self,
        name: &str,
        arranged: &Arranged,
        (schedule, quote): (MatmulSchedule, Quote),
    ) {
        self.chosen
            .push((name.into(), arranged.sizes(), schedule, quote.nanoseconds));
    }

    pub fn best(&mut self, nest: &Nest, setting: &Setting) -> (MatmulSchedule, Quote) {
        if let Some(state) = &mut self.lottery {
            let draws = std::iter::repeat_with(|| any(nest, setting, state));
            let fits = |(_, quote): &(_, Quote)| quote.working_bytes <= sbuf_room(setting.chip);
            if let Some(drawn) = draws.take(MOST_DRAWS).find(fits) {
                return drawn;
            }
        }
        let (node, product) = nest.product().expect("the nest has a product");
        let rooms = [setting.free, setting.room].map(|it| it - it % ROOM_GRAIN);
        let accesses = nest.accesses().zip(&setting.sites);
        let earlier = nest.nodes.iter().take(node.index());
        let problem = Problem {
            axes: nest.axes.clone(),
            accesses: accesses
                .map(|(it, site)| (it.element, it.at.strides.clone(), site.clone()))
                .collect(),
            roles: [nest.stores.len(), earlier.flat_map(|it| it.loads()).count()],
            slides: product.slides.clone(),
            epilogue: Epilogue::of(nest),
            rooms,
        };
        let [free, room] = rooms;
        let search = || {
            search(
                nest,
                &Setting {
                    free,
                    room,
                    ..setting.clone()
                },
            )
        };
        self.known.entry(problem).or_insert_with(search).clone()
    }
}

/// What the searches of a logical core's cores have chosen.
pub(crate) struct Listing<'a>(pub &'a [Search]);

impl fmt::Display for Listing<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (core, search) in self.0.iter().enumerate() {
            for (name, sizes, schedule, nanoseconds) in &search.chosen {
                let time = nanoseconds / 1000.0;
                write!(
                    out,
                    "{name} {sizes:?} on core {core}, {time:.1} us: {schedule}"
                )?;
            }
        }
        Ok(())
    }
}

/// One arrangement, and the best that is known for it.
struct Descent<'a> {
    proposer: Proposer<'a>,
    pricer: Pricer<'a>,
    choices: Choices,
    best: (MatmulSchedule, Quote),
}

impl<'a> Descent<'a> {
    fn new(proposer: Proposer<'a>, choices: Choices) -> Self {
        let is_swapped = proposer.arrangement.is_swapped;
        let mut pricer = Pricer::new(proposer.arranged, proposer.setting, is_swapped);
        let schedule = proposer.schedule(&choices);
        let quote = pricer.quote(&schedule);
        Descent {
            proposer,
            pricer,
            choices,
            best: (schedule, quote),
        }
    }

    fn nanoseconds(&self) -> f64 {
        self.best.1.nanoseconds
    }

    /// Tries each setting of each leading knob with the other knobs turned to suit it.
    fn leap(&mut self) {
        for knob in Knob::LEADING {
            let mut choices = self.choices;
            let (&mut present, settings) = choices.knob(knob);
            for setting in (0..settings).filter(|&it| it != present) {
                *choices.knob(knob).0 = setting;
                let schedule = self.proposer.schedule(&choices);
                let quote = self.pricer.quote(&schedule);
                let least = self.nanoseconds();
                let is_near = schedule != self.best.0 && quote.nanoseconds < FURTHEST_LEAP * least;
                if !is_near {
                    continue;
                }
                let earlier_choices = std::mem::replace(&mut self.choices, choices);
                let earlier_best = std::mem::replace(&mut self.best, (schedule, quote));
                self.improve(Some(knob));
                if self.nanoseconds() >= least {
                    self.choices = earlier_choices;
                    self.best = earlier_best;
                }
            }
        }
    }

    /// Turns each knob but a `fixed` one to its best setting. Returns whether any changed.
    fn improve(&mut self, fixed: Option<Knob>) -> bool {
        let before = self.nanoseconds();
        for knob in Knob::ALL.into_iter().filter(|&knob| Some(knob) != fixed) {
            let mut choices = self.choices;
            let (&mut present, settings) = choices.knob(knob);
            for setting in (0..settings).filter(|&it| it != present) {
                *choices.knob(knob).0 = setting;
                let schedule = self.proposer.schedule(&choices);
                if schedule == self.best.0 {
                    continue;
                }
                let quote = self.pricer.quote(&schedule);
                if quote.nanoseconds < self.nanoseconds() {
                    self.choices = choices;
                    self.best = (schedule, quote);
                }
            }
        }
        self.nanoseconds() < before
    }
}

fn search(nest: &Nest, setting: &Setting) -> (MatmulSchedule, Quote) {
    let arranged = arrangements(nest, setting).into_iter();
    let arranged: Vec<_> = arranged.map(|it| (it, Arranged::new(nest, it))).collect();
    let mut descents: Vec<Descent> = (arranged.iter())
        .map(|&(arrangement, ref arranged)| Proposer {
            arranged,
            arrangement,
            setting,
        })
        .flat_map(|proposer| {
            proposer
                .starts()
                .map(move |start| Descent::new(proposer, start))
        })
        .collect();
    let rank =
        |all: &mut [Descent]| all.sort_by(|a, b| a.nanoseconds().total_cmp(&b.nanoseconds()));
    rank(&mut descents);
    let mut effort = match descents[0].best.1.statements {
        ..LEAST_STATEMENTS => 0,
        statements => 3 + statements / STATEMENTS_FOR_A_DESCENT,
    };
    for descent in descents.iter_mut().take(effort) {
        descent.improve(None);
    }
    rank(&mut descents);
    effort = effort.div_ceil(4);
    for descent in descents.iter_mut().take(effort.min(4)) {
        while descent.improve(None) {}
    }
    rank(&mut descents);
    let leaps = descents[0].best.1.statements / STATEMENTS_FOR_A_LEAP;
    for descent in descents.iter_mut().take(leaps.min(2)) {
        descent.leap();
    }
    rank(&mut descents);
    descents.swap_remove(0).best
}

/// A schedule that is picked at random.
fn any(nest: &Nest, setting: &Setting, state: &mut u64) -> (MatmulSchedule, Quote) {
    // Knuth's generator for MMIX.
    let mut below = |count: usize| {
        *state = state
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (*state >> 33) as usize % count
    };
    let arrangements = arrangements(nest, setting);
    let arrangement = arrangements[below(arrangements.len())];
    let mut choices = Choices::default();
    for knob in Knob::ALL {
        let (choice, settings) = choices.knob(knob);
        *choice = below(settings);
    }
    let arranged = &Arranged::new(nest, arrangement);
    Descent::new(
        Proposer {
            arranged,
            arrangement,
            setting,
        },
        choices,
    )
    .best
}
