"""JAX's programs on the platform `neuron`, against the CPU."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import opentrn
import pytest
from harness import EXAMPLES
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_platforms import agrees, rand

sys.path.insert(0, str(EXAMPLES))
pytestmark = pytest.mark.usefixtures("on_neuron")


def test_eager_operations():
    def function(_):
        x = jnp.asarray(rand(5, 129))
        return (x @ x.T) / 129, x[1:, ::3].sum(0), jnp.sort(x[0]), x.argmax(1), x > 0, x.astype(jnp.bfloat16), x[:0] + 1

    agrees(function)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "bfloat16", "float8_e4m3fn", "int4", "complex64"])
def test_transfers_keep_every_bit(dtype):
    whole = (rand(4, 5, 6) * 3).astype(jnp.dtype(dtype))
    for x in [whole, whole.T, whole[::-1, 1:, ::2], whole[:0], whole[0, 0, 0], np.broadcast_to(whole[0], (2, 5, 6))]:
        moved = jax.device_put(jax.device_put(x), jax.devices()[3])
        assert np.asarray(moved).tobytes() == x.tobytes() and moved.shape == x.shape


def test_gradients_and_control_flow():
    def loss(w, xs):
        def step(h, x):
            return lax.cond(x[0] > 0, jnp.tanh, jnp.sin, h @ w + x), h.sum()

        return lax.scan(step, jnp.ones(5), xs)[1].mean()

    def collatz(n):
        return lax.while_loop(
            lambda s: s[0] != 1, lambda s: (jnp.where(s[0] % 2, 3 * s[0] + 1, s[0] // 2), s[1] + 1), (n, 0)
        )

    agrees(lambda _: (jax.jit(jax.value_and_grad(loss))(rand(5, 5) / 3, rand(70, 5)), jax.jit(collatz)(27)), 1e-4)


def test_random_numbers_are_the_cpus():
    def draw(key):
        a, b, c = jax.random.split(key, 3)
        return jax.random.normal(a, [129]), jax.random.randint(b, [5], -9, 9), jax.random.permutation(c, 7)

    agrees(lambda _: jax.jit(draw)(jax.random.key(7)))


def test_64_bits():
    with jax.enable_x64(), pytest.warns(UserWarning, match="f64 is narrowed"):
        agrees(lambda _: jax.jit(lambda n, x: (n * n, x / 3))(np.array([-(2**31), 3**19]), np.arange(3.0)))


def test_donation_updates_in_place_and_spares_copies():
    update, x = jax.jit(lambda x: x.at[1].add(1), donate_argnums=0), jnp.arange(4.0)
    address, y = x.unsafe_buffer_pointer(), update(x)
    assert x.is_deleted() and y.unsafe_buffer_pointer() == address
    copy = jax.device_put(y, jax.devices()[1])
    assert (update(y).tolist(), copy.tolist()) == ([0, 3, 2, 3], [0, 2, 2, 3])


def test_pmap():
    def each(x):
        return lax.psum(x, "i"), lax.ppermute(x, "i", [(0, 1), (1, 2), (2, 3), (3, 0)]) + lax.axis_index("i")

    def function(devices):
        total, moved = jax.pmap(each, "i", devices=devices[:4])(rand(4, 5))
        return total[0], moved * 2, moved.mean()

    assert len(agrees(function)[1].addressable_shards[0].data) == 1


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_shard_map_on_a_mesh(kind):
    def each(x, w):
        return lax.psum_scatter(x @ w, "b", scatter_dimension=1, tiled=True)

    def function(devices):
        mesh = Mesh(np.array(devices[:3:-1]).reshape(2, 2), ("a", "b"), (kind, kind))
        product = jax.shard_map(each, mesh=mesh, in_specs=(P("a", "b"), P("b")), out_specs=P("a", "b"))
        x = jax.device_put(rand(6, 8), NamedSharding(mesh, P("a", "b")))
        w = jax.device_put(rand(8, 4), NamedSharding(mesh, P("b")))
        gradient = jax.jit(jax.grad(lambda w: (product(x, w) ** 2).sum() / 9))
        with jax.set_mesh(mesh):
            return product(x, w), gradient(w), jax.jit(lambda x: x + 1, out_shardings=P(("b", "a")))(w)

    agrees(function)


def test_an_error_names_the_users_line_and_not_a_librarys():
    library = {"jax": jax}
    source = "def inner(x): return jax.ffi.ffi_call('Unheard', jax.typeof(x))(x)\ndef layer(x): return inner(x)"
    exec(compile(source, "/environment/site-packages/layers.py", "exec"), library)
    with pytest.raises(jax.errors.JaxRuntimeError, match="not supported: .*Unheard") as raised:
        jax.jit(lambda x: library["layer"](x))(rand(3))
    assert f"from {__file__}:{raised.tb.tb_lineno} " in str(raised.value)
    text = jax.jit(lambda x: library["layer"](x)).lower(rand(3)).as_text(dialect="hlo", debug_info=True)
    with pytest.raises(opentrn.UnsupportedError, match=f"from {re.escape(__file__)}:{raised.tb.tb_lineno + 2} "):
        opentrn.compile(text)


def test_results_are_in_c_order_and_said_to_be():
    compiled = jax.jit(jnp.transpose).lower(rand(3, 4)).compile()
    assert compiled.output_formats.layout.major_to_minor == (0, 1)
    np.testing.assert_array_equal(compiled(rand(3, 4)), rand(3, 4).T)


def test_costs_are_counted_as_xla_counts_them():
    def function(x, w):
        image = lax.conv(x.reshape(1, 4, 8, 8), w.reshape(16, 4, 2, 2), (1, 1), "VALID")
        return lax.fori_loop(0, 100, lambda _, x: jnp.tanh(x @ w), x).sum(0), image * image

    x = rand(16, 16)
    ours = jax.jit(function).lower(x, x).compile().cost_analysis()
    with jax.default_device(jax.devices("cpu")[0]):
        theirs = jax.jit(function).lower(x, x).cost_analysis()
    assert (ours["flops"], ours["transcendentals"]) == (theirs["flops"], theirs["transcendentals"])
    assert ours["bytes accessed"] == pytest.approx(theirs["bytes accessed"], 0.1)


def test_memory_is_accounted_for():
    x = jnp.ones((300, 7))
    used = jax.jit(lambda x, y: (x + 1, y.sum()), donate_argnums=0).lower(x, x).compile().memory_analysis()
    sizes = used.argument_size_in_bytes, used.output_size_in_bytes, used.alias_size_in_bytes
    assert sizes == (2 * x.nbytes, x.nbytes + 4, x.nbytes) and used.generated_code_size_in_bytes > 0
    # The product is larger than SBUF, and must be whole before rows are picked from it.
    wide = jax.ShapeDtypeStruct((4096, 8), "f4"), jax.ShapeDtypeStruct((3,), "i4")
    spilling = jax.jit(lambda x, rows: (x @ x.T)[rows]).lower(*wide).compile().memory_analysis()
    assert spilling.temp_size_in_bytes >= 4 * 4096**2 > used.temp_size_in_bytes

    device = jax.devices()[5]
    before = device.memory_stats()["bytes_in_use"]
    moved = jax.device_put(x, device)
    assert device.memory_stats()["bytes_in_use"] == before + x.nbytes <= device.memory_stats()["peak_bytes_in_use"]
    moved.delete()
    assert device.memory_stats()["bytes_in_use"] == before


@pytest.mark.parametrize("count", [1, 4])
def test_a_transformer_trains_as_on_the_cpu(count):
    from jax_train_transformer import train

    np.testing.assert_allclose(train(jax.devices()[:count], 3, 1), train(jax.devices("cpu")[:1], 3, 1), 1e-4)


def test_kernels_become_part_of_the_graph():
    from nki_in_frameworks import scaled_product

    def steps(product, x):
        x = lax.fori_loop(0, 70, lambda _, x: jnp.tanh(product(x, x + 1, 0.125)), x)
        return jax.vmap(lambda x: product(x, x @ x, 2.0))(jnp.stack([x, x.T]))

    x = rand(9, 9)
    with opentrn.reports() as reports:
        got = jax.jit(lambda x: steps(scaled_product, x))(x)
    assert len(reports) == 1
    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_allclose(got, steps(lambda x, w, scale: scale * x.T @ w, x), 1e-4, 1e-4)

    x = rand(20, 3)
    each = jax.shard_map(
        lambda x: lax.psum(scaled_product(x, x, 1.0), "i"),
        mesh=Mesh(jax.devices()[:4], "i"),
        in_specs=P("i"),
        out_specs=P(),
    )
    np.testing.assert_allclose(jax.jit(each)(x), x.T @ x, 1e-5, 1e-5)


def test_kernels_that_update_an_argument_and_place_their_own_tiles():
    import nki
    import nki.isa as nisa
    import nki.language as nl

    @nki.jit
    def square_the_top(x):
        tile = nl.ndarray((4, 4), dtype=x.dtype, buffer=nl.sbuf, address=(0, 0))
        nisa.dma_copy(dst=tile, src=x[:4])
        for bank in range(8):
            product = nl.ndarray((4, 4), dtype=nl.float32, buffer=nl.psum, address=(0, 2048 * bank))
            nisa.nc_matmul(dst=product, stationary=tile, moving=tile)
        nisa.tensor_copy(dst=tile, src=product)
        nisa.dma_copy(dst=x[:4], src=tile)
        return x

    x = rand(6, 4)
    y = np.concatenate([x[:4].T @ x[:4], x[4:]])
    np.testing.assert_allclose(jax.jit(lambda x: square_the_top(x) @ x.T)(x), y @ x.T, 1e-5, 1e-5)


def test_an_executable_of_the_first_format_takes_open_arguments_whole():
    devices = jax.devices()[:4]
    each = jax.shard_map(lambda x: lax.psum(x, "i"), mesh=Mesh(devices, "i"), in_specs=P("i"), out_specs=P())
    saved = jax.jit(each).lower(rand(8)).compile().runtime_executable().serialize()

    def is_whole(serialised):
        loaded = devices[0].client.deserialize_executable(serialised, devices, None)
        return loaded.get_parameter_shardings()[0].type.name == "REPLICATED"

    assert is_whole(saved.replace(b"opentrn executable 2", b"opentrn executable 1")) and not is_whole(saved)


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="JAX saves the shapes of the blocks, which this forges")
def test_an_executable_of_the_first_format_gives_results_as_release_0_1_sharded_them():
    devices = jax.devices()[:4]
    mesh = Mesh(np.reshape(devices, (2, 2)), ("i", "j"))
    each = jax.shard_map(lambda x: x * 2, mesh=mesh, in_specs=P("j"), out_specs=P("j"))

    def function(x):
        hinted = lax.with_sharding_constraint(x.cumsum(1), NamedSharding(mesh, P(None, "j")))
        return jnp.sin(x) + 1, x.sum(1), x.T, each(x), hinted, hinted + 1

    x = jax.device_put(rand(8, 4), NamedSharding(mesh, P("i")))
    saved = jax.jit(function).lower(x).compile().runtime_executable().serialize()
    saved = saved.replace(b"opentrn executable 2", b"opentrn executable 1")
    loaded = devices[0].client.deserialize_executable(saved, devices, None)
    results = loaded.execute_sharded([x]).disassemble_into_single_device_arrays()
    specs = [P("i"), P(), P(), P("j"), P(None, "j"), P()]
    for blocks, whole, spec in zip(results, function(x), specs, strict=True):
        places = NamedSharding(mesh, spec).devices_indices_map(whole.shape)
        for block in blocks:
            np.testing.assert_allclose(block, np.asarray(whole)[places[block.device]], 1e-5, 1e-5, strict=True)


def test_an_executable_can_be_saved():
    from jax.experimental import serialize_executable

    saved = serialize_executable.serialize(jax.jit(lambda x: x * 3).lower(rand(5)).compile())
    loaded = serialize_executable.deserialize_and_load(*saved, execution_devices=jax.devices()[:1])
    np.testing.assert_array_equal(loaded(rand(5)), rand(5) * 3)


@pytest.mark.filterwarnings("ignore")
def test_an_f64_argument_beyond_f32_is_an_error():
    with jax.enable_x64():
        assert jax.jit(jnp.negative)(np.float64([np.inf, 3e38])).tolist() == [-np.inf, -float(np.float32(3e38))]
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="holds -1e300"):
            jax.jit(jnp.negative)(np.float64([1, -1e300]))
