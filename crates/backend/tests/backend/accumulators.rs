//! An engine's accumulator is no operand, yet what uses it must keep its order. In each kernel one
//! statement waits for a load, so that a later one could overtake it.

use opentrn_runtime::Model;

use crate::{compile, run};

const START: &str = r#"kernel "accumulators" trn2
%0 = input "x" float32 [8]
%1 = output "y" float32 [1]
%2 = sbuf 1 32
%3 = sbuf 1 32
%4 = sbuf 1 4
%5 = sbuf 1 32
%6 = sbuf 1 32
%7 = sbuf 1 32
%8 = sbuf 1 8
dma dst=%2.f32[8] src=%0.f32[8]
memset dst=%3.f32[8] bits=1.0
"#;

/// What the statements leave in `%4`, where `%2` holds eight times 10 and `%3` eight times 1.
fn total(statements: &str) -> f32 {
    let kernel = format!("{START}{statements}\ndma dst=%1.f32[1] src=%4.f32[1]")
        .parse()
        .unwrap();
    let model = Model::from_bytes(&compile(&kernel).to_bytes().unwrap()).unwrap();
    f32::from_le_bytes(
        run(&model, &[10f32.to_le_bytes().repeat(8)], None)[0][..]
            .try_into()
            .unwrap(),
    )
}

#[test]
fn a_sum_of_its_own_does_not_come_between_two_parts_of_another() {
    let statements = "activate_accumulate dst=%5.f32[8] src=%3.f32[8] scale=1.0 accumulate=zero_add
        activate_accumulate dst=%6.f32[8] src=%2.f32[8] scale=1.0 accumulate=add total=%4.f32[1]
        activate_sum dst=%7.f32[8] sum=%8.f32[1] src=%3.f32[8] scale=3.0";
    assert_eq!(total(statements), 88.0);
}

#[test]
fn a_statement_that_only_reads_the_accumulator_waits_for_it() {
    let statements = "memset dst=%8.u8[8] bits=0x01
        select_reduce dst=%5.f32[8] predicate=%8.u8[8] src=%2.f32[8] accumulate=zero_add
        select_reduce dst=%6.f32[8] predicate=%8.u8[8] src=%3.f32[8] total=%4.f32[1]";
    assert_eq!(total(statements), 10.0);
}

/// Nor does any operand show that a group is open in PSUM.
#[test]
fn a_pinned_tile_continues_a_group_in_the_partitions_where_it_began_none() {
    let statements = "%9 = psum 64 4 at 0
        %10 = psum 64 4 at 0
        %11 = psum 64 16384
        matmul dst=%9.f32{32+1}[] weights=%2.f32[] moving=%3.f32[] begin=true
        memset dst=%11.f32{64}[4096] bits=1.0
        matmul dst=%10.f32[] weights=%2.f32[] moving=%3.f32[] begin=true
        matmul dst=%10.f32{32+1}[] weights=%2.f32[] moving=%3.f32[]
        copy dst=%4.f32[] src=%10.f32{32+1}[]";
    assert_eq!(total(statements), 20.0);
}
