//! Element-wise arithmetic.

use opentrn_backend::ir::{Function, Op};
use opentrn_isa::AluOp::{self, *};
use opentrn_isa::rules::is_bitwise;
use opentrn_isa::{Engine, Generation, Reverse};

use super::Activation;
use crate::types::{self, DType};
use crate::{Result, Tensor, Trace, Value, check};

/// An operator with its operand.
#[derive(Clone, Debug)]
pub struct AluStage<'a> {
    pub op: AluOp,
    pub operand: Value<'a>,
    /// Whether the operand is on the left.
    pub is_reversed: bool,
}

/// What a kernel may name as the operator of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepOperator {
    Alu(AluOp),
    Reciprocal,
}

impl<'a> AluStage<'a> {
    pub fn new(op: AluOp, operand: Value<'a>) -> AluStage<'a> {
        AluStage {
            op,
            operand,
            is_reversed: false,
        }
    }

    pub fn none() -> AluStage<'a> {
        AluStage::new(Bypass, Value::integer(0))
    }

    fn is_some(&self) -> bool {
        self.op != Bypass
    }
}

/// The operator's exact form on 32-bit integers, if it has one.
fn on_words(op: AluOp, is_signed: bool) -> Option<AluOp> {
    let [signed, unsigned] = match op {
        Add => [AddInt; 2],
        Subtract => [SubtractInt; 2],
        Multiply => [MultiplyInt; 2],
        Eq => [EqInt; 2],
        Ne => [NeInt; 2],
        Max => [MaxInt, MaxUint],
        Min => [MinInt, MinUint],
        Gt => [GtInt, GtUint],
        Ge => [GeInt, GeUint],
        Lt => [LtInt, LtUint],
        Le => [LeInt, LeUint],
        _ => return None,
    };
    Some(if is_signed { signed } else { unsigned })
}

/// Whether it is address arithmetic, the only kind with a scalar that the vendor's compiler keeps
/// out of fp32. The three forms are those of GrigoryEvko/crucible-notes, on `tensor_scalar_addr`.
fn is_exact(dst: &Tensor, data: &Tensor, steps: [&AluStage; 2]) -> bool {
    let has_the_form = matches!(
        (data.dtype, dst.dtype, steps.map(|step| step.op)),
        (
            DType::I32,
            DType::I32,
            [Multiply, Bypass | Add] | [Bypass, Multiply]
        ) | (DType::U32, DType::U8, [Subtract, Lt])
    );
    let is_a_word = |step: &&AluStage| step.operand.number().is_some_and(|n| n.fits_a_word());
    let mut used = steps.iter().filter(|step| step.is_some());
    has_the_form && dst.in_sbuf() && data.in_sbuf() && used.all(is_a_word)
}

impl Trace {
    pub fn tensor_tensor(
        &mut self,
        dst: &Tensor,
        data1: &Tensor,
        data2: &Tensor,
        op: AluOp,
        engine: Option<Engine>,
    ) -> Result<()> {
        check::elementwise(named![dst, data1, data2])?;
        check::not_both_in_psum(named![data1, data2])?;
        check::not_listed(named![data2])?;
        check::lists(dst, engine, named![data1])?;
        ensure!(
            op != Pow || engine != Some(Engine::Dve),
            "nl.power runs only on the GpSimd Engine"
        );
        if op == Pow || engine == Some(Engine::Pool) {
            check::on_gpsimd(named![dst, data1, data2])?;
        }
        self.combine(dst, data1, data2, op, engine)
    }

    /// `tensor_tensor` on operands that suit it. On 32-bit integers in SBUF it is exact.
    pub fn combine(
        &mut self,
        dst: &Tensor,
        data1: &Tensor,
        data2: &Tensor,
        mut op: AluOp,
        mut engine: Option<Engine>,
    ) -> Result<()> {
        let operands = [dst, data1, data2];
        if is_bitwise(op) {
            check::bitwise(named![dst, data1, data2])?;
            engine = Some(Engine::Dve);
        } else if operands.iter().all(|tile| types::is_word(tile.dtype)) {
            let is_signed = data1.dtype == DType::I32 || data2.dtype == DType::I32;
            let on_gpsimd =
                engine != Some(Engine::Dve) && operands.iter().all(|tile| tile.in_sbuf());
            if let Some(exact) = on_words(op, is_signed).filter(|_| on_gpsimd) {
                if !self.is_at_least(exact.since()) {
                    return self.compare_words(dst, data1, data2, op);
                }
                op = exact;
                engine = Some(Engine::Pool);
            }
        } else {
            self.numeric(&operands)?;
        }
        let [a, b] = self.sources(data1, data2, 3)?;
        let dst = self.target(dst, 3)?;
        self.emit(
            Op::TensorTensor { op, dst, a, b },
            engine.filter(|_| op != Pow),
        )
    }

    /// An exact comparison, `max` or `min` of 32-bit integers, on the chip whose GpSimd Engine only
    /// adds, subtracts and multiplies them.
    fn compare_words(&mut self, dst: &Tensor, a: &Tensor, b: &Tensor, op: AluOp) -> Result<()> {
        let partition = a.first_partition();
        let gap = self.tile(&a.shape(), DType::F32, partition)?;
        let wrapped = self.tile(&a.shape(), DType::I32, partition)?;
        // The difference in fp32 has the right sign unless it is zero, and then the exact one is too
        // small to wrap.
        self.combine(&gap, a, b, Subtract, None)?;
        self.combine(&wrapped, a, b, Subtract, None)?;
        let magnify = AluStage::new(Multiply, Value::float(2f64.powi(32)));
        self.three_operands(
            false,
            &gap,
            &gap,
            magnify,
            &wrapped,
            AluStage::new(Add, Value::None),
        )?;
        let against_zero = |op| AluStage::new(op, Value::float(0.0));
        if !matches!(op, Max | Min) {
            return self.apply(dst, &gap, against_zero(op), AluStage::none(), None);
        }
        let chosen = self.copied(&b.recast(a.dtype)?, None, Some(partition))?;
        let takes_a = self.tile(&a.shape(), DType::U8, partition)?;
        let test = against_zero(if op == Max { Gt } else { Lt });
        self.apply(&takes_a, &gap, test, AluStage::none(), None)?;
        let choose = Op::CopyPredicated {
            predicate: self.source(&takes_a, 3)?,
            src: self.source(a, 3)?,
            dst: self.updated(&chosen, 3)?,
        };
        self.emit(choose, None)?;
        self.copy(dst, &chosen.recast(dst.dtype)?, None)
    }

    /// The step that the parameter `name` asks for. An operator of one operand gets a second.
    pub fn step<'a>(
        &self,
        name: &str,
        operator: StepOperator,
        operand: Value<'a>,
        is_reversed: bool,
    ) -> Result<AluStage<'a>> {
        let (spelling, step) = match operator {
            StepOperator::Reciprocal => {
                let step = AluStage {
                    is_reversed: true,
                    ..AluStage::new(Divide, Value::float(1.0))
                };
                ("reciprocal", step)
            }
            StepOperator::Alu(Relu) => ("relu", AluStage::new(Max, Value::float(0.0))),
            StepOperator::Alu(op @ (Abs | Square | Rsqrt)) => {
                (op.name(), AluStage::new(op, Value::integer(0)))
            }
            StepOperator::Alu(op @ (Not | Bypass)) => {
                return Ok(AluStage::new(op, Value::integer(0)));
            }
            StepOperator::Alu(op) => {
                return Ok(AluStage {
                    op,
                    operand,
                    is_reversed,
                });
            }
        };
        if let StepOperator::Alu(op) = operator {
            self.needs(op.since(), format_args!("nl.{spelling} as `{name}`"))?;
        }
        ensure!(
            operand.is_none() || operand.number().is_some_and(|number| number.value == 0.0),
            "nl.{spelling} takes no operand, so that of `{name}` must be None or 0"
        );
        Ok(step)
    }

    pub fn tensor_scalar(
        &mut self,
        dst: &Tensor,
        data: &Tensor,
        first: AluStage,
        second: AluStage,
        mut engine: Option<Engine>,
    ) -> Result<()> {
        check::elementwise(named![dst, data])?;
        let steps = [&first, &second];
        let ops = steps.map(|step| step.op);
        let may_use = |wanted| engine.is_none_or(|chosen| chosen == wanted);
        ensure!(
            may_use(Engine::Dve) || !is_bitwise(first.op),
            "bitwise operators run only on the Vector Engine"
        );
        for (number, step) in steps.iter().enumerate() {
            if let Some(column) = step.operand.tensor() {
                ensure!(
                    is_bitwise(step.op) || column.dtype == DType::F32,
                    "`operand{number}` is {}, but an arithmetic operator's operand must be float32",
                    column.type_name()
                );
            }
        }
        check::lists(dst, engine, named![data])?;
        let is_exact = may_use(Engine::Pool) && is_exact(dst, data, steps);
        ensure!(
            !is_exact || !(dst.is_listed() || data.is_listed()),
            "exact arithmetic on 32-bit integers cannot use `.indirect()`; choose the Vector \
             Engine for fp32"
        );
        let only_on_gpsimd = ops.contains(&Pow) || ops.contains(&Rsqrt);
        ensure!(
            !only_on_gpsimd || may_use(Engine::Pool),
            "nl.rsqrt and nl.power run only on the GpSimd Engine; nisa.activation has an rsqrt too"
        );
        if only_on_gpsimd || engine == Some(Engine::Pool) {
            ensure!(
                only_on_gpsimd || is_exact,
                "the GpSimd Engine can be chosen only for nl.rsqrt, nl.power and the exact \
                 `int32 * number + number`"
            );
            check::on_gpsimd(named![dst, data])?;
            engine = Some(Engine::Pool);
        } else if engine == Some(Engine::Act) {
            if matches!(ops, [Multiply, Add | Bypass] | [Add, Bypass]) {
                return self.scale_and_shift(dst, data, first, second);
            }
            let what = format_args!("`op0` and `op1` in this form on the Scalar Engine");
            self.needs(Generation::Trn3, what)?;
            engine = Some(Engine::Dve);
        }
        self.apply(dst, data, first, second, engine)
    }

    /// The forms of `tensor_scalar` that the Scalar Engine has, as an activation.
    fn scale_and_shift(
        &mut self,
        dst: &Tensor,
        data: &Tensor,
        first: AluStage,
        second: AluStage,
    ) -> Result<()> {
        for (name, step) in [("operand0", &first), ("operand1", &second)] {
            if let Some(column) = step.operand.tensor() {
                check::column(name, column, dst)?;
            }
        }
        let (scale, bias) = match first.op {
            Multiply => (first.operand, second.operand),
            _ => (Value::float(1.0), first.operand),
        };
        let activation = Activation {
            scale,
            bias,
            ..Activation::of(Function::Copy)
        };
        self.activate(dst, data, &activation)
    }

    /// `tensor_scalar` on operands that suit it.
    pub fn apply(
        &mut self,
        dst: &Tensor,
        data: &Tensor,
        first: AluStage,
        second: AluStage,
        engine: Option<Engine>,
    ) -> Result<()> {
        let steps = match first.is_some() {
            true => [&first, &second],
            false => [&second, &first],
        };
        if steps.iter().any(|step| is_bitwise(step.op)) {
            return self.apply_to_bits(dst, data, steps);
        }
        if matches!(engine, None | Some(Engine::Pool)) && is_exact(dst, data, steps) {
            return match dst.dtype {
                DType::I32 => self.apply_exactly(dst, data, steps),
                _ => self.check_range(dst, data, steps),
            };
        }
        self.numeric(&[dst, data])?;
        self.issue_steps(dst, data, steps, DType::F32, engine)
    }

    fn apply_to_bits(&mut self, dst: &Tensor, data: &Tensor, steps: [&AluStage; 2]) -> Result<()> {
        ensure!(
            steps
                .iter()
                .all(|step| is_bitwise(step.op) || !step.is_some()),
            "`op0` and `op1` must both be bitwise, or both arithmetic"
        );
        check::bitwise(named![dst, data])?;
        if data.type_size() < 4 && steps.iter().any(|step| step.operand.tensor().is_some()) {
            let word = match data.dtype.is_signed_integer() {
                true => DType::I32,
                false => DType::U32,
            };
            let words = self.copied(data, Some(word), None)?;
            return self.issue_steps(dst, &words, steps, DType::U32, Some(Engine::Dve));
        }
        self.issue_steps(dst, data, steps, DType::U32, Some(Engine::Dve))
    }

    /// Adds, subtracts and multiplies 32-bit integers, which wrap.
    pub fn apply_exactly(
        &mut self,
        dst: &Tensor,
        data: &Tensor,
        steps: [&AluStage; 2],
    ) -> Result<()> {
        let [first, second] = steps.map(|step| AluStage {
            op: on_words(step.op, true).unwrap_or(step.op),
            ..step.clone()
        });
        self.issue_steps(dst, data, [&first, &second], DType::I32, Some(Engine::Pool))
    }

    /// `addresses - base < size`, without a sign.
    fn check_range(
        &mut self,
        dst: &Tensor,
        addresses: &Tensor,
        [base, size]: [&AluStage; 2],
    ) -> Result<()> {
        let offsets = self.tile(&addresses.shape(), DType::U32, 0)?;
        let sizes = self.tile(&addresses.shape(), DType::U32, 0)?;
        self.apply_exactly(&offsets, addresses, [base, &AluStage::none()])?;
        let clear = AluStage::new(Multiply, Value::integer(0));
        self.apply_exactly(
            &sizes,
            &offsets,
            [&clear, &AluStage::new(Add, size.operand.clone())],
        )?;
        let test = if size.is_reversed { Gt } else { Lt };
        self.combine(&offsets, &offsets, &sizes, test, None)?;
        self.copy(dst, &offsets, None)
    }

    /// `dtype` is that of the steps' operands.
    fn issue_steps(
        &mut self,
        dst: &Tensor,
        data: &Tensor,
        [first, second]: [&AluStage; 2],
        dtype: DType,
        engine: Option<Engine>,
    ) -> Result<()> {
        let op = Op::TensorScalar {
            op0: first.op,
            op1: second.op,
            reverse: Reverse::of(first.is_reversed, second.is_reversed),
            scalar0: self.scalar("operand0", &first.operand, dst, Some(dtype))?,
            scalar1: self.scalar("operand1", &second.operand, dst, Some(dtype))?,
            src: self.source(data, 3)?,
            dst: self.target(dst, 3)?,
        };
        self.emit(op, engine)
    }

    pub fn scalar_tensor_tensor(
        &mut self,
        dst: &Tensor,
        data: &Tensor,
        first: AluStage,
        operand1: &Tensor,
        second: AluStage,
    ) -> Result<()> {
        check::elementwise(named![dst, data, operand1])?;
        check::not_both_in_psum(named![data, operand1])?;
        self.three_operands(false, dst, data, first, operand1, second)
    }

    /// `dst = (a first) second b`. In a scan, the first step's operand is the last result, and what
    /// the step has stands before the first.
    pub fn three_operands(
        &mut self,
        is_scan: bool,
        dst: &Tensor,
        a: &Tensor,
        first: AluStage,
        b: &Tensor,
        second: AluStage,
    ) -> Result<()> {
        self.numeric(&[dst, a, b])?;
        let name = if is_scan { "initial" } else { "operand0" };
        let scalar = self.scalar(name, &first.operand, dst, None)?;
        let [a, b] = self.sources(a, b, 2)?;
        let dst = self.target(dst, 2)?;
        let op0 = first.op;
        let op1 = second.op;
        let reverse = Reverse::of(first.is_reversed, second.is_reversed);
        let op = match is_scan {
            true => Op::Scan {
                dst,
                a,
                op0,
                scalar,
                op1,
                b,
                reverse,
            },
            false => Op::ScalarTensorTensor {
                dst,
                a,
                op0,
                scalar,
                op1,
                b,
                reverse,
            },
        };
        self.emit(op, None)
    }

    pub fn reciprocal(&mut self, dst: &Tensor, data: &Tensor) -> Result<()> {
        check::elementwise(named![dst, data])?;
        self.numeric(&[dst, data])?;
        let op = Op::Reciprocal {
            src: self.source(data, 4)?,
            dst: self.target(dst, 4)?,
        };
        self.emit(op, None)
    }
}
