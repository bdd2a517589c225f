"""Experts that are read from disk through a cache: the same bits, and only the bytes needed."""

import gc
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import moe_cpu
from moe_cpu import ExpertPool, synthetic
from moe_cpu.cli import info, main
from moe_cpu.models import budget
from moe_cpu.synthetic import Shape, random_routing, random_tensor
from tests.support import block, keys, same_bits, shared_expert, tokens, write, write_shards

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows only maps")
SHAPE = Shape(hidden=256, width=256, experts=32, top_k=2)
LAYERS = 4
MATRIX_BYTES = 256 * 256 * 18 // 32
EXPERT_BYTES = 3 * MATRIX_BYTES
LAYER_BYTES = SHAPE.experts * EXPERT_BYTES


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Every layer has the same router, so a layer's input foretells the next one's experts."""
    path = tmp_path_factory.mktemp("streaming") / "model.gguf"
    synthetic.write_model(path, "Q4_0", SHAPE, LAYERS)
    return path


@pytest.fixture
def pool():
    with ExpertPool(2) as pool:
        yield pool


def totals(pool):
    layers = pool.stats(reset=True)["layers"].values()
    names = ("hits", "misses", "read_ahead", "bytes_read")
    return {name: sum(layer[name] for layer in layers) for name in names}


def use(layer, *experts):
    return layer.experts(tokens(1, SHAPE.hidden), [experts], np.ones((1, len(experts))))


def mixed_formats():
    formats = [("Q4_0", "Q4_0", "Q8_0"), ("Q2_0", "F16", "Q4_0"), "Q8_0"]
    return {n: t for i, types in enumerate(formats) for n, t in block(i, types).items()}


def fused():
    tensors = {name: t for name, t in block(0, "Q8_0").items() if "gate_exps" not in name}
    del tensors["blk.0.ffn_up_exps.weight"]
    return tensors | {"blk.0.ffn_gate_up_exps.weight": random_tensor("Q8_0", (8, 128, 128))}


def separate():
    router, *stacks = block(0, "Q8_0").items()
    return dict([router]) | {
        name.replace("_exps", f".{expert}"): stack[expert]
        for expert in range(8)
        for name, stack in stacks
    }


def in_shards(folder):
    items = list(mixed_formats().items())
    return write_shards(folder, keys(block_count=3), [dict(items[::2]), dict(items[1::2])])[0]


FILES = {
    "mixed formats": lambda f: write(f / "m.gguf", keys(block_count=3), mixed_formats()),
    "fused gate and up": lambda f: write(f / "m.gguf", keys(), fused()),
    "a tensor for each expert": lambda f: write(f / "m.gguf", keys("llama"), separate()),
    "shared expert": lambda f: write(
        f / "m.gguf", keys("granitemoe"), block(0, "Q8_0") | shared_expert()
    ),
    "shards": in_shards,
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("memory", ["104KB", "180KB"])
@pytest.mark.parametrize("kind", FILES)
def test_streamed_weights_give_the_same_bits(tmp_path, kind, memory, threads):
    """The last window is too long to keep each slot's output."""
    file, rng = FILES[kind](tmp_path), np.random.default_rng(0)
    with ExpertPool(threads) as pool:
        mapped, streamed = moe_cpu.load(file), moe_cpu.load(file, memory=memory, pool=pool)
        assert (mapped.memory, streamed.memory) == (None, int(memory[:-2]) * 1000)
        for seed, count in enumerate([1, 1, 2, 70, 1, 5, 1]):
            for index, layer in streamed.layers.items():
                x = tokens(count, seed=seed)
                assert same_bits(layer(x), mapped.layers[index](x))
        ids, weights = rng.integers(-1, 8, (128, 100)), rng.random((128, 100))
        ours, theirs = (m.layers[0].experts(tokens(128), ids, weights) for m in (streamed, mapped))
        assert same_bits(ours, theirs)
        assert totals(pool)["misses"] > 24


def test_a_slice_of_the_experts_streams_and_counts_under_the_files_ids(path, pool):
    def last_half(model):
        stacks = [p.weight[16:] for p in model.layers[1].experts.projections]
        return moe_cpu.Experts(*stacks, pool=pool)(tokens(2, 256), [[3], [3]], [[1], [1]])

    expected = last_half(moe_cpu.load(path))
    pool.stats(reset=True)
    assert same_bits(last_half(moe_cpu.load(path, memory="2MB")), expected)
    layers = pool.stats()["layers"]
    assert list(layers) == [1]
    assert layers[1]["tokens_per_expert"] == [2 * (expert == 19) for expert in range(32)]
    assert layers[1]["bytes_read"] == EXPERT_BYTES


def test_pools_share_the_smallest_cache(path):
    model, mapped = moe_cpu.load(path, memory=4 * (MATRIX_BYTES + 8192)), moe_cpu.load(path)

    def check(seed):
        rng = np.random.default_rng(seed)
        with ExpertPool(1 + seed % 2) as pool:
            for count in rng.choice([1, 3, 40], 12):
                index, window = int(rng.integers(LAYERS)), random_routing(rng, count, SHAPE)
                ours = model.layers[index].experts.with_pool(pool).submit(*window)
                assert same_bits(ours.result(), mapped.layers[index].experts(*window))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, range(4)))


def test_a_call_reads_its_absent_experts_and_no_others(path, pool):
    layer = moe_cpu.load(path, memory="4MB", pool=pool).layers[2]
    use(layer, 1, 5)
    assert pool.stats()["layers"][2]["seconds_waited"] > 0
    assert totals(pool) == {"hits": 0, "misses": 6, "read_ahead": 0, "bytes_read": 2 * EXPERT_BYTES}
    use(layer, 5, 9)
    assert totals(pool) == {"hits": 3, "misses": 3, "read_ahead": 0, "bytes_read": EXPERT_BYTES}


def test_a_mapped_model_has_stats_by_layer_too(path, pool):
    model = moe_cpu.load(path, pool=pool)
    use(model.layers[0], 4, 7), use(model.layers[3], 7), use(model.layers[3], 7)
    layers = pool.stats()["layers"]
    assert {index: layer["hits"] + layer["misses"] for index, layer in layers.items()} == {
        0: 6,
        3: 6,
    }
    assert [layers[index]["tokens_per_expert"][7] for index in (0, 3)] == [1, 2]


def test_prompts_leave_the_experts_of_decoding_in_the_cache(path, pool):
    model = moe_cpu.load(path, memory=LAYER_BYTES, pool=pool)
    for index, layer in model.layers.items():
        use(layer, index, 20)
    for seed in range(10):
        for layer in model.layers.values():
            layer(tokens(200, 256, seed))
    assert totals(pool)["bytes_read"] > 25 * LAYER_BYTES
    for index, layer in reversed(list(model.layers.items())):
        use(layer, index, 20)
    assert totals(pool)["misses"] == 0


def test_the_cache_keeps_frequent_experts_and_follows_a_change(path, pool):
    layer = moe_cpu.load(path, memory=8 * EXPERT_BYTES, pool=pool).layers[0]
    for favourite in (0, 31):
        for turn in range(120):
            use(layer, favourite if turn % 10 < 2 else 1 + turn % 30)
        totals(pool)
        use(layer, favourite)
        assert totals(pool)["misses"] == 0


def test_a_prompt_reads_the_next_layer_ahead_once_layers_run_in_order(path, pool):
    model, x = moe_cpu.load(path, memory=3 * LAYER_BYTES, pool=pool), tokens(1500, 256)
    for layer in model.layers.values():
        layer(x)
    ahead = [layer["read_ahead"] for layer in pool.stats()["layers"].values()]
    assert ahead[:2] == [0, 0]
    assert min(ahead[2:]) > 0


@pytest.mark.parametrize("is_foretold", [True, False])
def test_guesses_are_read_only_while_they_are_right(path, pool, is_foretold):
    model, mapped = moe_cpu.load(path, memory="2MB", pool=pool), moe_cpu.load(path)
    for token in range(150):
        if token == 120:
            totals(pool)
        for index, layer in model.layers.items():
            x = tokens(1, 256, token if is_foretold else LAYERS * token + index)
            assert same_bits(layer(x), mapped.layers[index](x))
    counts = totals(pool)
    assert (counts["read_ahead"] > 0) == is_foretold
    assert counts["bytes_read"] <= (counts["misses"] + 6) * MATRIX_BYTES


def test_prefetch_fills_the_cache_and_stops_there(path, pool):
    model = moe_cpu.load(path, memory=LAYER_BYTES, pool=pool)
    model.prefetch(3, experts=[2, 8])
    use(model.layers[3], 2, 8)
    assert totals(pool) == {"hits": 6, "misses": 0, "read_ahead": 0, "bytes_read": 2 * EXPERT_BYTES}
    model = moe_cpu.load(path, memory=LAYER_BYTES, pool=pool)
    model.prefetch()
    use(model.layers[0], *range(24))
    counts = totals(pool)
    assert counts["misses"] == 0
    assert counts["bytes_read"] < LAYER_BYTES


@pytest.mark.parametrize(
    ("setting", "size"),
    [("24GB", 24e9), (" 1.5 gib ", 1.5 * 2**30), ("500M", 5e8), ("4096", 4096), (8e9, 8e9)],
)
def test_sizes_are_read_as_people_write_them(setting, size, monkeypatch):
    assert budget.memory_limit(setting) == size
    monkeypatch.setenv("MOE_CPU_MEMORY", str(setting))
    assert budget.memory_limit(None) == size
    assert budget.memory_limit("1KB") == 1000


@pytest.mark.parametrize("setting", ["much", "-1GB", "0", "", "8 Gbit", 0, -5, float("nan"), [1]])
def test_other_sizes_are_refused(path, setting):
    with pytest.raises(ValueError, match="such as '24GB'"):
        moe_cpu.load(path, memory=setting)


def test_the_limit_decides_whether_a_model_streams(path, monkeypatch):
    with pytest.raises(ValueError, match=r"too low .* need 0\.3MB"):
        moe_cpu.load(path, memory="100KB")
    with pytest.raises(ValueError, match="no memory limit"):
        moe_cpu.load(path, memory="1MB", lock=True)
    assert moe_cpu.load(path, memory=LAYERS * LAYER_BYTES).memory is None
    assert pickle.loads(pickle.dumps(moe_cpu.load(path, memory="1MB"))).memory == 1e6
    monkeypatch.setenv("MOE_CPU_MEMORY", "3MB")
    assert moe_cpu.load(path).memory == 3e6


@pytest.mark.parametrize(
    ("limit", "experts", "size"),
    [(None, 28, None), (None, 100, 24), (8, 28, 8), (200, 100, 24), (50, 100, 30), (29, 28, None)],
)
def test_a_cache_takes_only_memory_that_is_there(monkeypatch, limit, experts, size):
    monkeypatch.setattr(budget, "available_memory", lambda: 32 * 10**9)
    found = budget.cache_size(limit and limit * 10**9, experts * 10**9, 2 * 10**9)
    assert found == (size and size * 10**9)


def test_two_models_are_not_promised_the_same_memory(path, monkeypatch):
    gc.collect()
    monkeypatch.setattr(budget, "available_memory", lambda: 10_000_000)
    monkeypatch.setattr(budget, "_LEAST_DEFAULT", 0)
    first, second = moe_cpu.load(path), moe_cpu.load(path)
    assert 7e6 < first.memory < first.memory + second.memory < 10e6


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups")
def test_available_memory_is_within_the_containers_limit(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 900 kB\nMemAvailable:    800 kB\n",
        "proc/self/cgroup": "0::/app\n",
        "sys/fs/cgroup/app/memory.stat": "anon 100000\nfile 300000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert budget.available_memory(tmp_path) == 800 * 1024
    (tmp_path / "sys/fs/cgroup/app/memory.max").write_text("500000\n")
    assert budget.available_memory(tmp_path) == 400_000


def test_info_expects_the_speed_of_what_it_reads_from(path, capsys, monkeypatch):
    monkeypatch.setattr(info, "ram_bandwidth", lambda _: 1e9)
    read = LAYERS * (2 * EXPERT_BYTES + 32 * 256 * 4)
    assert main(["info", str(path)]) == 0
    assert f"Expect: up to {1e9 / read:,.1f} tokens/s" in capsys.readouterr().out
    monkeypatch.setenv("MOE_CPU_MEMORY", str(LAYER_BYTES))
    main(["info", str(path), "--json"])
    speed = json.loads(capsys.readouterr().out)["model"]["speed"]
    missed = 3 * 2 * EXPERT_BYTES
    assert speed["disk_bytes_per_token"] == missed
    seconds = missed / speed["disk_bytes_per_second"] + (read - missed) / 1e9
    assert speed["tokens_per_second"] == pytest.approx(1 / seconds)


@pytest.mark.skipif(sys.platform != "linux", reason="drops pages from the page cache")
def test_bench_cold_counts_the_bytes_that_each_way_reads(path, capsys):
    assert main(["bench", "--cold", str(path), "--rounds", "1", "--json"]) == 0
    for row in json.loads(capsys.readouterr().out)["cold_by_tokens"].values():
        assert row["streamed"]["bytes_ratio"] <= 1.01 * row["direct reads"]["bytes_ratio"] < 1.2
        assert row["warm"]["bytes_ratio"] < 0.1
