"""The forms of collectives that torch-xla and XLA's own passes write, compiled and evaluated, against XLA and NumPy."""

import numpy as np
import pytest
from graphs_on_ranks import assert_both_give, compiled, on_xla
from harness import opentrn
from jaxlib import _hlo

ADD = "add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }\n"


def whole_numbers(ranks, *shape):
    """One array for each rank. Their sums are exact in any order."""
    return np.random.default_rng(0).integers(-999, 999, (ranks, *shape)).astype(np.float32)


def as_inputs(*arrays):
    return [{f"input{n}": array for n, array in enumerate(own)} for own in zip(*arrays, strict=True)]


def as_proto(graph):
    return _hlo.hlo_module_from_text(graph).as_serialized_hlo_module_proto()


def test_tokens_and_the_scalars_that_stand_for_them(tmp_path):
    graph = f"""HloModule m\n{ADD}ENTRY e {{
      x = f32[6,5] parameter(0)  t0 = f32[] parameter(1)  real = token[] after-all(t0)
      g = (f32[6,15], f32[]) all-gather(x, t0), replica_groups={{{{0,1,2}}}}, dimensions={{1}}
      g0 = f32[6,15] get-tuple-element(g), index=0  t1 = f32[] get-tuple-element(g), index=1
      s = (f32[2,5], f32[]) reduce-scatter(x, t1), replica_groups={{}}, dimensions={{0}}, to_apply=add
      s0 = f32[2,5] get-tuple-element(s), index=0  t2 = f32[] get-tuple-element(s), index=1
      a = (f32[6,5], f32[6,5], f32[6,5], f32[]) all-to-all(x, x, x, t2), replica_groups={{{{0,1,2}}}}
      a2 = f32[6,5] get-tuple-element(a), index=2  t3 = f32[] get-tuple-element(a), index=3
      r = (f32[6,5], token[]) all-reduce(x, real), replica_groups={{}}, to_apply=add
      r0 = f32[6,5] get-tuple-element(r), index=0  after = f32[6,5] add-dependency(r0, g0)
      ROOT all = (f32[6,15], f32[2,5], f32[6,5], f32[6,5], f32[]) tuple(g0, s0, a2, after, t3) }}"""
    x, tokens = whole_numbers(3, 6, 5), np.float32([[4], [5], [6]])
    expected = [[np.hstack(x), x.sum(0)[2 * r : 2 * r + 2], x[2], x.sum(0), tokens[r]] for r in range(3)]
    assert_both_give(tmp_path, graph, as_inputs(x, tokens), expected)


def test_a_stage_takes_part_in_a_collective_whose_result_it_ignores(tmp_path):
    """This is how a pipeline hands activations on: only the token leads to the first stage's outputs."""
    start = """e { x = f32[3] parameter(0)  t = f32[] constant(0)
      g = (f32[6], f32[]) all-gather(x, t), replica_groups={{0,1}}, dimensions={0}"""
    first = start + " u = f32[] get-tuple-element(g), index=1  ROOT r = (f32[3], f32[]) tuple(x, u) }"
    second = start + " ROOT both = f32[6] get-tuple-element(g), index=0 }"
    x = whole_numbers(2, 3)
    assert_both_give(tmp_path, [first, second], as_inputs(x), [[x[0], 0], [x.ravel()]])


ASYNCHRONOUS = f"""HloModule m\n{ADD}
scatter {{ p = f32[4,3] parameter(0)
  ROOT s = f32[1,3] reduce-scatter(p), replica_groups={{}}, dimensions={{0}}, to_apply=add }}
ENTRY e {{
  x = f32[4,3] parameter(0)
  a = f32[4,3] all-reduce-start(x), replica_groups={{{{0,1}},{{2,3}}}}, to_apply=add
  b = (f32[4,3], f32[4,12]) all-gather-start(x), replica_groups={{}}, dimensions={{1}}
  c = (f32[4,3], f32[4,3], u32[], u32[]) collective-permute-start(x), source_target_pairs={{{{0,3}},{{3,1}}}}
  d = ((f32[4,3]), f32[1,3]) async-start(x), calls=scatter
  f = ((f32[4,3]), f32[4,3], s32[]) all-to-all-start(x), replica_groups={{{{0,1,2,3}}}}, dimensions={{0}}
  g = (f32[4,3], f32[4,3], u32[]) copy-start(x)
  u = ((f32[4,3]), f32[4,3], s32[]) all-to-all-update(f)
  r5 = f32[4,3] copy-done(g)
  r4 = f32[4,3] all-to-all-done(u)
  r3 = f32[1,3] async-done(d)
  r2 = f32[4,3] collective-permute-done(c)
  r1 = f32[4,12] all-gather-done(b)
  r0 = f32[4,3] all-reduce-done(a)
  ROOT all = (f32[4,3], f32[4,12], f32[4,3], f32[1,3], f32[4,3], f32[4,3]) tuple(r0, r1, r2, r3, r4, r5) }}"""


@pytest.mark.parametrize("form", [str, as_proto])
def test_start_and_done(tmp_path, form):
    x = whole_numbers(4, 4, 3)
    permuted = [0 * x[0], x[3], 0 * x[0], x[0]]
    expected = [[x[r] + x[r ^ 1], np.hstack(x), permuted[r], x.sum(0)[r], x[:, r], x[r]] for r in range(4)]
    assert_both_give(tmp_path, form(ASYNCHRONOUS), as_inputs(x), expected)


def gathering(mesh, sizes):
    """A graph that gathers one number along each list of axes, in groups of the given sizes."""
    lines = [
        f"r{n} = f32[{size}] all-gather(x), dimensions={{0}}, replica_groups={mesh} {axes}"
        for n, (axes, size) in enumerate(sizes.items())
    ]
    shapes = ", ".join(f"f32[{size}]" for size in sizes.values())
    names = ", ".join(f"r{n}" for n in range(len(sizes)))
    return "\n".join(["HloModule m", "e { x = f32[1] parameter(0)", *lines, f"r = ({shapes}) tuple({names}) }}"])


OWN_NUMBERS = as_inputs(np.arange(24, dtype=np.float32)[:, None])


def test_groups_as_mesh_axes_against_xla(tmp_path):
    sizes = {"{'a'}": 2, "{'b'}": 12, "{'a','b'}": 24, "{'b','a'}": 24, "{'b':(2)3}": 3}
    sizes |= {"{'b':(6)2,'b':(1)2}": 4, "{'b':(4)3,'a'}": 6, "{'b':(6)2,'a','b':(1)3}": 12}
    graph = gathering("mesh['a'=2,'b'=12]", sizes)
    expected = on_xla(tmp_path, graph, OWN_NUMBERS)
    for form in (graph, as_proto(graph)):
        assert_both_give(tmp_path, form, OWN_NUMBERS, expected)


@pytest.mark.parametrize(
    ("spelling", "ids"),
    [
        ("[4,3]T(1,0)", np.arange(12).reshape(4, 3).T),
        ("3,1,0,2,11,4,10,5,9,6,8,7", [3, 1, 0, 2, 11, 4, 10, 5, 9, 6, 8, 7]),
    ],
)
def test_a_mesh_with_its_own_order_of_devices(tmp_path, spelling, ids):
    """XLA's way to its CPU devices loses that order, so NumPy stands in."""
    graph = gathering(f"mesh['a'=2,'b'=6], device_ids=({spelling})", {"{'a','b':(2)3}": 6})
    groups = np.reshape(ids, (2, 2, 3)).transpose(1, 0, 2).reshape(2, 6)
    expected = [[group for group in groups if rank in group] for rank in range(12)]
    for form in (graph, as_proto(graph)):
        assert_both_give(tmp_path, form, OWN_NUMBERS[:12], expected)


@pytest.mark.parametrize(
    ("groups", "sources"), [("{}", [0, 0, 0, 0, 0]), ("{{2,0},{1,4}}", [2, 1, 2, None, 1])], ids=["all", "listed"]
)
def test_collective_broadcast(tmp_path, groups, sources):
    graph = f"""e {{ x = f32[3,43] parameter(0)  p = pred[3,43] parameter(1)  n = s32[3,43] convert(x)
      w = s64[3,43] convert(n)
      all = (f32[3,43], pred[3,43], s64[3,43]) collective-broadcast(x, p, w), replica_groups={groups}
      y = f32[3,43] get-tuple-element(all), index=0  q = pred[3,43] get-tuple-element(all), index=1
      v = s64[3,43] get-tuple-element(all), index=2  z = f32[3,43] convert(v)
      ROOT r = (f32[3,43], pred[3,43], f32[3,43]) tuple(y, q, z) }}"""
    x = whole_numbers(5, 3, 43)
    given = [0 * x[0] if source is None else x[source] for source in sources]
    assert_both_give(tmp_path, graph, as_inputs(x, (x > 0).view(np.uint8)), [[y, y > 0, y] for y in given])


def test_a_collective_matmul_gathers_its_first_operand(tmp_path):
    graph = """e { w = f32[3,7] parameter(0)  x = f32[5,7] parameter(1)
      ROOT y = f32[6,5] custom-call(w, x), custom_call_target="AwsNeuronCollectiveMatmul",
        backend_config="rhs_contracting_dim=1,tp_degree=2,num_groups=2,use_sb_to_sb=0" }"""
    w, x = whole_numbers(4, 3, 7), whole_numbers(4, 5, 7)
    expected = [[np.vstack(w[r & 2 : (r & 2) + 2]) @ x[r].T] for r in range(4)]
    assert_both_give(tmp_path, graph, as_inputs(w, x), expected)


def send(name, data, attributes, shape="f32[3,43]"):
    return f"""{name}.start = ({shape}, u32[], token[]) send({data}, t), {attributes}
      {name} = token[] send-done({name}.start), {attributes}\n"""


def receive(name, attributes, between="", shape="f32[3,43]"):
    return f"""{name}.start = ({shape}, u32[], token[]) recv(t), {attributes}\n{between}
      {name}.done = ({shape}, token[]) recv-done({name}.start), {attributes}
      {name} = {shape} get-tuple-element({name}.done), index=0\n"""


def along(pairs):
    return f'channel_id=1, frontend_attributes={{_xla_send_recv_source_target_pairs="{pairs}"}}'


HEAD = "HloModule m\nENTRY e { x = f32[3,43] parameter(0)  t = token[] after-all()\n"


@pytest.mark.parametrize("form", [str, as_proto])
def test_each_stage_has_its_own_graph_and_a_channel_names_the_peer(tmp_path, form):
    first = HEAD + "n = f32[3,43] negate(x)\n" + send("a", "x", "channel_id=1") + send("b", "n", "channel_id=2")
    first += receive("y", "channel_id=2") + "}"
    middle = HEAD + receive("y", "channel_id=0") + "z = f32[3,43] add(x, y)\n" + send("a", "z", "channel_id=2")
    middle += "ROOT r = f32[3,43] copy(y) }"
    last = HEAD + receive("y", "channel_id=1") + receive("z", "channel_id=0") + "p = f32[3,43] multiply(y, z)\n"
    last += send("a", "p", "channel_id=0") + "ROOT r = f32[3,43] copy(z) }"
    x = whole_numbers(3, 3, 43)
    expected = [[(x[0] + x[1]) * -x[0]], [x[0]], [-x[0]]]
    assert_both_give(tmp_path, [form(first), form(middle), form(last)], as_inputs(x), expected)


def test_a_scalar_stands_for_the_token_of_a_send(tmp_path):
    head = HEAD.replace("token[] after-all()", "f32[] constant(0)")
    first = head + send("a", "x", "channel_id=1") + "ROOT r = f32[3,43] negate(x) }"
    x = whole_numbers(2, 3, 43)
    assert_both_give(tmp_path, [first, head + receive("y", "channel_id=0") + "}"], as_inputs(x), [[-x[0]], [x[0]]])


@pytest.mark.parametrize(("element", "dtype"), [("s64", np.int64), ("u64", np.uint64)])
@pytest.mark.parametrize(("name", "function"), [("add", np.sum), ("maximum", np.max), ("minimum", np.min)])
def test_64_bit_integers_are_reduced_among_ranks_that_are_not_listed(tmp_path, element, dtype, name, function):
    graph = f"""f {{ a = {element}[] parameter(0)  b = {element}[] parameter(1)  c = {element}[] {name}(a, b) }}
      ENTRY e {{ x = {element}[5,7] parameter(0)
        y = {element}[5,7] all-reduce(x), replica_groups={{}}, to_apply=f }}"""
    x = np.random.default_rng(0).integers(0, 2**64, (3, 5, 7), np.uint64)
    x[:, 0] >>= np.uint64(32)
    x[:, 1] = ~(x[:, 1] >> np.uint64(31))
    words = np.int32 if element == "s64" else np.uint32
    expected = function(x.view(dtype), 0).view(words)
    assert_both_give(tmp_path, graph, as_inputs(x.view(words)), [[expected]] * 3)


def test_a_ring_of_sends_is_a_permute(tmp_path):
    ring = along("{{0,1},{1,2},{2,0}}")
    graph = HEAD + receive("y", ring, between=send("a", "x", ring)) + "}"
    x = whole_numbers(4, 3, 43)
    assert_both_give(tmp_path, graph, as_inputs(x), [[x[2]], [x[0]], [x[1]], [0 * x[0]]])
    assert "send_receive" not in opentrn("disasm", tmp_path / "0.neff").stdout


def test_a_chain_sends_on_what_it_received(tmp_path):
    chain = along("{{2,0},{0,1},{1,3}}")
    graph = HEAD + receive("y", chain) + "z = f32[3,43] add(x, y)\n" + send("a", "z", chain) + "r = f32[3,43] copy(z) }"
    x = whole_numbers(4, 3, 43)
    assert_both_give(tmp_path, graph, as_inputs(x), [[x[2] + x[0]], [x[:3].sum(0)], [x[2]], [x.sum(0)]])


@pytest.mark.parametrize("rounds", [3, 70], ids=["unrolled", "a loop"])
def test_a_loop_that_only_sends_runs_each_round_once(tmp_path, rounds):
    def graph(step, result):
        return f"""HloModule m
          more {{ s = (s32[], f32[3,43]) parameter(0)  n = s32[] get-tuple-element(s), index=0
            k = s32[] constant({rounds})  ROOT c = pred[] compare(n, k), direction=LT }}
          turn {{ s = (s32[], f32[3,43]) parameter(0)  n = s32[] get-tuple-element(s), index=0  t = token[] after-all()
            x = f32[3,43] get-tuple-element(s), index=1  one = s32[] constant(1)  m = s32[] add(n, one)
            {step}  ROOT r = (s32[], f32[3,43]) tuple(m, z) }}
          ENTRY e {{ x = f32[3,43] parameter(0)  zero = s32[] constant(0)  s = (s32[], f32[3,43]) tuple(zero, x)
            w = (s32[], f32[3,43]) while(s), condition=more, body=turn  ROOT r = f32[3,43] {result} }}"""

    sender = graph(send("a", "x", "channel_id=1") + "z = f32[3,43] copy(x)", "negate(x)")
    receiver = graph(receive("y", "channel_id=0") + "z = f32[3,43] add(x, y)", "get-tuple-element(w), index=1")
    x = whole_numbers(2, 3, 43)
    assert_both_give(tmp_path, [sender, receiver], as_inputs(x), [[-x[0]], [x[1] + rounds * x[0]]])


@pytest.mark.parametrize(
    ("operation", "status", "message"),
    [
        ("f32[6,43] all-gather(x), dimensions={0}, replica_groups=mesh['a'=4] {'b'}", 2, "no axis 'b'"),
        ("f32[6,43] all-gather(x), dimensions={0}, replica_groups=mesh['a'=4] {'a':(1)3}", 2, "do not divide"),
        ("f32[6,43] all-gather(x), dimensions={0}, replica_groups=mesh['a'=4] {'a','a':(1)2}", 2, "overlap"),
        ("f32[6,43] all-gather(x), dimensions={0}, replica_groups=mesh['a'=6] {'a':(1)2,'a':(3)2}", 2, "overlap"),
        ("f32[6,43] all-gather(x), dimensions={0}, replica_groups=mesh['a'=2], device_ids=(1) {'a'}", 2, "lists 1"),
        ("f32[6,43] all-gather(x), dimensions={0}, replica_groups=mesh['a'=999999] {'a'}", 3, "65536"),
        ("f32[6,43] all-gather-start(x), dimensions={0}", 2, "must be a tuple"),
        ("(f32[3,43], u32[], token[]) send(x, t), channel_id=1, is_host_transfer=true", 3, "to or from the host"),
        ("(f32[3,43], token[]) recv(t), channel_id=1", 2, "(data, context, token)"),
        ("(f32[3,43], token[]) recv-done(x), channel_id=1", 2, "not a tuple"),
    ],
)
def test_wrong_forms_are_refused(tmp_path, operation, status, message):
    (tmp_path / "x.hlo").write_text(f"{HEAD} y = {operation} }}")
    assert message in opentrn("compile", tmp_path / "x.hlo", "--output", tmp_path / "x.neff", status=status).stderr


SUM = f"""{ADD}ENTRY e {{ x = f32[5,7] parameter(0)  y = f32[5,7] exponential(x)
  ROOT total = f32[5,7] all-reduce(y), replica_groups={{{{0,1}},{{2,3}}}}, to_apply=add }}"""


def test_verify_reports_by_rank_and_names_the_operation(tmp_path):
    neff, hlo = compiled(tmp_path, SUM)
    lines = opentrn("verify", neff, "--hlo", hlo).stdout.splitlines()
    assert lines[::2] == [f"rank {rank}:" for rank in range(4)] and all(line.startswith("ok") for line in lines[1::2])
    hlo.write_text(SUM.replace("{{0,1},{2,3}}", "{{0,1},{2},{3}}"))
    done = opentrn("verify", neff, "--hlo", hlo, status=1)
    assert [line.split()[0] for line in done.stdout.splitlines()[1::2]] == ["ok", "ok", "MISMATCH", "MISMATCH"]
    assert "on 2 of 4 ranks, first on rank 2" in done.stderr
    hlo.write_text(SUM.replace("exponential", "tanh"))
    assert "diverges is y = f32[5,7] tanh" in opentrn("verify", neff, "--hlo", hlo, status=1).stderr


def test_verify_misses_no_all_reduce_for_want_of_ranks(tmp_path):
    neff, hlo = compiled(tmp_path, SUM.replace("{{0,1},{2,3}}", "{}"))
    assert "rank 1:" in opentrn("verify", neff, "--hlo", hlo).stdout
    (tmp_path / "alone.hlo").write_text("e { x = f32[5,7] parameter(0)  y = f32[5,7] exponential(x) }")
    opentrn("compile", tmp_path / "alone.hlo", "--output", neff)
    assert "on 2 of 2 ranks" in opentrn("verify", neff, "--hlo", hlo, status=1).stderr


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (HEAD + receive("y", along("{{0,1},{1,0}}")) + "}", "which never takes part"),
        (HEAD + "y = f32[3,43] collective-permute(x), source_target_pairs={{0,5}} }", "names rank 5, but there are 2"),
        (HEAD + "y = f32[9,43] all-gather(x), dimensions={0}  z = f32[3,43] slice(y), slice={[0:3], [0:43]} }", "of 2"),
        (HEAD.replace("m\n", "m, replica_count=3\n") + "y = f32[3,43] negate(x) }", "asks for 3 ranks, not 2"),
    ],
    ids=["deadlock", "no such rank", "group size", "header"],
)
def test_the_evaluator_stops_when_the_ranks_do_not_fit(tmp_path, graph, message):
    neff, hlo = compiled(tmp_path, HEAD + "y = f32[3,43] negate(x) }")
    hlo.write_text(graph)
    assert message in opentrn("verify", neff, "--hlo", hlo, "--ranks", 2, status=2).stderr


def test_the_evaluator_multiplies_large_narrow_weights_on_either_side(tmp_path):
    """It widens them a block at a time, and transposes in strips."""
    graph = """e { p = f32[2,521,1031] parameter(0)  q = f32[2,3,521] parameter(1)  s = f32[2,1031,3] parameter(2)
      w = bf16[2,521,1031] convert(p)  x = bf16[2,3,521] convert(q)  y = bf16[2,1031,3] convert(s)
      a = f32[2,3,1031] dot(x, w), BATCH, lhs_contracting_dims={2}, rhs_contracting_dims={1}
      b = f32[2,1031,3] dot(w, x), BATCH, lhs_contracting_dims={1}, rhs_contracting_dims={2}
      c = f32[2,521,3] dot(w, y), BATCH, lhs_contracting_dims={2}, rhs_contracting_dims={1}
      t = f32[2,1031,521] transpose(p), dimensions={0,2,1}
      r = (f32[2,3,1031], f32[2,1031,3], f32[2,521,3], f32[2,1031,521]) tuple(a, b, c, t) }"""
    w, x, y = (whole_numbers(1, 2, *shape) % 17 - 8 for shape in [(521, 1031), (3, 521), (1031, 3)])
    expected = [(x @ w)[0], (x @ w)[0].mT, (w @ y)[0], w[0].mT]
    graph = graph.replace("BATCH", "lhs_batch_dims={0}, rhs_batch_dims={0}")
    assert_both_give(tmp_path, graph, as_inputs(w, x, y), [expected])
