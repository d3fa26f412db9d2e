//! Donation: an argument that its caller gives up becomes the memory of a result.
//!
//! The compiler pairs each donor with a result of its shape, as an alias. An execution then moves
//! the argument's memory to that result if nothing else holds it, and copies it otherwise. So a
//! donation is only ever faster, and no other array can see it.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use opentrn_hlo::{Alias, ArrayShape, Module, Shape};
use opentrn_tensors::Buffer;

use crate::{Error, Execution, Model, Options};

/// Makes a module take and give a framework's arrays: in C order, with its donors paired.
pub fn fit_to_arrays(module: &mut Module) {
    module.input_layouts.clear();
    module.output_layouts.clear();
    let entry = &module.computations[module.entry.index()];
    // An empty array has no memory to give, and a token none either.
    let has_memory = |shape: &Shape| shape.leaves().iter().any(|array| array.count() > 0);
    module
        .aliases
        .retain(|alias| entry.result().at(&alias.output).is_some_and(has_memory));

    let taken: HashSet<_> = module.aliases.iter().map(|alias| &alias.output).collect();
    let mut free = HashMap::<&ArrayShape, VecDeque<Vec<usize>>>::new();
    for_each_array(entry.result(), &mut Vec::new(), &mut |array, path| {
        let is_taken = (0..=path.len()).any(|depth| taken.contains(&path[..depth].to_vec()));
        if array.count() > 0 && !is_taken {
            free.entry(array).or_default().push_back(path.to_vec());
        }
    });
    let mut given: HashSet<_> = (module.aliases.iter())
        .map(|alias| (alias.parameter.number, alias.parameter.path.clone()))
        .collect();
    // Results and donors usually come in the same order, as a model's old and new weights do.
    for donor in &module.buffer_donors {
        if given.insert((donor.number, donor.path.clone()))
            && let Some(Shape::Array(array)) =
                entry[entry.parameters[donor.number]].shape.at(&donor.path)
            && let Some(output) = free.get_mut(array).and_then(VecDeque::pop_front)
        {
            module.aliases.push(Alias {
                output,
                parameter: donor.clone(),
                must_alias: false,
            });
        }
    }
}

/// Gives each array with its tuple indices.
fn for_each_array<'a>(
    shape: &'a Shape,
    path: &mut Vec<usize>,
    visit: &mut impl FnMut(&'a ArrayShape, &[usize]),
) {
    match shape {
        Shape::Array(array) => visit(array, path),
        Shape::Tuple(parts) => {
            for (index, part) in parts.iter().enumerate() {
                path.push(index);
                for_each_array(part, path, visit);
                path.pop();
            }
        }
        Shape::Token => {}
    }
}

impl Model {
    /// Executes into new memory, or into that of an aliased input which nothing else holds. For
    /// opentrn's own crates; no stability promise.
    #[doc(hidden)]
    pub fn execute_donating(
        &self,
        inputs: Vec<Arc<Buffer>>,
        options: &Options,
    ) -> Result<(Vec<Buffer>, Execution), Error> {
        let mut inputs: Vec<_> = inputs.into_iter().map(Some).collect();
        let mut outputs = Vec::new();
        for spec in self.outputs() {
            let is_unshared = |input: &mut Arc<Buffer>| Arc::strong_count(input) == 1;
            let donated = spec
                .alias
                .and_then(|input| inputs.get_mut(input)?.take_if(is_unshared))
                .and_then(Arc::into_inner);
            outputs.push(donated.map_or_else(|| Model::new_output(spec), Ok)?);
        }
        let read: Vec<&[u8]> = inputs
            .iter()
            .map(|input| input.as_ref().map_or(&[][..], |data| data))
            .collect();
        let mut written: Vec<&mut [u8]> = outputs.iter_mut().map(|data| &mut data[..]).collect();
        let options = Options {
            new_outputs: &vec![true; written.len()],
            ..*options
        };
        let execution = self.execute(&read, &mut written, &options)?;
        Ok((outputs, execution))
    }
}
