//! Random chains of matmuls that are large enough for panels, strips and stacks, in every layout.
//! The values are small and whole, so every sum is exact in any order.

use std::fmt::Write;

use super::graph::list;
use crate::Random;

const SIZES: [usize; 14] = [
    1, 1, 3, 16, 40, 64, 128, 130, 256, 384, 500, 640, 1100, 2304,
];
/// The multiplications of one matmul.
const MOST_WORK: usize = 12 << 20;
const MOST_ELEMENTS: usize = 300_000;

/// An array whose dimensions have letters.
#[derive(Clone)]
struct Array {
    name: String,
    dims: Vec<(char, usize)>,
}

impl Array {
    fn place(&self, letter: char) -> usize {
        self.dims.iter().position(|dim| dim.0 == letter).unwrap()
    }

    fn count(&self) -> usize {
        self.dims.iter().map(|dim| dim.1).product()
    }
}

struct Chain {
    random: Random,
    element: &'static str,
    lines: String,
    parameters: usize,
}

fn shape(element: &str, dims: &[(char, usize)]) -> String {
    format!("{element}[{}]", list(dims.iter().map(|dim| dim.1)))
}

impl Chain {
    fn emit(&mut self, element: &str, dims: &[(char, usize)], operation: String) -> Array {
        let name = format!("v{}", self.lines.len());
        writeln!(
            self.lines,
            "  {name} = {} {operation}",
            shape(element, dims)
        )
        .unwrap();
        let dims = dims.to_vec();
        Array { name, dims }
    }

    /// With its dimensions in any order.
    fn parameter(&mut self, element: &str, dims: &[(char, usize)]) -> Array {
        let dims = Vec::from_iter(
            self.random
                .shuffled(dims.len())
                .into_iter()
                .map(|n| dims[n]),
        );
        self.parameters += 1;
        self.emit(
            element,
            &dims,
            format!("parameter({})", self.parameters - 1),
        )
    }

    fn clamped(&mut self, element: &str, x: &Array, bound: i32) -> Array {
        let [low, high] =
            [-bound, bound].map(|it| self.emit(element, &[], format!("constant({it})")).name);
        self.emit(
            element,
            &x.dims,
            format!("clamp({low}, {}, {high})", x.name),
        )
    }

    /// `x` with a vector that runs along one of its dimensions.
    fn with_vector(&mut self, op: &str, element: &str, x: &Array, place: usize) -> Array {
        let vector = self.parameter(element, &x.dims[place..=place]);
        let vector = self.clamped(element, &vector, 2).name;
        let all = self.emit(
            element,
            &x.dims,
            format!("broadcast({vector}), dimensions={{{place}}}"),
        );
        self.emit(element, &x.dims, format!("{op}({}, {})", x.name, all.name))
    }

    fn weights(&mut self, dims: &[(char, usize)]) -> Array {
        let element = self.element;
        let narrow = self
            .random
            .pick(&["f8e4m3fn", "f8e4m3", "f8e5m2", "f8e3m4"]);
        let stored = self
            .random
            .pick(&[element, element, element, "s8", "bf16", narrow]);
        let weights = self.parameter(stored, dims);
        let wide = self.emit(element, &weights.dims, format!("convert({})", weights.name));
        if !stored.contains('8') || self.random.below(3) == 0 {
            return wide;
        }
        let place = self.random.between(0, dims.len() - 1);
        self.with_vector("multiply", element, &wide, place)
    }

    /// Sums over `depth`, and gives a new dimension the letter `made`. The result is in fp32.
    fn matmul(&mut self, x: &Array, depth: char, made: char) -> Array {
        let summed = x.dims[x.place(depth)];
        let batch = x
            .dims
            .iter()
            .find(|dim| dim.0 == 'b' && self.random.below(3) > 0)
            .copied();
        let shared = summed.1 * batch.map_or(1, |dim| dim.1);
        let most = (MOST_WORK / x.count()).min(MOST_ELEMENTS / shared.max(x.count() / summed.1));
        let size = self
            .random
            .pick(&SIZES[..SIZES.partition_point(|&it| it <= most.max(1))]);
        let weights = self.weights(&[&[summed, (made, size)], batch.as_slice()].concat());
        let mut operands = [x, &weights];
        operands.rotate_left(self.random.between(0, 1));
        let free = operands
            .iter()
            .flat_map(|it| &it.dims)
            .filter(|&&dim| dim != summed && Some(dim) != batch);
        let dims: Vec<_> = batch.iter().chain(free).copied().collect();
        let attributes = ["lhs", "rhs"].into_iter().zip(operands).map(|(side, it)| {
            let batch = list(batch.map(|dim| it.place(dim.0)));
            format!(
                "{side}_contracting_dims={{{}}}, {side}_batch_dims={{{batch}}}",
                it.place(depth)
            )
        });
        let names = list(operands.map(|it| &it.name));
        let sum = self.emit("f32", &dims, format!("dot({names}), {}", list(attributes)));
        match self.random.between(0, dims.len()) {
            place if place < dims.len() => self.with_vector("add", "f32", &sum, place),
            _ => sum,
        }
    }
}

pub fn generate(seed: u64) -> String {
    let mut random = Random(seed);
    let element = random.pick(&["bf16", "bf16", "f16", "f32"]);
    let mut dims = Vec::from_iter((random.below(3) == 0).then(|| ('b', random.pick(&[2, 5, 16]))));
    for letter in ['k', 'm'] {
        let most = MOST_ELEMENTS / dims.iter().map(|dim| dim.1).product::<usize>();
        dims.push((
            letter,
            random.pick(&SIZES[..SIZES.partition_point(|&it| it <= most)]),
        ));
    }
    let mut chain = Chain {
        random,
        element,
        lines: String::new(),
        parameters: 0,
    };
    let x = chain.parameter(element, &dims);
    let mut results = vec![chain.matmul(&x, 'k', 'n')];
    if chain.random.below(2) == 0 {
        results.push(chain.matmul(&x, 'k', 'n'));
    }
    if chain.random.below(2) == 0 {
        let first = chain.clamped("f32", &results.remove(0), 8);
        let first = chain.emit(element, &first.dims, format!("convert({})", first.name));
        let depth = chain.random.pick(&['n', 'n', 'm']);
        results.push(chain.matmul(&first, depth, 'o'));
    }
    let shapes = list(results.iter().map(|it| shape("f32", &it.dims)));
    let names = list(results.iter().map(|it| &it.name));
    let lines = chain.lines;
    format!(
        "HloModule matmuls{seed}\nENTRY main {{\n{lines}  ROOT all = ({shapes}) tuple({names})\n}}\n"
    )
}
