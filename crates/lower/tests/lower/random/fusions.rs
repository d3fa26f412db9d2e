//! Random graphs over large values that matmuls make and sum: attention, its gradient, and much that
//! is only like them. Without an exponential, the values are small and whole, and so exact.

use std::fmt::Write;

use super::graph::list;
use crate::Random;

const ROWS: [usize; 7] = [1, 5, 64, 128, 130, 300, 520];
const LENGTHS: [usize; 7] = [40, 128, 300, 512, 700, 1100, 1664];
const WIDTHS: [usize; 5] = [1, 4, 16, 20, 130];
const MOST_POINTS: usize = 400_000;

/// An array whose dimensions have letters: `b` and `h` for batches, of which the keys `k` lack the
/// second, `q` for the rows, and `d` and `e` for widths.
#[derive(Clone)]
struct Array {
    name: String,
    letters: String,
}

struct Writer {
    random: Random,
    sizes: Vec<(char, usize)>,
    lines: String,
    parameters: usize,
}

impl Writer {
    fn shape(&self, element: &str, letters: &str) -> String {
        let size = |letter| self.sizes.iter().find(|it| it.0 == letter).unwrap().1;
        format!("{element}[{}]", list(letters.chars().map(size)))
    }

    fn emit(&mut self, element: &str, letters: &str, operation: String) -> Array {
        let name = format!("v{}", self.lines.len());
        let shape = self.shape(element, letters);
        writeln!(self.lines, "  {name} = {shape} {operation}").unwrap();
        let letters = letters.to_owned();
        Array { name, letters }
    }

    /// With its dimensions in any order.
    fn parameter(&mut self, element: &str, letters: &str) -> Array {
        let order = self.random.shuffled(letters.len()).into_iter();
        let letters: String = order.map(|n| letters.as_bytes()[n] as char).collect();
        self.parameters += 1;
        self.emit(
            element,
            &letters,
            format!("parameter({})", self.parameters - 1),
        )
    }

    /// Transposed and broadcast to these letters.
    fn over(&mut self, element: &str, x: &Array, letters: &str) -> Array {
        let own: String = letters
            .chars()
            .filter(|&it| x.letters.contains(it))
            .collect();
        let order = list(own.chars().map(|it| x.letters.find(it).unwrap()));
        let x = self.emit(
            element,
            &own,
            format!("transpose({}), dimensions={{{order}}}", x.name),
        );
        let places = list(own.chars().map(|it| letters.find(it).unwrap()));
        self.emit(
            element,
            letters,
            format!("broadcast({}), dimensions={{{places}}}", x.name),
        )
    }

    fn constant(&mut self, element: &str, value: &str, letters: &str) -> Array {
        let scalar = self.emit(element, "", format!("constant({value})"));
        self.over(element, &scalar, letters)
    }

    fn binary(&mut self, op: &str, a: &Array, b: &Array) -> Array {
        let b = self.over("f32", b, &a.letters);
        self.emit("f32", &a.letters, format!("{op}({}, {})", a.name, b.name))
    }

    fn with_constant(&mut self, op: &str, x: &Array, value: &str) -> Array {
        let constant = self.constant("f32", value, "");
        self.binary(op, x, &constant)
    }

    fn reduce(&mut self, op: &str, x: &Array) -> Array {
        let start = self.constant("f32", if op == "add" { "0" } else { "-inf" }, "");
        let place = x.letters.find('k').unwrap();
        let operands = format!("{}, {}", x.name, start.name);
        let operation = format!("reduce({operands}), dimensions={{{place}}}, to_apply={op}");
        self.emit("f32", &x.letters.replace('k', ""), operation)
    }

    /// With its operands in either order.
    fn dot(&mut self, mut operands: [Array; 2], summed: &str) -> Array {
        operands.rotate_left(self.random.below(2) as usize);
        let [a, b] = operands;
        let is_batch = |it: &char| b.letters.contains(*it) && !summed.contains(*it);
        let batch: String = a.letters.chars().filter(is_batch).collect();
        let is_free = |it: &char| !batch.contains(*it) && !summed.contains(*it);
        let free: String = a
            .letters
            .chars()
            .chain(b.letters.chars())
            .filter(is_free)
            .collect();
        let mut operation = format!("dot({}, {})", a.name, b.name);
        for (side, x) in [("lhs", &a), ("rhs", &b)] {
            for (kind, letters) in [("batch", &batch[..]), ("contracting", summed)] {
                let places = list(letters.chars().map(|it| x.letters.find(it).unwrap()));
                write!(operation, ", {side}_{kind}_dims={{{places}}}").unwrap();
            }
        }
        self.emit("f32", &(batch + &free), operation)
    }

    /// A test of the distance between row and key, of both ends of a window, or an input.
    fn mask(&mut self, letters: &str) -> Array {
        let kind = self.random.below(6);
        if kind == 0 {
            let own = self.random.pick(&["qk", "bk", "bhqk"]);
            let mask = self.parameter("pred", own);
            return self.over("pred", &mask, letters);
        }
        let [row, key] =
            [0, 1].map(|n| self.emit("s32", "qk", format!("iota(), iota_dimension={n}")));
        let distance = self.emit("s32", "qk", format!("subtract({}, {})", row.name, key.name));
        let mut mask: Option<Array> = None;
        for directions in [["GE", "GT"], ["LT", "LE"]]
            .iter()
            .take(1 + usize::from(kind == 1))
        {
            let is_upper = mask.is_some();
            let bound = self.random.pick(if is_upper {
                &[1, 100, 300]
            } else {
                &[0, 0, -400, 140][..]
            });
            let bound = self.constant("s32", &bound.to_string(), "qk");
            let direction = if kind == 2 {
                "LE"
            } else {
                self.random.pick(directions)
            };
            let operands = format!("{}, {}", distance.name, bound.name);
            let test = self.emit(
                "pred",
                "qk",
                format!("compare({operands}), direction={direction}"),
            );
            mask = Some(match mask {
                Some(mask) => self.emit("pred", "qk", format!("and({}, {})", mask.name, test.name)),
                None => test,
            });
        }
        self.over("pred", &mask.unwrap(), letters)
    }

    fn select(&mut self, mask: &Array, x: &Array, fill: &str) -> Array {
        let mask = self.over("pred", mask, &x.letters);
        let fill = self.constant("f32", fill, &x.letters);
        let operands = format!("{}, {}, {}", mask.name, x.name, fill.name);
        self.emit("f32", &x.letters, format!("select({operands})"))
    }

    /// Within -3 and 3, so that any type holds it and its sums stay exact.
    fn bounded(&mut self, x: &Array) -> Array {
        let x = self.with_constant("maximum", x, "-3");
        self.with_constant("minimum", &x, "3")
    }

    fn converted(&mut self, x: &Array, element: &str) -> Array {
        self.emit(element, &x.letters, format!("convert({})", x.name))
    }
}

pub fn generate(seed: u64) -> String {
    let mut random = Random(seed);
    let sizes = loop {
        let batches = [0, 1].map(|_| random.pick(&[1, 1, 2, 3]));
        let [rows, length] = [random.pick(&ROWS), random.pick(&LENGTHS)];
        let widths = [0, 1].map(|_| random.pick(&WIDTHS));
        let sizes = [batches[0], batches[1], rows, length, widths[0], widths[1]];
        if sizes[..4].iter().product::<usize>() <= MOST_POINTS {
            break "bhqkde".chars().zip(sizes).collect();
        }
    };
    let is_softmax = random.below(2) == 0;
    // Weights that are rounded to 16 bits would need a wider tolerance.
    let element = random.pick(&["f32", "bf16", "f16"][..if is_softmax { 1 } else { 3 }]);
    let mut w = Writer {
        random,
        sizes,
        lines: String::new(),
        parameters: 0,
    };
    let [queries, keys, values] = ["bhqd", "bkd", "bke"].map(|it| w.parameter(element, it));
    let mut scores = match w.random.below(6) {
        0 => w.parameter("f32", "bhqk"),
        _ => w.dot([queries.clone(), keys.clone()], "d"),
    };
    if w.random.below(3) == 0 {
        let letters = w.random.pick(&["k", "qk", "bhq", "hqk"]);
        let bias = w.parameter("f32", letters);
        scores = w.binary("add", &scores, &bias);
    }
    let mask = (w.random.below(4) > 0).then(|| w.mask(&scores.letters));
    let mut results = Vec::new();
    let weights = if is_softmax {
        scores = w.with_constant("multiply", &scores, "0.125");
        if let Some(mask) = &mask {
            let fill = w.random.pick(&["-1e30", "-inf", "-10000"]);
            scores = if fill != "-10000" && w.random.below(2) == 0 {
                let zeros = w.constant("f32", "0", &scores.letters);
                let added = w.select(mask, &zeros, fill);
                w.binary("add", &scores, &added)
            } else {
                w.select(mask, &scores, fill)
            };
        }
        let largest = w.reduce("maximum", &scores);
        let shifted = w.binary("subtract", &scores, &largest);
        let powers = w.emit(
            "f32",
            &shifted.letters,
            format!("exponential({})", shifted.name),
        );
        let total = w.reduce("add", &powers);
        results.extend((w.random.below(3) == 0).then(|| total.clone()));
        w.binary("divide", &powers, &total)
    } else {
        for _ in 0..w.random.below(3) {
            if let Some(mask) = &mask {
                let fill = w.random.pick(&["0", "2", "-3"]);
                scores = w.select(mask, &scores, fill);
            }
            scores = w.bounded(&scores);
            let op = w.random.pick(&["add", "maximum"]);
            let total = w.reduce(op, &scores);
            results.extend((w.random.below(3) == 0).then(|| total.clone()));
            let op = w.random.pick(&["subtract", "multiply", "minimum"]);
            scores = w.binary(op, &scores, &total);
        }
        w.bounded(&scores)
    };
    results.extend((w.random.below(8) == 0).then(|| weights.clone()));
    let narrow = w.converted(&weights, element);
    let mixed = w.dot([narrow.clone(), values.clone()], "k");
    results.push(mixed.clone());
    if w.random.below(2) == 0 {
        // As in a gradient. A reversal of the first result stands for the rest of a model.
        let mut pull = w.parameter("f32", "bhqe");
        if w.random.below(2) == 0 {
            let reversed = format!("reverse({}), dimensions={{1}}", mixed.name);
            let reversed = w.emit("f32", &mixed.letters, reversed);
            pull = w.binary("add", &pull, &reversed);
        }
        let pull = if is_softmax { pull } else { w.bounded(&pull) };
        let pull = w.converted(&pull, element);
        results.push(w.dot([narrow, pull.clone()], "hq"));
        let mut change = w.dot([pull, values], "e");
        let terms = w.binary("multiply", &change, &weights);
        let mean = w.reduce("add", &terms);
        change = w.binary("subtract", &change, &mean);
        change = if is_softmax {
            change
        } else {
            w.bounded(&change)
        };
        change = w.binary("multiply", &change, &weights);
        if let Some(mask) = mask.filter(|_| w.random.below(2) == 0) {
            change = w.select(&mask, &change, "0");
        }
        let change = w.converted(&change, element);
        results.push(w.dot([change.clone(), queries], "hq"));
        results.push(w.dot([change, keys], "k"));
    }
    let shapes = Vec::from_iter(results.iter().map(|it| w.shape("f32", &it.letters)));
    let names = Vec::from_iter(results.iter().map(|it| &it.name[..]));
    let reducers = ["add", "maximum"].map(|op| {
        let parameters = "  a = f32[] parameter(0)\n  b = f32[] parameter(1)";
        format!("{op} {{\n{parameters}\n  ROOT c = f32[] {op}(a, b)\n}}\n")
    });
    format!(
        "HloModule fusions\n{}ENTRY main {{\n{}  ROOT results = ({}) tuple({})\n}}\n",
        reducers.concat(),
        w.lines,
        shapes.join(", "),
        names.join(", ")
    )
}
