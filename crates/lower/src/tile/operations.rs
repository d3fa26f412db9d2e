//! The engines' names for the operations of core HLO.

use opentrn_backend::ir::{AluOp, Function};
use opentrn_hlo::{BinaryOp, Direction, UnaryOp};

pub fn table(op: UnaryOp) -> Function {
    match op {
        UnaryOp::Exp => Function::Exp,
        UnaryOp::Log => Function::Ln,
        UnaryOp::Tanh => Function::Tanh,
        UnaryOp::Logistic => Function::Sigmoid,
        UnaryOp::Sqrt => Function::Sqrt,
        UnaryOp::Erf => Function::Erf,
        UnaryOp::Sin => Function::Sin,
        _ => unreachable!("{op} is not core HLO"),
    }
}

/// For floats, narrow integers and `pred`, all of which fp32 holds exactly.
pub fn float_op(op: BinaryOp) -> AluOp {
    match op {
        BinaryOp::Add => AluOp::Add,
        BinaryOp::Subtract => AluOp::Subtract,
        BinaryOp::Multiply | BinaryOp::And => AluOp::Multiply,
        BinaryOp::Maximum | BinaryOp::Or => AluOp::Max,
        BinaryOp::Minimum => AluOp::Min,
        BinaryOp::Xor => AluOp::Ne,
        _ => unreachable!("{op} is not core HLO"),
    }
}

pub fn integer_op(op: BinaryOp) -> AluOp {
    match op {
        BinaryOp::Add => AluOp::AddInt,
        BinaryOp::Subtract => AluOp::SubtractInt,
        BinaryOp::Multiply => AluOp::MultiplyInt,
        BinaryOp::And => AluOp::And,
        BinaryOp::Or => AluOp::Or,
        BinaryOp::Xor => AluOp::Xor,
        BinaryOp::ShiftLeft => AluOp::ShiftLeft,
        BinaryOp::ShiftRightLogical => AluOp::ShiftRight,
        BinaryOp::ShiftRightArithmetic => AluOp::ArithShiftRight,
        _ => unreachable!("{op} of integers is not core HLO"),
    }
}

pub fn comparison(direction: Direction) -> AluOp {
    match direction {
        Direction::Eq => AluOp::Eq,
        Direction::Ne => AluOp::Ne,
        Direction::Lt => AluOp::Lt,
        Direction::Le => AluOp::Le,
        Direction::Gt => AluOp::Gt,
        Direction::Ge => AluOp::Ge,
    }
}

/// The comparison that gives the same answer with its operands exchanged.
pub fn mirrored(op: AluOp) -> AluOp {
    match op {
        AluOp::Lt => AluOp::Gt,
        AluOp::Le => AluOp::Ge,
        AluOp::Gt => AluOp::Lt,
        AluOp::Ge => AluOp::Le,
        _ => op,
    }
}
