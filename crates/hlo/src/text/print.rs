//! Printing a module as HLO text that both this crate and XLA parse back. Only a send and a receive
//! have forms of our own, with no token among their operands.

use std::fmt::{self, Display, Formatter, from_fn};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::shape::Joined;
use crate::*;

impl Display for Module {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        header(f, self)?;
        let callees = unique_names(
            self.computations
                .iter()
                .map(|computation| computation.name.as_str()),
        );
        for (position, computation) in self.computations.iter().enumerate() {
            let entry = if position == self.entry.index() {
                "ENTRY "
            } else {
                ""
            };
            writeln!(f, "\n{entry}%{} {{", callees[position])?;
            body(f, computation, &callees)?;
            writeln!(f, "}}")?;
        }
        Ok(())
    }
}

/// Names that the parser accepts and that differ from each other.
fn unique_names<'a>(names: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut taken = FxHashSet::default();
    let mut repeats = FxHashMap::default();
    let unique = |name: &'a str| {
        let mut base = name.replace(
            |c: char| !c.is_ascii_alphanumeric() && c != '.' && c != '-',
            "_",
        );
        if !base.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') {
            base.insert(0, '_');
        }
        let mut candidate = base.clone();
        while !taken.insert(candidate.clone()) {
            candidate = format!(
                "{base}.{}",
                repeats
                    .entry(name)
                    .and_modify(|count| *count += 1)
                    .or_insert(1)
            );
        }
        candidate
    };
    names.map(unique).collect()
}

fn braced<I: IntoIterator<Item: Display> + Clone>(items: I) -> impl Display {
    from_fn(move |f| write!(f, "{{{}}}", Joined(items.clone(), ",")))
}

fn quoted(text: &(impl AsRef<[u8]> + ?Sized)) -> impl Display {
    from_fn(move |f| {
        f.write_str("\"")?;
        for &byte in text.as_ref() {
            match byte {
                b'"' | b'\\' => write!(f, "\\{}", char::from(byte))?,
                b' '..=b'~' => write!(f, "{}", char::from(byte))?,
                _ => write!(f, "\\{byte:03o}")?,
            }
        }
        f.write_str("\"")
    })
}

fn with_layouts(shape: &Shape, layouts: &mut std::slice::Iter<Layout>) -> String {
    match shape {
        Shape::Tuple(parts) => {
            format!(
                "({})",
                parts
                    .iter()
                    .map(|part| with_layouts(part, layouts))
                    .collect::<Vec<_>>()
                    .join(", ")
            )
        }
        Shape::Array(array) => match layouts.next() {
            Some(layout) if !layout.is_row_major() => {
                format!("{array}{}", braced(&layout.minor_to_major))
            }
            _ => array.to_string(),
        },
        Shape::Token => shape.to_string(),
    }
}

fn header(f: &mut Formatter, module: &Module) -> fmt::Result {
    write!(
        f,
        "HloModule {}",
        unique_names([module.name.as_str()].into_iter())[0]
    )?;
    if let Some([replicas, partitions]) = module.grid {
        write!(f, ", replica_count={replicas}, num_partitions={partitions}")?;
    }
    let part = |part: &ParameterPart| format!("{}, {}", part.number, braced(&part.path));
    if !module.aliases.is_empty() {
        let entries = module.aliases.iter().map(|alias| {
            let kind = if alias.must_alias { "must" } else { "may" };
            format!(
                "{}: ({}, {kind}-alias)",
                braced(&alias.output),
                part(&alias.parameter)
            )
        });
        write!(f, ", input_output_alias={}", braced(entries))?;
    }
    if !module.buffer_donors.is_empty() {
        write!(
            f,
            ", buffer_donor={}",
            braced(
                module
                    .buffer_donors
                    .iter()
                    .map(|donor| format!("({})", part(donor)))
            )
        )?;
    }
    let entry = module.entry();
    let parameters = Shape::Tuple(
        entry
            .parameters
            .iter()
            .map(|&id| entry[id].shape.clone())
            .collect(),
    );
    let parameters = with_layouts(&parameters, &mut module.input_layouts.iter());
    let result = with_layouts(entry.result(), &mut module.output_layouts.iter());
    write!(f, ", entry_computation_layout={{{parameters}->{result}}}")?;
    frontend_attributes(f, &module.frontend_attributes)?;
    writeln!(f)
}

fn frontend_attributes(f: &mut Formatter, pairs: &[(String, String)]) -> fmt::Result {
    let entries = pairs.iter().map(|(key, value)| {
        let plain = !key.is_empty()
            && key
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
        if plain {
            format!("{key}={}", quoted(value))
        } else {
            format!("{}={}", quoted(key), quoted(value))
        }
    });
    if pairs.is_empty() {
        Ok(())
    } else {
        write!(f, ", frontend_attributes={}", braced(entries))
    }
}

fn body(f: &mut Formatter, computation: &Computation, callees: &[String]) -> fmt::Result {
    let names = unique_names(
        computation
            .instructions
            .iter()
            .map(|instruction| &*instruction.name),
    );
    // Only a bitcast gives a layout meaning.
    let mut layouts = FxHashMap::default();
    for (id, instruction) in computation.iter() {
        if let Op::Bitcast { from, to } = &instruction.op {
            layouts.extend([(instruction.operands[0], from), (id, to)]);
        }
    }
    for (id, instruction) in computation.iter() {
        let root = if id == computation.root { "ROOT " } else { "" };
        write!(f, "  {root}%{} = {}", names[id.index()], instruction.shape)?;
        if let Some(layout) = layouts.get(&id) {
            braced(&layout.minor_to_major).fmt(f)?;
        }
        write!(f, " {}(", instruction.op.name())?;
        match &instruction.op {
            Op::Parameter(number) => number.fmt(f)?,
            Op::Constant(literal) => literal.fmt(f)?,
            _ => Joined(
                instruction
                    .operands
                    .iter()
                    .map(|id| format!("%{}", names[id.index()])),
                ", ",
            )
            .fmt(f)?,
        }
        f.write_str(")")?;
        attributes(f, computation, instruction, callees)?;
        frontend_attributes(f, &instruction.frontend_attributes)?;
        if let Some(m) = &instruction.metadata {
            let fields = [
                ("op_type", &m.op_type),
                ("op_name", &m.op_name),
                ("source_file", &m.source_file),
            ];
            let fields = fields
                .iter()
                .filter(|(_, text)| !text.is_empty())
                .map(|(key, text)| format!("{key}={}", quoted(text)));
            let line = (m.source_line > 0).then(|| format!("source_line={}", m.source_line));
            write!(f, ", metadata={{{}}}", Joined(fields.chain(line), " "))?;
        }
        writeln!(f)?;
    }
    Ok(())
}

fn attributes(
    f: &mut Formatter,
    computation: &Computation,
    instruction: &Instruction,
    callees: &[String],
) -> fmt::Result {
    macro_rules! put {
        ($($key:literal = $value:expr),*) => {{ $(write!(f, ", {}={}", $key, $value)?;)* }};
    }
    let callee = |id: &ComputationId| format!("%{}", callees[id.index()]);
    match &instruction.op {
        Op::Iota { dimension } => put!("iota_dimension" = dimension),
        Op::Compare {
            direction,
            total_order: true,
        } => put!("direction" = direction, "type" = "TOTALORDER"),
        Op::Compare { direction, .. } => put!("direction" = direction),
        Op::ReducePrecision {
            exponent_bits,
            mantissa_bits,
        } => {
            put!(
                "exponent_bits" = exponent_bits,
                "mantissa_bits" = mantissa_bits
            )
        }
        Op::Broadcast { dimensions }
        | Op::Reverse { dimensions }
        | Op::Transpose {
            permutation: dimensions,
        } => {
            put!("dimensions" = braced(dimensions))
        }
        Op::Slice(dims) => {
            put!(
                "slice" = braced(
                    dims.iter()
                        .map(|d| format!("[{}:{}:{}]", d.start, d.limit, d.stride))
                )
            )
        }
        Op::Pad(dims) if !dims.is_empty() => {
            put!(
                "padding" = Joined(
                    dims.iter()
                        .map(|d| format!("{}_{}_{}", d.low, d.high, d.interior)),
                    "x"
                )
            )
        }
        Op::Concatenate { dimension } => put!("dimensions" = braced([dimension])),
        Op::DynamicSlice => put!("dynamic_slice_sizes" = braced(&instruction.array().dims)),
        Op::Gather(gather) => {
            let keys = [
                "offset_dims",
                "collapsed_slice_dims",
                "start_index_map",
                "operand_batching_dims",
                "start_indices_batching_dims",
            ];
            index_dims(f, &gather.dims, keys)?;
            put!("slice_sizes" = braced(&gather.slice_sizes))
        }
        Op::Scatter(scatter) => {
            #[rustfmt::skip]
            let keys = [
                "update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims", "input_batching_dims",
                "scatter_indices_batching_dims",
            ];
            index_dims(f, &scatter.dims, keys)?;
            put!(
                "unique_indices" = scatter.unique_indices,
                "to_apply" = callee(&scatter.combiner)
            )
        }
        Op::Dot(d) => {
            if !d.lhs_batch.is_empty() {
                put!(
                    "lhs_batch_dims" = braced(&d.lhs_batch),
                    "rhs_batch_dims" = braced(&d.rhs_batch)
                )
            }
            put!(
                "lhs_contracting_dims" = braced(&d.lhs_contracting),
                "rhs_contracting_dims" = braced(&d.rhs_contracting)
            )
        }
        Op::Convolution(c) => {
            let input = labels(
                [(c.input_batch, 'b'), (c.input_feature, 'f')],
                &c.input_spatial,
            );
            let kernel = labels(
                [
                    (c.kernel_input_feature, 'i'),
                    (c.kernel_output_feature, 'o'),
                ],
                &c.kernel_spatial,
            );
            let output = labels(
                [(c.output_batch, 'b'), (c.output_feature, 'f')],
                &c.output_spatial,
            );
            put!(
                "window" = window_text(&c.window),
                "dim_labels" = format!("{input}_{kernel}->{output}")
            );
            put!(
                "feature_group_count" = c.feature_groups,
                "batch_group_count" = c.batch_groups
            )
        }
        Op::Reduce {
            dimensions,
            reducer,
        } => put!(
            "dimensions" = braced(dimensions),
            "to_apply" = callee(reducer)
        ),
        Op::ReduceWindow { window, reducer } => {
            put!("window" = window_text(window), "to_apply" = callee(reducer))
        }
        Op::SelectAndScatter {
            window,
            select,
            scatter,
        } => {
            put!(
                "window" = window_text(window),
                "select" = callee(select),
                "scatter" = callee(scatter)
            )
        }
        Op::Sort {
            dimension,
            stable,
            comparator,
        } => {
            put!(
                "dimensions" = braced([dimension]),
                "is_stable" = stable,
                "to_apply" = callee(comparator)
            )
        }
        Op::TopK { k, largest } => put!("k" = k, "largest" = largest),
        Op::BatchNormTraining(norm) | Op::BatchNormInference(norm) | Op::BatchNormGrad(norm) => {
            put!(
                "epsilon" = norm.epsilon(),
                "feature_index" = norm.feature_index
            )
        }
        Op::Fft(fft) => put!("fft_type" = fft.kind, "fft_length" = braced(&fft.lengths)),
        Op::Cholesky { lower } => put!("lower" = lower),
        Op::TriangularSolve(solve) => {
            put!(
                "left_side" = solve.left_side,
                "lower" = solve.lower,
                "unit_diagonal" = solve.unit_diagonal
            );
            put!(
                "transpose_a" = match (solve.transpose_a, solve.conjugate_a) {
                    (false, _) => "NO_TRANSPOSE",
                    (true, false) => "TRANSPOSE",
                    (true, true) => "ADJOINT",
                }
            )
        }
        Op::Rng(distribution) => put!("distribution" = distribution),
        Op::RngBitGenerator(algorithm) => put!("algorithm" = algorithm),
        Op::GetTupleElement(index) => put!("index" = index),
        Op::Call(called) => put!("to_apply" = callee(called)),
        Op::Map(called) => put!(
            "dimensions" = braced(0..instruction.array().rank()),
            "to_apply" = callee(called)
        ),
        Op::Fusion(called) => put!("kind" = "kLoop", "calls" = callee(called)),
        Op::While { condition, body } => {
            put!("condition" = callee(condition), "body" = callee(body))
        }
        Op::Conditional { branches } => match (
            computation[instruction.operands[0]].array().element,
            &branches[..],
        ) {
            (ElementType::Pred, [yes, no]) => put!(
                "true_computation" = callee(yes),
                "false_computation" = callee(no)
            ),
            _ => put!("branch_computations" = braced(branches.iter().map(callee))),
        },
        Op::CustomCall(call) => {
            put!(
                "custom_call_target" = quoted(&call.target),
                "backend_config" = quoted(&call.backend_config)
            );
            if call.has_side_effect {
                put!("custom_call_has_side_effect" = true)
            }
            if !call.called.is_empty() {
                put!("called_computations" = braced(call.called.iter().map(callee)))
            }
        }
        Op::Send(route) | Op::Receive(route) => match &**route {
            Route::Peer(peer) => put!("channel_id" = peer),
            Route::Pairs(permute) => put!(
                "source_target_pairs" = braced(permute.groups.iter().map(braced)),
                "channel_id" = u8::from(permute.scope != Scope::Replicas)
            ),
        },
        Op::RngState => put!("delta" = 1),
        Op::Collective(collective) => {
            let groups = braced(collective.groups.iter().map(braced));
            match collective.kind {
                CollectiveKind::CollectivePermute => put!("source_target_pairs" = groups),
                _ => put!("replica_groups" = groups),
            }
            if collective.scope != Scope::Replicas {
                put!("channel_id" = 1)
            }
            if collective.scope == Scope::Ranks {
                put!("use_global_device_ids" = true)
            }
            if let Some(dimension) = collective.dimension {
                put!("dimensions" = braced([dimension]))
            }
            if let Some(reducer) = &collective.reducer {
                put!("to_apply" = callee(reducer))
            }
        }
        _ => {}
    }
    Ok(())
}

fn index_dims(f: &mut Formatter, d: &IndexDims, keys: [&str; 5]) -> fmt::Result {
    let lists = [
        &d.window_dims,
        &d.collapsed_dims,
        &d.index_map,
        &d.operand_batching_dims,
        &d.indices_batching_dims,
    ];
    let shown = if d.operand_batching_dims.is_empty() {
        3
    } else {
        5
    };
    keys.iter()
        .zip(lists)
        .take(shown)
        .try_for_each(|(key, list)| write!(f, ", {key}={}", braced(list)))?;
    write!(f, ", index_vector_dim={}", d.index_vector_dim)
}

fn labels(named: [(usize, char); 2], spatial: &[usize]) -> String {
    let mut labels: Vec<_> = named
        .into_iter()
        .chain(spatial.iter().copied().zip('0'..))
        .collect();
    labels.sort();
    labels.into_iter().map(|(_, label)| label).collect()
}

fn window_text(window: &[WindowDim]) -> String {
    type Field = fn(&WindowDim) -> String;
    let fields: [(&str, &str, Field); 6] = [
        ("size", "", |d| d.size.to_string()),
        ("stride", "1", |d| d.stride.to_string()),
        ("pad", "0_0", |d| format!("{}_{}", d.pad_low, d.pad_high)),
        ("lhs_dilate", "1", |d| d.base_dilation.to_string()),
        ("rhs_dilate", "1", |d| d.window_dilation.to_string()),
        ("rhs_reversal", "0", |d| u8::from(d.reversed).to_string()),
    ];
    let shown = fields
        .iter()
        .filter(|(_, default, field)| window.iter().any(|d| field(d) != *default));
    format!(
        "{{{}}}",
        Joined(
            shown.map(|(key, _, field)| format!("{key}={}", Joined(window.iter().map(field), "x"))),
            " "
        )
    )
}

impl Display for Literal {
    /// The elements alone, in nested braces.
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        elements(f, self, &self.shape().dims, 0)
    }
}

fn elements(f: &mut Formatter, literal: &Literal, dims: &[usize], index: usize) -> fmt::Result {
    if let Some((&size, inner)) = dims.split_first() {
        let rows =
            (0..size).map(|row| from_fn(move |f| elements(f, literal, inner, index * size + row)));
        return write!(f, "{{{}}}", Joined(rows, ", "));
    }
    let element = literal.shape().element;
    if element.is_complex() {
        let pairs = literal.reinterpreted(literal.shape().interleaved());
        let part = |at: usize| {
            let pairs = &pairs;
            from_fn(move |f| elements(f, pairs, &[], 2 * index + at))
        };
        return write!(f, "({}, {})", part(0), part(1));
    }
    let bits = literal.bits_at(index);
    let value = literal.f64_at(index);
    match element {
        ElementType::Pred => write!(f, "{}", bits != 0),
        _ if element.is_integer() => write!(f, "{}", element.integer(bits)),
        _ if value.is_nan() && !element.has_signed_zeros() => f.write_str("nan"),
        _ if value.is_nan() => {
            let mask = (1 << element.mantissa_bits()) - 1;
            f.write_str(if bits >> (element.bits() - 1) == 1 {
                "-nan"
            } else {
                "nan"
            })?;
            if bits & mask == element.encode(f64::NAN) & mask {
                Ok(())
            } else {
                write!(f, "({:#x})", bits & mask)
            }
        }
        ElementType::F64 => write!(f, "{value:?}"),
        _ => write!(f, "{:?}", value as f32),
    }
}
