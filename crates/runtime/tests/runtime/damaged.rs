//! Programs and messages with extreme values, of the kinds that the targets in `fuzz/` make.

use opentrn_collectives::transport::threads;
use opentrn_collectives::{Communicator, ErrorKind, Settings};
use opentrn_runtime::{Error, Model, Options};

fn run(body: &str) -> Result<[u8; 4], Error> {
    let model = Model::from_bytes(
        format!("opentrn-asm 1\ntarget trn2\ninput x uint8[4]\noutput y uint8[4]\n{body}")
            .as_bytes(),
    )?;
    let mut y = [0; 4];
    model
        .execute(&[&[1, 2, 3, 4]], &mut [&mut y], &Options::default())
        .map(|_| y)
}

#[test]
fn a_loop_of_one_round_may_have_any_step() {
    for step in [i64::MAX, i64::MIN + 1] {
        let copies = format!(
            "copy from=x(0)[4] to=SB(0,0)[4,1:{step}]\ncopy from=SB(0,0)[4] to=y(0)[4,1:{step}]"
        );
        let body = format!(
            "queue q\nblock q 0 semaphore=s8\n{copies}\nengine sp\ntrigger queue=q\nnop wait=s8>=16"
        );
        assert_eq!(run(&body).unwrap(), [1, 2, 3, 4]);
    }
}

#[test]
fn one_instruction_cannot_move_data_for_days() {
    let side = |name| format!("{name}=var(SB,0) {name}_run=60000 {name}_loops=[65535:0,65535:0]");
    let error = run(&format!("engine sp\ndma {} {}", side("src"), side("dst"))).unwrap_err();
    assert!(
        error.to_string().contains("past the limit of 256 GiB"),
        "{error}"
    );
}

#[test]
fn a_probe_from_a_rank_that_does_not_exist_is_refused() {
    let mut ends = threads::connect(2);
    let ours = ends.next().unwrap();
    let mut theirs = ends.next().unwrap();
    let note = r#"{"Probe":[{"rank":7,"peer":0,"lane":"Data","seen":0,"intent":{"what":"","origin":""}}]}"#;
    theirs
        .post(
            0,
            [note.as_bytes(), &(note.len() as u32).to_le_bytes()].concat(),
        )
        .unwrap();
    let error = Communicator::new(ours, Settings::default())
        .barrier("a barrier")
        .unwrap_err();
    assert_eq!(
        (error.kind, error.message.as_str()),
        (ErrorKind::Peer, "rank 1 sent a message that cannot be read")
    );
}
