"""Measures the step time in a real Trainer with and without `KeepStep()`.

Each comparison has four jobs, its *arms*: an unguarded one, a second as a control, a guarded one, and a peer.
The peer is torch's `DETAIL` debugging, or Composer's own hooks for 'auto' microbatching.

`python benchmarks/overhead.py [stack] [small] [lora] [transformers] [composer] [--engines ...] [--rounds N]`
"""

import argparse
import json
import statistics
import subprocess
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
    """Like each workload, it returns a model, the classes to shard by, and a batch."""
    return harness.Stack(), (harness.Block,), torch.randn(ROWS, 256)


def small():
    """This workload has less arithmetic for each collective."""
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


WORKLOADS = {"stack": stack, "small": small, "lora": lora}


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
        # This method crashes on the wrapper that DETAIL puts around a gloo group.
        dist.Logger.set_construction_data_and_log = lambda *_: None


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
    callbacks = [lightning.pytorch.callbacks.LambdaCallback(on_train_batch_start=lambda *_: turns.next())]
    if arm == "keepstep":
        callbacks.append(KeepStep())
    trainer = lightning_runs.trainer(strategy, callbacks)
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
    options = {
        "max_steps": turns.steps,
        "learning_rate": 1e-6,
        "logging_strategy": "no",
        "ddp_find_unused_parameters": False,
        "fsdp_config": {"transformer_layer_cls_to_wrap": "Block"},
    }
    if engine == "zero3":
        options["deepspeed"] = engines.zero_config(3, **harness.ZERO) | {
            "gradient_clipping": "auto",
            "train_micro_batch_size_per_gpu": "auto",
        }
    arguments = transformers_runs.arguments(engine, **options)
    model, _, batch = stack()
    callbacks = []
    if arm == "keepstep":
        callbacks.append(KeepStep())
    Trainer(model, arguments, callbacks=callbacks).train()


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
    samples = range(ROWS * turns.steps)
    sampler = torch.utils.data.DistributedSampler(samples, 1, 0, shuffle=False)
    loader = torch.utils.data.DataLoader(samples, ROWS, sampler=sampler, collate_fn=lambda _: batch)
    callbacks = [Timer()]
    microbatch_size = ROWS
    if arm == "keepstep":
        callbacks.append(KeepStep())
    if arm == "auto":
        callbacks.append(SyncHooks())
        microbatch_size = "auto"
    trainer = composer_runs.trainer(
        engine,
        callbacks,
        model,
        turns.steps,
        train_dataloader=loader,
        device_train_microbatch_size=microbatch_size,
        optimizers=harness.sgd(model.parameters()),
    )
    trainer.fit()


def compare(job, peer, rounds):
    """Returns each arm's figures, with its times as ratios to the unguarded job's in the same rounds."""
    arms = ["unguarded", "control", "keepstep", peer]
    costs = Turns(len(arms), rounds).run([partial(job, arm) for arm in arms])
    unguarded_wall = [step.wall for step in costs[0]]
    unguarded_cpu = [step.cpu for step in costs[0]]
    figures = {}
    for arm, steps in zip(arms, costs, strict=True):
        figures[arm] = {
            "ms": 1000 * statistics.median(step.wall for step in steps),
            "wall": harness.paired_ratio([step.wall for step in steps], unguarded_wall),
            "cpu": harness.paired_ratio([step.cpu for step in steps], unguarded_cpu),
            "collectives": statistics.median_low(step.collectives for step in steps),
        }
    return figures


def in_composer_environment(rounds):
    """Composer pins an old torch, so its comparison runs this script again under another interpreter."""
    command = [prepare("composer"), __file__, "composer", "--json", f"--rounds={rounds}"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


def comparisons(options):
    for part in options.parts:
        if part == "composer":
            yield "Composer fsdp1", in_composer_environment(options.rounds)
            continue
        for engine in options.engines:
            if part in WORKLOADS:
                job = partial(under_lightning, WORKLOADS[part], engine)
            else:
                job = partial(under_transformers, engine)
            yield f"{part} {engine}", compare(job, "DETAIL", options.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*WORKLOADS, "transformers", "composer"])
    parser.add_argument("--engines", nargs="+", default=harness.ENGINES)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.json:
        print(json.dumps(compare(partial(under_composer, "fsdp1"), "auto", options.rounds)))
        return

    print("For each arm: wall time (CPU time) against the unguarded job, and collectives in a step.")
    rows = {}
    for name, arms in comparisons(options):
        unguarded = arms.pop("unguarded")
        line = f"{name:19}{unguarded['ms']:5.0f} ms"
        for arm, figures in arms.items():
            line += f"   {arm} {figures['wall']:.3f} ({figures['cpu']:.3f}) {figures['collectives']}"
        print(line, flush=True)
        rows[name] = [figures["wall"] for figures in arms.values()]
    if options.chart:
        legend = ["unguarded control", "KeepStep()", "DEBUG=DETAIL, or Composer's hooks"]
        options.chart.write_text(draw("Step time against an unguarded job", legend, rows))


if __name__ == "__main__":
    main()
