//! Random modules that read and write parts of arrays at run-time places: in loops and branches, in
//! layers that repeat, and in inputs that are updated in place.

use opentrn_hlo::ElementType::{self, *};

use opentrn_backend::ir::Chip;
use opentrn_lower::passes::roll::Thresholds;

use super::check_all;
use super::graph::{Graph, Value, list};

/// Makes a loop of whatever repeats, however small it is.
pub const ALWAYS_ROLLED: Thresholds = Thresholds { round: 1, saved: 0 };
const MOST_ELEMENTS: usize = 8000;

const TYPES: [ElementType; 7] = [F32, F32, F32, Bf16, S32, U16, S64];
/// Loops that are written out, that become calls, and that count in registers, with and without
/// rounds left over.
const ROUNDS: [usize; 8] = [0, 1, 3, 40, 67, 96, 131, 200];

/// A loop's or a branch's view of the arrays that the actions work on.
#[derive(Clone)]
struct State {
    counter: Value,
    /// A number that no loop changes.
    fixed: Value,
    /// All of one shape. The last is never written.
    tables: Vec<Value>,
    /// In the shape of a window of a table.
    part: Value,
}

impl State {
    fn all(&self) -> Vec<Value> {
        let ends = [&self.counter, &self.fixed, &self.part].map(Value::clone);
        [&ends[..], &self.tables].concat()
    }

    fn shape(&self) -> String {
        format!("({})", list(self.all().iter().map(Value::shape)))
    }
}

impl Graph {
    fn number(&mut self, value: i64) -> Value {
        self.emit(S32, &[], 0, format!("constant({value})"))
    }

    fn with_number(&mut self, op: &str, x: &Value, value: i64) -> Value {
        let value = self.number(value);
        self.emit(S32, &[], 0, format!("{op}({x}, {value})"))
    }

    /// A name for a tuple.
    fn tuple(&mut self, shape: &str, operation: &str) -> String {
        let name = format!("{}_tuple", self.number(0));
        self.lines += &format!("  {name} = {shape} {operation}\n");
        name
    }

    fn packed(&mut self, state: &State) -> String {
        self.tuple(&state.shape(), &format!("tuple({})", list(state.all())))
    }

    fn unpacked(&mut self, like: &State, operation: &str) -> State {
        let tuple = self.tuple(&like.shape(), operation);
        let part = |(n, x): (usize, Value)| {
            self.like(
                &x,
                &x.dims,
                format!("get-tuple-element({tuple}), index={n}"),
            )
        };
        let all = Vec::from_iter(like.all().into_iter().enumerate().map(part));
        State {
            counter: all[0].clone(),
            fixed: all[1].clone(),
            part: all[2].clone(),
            tables: all[3..].to_vec(),
        }
    }

    /// It may be out of range on either side.
    fn start(&mut self, counter: &Value, size: usize) -> Value {
        let small = self.random.between(0, 3) as i64;
        match self.random.below(7) {
            0 => self.number(small - 1),
            1 | 2 => counter.clone(),
            3 => self.with_number("add", counter, small - 2),
            4 => self.with_number("multiply", counter, small),
            5 => {
                let last = self.number(size as i64 - 1);
                self.emit(S32, &[], 0, format!("subtract({last}, {counter})"))
            }
            _ => self.with_number("remainder", counter, size as i64 + 1),
        }
    }

    fn starts(&mut self, state: &State) -> Vec<Value> {
        let sizes = state.tables[0].dims.iter();
        sizes
            .map(|&size| self.start(&state.counter, size))
            .collect()
    }

    fn read(&mut self, state: &State, table: &Value) -> Value {
        let dims = &state.part.dims;
        let mut table = table.clone();
        if self.random.below(6) == 0 {
            table = self.like(
                &table,
                &table.dims,
                format!("reverse({table}), dimensions={{0}}"),
            );
        }
        // A window on a window.
        for sizes in [
            dims.iter()
                .zip(&table.dims)
                .map(|(a, b)| a.midpoint(*b))
                .collect(),
            dims.clone(),
        ] {
            if sizes == *dims || self.random.below(4) == 0 {
                let starts = list(self.starts(state));
                let sizes_text = format!("dynamic_slice_sizes={{{}}}", list(&sizes));
                table = self.like(
                    &table,
                    &sizes,
                    format!("dynamic-slice({table}, {starts}), {sizes_text}"),
                );
            }
        }
        table
    }

    fn write(&mut self, state: &State, table: &Value, part: &Value) -> Value {
        let starts = list(self.starts(state));
        let operation = format!("dynamic-update-slice({table}, {part}, {starts})");
        self.like(table, &table.dims, operation)
    }

    /// Puts copies of the part, which do not overlap, down the first dimension. Some may be
    /// dropped.
    fn scatter_rows(&mut self, state: &State, table: &Value) -> Value {
        let part = &state.part;
        let count = self.random.between(1, 3);
        let first = self.start(&state.counter, table.dims[0]);
        let apart = self.splat(S32, &[count, 1], part.dims[0] as u64 + 1);
        let mut rows = self.emit(S32, &[count, 1], 0, "iota(), iota_dimension=0".into());
        rows = self.like(&rows, &[count, 1], format!("multiply({rows}, {apart})"));
        let first = self.like(
            &rows,
            &[count, 1],
            format!("broadcast({first}), dimensions={{}}"),
        );
        rows = self.like(&rows, &[count, 1], format!("add({rows}, {first})"));
        let inner = list(1..=part.dims.len());
        let operation = format!("broadcast({part}), dimensions={{{inner}}}");
        let updates = self.like(part, &[&[count], &part.dims[..]].concat(), operation);
        let replace = self.callee(|graph| {
            (0..2).for_each(|n| _ = graph.emit(part.element, &[], 0, format!("parameter({n})")));
        });
        let dims = format!(
            "update_window_dims={{{inner}}}, inserted_window_dims={{}}, \
             scatter_dims_to_operand_dims={{0}}, index_vector_dim=1"
        );
        let operation = format!("scatter({table}, {rows}, {updates}), {dims}, to_apply={replace}");
        self.like(table, &table.dims, operation)
    }

    /// Gathers, from a window, the rows that the part has.
    fn gather_rows(&mut self, state: &State, table: &Value) -> Value {
        let window = self.read(state, table);
        let dims = &window.dims;
        let rows = self.emit(S32, &[dims[0], 1], 0, "iota(), iota_dimension=0".into());
        let rows = self.like(&rows, &rows.dims, format!("multiply({rows}, {rows})"));
        let operation = format!(
            "gather({window}, {rows}), offset_dims={{{}}}, collapsed_slice_dims={{0}}, \
             start_index_map={{0}}, index_vector_dim=1, slice_sizes={{{}}}",
            list(1..dims.len()),
            list([&[1], &dims[1..]].concat())
        );
        self.like(&window, dims, operation)
    }

    /// `depth` bounds the nesting of loops and branches.
    fn act(&mut self, mut state: State, depth: usize) -> State {
        for _ in 0..self.random.between(1, 4) {
            let target = self.random.between(0, state.tables.len() - 2);
            let table = state.tables[target].clone();
            let source = self.random.pick(&state.tables);
            match self.random.below(if depth > 0 { 12 } else { 9 }) {
                0 | 1 => {
                    let window = self.read(&state, &source);
                    self.values = vec![state.part.clone()];
                    state.part = self.round_trip(&window);
                }
                2 | 3 => state.tables[target] = self.write(&state, &table, &state.part),
                4 => {
                    // The old array is read after it has been updated.
                    let first = self.read(&state, &table);
                    let updated = self.write(&state, &table, &first);
                    let second = self.read(&state, &table);
                    state.tables[target] = self.write(&state, &updated, &second);
                }
                5 => state.tables[target] = self.scatter_rows(&state, &table),
                6 => state.part = self.gather_rows(&state, &source),
                7 => state.part = self.read(&state, &source),
                8 => state.tables.swap(0, target),
                9 | 10 => state = self.branch(&state, depth - 1),
                _ => {
                    let rounds = self.random.pick(&ROUNDS[..4]);
                    state = self.repeat(&state, rounds, 0);
                }
            }
        }
        state
    }

    /// On the counter, or on what no loop changes. A branch may begin with another.
    fn branch(&mut self, state: &State, depth: usize) -> State {
        let source = self.random.pick(&[&state.counter, &state.fixed]);
        let shift = self.random.below(3) as i64;
        let shifted = self.with_number("add", source, shift);
        let selector = self.with_number("remainder", &shifted, 3);
        let branches = [0; 3].map(|_| {
            self.callee(|graph| {
                let mut inner = graph.unpacked(state, "parameter(0)");
                if depth > 0 && graph.random.below(2) == 0 {
                    inner = graph.branch(&inner, depth - 1);
                }
                if graph.random.below(3) > 0 {
                    inner = graph.act(inner, depth.saturating_sub(1));
                }
                graph.packed(&inner);
            })
        });
        let x = self.packed(state);
        let branches = format!("branch_computations={{{}}}", list(branches));
        let operation = format!("conditional({selector}, {x}, {x}, {x}), {branches}");
        State {
            fixed: state.fixed.clone(),
            ..self.unpacked(state, &operation)
        }
    }

    /// Counts up or down, from a constant or from the counter at hand.
    fn repeat(&mut self, state: &State, rounds: usize, depth: usize) -> State {
        let rounds = rounds as i64;
        let (first, step, direction, bound) = self.random.pick(&[
            (0, 1, "LT", rounds),
            (0, 1, "LT", rounds),
            (1, 2, "LE", 2 * rounds),
            (rounds - 1, -1, "GE", 0),
            (-2, 1, "NE", rounds - 2),
        ]);
        let condition = self.callee(|graph| {
            let counter = graph.unpacked(state, "parameter(0)").counter;
            let bound = graph.number(bound);
            let operation = format!("compare({counter}, {bound}), direction={direction}");
            graph.emit(Pred, &[], 1, operation);
        });
        let body = self.callee(|graph| {
            let mut inner = graph.unpacked(state, "parameter(0)");
            let counter = graph.with_number("add", &inner.counter, step);
            let fixed = inner.fixed.clone();
            if depth > 1 {
                inner = graph.branch(&inner, 1);
            }
            let next = graph.act(inner, depth.min(1));
            graph.packed(&State {
                counter,
                fixed,
                ..next
            });
        });
        let counter = match self.random.below(4) {
            0 => {
                let unknown = self.with_number("and", &state.counter, 1);
                let unknown = self.with_number("multiply", &unknown, -step);
                self.with_number("add", &unknown, first)
            }
            _ => self.number(first),
        };
        let start = self.packed(&State {
            counter,
            ..state.clone()
        });
        let last = self.unpacked(
            state,
            &format!("while({start}), condition={condition}, body={body}"),
        );
        State {
            counter: state.counter.clone(),
            ..last
        }
    }

    /// Puts the part in one layer's share of a cache for all, and takes another from there.
    fn exchange_with_cache(&mut self, cache: &Value, layer: usize, state: &mut State) -> Value {
        let part = state.part.clone();
        let dims = [&[1, 1], &part.dims[..]].concat();
        let starts = |graph: &mut Graph| {
            let mut starts = vec![graph.number(layer as i64), graph.start(&state.counter, 3)];
            starts.extend(vec![graph.number(0); part.dims.len()]);
            list(starts)
        };
        let row = self.like(&part, &dims, format!("reshape({part})"));
        let operation = format!("dynamic-update-slice({cache}, {row}, {})", starts(self));
        let cache = self.like(cache, &cache.dims, operation);
        let sizes = format!("dynamic_slice_sizes={{{}}}", list(&dims));
        let operation = format!("dynamic-slice({cache}, {}), {sizes}", starts(self));
        let row = self.like(&part, &dims, operation);
        state.part = self.like(&part, &part.dims, format!("reshape({row})"));
        cache
    }

    /// A new input, and its number.
    fn input(&mut self, element: ElementType, dims: &[usize]) -> (Value, usize) {
        let number = self.parameters.expect("in the entry computation");
        self.parameters = Some(number + 1);
        (
            self.emit(element, dims, 7, format!("parameter({number})")),
            number,
        )
    }

    /// Inputs, and the numbers of those that are tables.
    fn first_state(&mut self) -> (State, Vec<usize>) {
        let element = self.random.pick(&TYPES);
        let mut whole = vec![self.random.pick(&[5, 70, 210])];
        for _ in 0..self.random.between(0, 2) {
            whole.push(self.size(whole.iter().product()));
        }
        let mut sizes = vec![self.random.between(1, 2)];
        for &size in &whole[1..] {
            let some = self.random.between(1, size);
            sizes.push(self.random.pick(&[size, size, some]));
        }
        let (tables, numbers) = (0..3).map(|_| self.input(element, &whole)).unzip();
        let (seed, _) = self.input(S32, &[]);
        let state = State {
            counter: self.with_number("remainder", &seed, whole[0] as i64 + 3),
            fixed: self.with_number("and", &seed, 255),
            tables,
            part: self.input(element, &sizes).0,
        };
        (state, numbers)
    }
}

/// Some results update the inputs that `aliased` names for them.
fn module(mut graph: Graph, seed: u64, results: &[Value], aliased: &[usize]) -> String {
    let is_donated = graph.random.below(3) > 0;
    let pairs = aliased.iter().enumerate().filter(|_| is_donated);
    let pairs = pairs.map(|(output, input)| format!("{{{output}}}: ({input}, {{}}, may-alias)"));
    graph.finish(
        seed,
        results,
        &format!(", input_output_alias={{{}}}", list(pairs)),
    )
}

fn with_loops(seed: u64) -> String {
    let mut graph = Graph::new(seed, MOST_ELEMENTS);
    let (mut state, numbers) = graph.first_state();
    if !seed.is_multiple_of(5) {
        let rounds = graph.random.pick(&ROUNDS);
        state = graph.repeat(&state, rounds, 1 + usize::from(seed.is_multiple_of(3)));
    }
    state = graph.act(state, 1);
    let results = [&state.tables[..2], &[state.part]].concat();
    module(graph, seed, &results, &numbers[..2])
}

/// Each layer has a cache and weights of its own, and may take a slice of an array that all share.
fn with_layers(seed: u64) -> String {
    let mut graph = Graph::new(seed, MOST_ELEMENTS);
    let (mut state, _) = graph.first_state();
    let layers = graph.random.between(3, 6);
    let dims = state.part.dims.clone();
    let (stacked, _) = graph.input(state.part.element, &[&[layers], &dims[..]].concat());
    let mut caches = Vec::new();
    let mut numbers = Vec::new();
    let mut saved = Vec::new();
    let (mut common, common_number) =
        graph.input(stacked.element, &[&[layers, 3], &dims[..]].concat());
    let layer_seed = graph.random.next();
    for layer in 0..layers {
        graph.random.0 = layer_seed;
        let (cache, number) = graph.input(state.part.element, &state.tables[0].dims);
        let ranges = dims.iter().map(|size| format!("[0:{size}]"));
        let ranges = format!("[{layer}:{}],{}", layer + 1, list(ranges));
        let operation = format!("slice({stacked}), slice={{{ranges}}}");
        let own = graph.like(&stacked, &[&[1], &dims[..]].concat(), operation);
        graph.values = vec![graph.like(&own, &dims, format!("reshape({own})"))];
        state.part = graph.round_trip(&state.part);
        if graph.random.below(2) == 0 {
            common = graph.exchange_with_cache(&common, layer, &mut state);
        }
        saved.extend((graph.random.below(2) == 0).then(|| state.part.clone()));
        state.tables = vec![cache, state.tables[state.tables.len() - 1].clone()];
        let last = state.part.clone();
        state = graph.act(state, (seed % 2) as usize);
        graph.values = vec![state.part.clone()];
        state.part = graph.round_trip(&last);
        caches.push(state.tables[0].clone());
        numbers.push(number);
    }
    // As in a backward pass.
    for value in saved.iter().rev() {
        let operation = format!("maximum({}, {value})", state.part);
        state.part = graph.like(value, &dims, operation);
    }
    caches.extend([common, state.part]);
    numbers.push(common_number);
    module(graph, seed, &caches, &numbers)
}

#[test]
fn loops_match_the_evaluator() {
    check_all("loops", 40, false, with_loops);
}

#[test]
fn loops_on_two_cores_match_the_evaluator() {
    check_all("split_loops", 20, true, with_loops);
}

#[test]
fn layers_match_the_evaluator() {
    check_all("layers", 40, false, with_layers);
}

#[test]
fn layers_on_two_cores_match_the_evaluator() {
    check_all("split_layers", 20, true, with_layers);
}

/// Otherwise the tests of layers would say nothing of loops.
#[test]
fn most_layers_become_a_loop() {
    let options = opentrn_lower::Options {
        roll: ALWAYS_ROLLED,
        ..Default::default()
    };
    let is_rolled = |&seed: &u64| {
        let module = opentrn_hlo::parse(&with_layers(seed)).unwrap();
        let lowered = opentrn_lower::lower(&module, &Chip::ALL[1], &options, &mut |_, _| {});
        lowered.unwrap().module.to_string().contains(" = argument ")
    };
    let rolled = (0..40).step_by(2).filter(is_rolled).count();
    assert!(rolled >= 12, "only {rolled} of 20");
}
