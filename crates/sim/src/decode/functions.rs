//! The functions of one stream, and the labels within them.
//!
//! The main program comes first, and ends at the first `function_begin`. Every engine has its own
//! part of each function, and calls it by name.

use foldhash::HashMap;
use opentrn_isa::layouts::{FunctionBegin, FunctionCall};
use opentrn_isa::{Instruction, Name, Op};

use crate::error::{Result, ensure, error};
use crate::operation::Task;

#[derive(Default)]
pub(super) struct Functions {
    /// Each `function_begin` with its position, in order.
    begins: Vec<(usize, FunctionBegin)>,
    /// The positions of the functions that have each name.
    starts: HashMap<Name<36>, Vec<u32>>,
    /// The position of each label, by its id and the number of functions that begin before it.
    labels: HashMap<(u32, usize), u32>,
}

impl Functions {
    pub fn of(stream: &[Instruction]) -> Functions {
        let mut functions = Functions::default();
        for (index, instruction) in stream.iter().enumerate() {
            match instruction.op {
                Op::FunctionBegin(begin) => {
                    functions.begins.push((index, begin));
                    functions
                        .starts
                        .entry(begin.name)
                        .or_default()
                        .push(index as u32);
                }
                Op::Label(label) => {
                    functions
                        .labels
                        .entry((label.id, functions.begins.len()))
                        .or_insert(index as u32);
                }
                _ => {}
            }
        }
        functions
    }

    fn begun_by(&self, index: usize) -> usize {
        self.begins.partition_point(|&(start, _)| start <= index)
    }

    /// Where a branch at `index` leads. It cannot leave its function, or enter one.
    pub fn label(&self, index: usize, id: u32) -> Result<u32> {
        let scope = if self.around(index).is_some() {
            "function"
        } else {
            "stream"
        };
        let label = self.labels.get(&(id, self.begun_by(index)));
        label
            .copied()
            .ok_or_else(|| error!(Illegal, "this {scope} has no label {id}"))
    }

    /// The function that holds an instruction, unless the main program does.
    pub fn around(&self, index: usize) -> Option<&FunctionBegin> {
        self.begins[..self.begun_by(index)]
            .last()
            .map(|(_, begin)| begin)
    }

    pub fn call(&self, call: &FunctionCall) -> Result<Task> {
        let starts = self.starts.get(&call.name);
        let starts = starts
            .ok_or_else(|| error!(Illegal, "this stream has no function \"{}\"", call.name))?;
        ensure!(
            starts.len() == 1,
            Illegal,
            "this stream has two functions \"{}\"",
            call.name
        );
        Ok(Task::Call {
            start: starts[0],
            arguments: call.arguments,
        })
    }

    pub fn return_from(&self, index: usize) -> Result<Task> {
        let function = self
            .around(index)
            .ok_or_else(|| error!(Illegal, "a return must lie in a function"))?;
        Ok(Task::Return {
            resets_semaphores: function.reset_semaphores != 0,
        })
    }
}
