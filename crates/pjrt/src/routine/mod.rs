//! A module as NEFFs, and what the host does between them.
//!
//! No instruction of the chip calls the host. So a module with callbacks is cut at each one: the
//! work between them becomes ordinary NEFFs, and the host runs the callbacks and the loops and
//! branches around them. Every rank follows the same routine, so collectives keep their order. A
//! module with no callback is one NEFF.
//!
//! Only arrays that are not empty are passed around, in the form in which NEFFs hold them.

mod piece;
mod run;
mod split;

use std::sync::Arc;

use opentrn_hlo::Module;
use opentrn_runtime::Model;
use opentrn_runtime::framework::Stop;

pub use self::run::Runner;
use crate::array::Shape;

/// Compiles a named graph.
type Build<'a> = &'a dyn Fn(&str, Arc<[u8]>) -> Result<Model, Stop>;

/// The place of one array while a routine runs. It is written once.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Slot(usize);

pub struct Routine {
    slots: usize,
    parameters: Vec<Slot>,
    stages: Vec<Stage>,
    results: Vec<Slot>,
}

struct Stage {
    action: Action,
    inputs: Vec<Slot>,
    /// The inputs that nothing later reads, whose memory an output may take over.
    released: Vec<Slot>,
    outputs: Vec<Slot>,
    /// The user's line, for the report.
    source: String,
}

enum Action {
    Execute(Box<Model>),
    Callback {
        index: usize,
        operands: Vec<Shape>,
        results: Vec<Shape>,
    },
    Call(Routine),
    Loop {
        condition: Routine,
        body: Routine,
    },
    /// Its inputs are the selector, and then each branch's arguments.
    Branch(Vec<Routine>),
}

impl Routine {
    /// `hlo` is what `module` was read from.
    pub fn of(module: &Module, hlo: &Arc<[u8]>, build: Build) -> Result<Routine, Stop> {
        if let Some(routine) = split::at_callbacks(module, build)? {
            return Ok(routine);
        }
        let model = build(&module.name, hlo.clone())?;
        let slots = model.inputs().len() + model.outputs().len();
        let parameters = Vec::from_iter((0..model.inputs().len()).map(Slot));
        let results = Vec::from_iter((parameters.len()..slots).map(Slot));
        let stage = Stage {
            action: Action::Execute(Box::new(model)),
            inputs: parameters.clone(),
            released: parameters.clone(),
            outputs: results.clone(),
            source: String::new(),
        };
        Ok(Routine {
            slots,
            parameters,
            stages: vec![stage],
            results,
        })
    }

    /// All its NEFFs.
    pub fn models(&self) -> Vec<&Model> {
        let mut models = Vec::new();
        for stage in &self.stages {
            match &stage.action {
                Action::Execute(model) => models.push(&**model),
                Action::Callback { .. } => {}
                Action::Call(routine) => models.extend(routine.models()),
                Action::Loop { condition, body } => {
                    models.extend([condition, body].into_iter().flat_map(Routine::models));
                }
                Action::Branch(branches) => {
                    models.extend(branches.iter().flat_map(Routine::models))
                }
            }
        }
        models
    }
}
