"""Ranks that disagree, fail, die or stay away, and callers that do not belong."""

import json
import re
import socket
from pathlib import Path

import pytest
from harness import COMMAND, EXAMPLES, opentrn
from rank_programs import EXAMPLE, GATHER, SPIN, SUM, collective, programs, wait_for_thread
from ranks import ended, free_address, mpiexec, run_on, start_tcp

SEND, RECEIVE = "send_receive send=1 peer=1 var=1 bytes=8", "send_receive peer=0 var=2 bytes=8"
DISAGREEMENTS = {
    "kind": (SUM, GATHER, "all-reduce (add) of 8 f32", "all-gather of 8 f32"),
    "size": (SUM, collective(count=9), "count=8", "count=9"),
    "type": (SUM, collective(dtype="i32"), "dtype=f32", "dtype=i32"),
    "operation": (SUM, collective(op="max"), "op=add", "op=max"),
    "order": (f"{SUM}\n{GATHER}", f"{GATHER}\n{SUM}", "0: collective kind=all_reduce", "0: collective kind=all_gather"),
    "one too few": (f"{SUM}\n{SUM}", SUM, "pool instruction 1", "the end of the program"),
    "length of a send": (SEND, RECEIVE.replace("=8", "=12"), "send of 8 bytes to rank 1", "receive of 12 bytes"),
    "nothing sent": (SUM, RECEIVE, "kind=all_reduce", "send_receive"),
    "nothing received": (SEND, "nop", "send of 8 bytes", "the end of the program"),
}


@pytest.mark.parametrize(
    ("case", "transport"),
    [(case, "threads") for case in DISAGREEMENTS] + [("size", "tcp"), ("kind", "mpich"), ("nothing sent", "openmpi")],
)
def test_a_disagreement_names_both_ranks_and_both_instructions(tmp_path, case, transport):
    *streams, first, second = DISAGREEMENTS[case]
    errors = run_on(transport, 2, programs(tmp_path, *streams), "-o", tmp_path / "out{rank}.npz", status=1)
    sides = re.search(r"disagree.*\n  rank 0: (.*(?:\n    .*)*)\n  rank 1: (.*(?:\n    .*)*)", errors)
    assert sides and first in sides[1] and second in sides[2], errors
    assert not list(tmp_path.glob("out*"))


def test_a_cycle_of_groups_is_a_deadlock_and_not_a_timeout(tmp_path):
    streams = [f"{collective(group=rank)}\n{collective(group=(rank - 1) % 3)}" for rank in range(3)]
    errors = run_on(
        "threads", 3, programs(tmp_path, *streams, head="replica_groups [[[0,1]],[[1,2]],[[2,0]]]"), status=1
    )
    assert re.findall(r"\n  rank (\d).*\n.*\n    waits for rank (\d)", errors) == [("0", "1"), ("1", "2"), ("2", "0")]


def test_one_odd_rank_among_many_is_named(tmp_path):
    errors = run_on(
        "threads", 16, programs(tmp_path, *[collective(count=3 if r == 11 else 4) for r in range(16)]), status=1
    )
    assert "rank 11: all-reduce (add) of 3 f32" in errors


def test_a_rank_that_fails_stops_the_rest_with_its_own_error(tmp_path):
    errors = run_on("threads", 3, programs(tmp_path, SUM, SUM, "nop wait=s9>=1\n" + SUM), status=1)
    assert errors.startswith("error: rank 2: ") and "deadlock: no engine can go on" in errors


@pytest.mark.parametrize(
    ("stream", "head", "status", "message"),
    [
        (collective("reduce_scatter", 7), "", 1, "7 elements do not split evenly among 2 ranks"),
        (collective("all_gather", 33), "", 1, "out of bounds"),
        (collective(count=2**63), "", 1, "out of bounds"),
        (collective(op="multiply"), "", 1, "reduces with `add`, `max` or `min`"),
        (collective(group=1), "", 1, "`replica_groups` has no entry 1"),
        (SUM, "replica_groups [[[0,1],[1]]]", 1, "rank 1 occurs twice"),
        (SUM, "replica_groups [[[0,1,2]]]", 2, "the program is for 3 ranks, but runs on 2"),
        (SUM, "replica_groups [[[0]]]", 2, "rank 1 is in no group"),
        (SUM, "replica_groups [[[0,4000000000]]]", 3, "past the limit"),
        (collective("permute"), "src_target_pairs [[[0,1],[1,1]]]", 1, "rank 1 occurs twice as a target"),
        (collective("reduce_scatter_v"), "", 3, "not supported"),
    ],
)
def test_a_wrong_program_is_refused(tmp_path, stream, head, status, message):
    assert message in run_on("threads", 2, programs(tmp_path, stream, stream, head=head), status=status)


def test_wrong_options_are_refused(tmp_path, monkeypatch):
    def refused(*options):
        return opentrn("run", EXAMPLE, "--random-inputs", *options, status=2).stderr

    assert "put {rank} in the name" in refused("--ranks", 2, "-o", tmp_path / "out.npz")
    assert "1 to 4096 ranks" in refused("--ranks", 100_000)
    assert "seconds above 0" in refused("--timeout", "nan")
    assert "not a host and a port" in refused("--transport", "tcp", "--root", "127.0.0.1", "--rank", 0, "--ranks", 2)
    monkeypatch.setenv("OPENTRN_MPI_LIBRARY", str(tmp_path / "absent.so"))
    assert "install MPICH or Open MPI" in refused("--transport", "mpi")


def test_a_rank_that_never_arrives_is_named():
    root = free_address()
    for process in [start_tcp(root, rank, 3, EXAMPLE, "--random-inputs", "--timeout", 1) for rank in (0, 1)]:
        assert "rank 2 did not arrive" in ended(process, 1)


def test_a_late_rank_is_named_by_all_who_wait(tmp_path):
    root, path = free_address(), programs(tmp_path, SUM, SUM, SPIN, SUM)
    processes = [start_tcp(root, rank, 4, path, "--timeout", 1.5, "--max-steps", 2**60) for rank in range(4)]
    try:
        for rank in (0, 1, 3):
            assert "rank 2 did not arrive within 1.5s" in ended(processes[rank], 1)
    finally:
        processes[2].kill()
        processes[2].communicate()


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_fails_the_others_at_once(tmp_path, victim):
    root, path = free_address(), programs(tmp_path, *[SPIN if rank == victim else SUM for rank in range(3)])
    processes = [start_tcp(root, rank, 3, path, "--max-steps", 2**60) for rank in range(3)]
    wait_for_thread(processes[victim], "opentrn-tcp")
    processes[victim].kill()
    processes.pop(victim).communicate()
    for process in processes:
        assert f"rank {victim} has gone away" in ended(process, 1)


@pytest.mark.parametrize("library", ["mpich", "openmpi"])
@pytest.mark.parametrize("absence", ["never starts", "never arrives", "is killed"])
def test_mpi_fails_when_a_rank_is_missing(tmp_path, library, absence):
    run = [*COMMAND, "run", programs(tmp_path, SUM, SPIN), "--transport", "mpi", "--max-steps", 2**60, "--timeout"]
    other = {
        "never starts": ["sleep", 600],
        "never arrives": [*run, 600],
        "is killed": ["timeout", "-sKILL", 1, *run, 600],
    }
    limit = {"never starts": 0.5, "never arrives": 3, "is killed": 600}[absence]
    done = mpiexec(library, "-n", 1, *run, limit, ":", "-n", 1, *other[absence])
    assert done.returncode != 0
    assert absence == "is killed" or "did not arrive within" in done.stderr


def test_strangers_are_refused_and_the_job_goes_on():
    root, run = free_address(), [EXAMPLE, "--random-inputs"]
    host, port = root.split(":")
    first = start_tcp(root, 0, 2, *run, OPENTRN_JOB_TOKEN="ours")
    assert "belongs to another job" in ended(start_tcp(root, 1, 2, *run, OPENTRN_JOB_TOKEN="theirs"), 2)
    assert "the job has 2 ranks, not 3" in ended(start_tcp(root, 1, 3, *run, OPENTRN_JOB_TOKEN="ours"), 2)
    assert "cannot listen" in ended(start_tcp(root, 0, 2, *run), 2)
    sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    listeners = [fields[1] for fields in sockets if fields[3] == "0A"]
    assert [each for each in listeners if each.endswith(f":{int(port):04X}")] == [f"0100007F:{int(port):04X}"]
    with socket.create_connection((host, int(port))), socket.create_connection((host, int(port))) as noisy:
        noisy.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
        ended(start_tcp(root, 1, 2, *run, OPENTRN_JOB_TOKEN="ours"), 0)
        ended(first, 0)


def findings(program, *options, status):
    return json.loads(opentrn("check", program, "--json", *options, status=status).stdout)["findings"]


def test_check_is_silent_on_sound_programs():
    assert findings(EXAMPLE, "--ranks", 3, status=0) == []
    assert findings(EXAMPLES / "tensor_parallel_block.hlo", status=0) == []


def test_check_finds_a_result_that_is_read_too_early(tmp_path):
    head = "input z float32[64]\nqueue q\nblock q 0 semaphore=s9\ncopy from=x(0)[256] to=y(0)[256]\n"
    stream = "all_reduce op=add dtype=f32 src=1 dst=2 count=64 update=s8++\ntrigger queue=q {}\nnop wait=s9>=16"
    programs(tmp_path, stream.format(""), stream.format("wait=s8>=1"), head=head)
    race = findings(tmp_path / "0.tasm", "--ranks", 2, status=1)[0]
    assert (race["kind"], race["ranks"], race["fixes"][0]["wait"]) == ("race", [0, 1], "s8>=1")
    assert findings(tmp_path / "1.tasm", "--ranks", 2, status=0) == []


@pytest.mark.parametrize(("wait", "races"), [("", 1), ("wait=s8>=1", 0)])
def test_check_finds_alike_collectives_that_can_change_places(tmp_path, wait, races):
    first, second = (f"all_reduce op=add dtype=f32 src={var} dst={var} count=64" for var in (1, 2))
    head = "output a float32[64] alias=i\noutput b float32[64] alias=j\n"
    ports = "input i float32[64]\ninput j float32[64]\n"
    streams = f"engine pool\n{first} update=s8++\nengine sp\n{second} {wait}\n"
    (tmp_path / "p.tasm").write_text(f"opentrn-asm 1\ntarget trn2\n{ports}{head}{streams}")
    found = findings(tmp_path / "p.tasm", "--ranks", 2, status=races)
    assert [each["kind"] for each in found if "no fixed order" in each["message"]] == ["race"] * races


@pytest.mark.parametrize("other", [GATHER, "nop"])
def test_check_finds_ranks_that_part_ways(tmp_path, other):
    ways = ["global_rank dst=r1", "branch test=eq dtype=i32 src0=r1 target=1", other, "branch test=always target=2"]
    programs(tmp_path, "\n".join([*ways, "label id=1", SUM, "label id=2"]))
    found = [each for each in findings(tmp_path / "0.tasm", "--ranks", 2, status=1) if each["kind"] == "collective"]
    assert found and "ranks 0 and 1 disagree" in found[0]["message"]
