//! Instructions that are read as several plainer ones.
//!
//! An asynchronous operation happens at its `-start`, whose result becomes a tuple that the `-done`
//! picks from. A receive is the exception: it waits at its `recv-done`.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::messages::InstructionProto;
use super::{groups, op};
use crate::*;

const PAIRS: &str = "_xla_send_recv_source_target_pairs";

/// The sends and receives of one computation that wait for a `recv-done`, each with its channel.
#[derive(Default)]
pub struct Unfinished {
    sends: Vec<(u64, InstructionId)>,
    receives: Vec<(u64, Route, InstructionId)>,
}

/// Appends what one message stands for.
pub struct Writer<'a> {
    pub computation: &'a mut Computation,
    pub unfinished: &'a mut Unfinished,
    /// Of each channel's last `recv`, whose `recv-done` may be in a loop's body.
    pub routes: &'a mut FxHashMap<u64, Route>,
    pub name: Arc<str>,
}

impl Writer<'_> {
    /// The instruction that has the message's value.
    pub fn write(
        &mut self,
        p: &mut InstructionProto,
        shape: Shape,
        operands: Vec<InstructionId>,
        called: Vec<ComputationId>,
    ) -> Result<InstructionId> {
        let op = match (p.opcode.as_str(), &operands[..]) {
            ("send" | "recv", _) if p.is_host_transfer => {
                return Err(Error::unsupported(
                    "a transfer to or from the host, such as a callback's",
                ));
            }
            // These two forms are the printer's.
            ("send", [_]) => Op::Send(Box::new(route(p)?)),
            ("recv", []) => Op::Receive(Box::new(route(p)?)),
            ("send", &[data, token]) => return self.send(p, shape, data, token),
            ("recv", &[token]) => return self.start_receiving(p, shape, token),
            ("recv-done", &[start]) => return self.receive(p, shape, start),
            ("send" | "recv" | "recv-done", _) => {
                return Err(Error::malformed("it has the wrong number of operands"));
            }
            ("send-done", _) => Op::GetTupleElement(2),
            ("copy-done", _) => Op::GetTupleElement(0),
            ("all-reduce-done", _) => Op::Copy,
            ("all-reduce-start", _) => {
                p.opcode = "all-reduce".into();
                op::build(p, &shape, called)?
            }
            ("custom-call", _) if p.custom_call_target == "AwsNeuronCollectiveMatmul" => {
                return self.collective_matmul(p, shape, &operands);
            }
            (name, _) if name.ends_with("-start") => return self.start(p, shape, operands, called),
            (name, _) if name.ends_with("-update") => Op::Copy,
            (name, _) if name.ends_with("-done") => Op::GetTupleElement(1),
            _ => op::build(p, &shape, called)?,
        };
        Ok(self.push(op, shape, operands))
    }

    fn push(
        &mut self,
        op: Op,
        shape: impl Into<Shape>,
        operands: Vec<InstructionId>,
    ) -> InstructionId {
        self.computation
            .push(Instruction::new(self.name.clone(), op, shape, operands))
    }

    fn zeros(&mut self, shape: &Shape) -> InstructionId {
        let (op, operands) = match shape {
            Shape::Token => (Op::AfterAll, Vec::new()),
            Shape::Tuple(parts) => (
                Op::Tuple,
                parts.iter().map(|part| self.zeros(part)).collect(),
            ),
            Shape::Array(array) => {
                let scalar = ArrayShape::scalar(array.element);
                let zero = self.push(
                    Op::Constant(Literal::zeros(scalar.clone())),
                    scalar,
                    Vec::new(),
                );
                (
                    Op::Broadcast {
                        dimensions: Vec::new(),
                    },
                    vec![zero],
                )
            }
        };
        self.push(op, shape.clone(), operands)
    }

    /// torch-xla passes a scalar where a token belongs.
    fn as_token(&mut self, given: InstructionId) -> InstructionId {
        if self.computation[given].shape == Shape::Token {
            given
        } else {
            self.push(Op::AfterAll, Shape::Token, vec![given])
        }
    }

    /// The shape is (operands, result, contexts...).
    fn start(
        &mut self,
        p: &mut InstructionProto,
        shape: Shape,
        operands: Vec<InstructionId>,
        called: Vec<ComputationId>,
    ) -> Result<InstructionId> {
        let [given, result, contexts @ ..] = parts(&shape) else {
            return Err(Error::malformed(
                "its result must be a tuple of its operands, its result and any context",
            ));
        };
        p.opcode = p.opcode.trim_end_matches("-start").replace("async", "call");
        let op = op::build(p, result, called)?;
        let given = match operands[..] {
            [only] if self.computation[only].shape == *given => only,
            _ => self.push(Op::Tuple, given.clone(), operands.clone()),
        };
        let mut values = vec![given, self.push(op, result.clone(), operands)];
        values.extend(contexts.iter().map(|context| self.zeros(context)));
        Ok(self.push(Op::Tuple, shape, values))
    }

    fn send(
        &mut self,
        p: &mut InstructionProto,
        shape: Shape,
        data: InstructionId,
        token: InstructionId,
    ) -> Result<InstructionId> {
        let [_, context] = transfer_parts(&shape)?.map(Shape::clone);
        let send = self.push(Op::Send(Box::new(route(p)?)), Shape::Token, vec![data]);
        self.unfinished.sends.push((p.channel, send));
        let context = self.zeros(&context);
        let token = self.as_token(token);
        Ok(self.push(Op::Tuple, shape, vec![data, context, token]))
    }

    fn start_receiving(
        &mut self,
        p: &mut InstructionProto,
        shape: Shape,
        token: InstructionId,
    ) -> Result<InstructionId> {
        let [data, context] = transfer_parts(&shape)?.map(|part| self.zeros(part));
        let token = self.as_token(token);
        let start = self.push(Op::Tuple, shape, vec![data, context, token]);
        let route = route(p)?;
        self.routes.insert(p.channel, route.clone());
        self.unfinished.receives.push((p.channel, route, start));
        Ok(start)
    }

    fn receive(
        &mut self,
        p: &mut InstructionProto,
        shape: Shape,
        start: InstructionId,
    ) -> Result<InstructionId> {
        let [data, token] = parts(&shape) else {
            return Err(Error::malformed("its result must be (data, token)"));
        };
        let receives = &mut self.unfinished.receives;
        let (channel, route) = match receives.iter().position(|&(_, _, id)| id == start) {
            Some(at)
                if receives[..at].iter().any(|(channel, route, _)| {
                    (channel, route) == (&receives[at].0, &receives[at].1)
                }) =>
            {
                return Err(Error::unsupported(
                    "receives on one channel that end in another order than they start",
                ));
            }
            Some(at) => {
                let (channel, route, _) = receives.remove(at);
                (channel, route)
            }
            None => (
                p.channel,
                self.routes
                    .get(&p.channel)
                    .cloned()
                    .map_or_else(|| route(p), Ok)?,
            ),
        };
        let sent = Op::Send(Box::new(route.clone()));
        let answers = |&(own, send): &(u64, InstructionId)| {
            own == channel && self.computation[send].op == sent
        };
        let received = match (self.unfinished.sends.iter().position(answers), route) {
            // Together they are one permute, which needs no branch on the rank.
            (Some(at), Route::Pairs(permute)) => {
                let send = &mut self.computation[self.unfinished.sends.remove(at).1];
                let operands = std::mem::take(&mut send.operands);
                send.op = Op::AfterAll;
                self.push(Op::Collective(Box::new(permute)), data.clone(), operands)
            }
            (_, route) => self.push(Op::Receive(Box::new(route)), data.clone(), Vec::new()),
        };
        let token = self.push(Op::GetTupleElement(2), token.clone(), vec![start]);
        Ok(self.push(Op::Tuple, shape, vec![received, token]))
    }

    /// The rows of a matrix, gathered among consecutive ranks, times an array.
    fn collective_matmul(
        &mut self,
        p: &InstructionProto,
        shape: Shape,
        operands: &[InstructionId],
    ) -> Result<InstructionId> {
        let config = String::from_utf8_lossy(&p.backend_config);
        let setting = |key: &str| {
            let value = custom::setting(&config, key).and_then(|value| value.parse::<usize>().ok());
            value.ok_or_else(|| {
                Error::malformed(format!("its backend_config needs a number for `{key}`"))
            })
        };
        let size = setting("tp_degree")?;
        let count = setting("num_groups")?.saturating_mul(size);
        if !(1..=limits::REPLICAS).contains(&count) {
            return Err(Error::unsupported(format!(
                "fewer than 1 or more than {} ranks",
                limits::REPLICAS
            )));
        }
        let &[shard, other] = operands else {
            return Err(Error::malformed("it takes 2 operands"));
        };
        let matrix = self.computation[shard]
            .shape
            .as_array()
            .filter(|shard| shard.rank() == 2);
        let mut whole = matrix
            .ok_or_else(|| Error::unsupported("a first operand that is not a matrix"))?
            .clone();
        whole.dims[0] *= size;
        let gather = Collective {
            kind: CollectiveKind::AllGather,
            scope: Scope::Ranks,
            groups: (0..count)
                .step_by(size)
                .map(|first| (first..first + size).collect())
                .collect(),
            dimension: Some(0),
            reducer: None,
        };
        let whole = self.push(Op::Collective(Box::new(gather)), whole, vec![shard]);
        let rhs_contracting = vec![setting("rhs_contracting_dim")?];
        let dims = DotDims {
            lhs_contracting: vec![1],
            rhs_contracting,
            ..DotDims::default()
        };
        Ok(self.push(Op::Dot(Box::new(dims)), shape, vec![whole, other]))
    }
}

fn parts(shape: &Shape) -> &[Shape] {
    if let Shape::Tuple(parts) = shape {
        parts
    } else {
        &[]
    }
}

/// The data and the context of a `send` or a `recv`.
fn transfer_parts(shape: &Shape) -> Result<[&Shape; 2]> {
    match parts(shape) {
        [data, context, _] => Ok([data, context]),
        _ => Err(Error::malformed(
            "its result must be (data, context, token)",
        )),
    }
}

/// XLA lists the pairs in an attribute. Without it, as from torch-xla, the vendor's compiler takes
/// the channel's number for the peer's rank.
fn route(p: &mut InstructionProto) -> Result<Route> {
    let listed = p
        .frontend_attributes
        .iter()
        .flat_map(|all| &all.entries)
        .find(|entry| entry.key == PAIRS);
    let pairs = match listed {
        Some(entry) => text::number_lists(&entry.value)?,
        None if !p.replica_groups.is_empty() => groups::groups(p)?,
        None if p.channel < limits::REPLICAS as u64 => return Ok(Route::Peer(p.channel as usize)),
        None => {
            return Err(Error::unsupported(format!(
                "the channel {}, which must be the peer's rank",
                p.channel
            )));
        }
    };
    let scope = if p.channel == 0 {
        Scope::Replicas
    } else {
        Scope::Partitions
    };
    let kind = CollectiveKind::CollectivePermute;
    Ok(Route::Pairs(Collective {
        kind,
        scope,
        groups: pairs,
        dimension: None,
        reducer: None,
    }))
}
