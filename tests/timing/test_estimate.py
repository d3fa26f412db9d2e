"""The compiler's estimate of a graph, against the timing model's time for the NEFF that it makes."""

import json

import pytest
from harness import EXAMPLES, opentrn

HEAD = """HloModule graph
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY main {
"""
GRAPHS = {
    "one element": "x = f32[] parameter(0)  ROOT y = f32[] exponential(x)",
    "functions": "x = f32[300,2049] parameter(0)  e = f32[300,2049] tanh(x)  ROOT y = f32[300,2049] sine(e)",
    "short writes": """x = f32[1000,700] parameter(0)  z = f32[] constant(0)
        ROOT y = f32[1000] reduce(x, z), dimensions={1}, to_apply=add""",
    "transpose": "x = bf16[515,1030] parameter(0)  ROOT y = bf16[1030,515] transpose(x), dimensions={1,0}",
    "fp32 matmul": """x = f32[384,512] parameter(0)  w = f32[512,1100] parameter(1)
        ROOT y = f32[384,1100] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}""",
    "one row": """x = bf16[1,2048] parameter(0)  w = bf16[2048,1024] parameter(1)
        ROOT y = bf16[1,1024] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}""",
    "gather": """x = f32[5000,96] parameter(0)  i = s32[700,1] parameter(1)
        ROOT y = f32[700,96] gather(x, i), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0},
            index_vector_dim=1, slice_sizes={1,96}""",
    "convolution": """x = f32[2,16,28,28] parameter(0)  w = f32[32,16,3,3] parameter(1)
        ROOT y = f32[2,32,26,26] convolution(x, w), window={size=3x3}, dim_labels=bf01_oi01->bf01""",
}


@pytest.mark.parametrize("target", ["trn1", "trn2", "trn3"])
@pytest.mark.parametrize("name", [*GRAPHS, "transformer block"])
def test_the_estimate_is_within_a_tenth_of_the_profile(name, target, tmp_path):
    graph, neff, report = EXAMPLES / "transformer_block.hlo", tmp_path / "x.neff", tmp_path / "report.json"
    if name in GRAPHS:
        graph = tmp_path / "x.hlo"
        graph.write_text(f"{HEAD}{GRAPHS[name]}\n}}\n")
    opentrn("compile", graph, "--target", target, "--output", neff, "--report", report)
    fields = json.loads(report.read_text())
    modelled = json.loads(opentrn("profile", neff, "--json").stdout)["total_ns"]
    assert fields["chip"] == target and fields["estimated_ns"] == pytest.approx(modelled, rel=0.1)


def test_the_report_takes_no_other_files_place(tmp_path):
    graph, neff = tmp_path / "x.hlo", tmp_path / "x.neff"
    graph.write_text(f"{HEAD}{GRAPHS['one element']}\n}}\n")
    for report in (graph, neff):
        opentrn("compile", graph, "--output", neff, "--report", report, status=2)
    assert graph.read_text().startswith("HloModule") and not neff.exists()
