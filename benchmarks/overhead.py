"""Step time in a real Trainer with and without `KeepStep()`, a second unguarded job as a control, and peers.

`python benchmarks/overhead.py [stack] [small] [lora] [transformers] [composer] [--engines ...] [--rounds N]`
"""

import argparse
import json
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import harness
import lightning
import torch
import torch.distributed as dist

from chart import draw
from environments import prepare
from support import engines, lightning_runs
from turns import Turns

ROWS = 1024


def stack():
    return harness.Stack(), (harness.Block,), torch.randn(ROWS, 256)


def small():
    """Less arithmetic for each collective."""
    return harness.Stack(width=384), (harness.Block,), torch.randn(256, 384)


class LanguageLoss(torch.nn.Module):
    def __init__(self):
        import peft
        import transformers

        super().__init__()
        pretrained = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        lora = peft.LoraConfig(fan_in_fan_out=True, task_type="CAUSAL_LM")
        self.model = peft.get_peft_model(pretrained, lora).train()

    def forward(self, ids):
        return self.model(ids, labels=ids, use_cache=False).loss


def lora():
    model = LanguageLoss()
    return model, (type(model.model.transformer.h[0]),), torch.randint(1000, (2, 16))


class Module(lightning_runs.Module):
    def training_step(self, batch):
        return self.net(batch)

    def configure_optimizers(self):
        return harness.sgd(self.parameters())

    def on_train_end(self):
        pass


def debug_in_detail(arm):
    if arm == "DETAIL":
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        dist.Logger.set_construction_data_and_log = lambda *_: None  # it crashes on a wrapped gloo group


def under_lightning(workload, engine, arm, turns):
    from keepstep_lightning import KeepStep

    debug_in_detail(arm)
    module = Module()
    module.net, module.units, batch = workload()
    options = {
        "zero3": {"config": engines.zero_config(3, **harness.ZERO)},
        "fsdp1": {"use_orig_params": True},
    }
    strategy = lightning_runs.strategy(engine, module.units, **options.get(engine, {}))
    timer = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_start=lambda *_: turns.next())
    trainer = lightning_runs.trainer(strategy, [timer, *[KeepStep()] * (arm == "keepstep")])
    trainer.fit(module, torch.utils.data.DataLoader([batch] * turns.steps, batch_size=None))


def under_transformers(engine, arm, turns):
    import transformers as hf

    from keepstep_transformers import KeepStep
    from support import transformers_runs

    class Trainer(hf.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader([{"x": batch}] * turns.steps, batch_size=None)

        def get_batch_samples(self, *arguments):
            turns.next()
            return super().get_batch_samples(*arguments)

        def compute_loss(self, model, inputs, **_):
            return model(inputs["x"])

    debug_in_detail(arm)
    options = {"max_steps": turns.steps, "learning_rate": 1e-6, "logging_strategy": "no"}
    options |= {
        "ddp_find_unused_parameters": False,
        "fsdp_config": {"transformer_layer_cls_to_wrap": "Block"},
    }
    if engine == "zero3":
        options["deepspeed"] = engines.zero_config(3, **harness.ZERO) | {
            "gradient_clipping": "auto",
            "train_micro_batch_size_per_gpu": "auto",
        }
    arguments, (model, _, batch) = transformers_runs.arguments(engine, **options), stack()
    Trainer(model, arguments, callbacks=[KeepStep()] * (arm == "keepstep")).train()


def under_composer(engine, arm, turns):
    """Composer drops its own hooks after three batches, so SyncHooks keeps them on."""
    from keepstep_composer import KeepStep, SyncHooks
    from support import composer_runs

    class Model(composer_runs.Model):
        def loss(self, output, _):
            return output.clone()

    class Timer(composer_runs.Callback):
        def batch_start(self, state, logger):
            turns.next()

    model = Model()
    model.net, _, batch = stack()
    sampler = torch.utils.data.DistributedSampler(steps := range(ROWS * turns.steps), 1, 0, shuffle=False)
    composer_runs.trainer(
        engine,
        [Timer(), *{"keepstep": [KeepStep()], "auto": [SyncHooks()]}.get(arm, [])],
        model,
        turns.steps,
        train_dataloader=torch.utils.data.DataLoader(
            steps, ROWS, sampler=sampler, collate_fn=lambda _: batch
        ),
        device_train_microbatch_size="auto" if arm == "auto" else ROWS,
        optimizers=harness.sgd(model.parameters()),
    ).fit()


def compare(job, peer, rounds):
    """Each arm's steps against the unguarded job's in the same rounds."""
    arms = ["unguarded", "control", "keepstep", peer]
    steps = Turns(len(arms), rounds).run([partial(job, arm) for arm in arms])
    wall, cpu, _ = zip(*steps[0], strict=True)
    found = {}
    for arm, timed in zip(arms, steps, strict=True):
        found[arm] = {
            "ms": 1000 * statistics.median(step.wall for step in timed),
            "wall": harness.paired_ratio([step.wall for step in timed], wall),
            "cpu": harness.paired_ratio([step.cpu for step in timed], cpu),
            "collectives": statistics.median_low(step.collectives for step in timed),
        }
    return found


def in_composer_environment(rounds):
    command = [prepare("composer"), __file__, "composer", "--json", f"--rounds={rounds}"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def results(options):
    for part in options.parts:
        if part == "composer":
            yield "Composer fsdp1", in_composer_environment(options.rounds)
            continue
        for engine in options.engines:
            workload = {"stack": stack, "small": small, "lora": lora}.get(part)
            job = (
                partial(under_lightning, workload, engine)
                if workload
                else partial(under_transformers, engine)
            )
            yield f"{part} {engine}", compare(job, "DETAIL", options.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["stack", "small", "lora", "transformers", "composer"])
    parser.add_argument("--engines", nargs="+", default=harness.ENGINES)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    options, rows = parser.parse_args(), {}
    if options.json:
        print(json.dumps(compare(partial(under_composer, "fsdp1"), "auto", options.rounds)))
        sys.exit()
    print("For each arm: wall time (CPU time) against the unguarded job, and collectives in a step.")
    for name, arms in results(options):
        cells = [f"{arm} {a['wall']:.3f} ({a['cpu']:.3f}) {a['collectives']}" for arm, a in arms.items()]
        print(f"{name:19}{arms['unguarded']['ms']:5.0f} ms   " + "   ".join(cells[1:]), flush=True)
        rows[name] = [arm["wall"] for arm in list(arms.values())[1:]]
    if options.chart:
        legend = ["unguarded control", "KeepStep()", "DEBUG=DETAIL, or Composer's hooks"]
        options.chart.write_text(draw("Step time against an unguarded job", legend, rows))


if __name__ == "__main__":
    main()
