"""Step time with and without keepstep, interleaved, with an unguarded pair to show the noise.

`python benchmarks/overhead.py [stack] [lora] [debug] [composer]`. The last needs the `composer` environment.
"""

import argparse
import itertools
import statistics
import time

import harness
import torch
import torch.distributed as dist

from keepstep.loop import Guarded

WARM_UP = 4


def stack():
    return harness.Stack(), (harness.Block,), torch.randn(1536, 256)


class LanguageLoss(torch.nn.Module):
    def __init__(self):
        import peft
        import transformers

        super().__init__()
        pretrained = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        self.model = peft.get_peft_model(
            pretrained, peft.LoraConfig(fan_in_fan_out=True, task_type="CAUSAL_LM")
        ).train()

    def forward(self, ids):
        return self.model(ids, labels=ids, use_cache=False).loss


def lora():
    model = LanguageLoss()
    return model, (type(model.model.transformer.h[0]),), torch.randint(1000, (2, 16))


def measured(step):
    cpu = time.process_time()
    return harness.seconds(step), time.process_time() - cpu


def ratios(times):
    """Of each arm's wall and CPU time to the first arm's."""
    columns = {arm: list(zip(*rows[WARM_UP:], strict=True)) for arm, rows in times.items()}
    wall, cpu = next(iter(columns.values()))
    found = {
        arm: (harness.paired_ratio(w, wall), harness.paired_ratio(c, cpu)) for arm, (w, c) in columns.items()
    }
    return statistics.median(wall), dict(list(found.items())[1:])


def compare(engine, workload, rounds):
    """One model serves all arms, so that they differ in nothing else. Each round has them in a new order."""
    model, units, batch = workload()
    pair = harness.wrap(engine, model, units)
    times, orders = (
        {"unguarded": [], "again": [], "keepstep": []},
        itertools.cycle(itertools.permutations(range(3))),
    )
    with Guarded(*pair) as guarded:
        log, arms = guarded._stage.team.log, list(times)
        for _ in range(WARM_UP + rounds):
            for arm in (arms[index] for index in next(orders)):
                if arm == "keepstep":
                    before = log.total
                    times[arm].append(measured(lambda: harness.guarded_step(guarded, *pair, batch)))
                    collectives = log.total - before - 1  # less the timing's own barrier
                    continue
                with harness.unobserved(guarded):
                    times[arm].append(measured(lambda: harness.plain_step(*pair, batch)))
    return *ratios(times), collectives


def against_debug_mode(engine, rounds):
    """`TORCH_DISTRIBUTED_DEBUG=DETAIL` wraps the groups that are made while it is on."""
    pairs = {}
    for arm, level in [("unguarded", dist.DebugLevel.OFF), ("DETAIL", dist.DebugLevel.DETAIL)]:
        dist.init_process_group("gloo") if not dist.is_initialized() else None
        dist.set_debug_level(level)
        group, (model, units, batch) = dist.new_group(), stack()
        options = (
            {"mesh": dist.DeviceMesh.from_group(group, "cpu")}
            if engine == "fsdp2"
            else {"process_group": group}
        )
        pairs[arm] = harness.wrap(engine, model, units, **options)
    dist.set_debug_level(dist.DebugLevel.OFF)
    times = {arm: [] for arm in pairs}
    for _, (arm, pair) in itertools.product(range(WARM_UP + rounds), pairs.items()):
        times[arm].append(measured(lambda pair=pair: harness.plain_step(*pair, batch)))
    return *ratios(times), None


def under_composer(rounds):
    """FSDP1 in Composer's Trainer. Its own hooks are kept on by SyncHooks."""
    from keepstep_composer import KeepStep, SyncHooks
    from support import composer_runs

    class Model(composer_runs.ComposerModel):
        def __init__(self):
            super().__init__()
            self.net, self.fault = harness.Stack(), composer_runs.toy.Fault()

        def forward(self, x):
            return self.net(x)

        def loss(self, output, _):
            return output.clone()

    class Timer(composer_runs.Callback):
        def batch_start(self, state, logger):
            self.start = time.perf_counter(), time.process_time()

        def batch_end(self, state, logger):
            times[arm].append((time.perf_counter() - self.start[0], time.process_time() - self.start[1]))

    arms = {
        "unguarded": ([], 1536),
        "again": ([], 1536),
        "keepstep": ([KeepStep()], 1536),
        "'auto' with hooks": ([SyncHooks()], "auto"),
    }
    data, times, trainers = torch.randn(1536 * 4, 256), {arm: [] for arm in arms}, {}
    for arm, (callbacks, size) in arms.items():
        loader = torch.utils.data.DataLoader(
            data, 1536, sampler=torch.utils.data.DistributedSampler(data, 1, 0)
        )
        options = {"train_dataloader": loader, "device_train_microbatch_size": size, "max_duration": None}
        trainers[arm] = composer_runs.trainer("fsdp1", [*callbacks, Timer()], Model(), **options)
    for _, arm in itertools.product(range((WARM_UP + rounds) // 4), arms):
        trainers[arm].fit(duration="4ba")
    return *ratios(times), None


def show(name, seconds, found, collectives):
    arms = "   ".join(f"{arm} {wall:.3f} (CPU {cpu:.3f})" for arm, (wall, cpu) in found.items())
    print(
        f"{name:14}{seconds * 1000:5.0f} ms   {arms}"
        + (f"   {collectives} collectives" if collectives else ""),
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["stack", "lora", "debug"])
    parser.add_argument("--rounds", type=int, default=24)
    options = parser.parse_args()
    for part in options.parts:
        if part == "composer":
            show("Composer fsdp1", *harness.on_ranks(under_composer, options.rounds))
        for engine in {"debug": harness.ENGINES[:3], "composer": []}.get(part, harness.ENGINES):
            job = (against_debug_mode, engine) if part == "debug" else (compare, engine, globals()[part])
            show(f"{part} {engine}", *harness.on_ranks(*job, options.rounds))
