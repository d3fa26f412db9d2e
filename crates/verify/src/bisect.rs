//! Finds the operation that the compiler gets wrong, by compiling ever more exact beginnings of the
//! graph.

use opentrn_hlo::eval::evaluate_on_ranks;
use opentrn_hlo::{ComputationId, Instruction, InstructionId, Literal, Module, Op, Shape};
use opentrn_runtime::{CompileOptions, Error, JobOptions, Model};

use crate::precision::Precision;
use crate::{Divergence, ports, run_both};

pub struct Search<'a> {
    pub module: &'a Module,
    pub options: CompileOptions<'a>,
    pub precision: &'a Precision,
    pub job: &'a JobOptions,
}

impl Search<'_> {
    /// An instruction of the computation before which all is well, and after which something is
    /// not. Each rank has its own `arguments`.
    pub fn first(
        &self,
        id: ComputationId,
        arguments: &[Vec<Literal>],
    ) -> Result<Option<Divergence>, Error> {
        let computation = &self.module[id];
        let live = self.module[id].live();
        let computes = |each: &Instruction| !matches!(each.op, Op::Parameter(_) | Op::Constant(_));
        let order: Vec<_> = computation
            .iter()
            .filter(|(id, each)| live[id.index()] && computes(each))
            .collect();
        let mut last_use = vec![computation.root; live.len()];
        for &(user, instruction) in &order {
            instruction
                .operands
                .iter()
                .for_each(|operand| last_use[operand.index()] = user);
        }

        let mut sound = 0;
        let mut faulty = order.len();
        while sound < faulty {
            let middle = (sound + faulty) / 2;
            let done = order[..=middle].iter().map(|&(id, _)| id);
            let cut = order[middle].0;
            let needed: Vec<_> = done
                .filter(|&id| id == cut || last_use[id.index()] > cut)
                .collect();
            match self.diverges(&self.returning(id, &needed), arguments)? {
                true => faulty = middle,
                false => sound = middle + 1,
            }
        }
        let Some(&(_, instruction)) = order.get(faulty) else {
            return Ok(None);
        };
        let mut within = None;
        if let Op::Call(callee) | Op::Fusion(callee) = instruction.op {
            let operands = self.returning(id, &instruction.operands);
            within = self.first(
                callee,
                &evaluate_on_ranks(&on_each(&operands, arguments), false)?,
            )?;
        }
        Ok(within.or_else(|| Some(Divergence::new(computation, instruction, true))))
    }

    /// The computation as a module of its own, whose outputs are `results`.
    fn returning(&self, id: ComputationId, results: &[InstructionId]) -> Module {
        let mut computations = self.module.computations[..=id.index()].to_vec();
        let entry = &mut computations[id.index()];
        let shape = Shape::Tuple(results.iter().map(|&id| entry[id].shape.clone()).collect());
        entry.root = entry.push(Instruction::new(
            "results",
            Op::Tuple,
            shape,
            results.to_vec(),
        ));
        Module {
            name: self.module.name.clone(),
            computations,
            entry: id,
            grid: self.module.grid,
            ..Module::default()
        }
    }

    fn diverges(&self, probe: &Module, arguments: &[Vec<Literal>]) -> Result<bool, Error> {
        let model = Model::from_bytes(
            &opentrn_runtime::compile(probe.to_string().as_bytes(), &self.options)?.neff,
        )?;
        let inputs = Vec::from_iter(
            arguments
                .iter()
                .map(|own| ports::tensors(&model, probe, own)),
        );
        let runs = Vec::from_iter(inputs.iter().map(|inputs| (&model, inputs)));
        let outputs = run_both(&runs, &on_each(probe, arguments), self.precision, self.job)?;
        Ok(outputs.iter().any(|output| !output.comparison.matches))
    }
}

fn on_each<'a>(
    module: &'a Module,
    arguments: &'a [Vec<Literal>],
) -> Vec<(&'a Module, &'a [Literal])> {
    arguments.iter().map(|own| (module, &own[..])).collect()
}
