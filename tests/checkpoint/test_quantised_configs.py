"""A format is found from the config alone, so one that we lack costs no download."""

import json
import logging
import shutil
import subprocess
import sys

import pytest

from mmcore import LLM, StartupError
from mmcore.checkpoint.files import Checkpoint
from mmcore.checkpoint.quantization import choose_quantization
from support.chats import greedy
from support.quantisers import FORMATS, compressed, state_format

AWQ, GPTQ, W4A16 = (FORMATS[kind].config for kind in ("awq", "gptq", "w4a16"))


@pytest.fixture
def chosen(tmp_path):
    def choose(stated=None, flag=None, **files):
        for name, content in ({"config": {"quantization_config": stated}} | files).items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        return choose_quantization(Checkpoint.locate(str(tmp_path)), flag, quiet=False)

    return choose


def rotated(location):
    group = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}
    return W4A16 | {"transform_config": {"config_groups": {"v": group}}}


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        *(({"quant_method": m}, m) for m in ("hqq", "exl2", "aqlm", "gguf", "torchao", "mxfp4")),
        (GPTQ | {"bits": 3}, "gptq in 3 bits"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 2}}}, "gptq in 2 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"is_marlin_format": True}, "marlin"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"bits": 8}, "awq in 8 bits"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (compressed({"num_bits": 4}, {"num_bits": 3}), "in 3 bits"),
        (W4A16 | {"format": "marlin-24"}, "marlin-24"),
        (W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        (rotated("input"), "transforms"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "auto-round", "packing_format": "auto_round"}, "layout"),
        ({"bits": 4}, "does not name"),
    ],
)
def test_a_format_that_we_lack_is_refused_with_those_that_work(chosen, stated, named):
    with pytest.raises(StartupError, match=f"{named}.*not supported.*FP8, AWQ, GPTQ.*int4"):
        chosen(stated)


def test_so_is_mlx(chosen):
    with pytest.raises(StartupError, match="quantised with MLX"):
        chosen(config={"quantization": {"group_size": 64, "bits": 4}})


@pytest.mark.parametrize("stated", ["awq", [4], GPTQ | {"bits": "four"}, compressed(7)], ids=str)
def test_a_malformed_config_is_explained(chosen, stated):
    with pytest.raises(StartupError, match=r"quantization config .* is malformed"):
        chosen(stated)


@pytest.mark.parametrize(
    "stated",
    [
        rotated("weight_input"),
        W4A16 | {"sparsity_config": {"format": "dense"}, "transform_config": {}},
        W4A16 | {"sparsity_config": None, "kv_cache_scheme": {"num_bits": 8}},
        compressed({"num_bits": 8, "block_structure": "128x128"}),
    ],
)
def test_what_changes_no_tensor_is_accepted(chosen, stated):
    assert chosen(stated).name == "compressed-tensors"


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"config": {"text_config": {"quantization_config": AWQ}}}, "awq"),
        ({"config": {"compression_config": W4A16}}, "compressed-tensors"),
        ({"quantize_config": {"bits": 4, "group_size": 128, "desc_act": True}}, "gptq"),
        ({"quant_config": {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}}, "awq"),
        ({"hf_quant_config": {"quantization": {"quant_algo": "NVFP4"}}}, "modelopt"),
        ({"params": {"quantization": {"qformat_weight": "fp8_e4m3"}}}, "fp8"),
        ({"params": {"quantization_config": W4A16}}, "compressed-tensors"),
        ({"params": {"dim": 8, "quantization": "none"}}, None),
        ({"params": [1, 2], "quant_config": {"note": "merged from QLoRA"}}, None),
    ],
)
def test_the_format_may_be_stated_elsewhere(chosen, files, name):
    assert chosen(**files).name == name


def test_the_version_of_gptq_may_be_stated_only_in_its_own_file(chosen):
    assert chosen(GPTQ).published.zero_offset == 1
    assert chosen(GPTQ, quantize_config={"checkpoint_format": "gptq_v2"}).published.zero_offset == 0


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("awq", "awq awq_marlin moe_wna16 AWQ"),
        ("gptq", "gptq gptq_marlin moe_wna16"),
        ("fp8_by_block", "fp8"),
        ("fbgemm_fp8", "fbgemm_fp8"),
        ("w4a16", "compressed-tensors"),
        ("nf4", "bitsandbytes"),
        ("modelopt_nvfp4", "modelopt modelopt_fp4"),
        ("auto_round", "auto-round inc"),
    ],
)
def test_vllms_names_change_nothing_if_they_agree(chosen, kind, flags):
    stated = FORMATS[kind].config

    assert all(chosen(stated, flag) == chosen(stated) for flag in flags.split())
    assert not chosen(stated).schemes


@pytest.mark.parametrize("flag", ["gptq", "fp8", "bitsandbytes", "heron"])
def test_a_name_that_disagrees_is_refused(chosen, flag):
    with pytest.raises(StartupError, match=f"is '{flag}', but .* with awq. Leave the flag out"):
        chosen(AWQ, flag)


@pytest.mark.parametrize("flag", ["awq", "compressed-tensors", "heron"])
def test_a_stored_format_is_not_made_from_an_original(chosen, flag):
    with pytest.raises(StartupError, match=f"is '{flag}', but .* not quantised.*int8 and int4"):
        chosen(None, flag)


@pytest.mark.parametrize("flag", ["fp8", "fp8_per_block", "bitsandbytes", "experts_int8"])
def test_vllms_own_ways_to_quantise_an_original_have_no_effect(chosen, caplog, flag):
    with caplog.at_level(logging.INFO, "mmcore"):
        assert chosen(None, flag) == chosen()

    assert caplog.text.count("--quantization has no effect") == 1


def test_the_frontend_refuses_with_no_weights_and_no_torch(tmp_path):
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "hqq"}}')
    script = (
        "import sys\n"
        "from mmcore import EngineArgs, StartupError\n"
        "from mmcore.family import Family, Source\n"
        "args = EngineArgs(model=sys.argv[1])\n"
        "try:\n"
        "    Family(args, Source.locate(args))\n"
        "except StartupError as error:\n"
        "    print(error, 'torch' in sys.modules)\n"
    )

    run = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)

    assert "quantised with 'hqq'" in run.stdout and run.stdout.endswith("False\n"), run.stderr


@pytest.mark.parametrize(("kind", "scheme"), [("awq", "int4"), ("fp8_by_block", "int8")])
def test_dummy_weights_have_about_the_formats_size(text_model, tmp_path, kind, scheme):
    folder = shutil.copytree(text_model, tmp_path / "model")
    state_format(folder, FORMATS[kind].config)

    llm = LLM(folder, load_format="dummy")

    assert len(llm.generate("fox", greedy(2))[0].outputs[0].token_ids) == 2
    assert llm._frontend.worker_info.quantization == scheme
