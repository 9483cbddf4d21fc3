"""Resuming and evaluating from DeepSpeed's checkpoints, at another world size or stage."""

import hashlib
import os
from pathlib import Path

import pytest
import torch
from torch import nn

from keepstep_lightning import ElasticResume, KeepStep
from support import engines, lightning_runs, ranks, toy

pytestmark = pytest.mark.current
ROWS = 12  # of a global batch


class Rich(lightning_runs.Module):
    """Frozen and tied weights, a buffer, two groups and a schedule. All depend on the seed."""

    def __init__(self, seed=0, optimizer="adamw"):
        super().__init__()
        self.net = toy.Net(seed=seed)
        self.kind = optimizer
        self.net.blocks[0].requires_grad_(False)
        self.odd = nn.Linear(toy.WIDTH, 5)
        self.net.head.weight = self.net.blocks[1].up.weight
        self.register_buffer("scale", torch.rand(()))

    def training_step(self, x):
        x = x.to(self.scale.dtype)
        return toy.error(self(x) * self.scale, x) + self.odd(x).square().mean()

    def test_step(self, x):
        self.weights = engines.full_weights(self) | {"scale": self.scale.clone()}

    predict_step = validation_step = test_step

    def configure_optimizers(self):
        trained = {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}
        weights = [parameter for name, parameter in trained.items() if "weight" in name]
        biases = [parameter for name, parameter in trained.items() if "bias" in name]
        groups = [
            {"params": weights, "lr": 0.01, "weight_decay": 0.1},
            {"params": biases, "lr": 0.003, "weight_decay": 0.0},
        ]
        if self.kind == "adamw":
            optimizer = torch.optim.AdamW(groups, eps=1e-4)
        else:
            optimizer = torch.optim.SGD(groups, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def loader():
    share = ROWS // ranks.world_size()
    rows = torch.cat([toy.batch(step, 0, ROWS).split(share)[ranks.rank()] for step in range(2)])
    return torch.utils.data.DataLoader(rows, share)


def fit(module, engine, epochs, callbacks=(), resume=None, save=None, **options):
    trainer = lightning_runs.trainer(engine, callbacks, max_epochs=epochs, **options)
    trainer.fit(module, loader(), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    assert trainer.global_step == trainer.strategy.model.global_steps == 2 * epochs
    return module.weights


def contents(folder):
    return {
        path: hashlib.md5(path.read_bytes()).digest() for path in Path(folder).rglob("*") if path.is_file()
    }


@pytest.mark.parametrize(
    ("before", "after", "optimizer", "precision"),
    [
        (("zero3", 2), ("zero3", 3), "adamw", "32-true"),
        (("zero3", 3), ("zero3", 2), "sgd", "32-true"),
        (("zero3", 2), ("zero2", 1), "adamw", "32-true"),
        (("zero2", 2), ("zero2", 3), "sgd", "32-true"),
        (("zero1", 3), ("zero1", 2), "adamw", "32-true"),
        (("zero2", 2), ("zero3", 2), "adamw", "32-true"),
        (("zero3", 2), ("zero3", 1), "adamw", "bf16-true"),
        (("zero2", 2), ("zero2", 1), "adamw", "bf16-true"),
    ],
)
@pytest.mark.in_ci(after=[("zero3", 3), ("zero1", 2), ("zero2", 1)])
def test_a_resumed_run_equals_an_uninterrupted_one(before, after, optimizer, precision):
    def first():
        fit(Rich(0, optimizer), before[0], 1, save="saved", precision=precision)
        return fit(Rich(0, optimizer), before[0], 2, precision=precision)

    expected = ranks.run(first, before[1])[0]
    source = contents("saved")
    results = ranks.run(
        lambda: fit(Rich(1, optimizer), after[0], 2, [KeepStep()], "saved", precision=precision), after[1]
    )
    toy.assert_same(results, expected, tolerance=1e-6 if precision == "32-true" else 4e-3)
    assert contents("saved") == source


@pytest.fixture
def saved(isolated):
    return ranks.run(lambda: fit(Rich(), "zero3", 1, save="saved"))[0]


def resume(**options):
    return fit(Rich(1), "zero3", 2, [ElasticResume(**options)], "saved")


def test_control_it_fails_without_keepstep(saved):
    (error,) = ranks.errors(lambda: fit(Rich(1), "zero3", 2, resume="saved"), 1)
    assert error.startswith("RuntimeError: The size of tensor a (64) must match"), error


def test_a_resume_writes_nothing(saved):
    before = contents(".")
    expected = ranks.run(lambda: fit(Rich(), "zero3", 2))[0]
    toy.assert_same(ranks.run(resume, 1), expected)
    assert contents(".") == before


@pytest.mark.parametrize(("world", "kind", "damage"), [(2, "optim", "missing"), (3, "model", "truncated")])
def test_a_damaged_shard_is_named_on_every_rank(saved, world, kind, damage):
    shard = Path(f"saved/checkpoint/zero_pp_rank_1_mp_rank_00_{kind}_states.pt")
    if damage == "missing":
        shard.unlink()
    else:
        os.truncate(shard, 500)
    assert all(f"{shard.name} is {damage}" in error for error in ranks.errors(resume, world))


def test_a_new_global_batch_size_is_told(caplog):
    def with_rows(rows, **options):
        config = engines.zero_config(2) | {"train_micro_batch_size_per_gpu": rows}
        trainer = lightning_runs.trainer(
            lightning_runs.strategy("zero2", config=config), [KeepStep()], max_epochs=1 + bool(options)
        )
        trainer.fit(Rich(), toy.loader(1, rows), **options)
        trainer.save_checkpoint(f"saved{ranks.world_size()}")
        return caplog.text

    ranks.run(lambda: with_rows(4))
    assert "changes from 8 to 4" in ranks.run(lambda: with_rows(4, ckpt_path="saved2"), 1)[0]
    assert "batch size" not in ranks.run(lambda: with_rows(8, ckpt_path="saved2"), 1)[0]


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.in_ci(world=[1, 2])
def test_evaluating_from_a_zero3_checkpoint(saved, world):
    def case():
        modules = {call: Rich(1) for call in ("validate", "test", "predict")}
        for call, module in modules.items():
            getattr(lightning_runs.trainer("zero3", [KeepStep()]), call)(module, loader(), ckpt_path="saved")
        return [module.weights for module in modules.values()]

    for results in ranks.run(case, world):
        toy.assert_same(results, saved | {"scale": Rich().scale}, tolerance=0)


@pytest.mark.parametrize("is_zip", [True, False])
def test_full_weights_reach_every_rank_and_missing_keys_are_reported(is_zip, monkeypatch):
    if not is_zip:  # torch 2.16 opens the old format only if trusted, which Lightning does not pass on
        monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    weights = Rich(5).state_dict()
    version = {"pytorch-lightning_version": "2.6.0"}
    torch.save({"state_dict": weights, **version}, "full.ckpt", _use_new_zipfile_serialization=is_zip)
    torch.save(
        {"state_dict": {k: v for k, v in weights.items() if k != "odd.bias"}, **version}, "partial.ckpt"
    )

    def test(path):
        strategy = lightning_runs.strategy("zero3", load_full_weights=True)
        trainer = lightning_runs.trainer(strategy, [ElasticResume(max_concurrent_loads=1)])
        module = Rich(1)
        trainer.test(module, loader(), ckpt_path=path)
        return module.weights

    toy.assert_same(
        ranks.run(lambda: test("full.ckpt")), {k: v for k, v in weights.items() if k != "net.head.weight"}
    )
    assert all("Missing keys: odd.bias" in error for error in ranks.errors(lambda: test("partial.ckpt")))


def test_from_pretrained_with_lora_inside_configure_model():
    import peft
    import transformers

    config = transformers.OPTConfig(
        vocab_size=16,
        hidden_size=8,
        ffn_dim=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        dropout=0.0,
        word_embed_proj_dim=8,
    )
    pretrained = transformers.OPTForCausalLM(config)
    pretrained.save_pretrained("model")

    class Tuned(lightning_runs.Module):
        def configure_model(self):
            model = transformers.OPTForCausalLM.from_pretrained("model")
            self.net = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))

        def training_step(self, x):
            return self.net(x.abs().long(), labels=x.abs().long()).loss

    def first():
        fit(Tuned(), "zero3", 1, [KeepStep()], save="saved")
        assert not transformers.integrations.is_deepspeed_zero3_enabled()
        return fit(Tuned(), "zero3", 2, [KeepStep()], "saved")

    expected = ranks.run(first)[0]
    assert torch.equal(
        expected["net.base_model.model.model.decoder.embed_tokens.weight"], pretrained.lm_head.weight
    )
    toy.assert_same(ranks.run(lambda: fit(Tuned(), "zero3", 2, [KeepStep()], "saved"), 3), expected)
    for error in ranks.errors(lambda: fit(Tuned(), "zero3", 1)):  # the control
        assert error.startswith("IndexError: index 1 is out of bounds"), error


def test_round_robin_gradients():
    def strategy():
        return lightning_runs.strategy("zero2", config=engines.zero_config(2, round_robin_gradients=True))

    def first():
        fit(Rich(), strategy(), 1, save="saved")
        return fit(Rich(), strategy(), 2)

    expected = ranks.run(first)[0]
    toy.assert_same(ranks.run(lambda: fit(Rich(1), strategy(), 2, [KeepStep()], "saved"), 3), expected)
