import json
import os
import re

import numpy as np
import pytest

import moe_cpu
from moe_cpu import synthetic
from moe_cpu.cli import bench, info, main, verify
from moe_cpu.models.budget import container_memory
from moe_cpu.testing import reference
from tests.support import SMALL, block, keys, python, same_bits, tokens, write, write_shards


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "model.gguf", keys(), block(0) | block(1) | block(2, "Q8_0") | block(3))


@pytest.fixture
def report(capsys):
    def run(*arguments, status=0):
        assert main([*map(str, arguments), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return run


def test_run_without_a_model_says_that_it_is_synthetic():
    process = python("-m", "moe_cpu", "run", "--tokens", 32)
    assert process.returncode == 0
    for words in (
        "synthetic",
        "tokens/s",
        "GB/s",
        moe_cpu.available_isas()[0],
        "one_token",
        "tile",
        "float64",
        "leave out attention",
    ):
        assert words in process.stdout


def test_run_reports_paths_and_error(model, report, monkeypatch):
    monkeypatch.setenv("MOE_CPU_NT_GUARD", "0")
    found = report("run", model, "--tokens", 8)
    assert found["layers"] == [0, 1, 2, 3]
    assert (
        found["decode"]["rows_by_kernel_path"]["one_token"]
        == 0
        < found["decode"]["tokens_per_second"]
    )
    assert 1e-3 < found["relative_error"] < 0.02


def test_run_uses_random_routing_where_only_the_experts_can_run(tmp_path, report):
    assert report("run", write(tmp_path / "zaya.gguf", keys("zaya1")), "--tokens", 2)[
        "random_routing"
    ]


def test_run_on_the_users_activations(model, tmp_path, report):
    x = tokens(6).reshape(2, 3, -1).astype(np.float16)
    np.save(tmp_path / "x.npy", x)
    report(
        "run", model, "--input", tmp_path / "x.npy", "--layer", 2, "--output", tmp_path / "y.npy"
    )
    assert same_bits(np.load(tmp_path / "y.npy"), moe_cpu.load(model).layers[2](x))


def test_info_describes_the_machine_and_the_layers(model, report, capsys):
    assert report("info")["isas"] == moe_cpu.available_isas()
    layers = report("info", model)["model"]["layers"]
    assert layers[2]["tensors"]["ffn_up_exps.weight"] == {
        "type": "Q8_0",
        "shape": [8, 64, 128],
        "bytes": 69632,
    }
    main(["info", str(model)])
    assert "Layers 0-1, 3: " in capsys.readouterr().out


def test_info_counts_the_bytes_of_a_token_and_compares_the_model_with_memory(
    tmp_path, report, capsys, monkeypatch
):
    dense = {
        "token_embd.weight": (100, 128),
        "output.weight": (50, 128),
        "blk.0.attn_q.weight": (4, 128),
    }
    tensors = {name: synthetic.random_tensor("F16", shape) for name, shape in dense.items()}
    tensors |= block(0, "Q8_0") | block(1, "Q8_0")
    path = write(tmp_path / "model.gguf", keys(nextn_predict_layers=1), tensors)
    found = report("info", path)["model"]
    assert found["moe_bytes_per_token"] == 2 * 3 * 64 * 128 * 34 // 32 + 8 * 128 * 4
    assert found["other_bytes_per_token"] == (50 + 4) * 128 * 2
    assert (found["memory_needed"], found["fits"]) == (
        sum(t.nbytes for t in tensors.values()),
        True,
    )
    monkeypatch.setattr(info, "container_memory", lambda: found["memory_needed"] - 1)
    main(["info", str(path)])
    assert re.search("Fits in memory: no.*this container's", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "700", "memory.max": "900"}, 700),
        ("3:cpu:/a\n4:memory:/a", {"memory/a/memory.limit_in_bytes": "500\n"}, 500),
        ("0::/", {"memory.max": "max"}, None),
    ],
)
def test_a_containers_memory_is_the_lowest_limit(tmp_path, groups, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert container_memory(tmp_path) == limit


@pytest.mark.parametrize("kept", [2000, 70_000, -100])
def test_info_describes_an_unfinished_download_as_it_will_be(model, tmp_path, report, kept):
    whole, data = report("info", model)["model"], model.read_bytes()
    model.unlink()
    partial = tmp_path / ".cache/huggingface/download/0123.incomplete"
    partial.parent.mkdir(parents=True)
    partial.write_bytes(data[:kept])
    lacking = {"files": [str(partial)], "missing_bytes": len(data[kept:])}
    for path in (partial, tmp_path):
        assert report("info", path)["model"] == whole | lacking
        assert main(["run", str(path)]) == 1


def test_info_estimates_a_model_from_its_first_shard(tmp_path, report):
    first, second = write_shards(tmp_path, keys(expert_count=8), [block(0), block(1)])
    whole = report("info", first)["model"]
    second.unlink()
    found = report("info", first.rename(tmp_path / f"{first.name}.part"))["model"]
    assert found["missing_shards"]
    for key in ("memory_needed", "moe_bytes_per_token"):
        assert found[key] == whole[key]


def test_the_commands_take_an_architecture(tmp_path, report):
    path = write(tmp_path / "new.gguf", keys("brand-new"))
    option = "--architecture", "olmoe"
    assert report("info", path, *option)["model"]["layers"][0]["runs"] == "whole"
    assert report("run", path, "--tokens", 1, *option)["relative_error"] < 0.02
    expected = report("verify", write(tmp_path / "known.gguf", keys("olmoe")))["sha256"]
    assert report("verify", path, *option)["sha256"] == expected


@pytest.mark.parametrize(
    ("name", "index", "experts"),
    [
        ("blk.1.ffn_down_exps.weight", (5, 127, slice(2)), [5]),
        ("blk.1.ffn_gate_inp.weight", (3, slice(4)), [3]),
        ("blk.1.ffn_up_exps.scale", slice(24, 28), [6]),
        ("output.weight", (2, slice(-2, None)), []),
    ],
)
def test_verify_names_the_tensor_and_the_expert_that_is_damaged(
    tmp_path, report, capsys, name, index, experts
):
    tensors = block(0) | block(1) | block(2)
    tensors["blk.1.ffn_up_exps.scale"] = synthetic.random_tensor("F32", (8,))
    tensors["output.weight"] = synthetic.random_tensor("Q6_K", (4, 256))
    tensors[name].packed[index] = 0xFF
    path = write(tmp_path / "model.gguf", keys(), tensors)
    found = report("verify", path, status=1)["damaged"]
    assert found == [{"tensor": name, "experts": experts, "rows": 1}]
    assert main(["verify", str(path)]) == 1
    assert name + "".join(f", expert {id}" for id in experts) in capsys.readouterr().out


def test_verify_points_out_experts_of_zeros_and_what_it_cannot_read(tmp_path, report):
    tensors = block() | {"odd.weight": synthetic.random_tensor("Q8_0", (2, 32))}
    tensors["blk.0.ffn_up_exps.weight"].packed[4] = 0
    found = report(
        "verify", write(tmp_path / "model.gguf", keys(), tensors, type_ids={"Q8_0": 999})
    )
    assert [place["experts"] for place in found["all_zero"]] == [[4]]
    assert found["not_scanned"] == ["odd.weight"]


def test_text_from_a_file_stays_text(tmp_path, capsys):
    path = write(tmp_path / "model.gguf", keys("evil\x1b]0;title\x07\nname"))
    assert (main(["info", str(path)]), main(["run", str(path)])) == (0, 1)
    shown = "".join(capsys.readouterr())
    assert r"evil\x1b]0;title\x07\nname" in shown
    assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        ("run x.npy", {}, "not a GGUF"),
        ("verify absent.gguf", {}, "no such file"),
        ("info", {"MOE_CPU_ISA": "mmx"}, "MOE_CPU_ISA"),
        ("run model.gguf", {"MOE_CPU_THREADS": "-3"}, "MOE_CPU_THREADS"),
        ("run model.gguf --layer 7", {}, "not one of the MoE layers, 0-3"),
        ("run model.gguf --input x.npy", {}, "needs --layer"),
        ("run model.gguf --layer 0 --input narrow.npy --output y.npy", {}, "(..., 128)"),
        ("run model.gguf --layer 0 --input model.gguf", {}, "not a .npy array"),
        ("run model.gguf --layer 0 --input absent.npy", {}, "absent.npy"),
        ("run model.gguf --layer 0 --input x.npy --output model.gguf", {}, "would overwrite"),
        ("run model.gguf --layer 0 --input x.npy --output absent/y.npy", {}, "no folder"),
        ("info model.gguf --architecture gpt", {}, "'gpt' is not one of"),
        ("run --architecture llama", {}, "needs a model"),
        ("pack anything -o model.gguf", {}, "exists"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(
    model, monkeypatch, capsys, arguments, variables, cause
):
    monkeypatch.chdir(model.parent)
    np.save("x.npy", tokens())
    np.save("narrow.npy", tokens(2, 100))
    files = {path: path.read_bytes() for path in model.parent.iterdir()}
    monkeypatch.setattr(os, "environ", os.environ | variables)
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert files == {path: path.read_bytes() for path in model.parent.iterdir()}


def test_a_usage_error_is_one_line():
    process = python("-m", "moe_cpu", "run", "--tokens", "many")
    assert (process.returncode, len(process.stderr.splitlines())) == (2, 1)


def test_verify_covers_every_isa_and_path(model, report, capsys):
    found = report("verify", model)
    assert [layer["index"] for layer in found["layers"]] == [0, 2, 3]
    covered = {(run["isa"], path) for run in found["runs"] for path in run["kernel_paths"]}
    assert len(covered) >= 3 * len(moe_cpu.available_isas())
    varied = {(run["isa"], run["nt_guard"], run["linear_prefetch"]) for run in found["runs"]}
    assert len(varied) == 4 * len(moe_cpu.available_isas())
    assert len({run["threads"] for run in found["runs"]}) > 1
    assert main(["verify", str(model)]) == 0
    assert found["sha256"] in capsys.readouterr().out


def test_verify_fails_on_one_differing_bit(model, report, monkeypatch):
    honest = verify._run

    def faulty(layer, *inputs):
        y, *routing = honest(layer, *inputs)
        y.view(np.uint32)[1, 0] ^= layer.experts.pool.nt_guard == 0
        return y, *routing

    monkeypatch.setattr(verify, "_run", faulty)
    assert not report("verify", model, status=1)["identical"]


def test_verify_fails_on_other_routing_or_values_than_float64s(model, report, monkeypatch):
    honest = reference.select
    monkeypatch.setattr(reference, "select", lambda router, logits, _: honest(router, -logits))
    assert report("verify", model, "--layer", 1, status=1)["layers"][0]["routing_mismatches"] == 8
    monkeypatch.undo()
    monkeypatch.setattr(reference, "activate", lambda how, gate, up: gate * up)
    assert report("verify", model, "--layer", 1, status=1)["layers"][0]["nmse"] > 0.1


def test_bench_ends_with_the_best_settings(model, report, capsys, monkeypatch):
    monkeypatch.setattr("moe_cpu.bench.race.PAUSE_SECONDS", 0)
    found = report("bench", model, "--rounds", 1)
    assert {"roof", "portable tile", "portable registers"} <= set(
        found["seconds_by_tokens_per_expert"]
    )
    by_linear = found["one_token_seconds_by_linear_prefetch"]
    assert by_linear[str(found["best"]["MOE_CPU_LINEAR_PREFETCH"])] == min(by_linear.values())
    monkeypatch.setitem(synthetic.SHAPES, "flash-next", SMALL)
    assert main(["bench", "--rounds", "1"]) == 0
    assert "MOE_CPU_NT_GUARD=" in capsys.readouterr().out.splitlines()[-1]


def test_the_best_settings_follow_the_times():
    tile = {1: 2.0, 2: 2.5, 3: 2.9, 4: 4.5}
    assert bench._best_guard({1: 1.0, 2: 2.0, 3: 3.0, 4: 4.0}, tile) == 2
    assert bench._best_guard({1: 3.0, 2: 2.0}, tile) == 0
    assert bench._best_threads({"1": 2.0, "2": 1.01, "4": 1.0}) == 2


def test_importing_loads_no_heavy_library():
    check = (
        "import sys, moe_cpu.cli; print({'torch', 'transformers', 'matplotlib'} & set(sys.modules))"
    )
    assert python("-c", check).stdout.strip() == "set()"
