"""The unmodified commands of fine-tuning tools, in which one rank runs out of memory.

Each tool but TRL has an environment of its own pins, into which keepstep is installed from a wheel.
"""

import json
import runpy
import sys
from pathlib import Path

import pytest

from support import launches, ranks, tool_jobs
from support.tool_jobs import ROOM_FOR_HALF_A_BATCH, ROOM_FOR_TWO_LAYERS, distance, short_of_memory

pytestmark = pytest.mark.current

# These are arguments of the transformers Trainer, which all of the tools hand on.
TRAINING = {
    "per_device_train_batch_size": 4,
    "max_steps": 3,
    "learning_rate": 0.1,
    "optim": "sgd",
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
}


@pytest.fixture(autouse=True)
def model_and_data(isolated, monkeypatch, tmp_path):
    tool_jobs.write_model_and_data()
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("AXOLOTL_DO_NOT_TRACK", "1")
    # Older releases of accelerate would name the device "cpu:0".
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cpu")


def installed_in(name):
    """Returns the folder of the environment's programs, after checking that keepstep upgrades nothing."""
    python = runpy.run_path(str(launches.ROOT / "scripts" / "environments.py"))["prepare"](name)
    launches.output_of(
        sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd(), cwd=launches.ROOT
    )
    (wheel,) = Path().glob("keepstep-*.whl")
    launches.output_of(python, "-m", "pip", "uninstall", "--yes", "keepstep")
    launches.output_of(python, "-m", "pip", "install", "--report=report.json", f"{wheel}[transformers]")
    report = json.loads(Path("report.json").read_text())
    assert [each["metadata"]["name"] for each in report["install"]] == ["keepstep"]
    return python.parent


def as_yaml(name, **settings):
    """JSON is YAML too."""
    Path(f"{name}.yaml").write_text(json.dumps({**settings, "output_dir": name}))
    return f"{name}.yaml"


def assert_recovered(output):
    assert output.count("keepstep is on") == 1, output
    assert "AutoMicrobatch" in output and "Attempts redone" in output, output


def assert_ran_out(ended):
    assert ended.status != 0 and "CUDA out of memory" in ended.output, ended.output


@pytest.mark.parametrize("has_control", [False, pytest.param(True, marks=pytest.mark.full_only)])
def test_trl_sft(has_control):
    """`trl sft` starts `accelerate launch`, which starts the ranks."""
    Path("accelerate.yaml").write_text(
        json.dumps(
            {"distributed_type": "MULTI_GPU", "num_processes": 2, "main_process_port": ranks.free_port()}
        )
    )

    def command(name):
        settings = as_yaml(name, model_name_or_path="model", dataset_name="data", **TRAINING)
        return ["trl", "sft", "--config", settings, "--accelerate_config", "accelerate.yaml"]

    short = short_of_memory(ROOM_FOR_HALF_A_BATCH)
    assert_recovered(launches.output_of("keepstep", "run", *command("guarded"), **short))
    if has_control:
        assert_ran_out(launches.call(*command("bare"), **short))
        launches.output_of(*command("unbroken"))
        assert distance("guarded", "unbroken") < 1e-4


@pytest.mark.full_only
def test_llama_factory():
    launch = {"programs": installed_in("llamafactory"), "FORCE_TORCHRUN": 1, "NPROC_PER_NODE": 2}
    Path("data/dataset_info.json").write_text(json.dumps({"tiny": {"file_name": "train.jsonl"}}))
    settings = {"stage": "sft", "do_train": True, "finetuning_type": "full", "template": "empty", **TRAINING}
    settings["ddp_backend"] = "gloo"

    def command(name):
        return [
            "llamafactory-cli",
            "train",
            as_yaml(name, model_name_or_path="model", dataset="tiny", **settings),
        ]

    short = short_of_memory(ROOM_FOR_HALF_A_BATCH)
    assert_recovered(launches.output_of("keepstep", "run", *command("guarded"), **launch, **short))
    assert_ran_out(launches.call(*command("bare"), **launch, **short))
    launches.output_of(*command("unbroken"), **launch)
    assert distance("guarded", "unbroken") < 1e-4


@pytest.mark.full_only
def test_ms_swift():
    launch = {"programs": installed_in("swift"), "NPROC_PER_NODE": 2, "MASTER_PORT": ranks.free_port()}
    model = {"model": "model", "model_type": "llama", "template": "default", "torch_dtype": "float32"}
    settings = {"tuner_type": "full", "gradient_checkpointing": False, "add_version": False, **TRAINING}
    settings["ddp_backend"] = "gloo"

    def command(name):
        data = {"dataset": "data/train.jsonl", "gradient_accumulation_steps": 1}
        return ["swift", "sft", as_yaml(name, **model, **data, **settings)]

    short = short_of_memory(ROOM_FOR_TWO_LAYERS)
    assert_recovered(launches.output_of("keepstep", "run", *command("guarded"), **launch, **short))
    Path("plugin.py").write_text("import keepstep_transformers.ms_swift\n")
    plugin = ["--external_plugins", "plugin.py", "--callbacks", "keepstep"]
    assert_recovered(launches.output_of(*command("plugged"), *plugin, **launch, **short))
    assert_ran_out(launches.call(*command("bare"), **launch, **short))
    launches.output_of(*command("unbroken"), **launch)
    assert distance("guarded/checkpoint-3", "unbroken/checkpoint-3") == 0
    assert distance("plugged/checkpoint-3", "unbroken/checkpoint-3") == 0


@pytest.mark.full_only
def test_axolotl():
    """It runs in one process, because axolotl puts each of several ranks on a GPU."""
    launch = {"programs": installed_in("axolotl"), "ACCELERATE_USE_CPU": "true"}
    settings = {
        "base_model": "model",
        "datasets": [{"path": "data/train.jsonl", "ds_type": "json", "type": "completion"}],
        "sequence_len": 32,
        "micro_batch_size": 4,
        "gradient_accumulation_steps": 1,
        "max_steps": 3,
        "warmup_steps": 0,
        "learning_rate": 0.1,
        "optimizer": "sgd",
        "bf16": False,
        "float32": True,
        "dataset_num_proc": 1,
    }

    def command(name, **more):
        return ["axolotl", "train", as_yaml(name, **settings, **more), "--launcher", "python"]

    short = short_of_memory(ROOM_FOR_TWO_LAYERS, rank=0)
    assert_recovered(launches.output_of("keepstep", "run", *command("guarded"), **launch, **short))
    plugin = {"plugins": ["keepstep_transformers.axolotl.KeepStepPlugin"], "keepstep": {"train_mode": False}}
    output = launches.output_of(*command("plugged", **plugin), **launch, **short)
    assert_recovered(output)
    assert "TrainMode" not in output
    launches.output_of(*command("unbroken"), **launch)
    assert distance("guarded", "unbroken") == distance("plugged", "unbroken") == 0

    plugin["keepstep"] = {"train_mod": False}
    wrong = launches.call(*command("wrong", **plugin), **launch)
    assert wrong.status != 0 and "Did you mean 'train_mode'" in wrong.output, wrong.output
