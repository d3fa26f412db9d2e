//! Writes a random module as text. Floats stay whole and small enough for every sum to be exact in
//! any order.

use std::fmt::{Display, Write};

use opentrn_hlo::ElementType::{self, *};

use crate::Random;

pub const INPUT_BOUND: u64 = 4;
/// A float that might be larger is brought back into a small range.
const LARGEST: u64 = 1 << 22;
const SIZES: [usize; 20] = [
    1, 1, 2, 2, 3, 4, 5, 7, 8, 12, 16, 33, 64, 127, 128, 129, 256, 300, 513, 4097,
];
const TYPES: [ElementType; 14] = [
    F32, F32, F32, F32, F32, F32, Bf16, Bf16, S32, U32, S8, U16, S64, Pred,
];

#[derive(Clone)]
pub struct Value {
    name: usize,
    pub element: ElementType,
    pub dims: Vec<usize>,
    /// Of a float's magnitude.
    pub bound: u64,
}

impl Display for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "v{}", self.name)
    }
}

impl Value {
    pub fn count(&self) -> usize {
        self.dims.iter().product()
    }

    pub fn shape(&self) -> String {
        format!("{}[{}]", self.element, list(&self.dims))
    }
}

pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(",")
}

pub struct Graph {
    pub random: Random,
    pub most_elements: usize,
    /// The finished computations, and the lines of the open one.
    callees: String,
    pub lines: String,
    /// What later operations choose their operands from.
    pub values: Vec<Value>,
    names: usize,
    /// `None` outside the entry computation.
    pub parameters: Option<usize>,
}

pub fn generate(seed: u64, most_elements: usize) -> String {
    let mut graph = Graph::new(seed, most_elements);
    let element = graph.random.pick(&TYPES);
    let rank = graph.random.between(1, 4);
    let dims = (0..rank).fold(Vec::new(), |dims, _| {
        [&dims[..], &[graph.size(dims.iter().product())]].concat()
    });
    let first = graph.fresh(element, &dims);
    graph.values.push(first);
    let steps = graph.random.between(1, 14);
    graph.grow(steps);
    let last = graph.values.len() - 1;
    let results: Vec<Value> = (0..=last)
        .filter(|&n| n == last || graph.random.below(4) == 0)
        .map(|n| graph.values[n].clone())
        .collect();
    graph.finish(seed, &results, "")
}

impl Graph {
    pub fn new(seed: u64, most_elements: usize) -> Graph {
        Graph {
            random: Random(seed),
            most_elements,
            callees: String::new(),
            lines: String::new(),
            values: Vec::new(),
            names: 0,
            parameters: Some(0),
        }
    }

    /// The module. `attributes` follow its name.
    pub fn finish(self, seed: u64, results: &[Value], attributes: &str) -> String {
        let root = format!(
            "ROOT results = ({}) tuple({})",
            list(results.iter().map(Value::shape)),
            list(results)
        );
        format!(
            "HloModule graph{seed}{attributes}\n{}ENTRY main {{\n{}  {root}\n}}\n",
            self.callees, self.lines
        )
    }

    fn grow(&mut self, steps: usize) {
        for _ in 0..steps {
            let last = self.values.len() - 1;
            let chosen = if self.random.below(4) == 0 {
                self.random.between(0, last)
            } else {
                last
            };
            let x = self.values[chosen].clone();
            let result = match self.random.below(23) {
                0..6 => Some(self.elementwise(&x)),
                6..13 => self.movement(&x),
                13..19 => self.sum(&x),
                19..22 => self.along_rows(&x),
                _ => self.control(&x),
            };
            self.values.extend(result);
        }
    }

    /// A size for one more dimension of an array that has `others` elements so far.
    pub fn size(&mut self, others: usize) -> usize {
        let room = (self.most_elements / others).max(1);
        self.random
            .pick(&SIZES[..SIZES.partition_point(|&size| size <= room)])
    }

    pub fn emit(
        &mut self,
        element: ElementType,
        dims: &[usize],
        bound: u64,
        operation: String,
    ) -> Value {
        self.names += 1;
        let value = Value {
            name: self.names,
            element,
            dims: dims.to_vec(),
            bound,
        };
        writeln!(self.lines, "  {value} = {} {operation}", value.shape()).unwrap();
        value
    }

    pub fn like(&mut self, x: &Value, dims: &[usize], operation: String) -> Value {
        self.emit(x.element, dims, x.bound, operation)
    }

    pub fn splat(&mut self, element: ElementType, dims: &[usize], number: u64) -> Value {
        let text = if element == Pred {
            (number % 2 == 1).to_string()
        } else {
            number.to_string()
        };
        let scalar = self.emit(element, &[], number, format!("constant({text})"));
        if dims.is_empty() {
            scalar
        } else {
            self.like(
                &scalar,
                dims,
                format!("broadcast({scalar}), dimensions={{}}"),
            )
        }
    }

    /// A new input or, where there can be none, a random array.
    pub fn fresh(&mut self, element: ElementType, dims: &[usize]) -> Value {
        match self.parameters {
            Some(number) if dims.is_empty() || self.random.below(8) > 0 => {
                self.parameters = Some(number + 1);
                self.emit(element, dims, INPUT_BOUND, format!("parameter({number})"))
            }
            _ if dims.is_empty() => self.splat(element, dims, 3),
            _ => {
                let dim = self.random.between(0, dims.len() - 1);
                let iota = self.emit(S32, dims, 0, format!("iota(), iota_dimension={dim}"));
                self.convert(&iota, element)
            }
        }
    }

    /// An earlier value of this shape, or a new one that may be broadcast.
    pub fn partner(&mut self, x: &Value) -> Value {
        let earlier: Vec<Value> = self
            .values
            .iter()
            .filter(|other| other.dims == x.dims)
            .cloned()
            .collect();
        if !earlier.is_empty() && self.random.below(2) == 0 {
            let other = self.random.pick(&earlier);
            return if other.element == x.element {
                other
            } else {
                self.convert(&other, x.element)
            };
        }
        let kept: Vec<usize> = (0..x.dims.len())
            .filter(|_| self.random.below(3) > 0)
            .collect();
        let part = self.fresh(x.element, &opentrn_hlo::pick(&x.dims, &kept));
        self.like(
            &part,
            &x.dims,
            format!("broadcast({part}), dimensions={{{}}}", list(&kept)),
        )
    }

    /// Keeps only the low bits on the way to a float.
    pub fn convert(&mut self, x: &Value, to: ElementType) -> Value {
        let mut x = x.clone();
        if to.is_float() && !(x.element.is_float() && x.bound <= 256) {
            let word = self.emit(S32, &x.dims, 0, format!("convert({x})"));
            let mask = self.splat(S32, &x.dims, 7);
            x = self.emit(S32, &x.dims, 7, format!("and({word}, {mask})"));
        }
        self.emit(to, &x.dims, x.bound, format!("convert({x})"))
    }

    /// `x`, made small if `growth` times its bound would be too large.
    pub fn within(&mut self, x: &Value, growth: u64) -> Value {
        if !x.element.is_float() || x.bound.saturating_mul(growth) <= LARGEST {
            return x.clone();
        }
        self.convert(
            &Value {
                bound: LARGEST,
                ..x.clone()
            },
            x.element,
        )
    }

    pub fn reducer(&mut self, op: &str, element: ElementType) -> String {
        let name = format!("{op}_{element}");
        if !self.callees.contains(&format!("\n{name} {{")) {
            let parameters = format!("a = {element}[] parameter(0)  b = {element}[] parameter(1)");
            writeln!(
                self.callees,
                "\n{name} {{ {parameters}  ROOT r = {element}[] {op}(a, b) }}"
            )
            .unwrap();
        }
        name
    }

    fn elementwise(&mut self, x: &Value) -> Value {
        let (x, y) = (self.within(x, 2048), self.partner(x));
        let y = self.within(&y, 2048);
        let [x, y] = if self.random.below(2) == 0 {
            [x, y]
        } else {
            [y, x]
        };
        let element = x.element;
        let dims = &x.dims[..];
        match self.random.below(10) {
            0 => {
                let to = self.random.pick(&TYPES);
                self.convert(&x, to)
            }
            1 if element.is_signed() || element.is_float() => {
                let op = self.random.pick(&["negate", "abs", "sign"]);
                self.like(&x, dims, format!("{op}({x})"))
            }
            1..4 => {
                let direction = self.random.pick(&["LT", "LE", "EQ", "NE", "GT", "GE"]);
                let test = self.emit(
                    Pred,
                    dims,
                    1,
                    format!("compare({x}, {y}), direction={direction}"),
                );
                let other = self.partner(&x);
                self.emit(
                    element,
                    dims,
                    x.bound.max(other.bound),
                    format!("select({test}, {x}, {other})"),
                )
            }
            _ => {
                let ops = [
                    "add", "subtract", "multiply", "maximum", "minimum", "and", "or", "xor",
                ];
                let op = self.random.pick(
                    &ops[if element == Pred {
                        5..8
                    } else {
                        0..if element.is_float() { 5 } else { 8 }
                    }],
                );
                let bound = if op == "multiply" {
                    x.bound.saturating_mul(y.bound)
                } else {
                    x.bound.saturating_add(y.bound)
                };
                self.emit(element, dims, bound, format!("{op}({x}, {y})"))
            }
        }
    }

    /// A computation of its own, whose lines `body` writes, ending with its root.
    pub fn callee(&mut self, body: impl FnOnce(&mut Graph)) -> String {
        let outer = (
            std::mem::take(&mut self.lines),
            std::mem::take(&mut self.values),
            self.parameters.take(),
        );
        body(self);
        self.names += 1;
        writeln!(self.callees, "c{} {{\n{}}}", self.names, self.lines).unwrap();
        (self.lines, self.values, self.parameters) = outer;
        format!("c{}", self.names)
    }

    /// Some steps from `x` to another small value of its shape.
    pub fn round_trip(&mut self, x: &Value) -> Value {
        self.values.push(x.clone());
        self.grow(3);
        let y = self.partner(x);
        let op = if x.element == Pred { "xor" } else { "add" };
        let sum = self.emit(x.element, &x.dims, LARGEST, format!("{op}({x}, {y})"));
        self.convert(&sum, x.element)
    }

    /// A loop or a branch, whose course depends on an input.
    fn control(&mut self, x: &Value) -> Option<Value> {
        self.parameters?;
        let x = &Value {
            bound: x.bound.max(7),
            ..x.clone()
        };
        let input = self.fresh(S32, &[]);
        let mask = self.splat(S32, &[], 3);
        let count = self.emit(S32, &[], 0, format!("and({input}, {mask})"));
        if self.random.below(2) == 0 {
            let branches = [0; 3].map(|_| {
                self.callee(|graph| {
                    let x = graph.like(x, &x.dims, "parameter(0)".into());
                    graph.round_trip(&x);
                })
            });
            let branches = format!("branch_computations={{{}}}", list(branches));
            return Some(self.like(
                x,
                &x.dims,
                format!("conditional({count}, {x}, {x}, {x}), {branches}"),
            ));
        }
        let state = format!("(s32[], {0}, {0})", x.shape());
        let start = format!(
            "  state = {state} parameter(0)\n  left = s32[] get-tuple-element(state), index=0\n"
        );
        let condition = self.callee(|graph| {
            graph.lines += &start;
            let zero = graph.splat(S32, &[], 0);
            graph.emit(Pred, &[], 1, format!("compare(left, {zero}), direction=GT"));
        });
        let body = self.callee(|graph| {
            graph.lines += &start;
            let [a, b] = [1, 2].map(|index| {
                graph.like(
                    x,
                    &x.dims,
                    format!("get-tuple-element(state), index={index}"),
                )
            });
            graph.values.push(b.clone());
            let next = graph.round_trip(&a);
            let one = graph.splat(S32, &[], 1);
            let left = graph.emit(S32, &[], 0, format!("subtract(left, {one})"));
            let other = graph.random.pick(&[a, b]);
            graph.lines += &format!("  next = {state} tuple({left}, {next}, {other})\n");
        });
        self.lines += &format!("  {count}_start = {state} tuple({count}, {x}, {x})\n");
        self.lines += &format!(
            "  {count}_end = {state} while({count}_start), condition={condition}, body={body}\n"
        );
        Some(self.like(
            x,
            &x.dims,
            format!("get-tuple-element({count}_end), index=1"),
        ))
    }
}
