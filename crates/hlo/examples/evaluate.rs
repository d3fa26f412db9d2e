//! Drives the readers, the printer and the evaluator for `tests/compiler/test_evaluator.py`.
//!
//! Each line of standard input names an HLO file X. The inputs' bytes are read from `X.in`, the
//! outputs' bytes go to `X.out` and the printed module to `X.printed`. The answer is one line:
//! `ok`, or the error.

use std::error::Error;
use std::{fs, io};

use opentrn_hlo::{Literal, eval};

fn evaluate(path: &str) -> Result<(), Box<dyn Error>> {
    let module = opentrn_hlo::read(&fs::read(path)?)?;
    fs::write(format!("{path}.printed"), module.to_string())?;
    let bytes = fs::read(format!("{path}.in"))?;
    let mut rest = &bytes[..];
    let mut inputs = Vec::new();
    for port in module.inputs() {
        let data = rest
            .split_off(..port.shape.bytes())
            .ok_or("the inputs are too short")?;
        inputs.push(Literal::from_slice(port.shape, data));
    }
    let outputs = eval::evaluate(&module, &inputs)?;
    Ok(fs::write(
        format!("{path}.out"),
        outputs
            .iter()
            .map(Literal::bytes)
            .collect::<Vec<_>>()
            .concat(),
    )?)
}

fn main() {
    for path in io::stdin().lines().map_while(Result::ok) {
        println!(
            "{}",
            evaluate(&path).map_or_else(
                |error| error.to_string().replace('\n', " "),
                |()| "ok".to_owned()
            )
        );
    }
}
