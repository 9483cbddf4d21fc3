"""The remedies under the simulated device's limit and on its counters."""

import re
from functools import partial

import pytest
import torch
import transformers as hf
from torch import nn

import keepstep
from keepstep._remedies import host_memory
from keepstep.loop import Guarded
from keepstep_transformers import KeepStep
from support import architectures, devices, engines, heads, losses, plans, ranks, simcuda
from support import transformers_runs as runs


class Tightening(hf.TrainerCallback):
    """From the second step on, the last rank has room for less than one copy of the logits."""

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1 and ranks.rank() == ranks.world_size() - 1:
            simcuda.allow(0.8 * heads.LOGITS_BYTES)


def trained(engine, name, *callbacks, **options):
    options |= {"per_device_train_batch_size": 2 // ranks.world_size(), "activation_checkpointing": True}
    # T5 and BART ignore the count of labels, so the Trainer would multiply their loss by the number of ranks.
    options["average_tokens_across_devices"] = False
    trainer = runs.trainer(engine, callbacks, heads.MODELS[name], rows=heads.rows(6), **options)
    trainer.train()
    simcuda.allow(None)
    return runs.weights(trainer), runs.metrics(trainer)


HEADS = [(name, engine) for name in heads.MODELS for engine in runs.ENGINES]
# FSDP cannot shard these models' tied weights, with or without keepstep.
HEADS = [pair for pair in HEADS if pair not in [("t5", "fsdp2"), ("bert", "fsdp1"), ("bert", "fsdp2")]]
IN_CI = [
    ("tied", "fsdp2"),
    ("lora on the head", "zero3"),
    ("capped", "fsdp1"),
    ("t5", "ddp"),
    ("bart", "zero2"),
]


@pytest.mark.parametrize("job", HEADS, ids="-".join)
@pytest.mark.in_ci(job=IN_CI)
def test_one_long_sample_with_checkpointing_on_needs_less_than_its_logits(job):
    name, engine = job
    ((expected, _),) = ranks.run(lambda: trained(None, name), 1)
    for found, metrics in ranks.run(lambda: trained(engine, name, Tightening(), KeepStep())):
        runs.assert_alike(found, expected, 1e-4)
        assert "head_chunks" in metrics and "recomputed_blocks" not in metrics


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero3"])
@pytest.mark.in_ci(engine=["ddp"])
def test_under_autocast_too(engine):
    def case():
        start = heads.MODELS["llama"]().state_dict()
        expected, _ = trained(engine, "llama", bf16=True)
        found, metrics = trained(engine, "llama", Tightening(), KeepStep(), bf16=True)
        gap, update = (
            sum((each[n] - expected[n]).float().square().sum() for n in start) for each in (found, start)
        )
        assert gap.sqrt() < 0.05 * update.sqrt() and metrics["head_chunks"] == 8

    ranks.run(case)


def on_device(batch):
    return {name: each.to(devices.own()) for name, each in batch.items()}


def test_a_head_that_needs_smaller_chunks_and_an_evaluation():
    def case():
        model = heads.MODELS["llama"]().to(devices.own())
        model.activation_checkpointing_enable()
        batch = on_device(heads.batch(0))
        (expected := heads.loss(model, batch)).backward()
        wanted = model.lm_head.weight.grad.cpu()
        model.zero_grad()
        simcuda.allow(0.3 * heads.LOGITS_BYTES)
        with Guarded(model) as guarded:
            guarded.backward(partial(heads.loss, model), batch)
            torch.testing.assert_close(model.lm_head.weight.grad.cpu(), wanted)
            assert losses.metrics_of(guarded) == {"retries": 3, "head_chunks": 64}
            model.zero_grad()
            torch.testing.assert_close(guarded.evaluate(partial(heads.loss, model), batch), expected.detach())

    ranks.run(case, 1)


def test_a_healthy_step_with_its_head_cut_does_not_sync():
    def case():
        model = heads.MODELS["capped"]().to(devices.own())
        head = nn.Sequential(model.model.embed_tokens, model.lm_head)
        ids = heads.batch(0)["input_ids"].flatten().to(devices.own())
        with Guarded(head, torch.optim.SGD(head.parameters())) as guarded:
            plans.use(guarded, head_chunks=8)
            for _ in range(3):
                with simcuda.counting_syncs() as syncs:
                    guarded.backward(lambda x: nn.functional.cross_entropy(head(x), x), ids)
                guarded.step()
        assert not syncs, syncs

    ranks.run(case, 1)


def deep_llama(**options):
    sizes = {"num_hidden_layers": 24, "hidden_size": 32, "intermediate_size": 128, "head_dim": 16}
    return architectures.build("CAUSAL_LM", "llama", **sizes | options).to(devices.own())


def measured(run):
    """The device's peak and the pinned peak, above what was in use."""
    before = simcuda.statistics()
    simcuda.reset_peaks()
    run()
    after = simcuda.statistics()
    return after["peak"] - before["allocated"], after["pinned_peak"] - before["pinned"]


@pytest.mark.parametrize("engine", ["fsdp1", "fsdp2", "zero3"])
@pytest.mark.in_ci(engine=["fsdp2"])
def test_the_heads_remedy_takes_no_room_from_a_part_with_few_tokens(engine):
    def case():
        bare = architectures.build("CAUSAL_LM", "llama", vocab_size=4096, hidden_size=64)
        model, optimizer = engines.wrap(engine, bare, (type(bare.model.layers[0]),))
        batch = rows_of_text(1, 16)
        peaks = {}
        with Guarded(model, optimizer) as guarded:
            for chunks in (0, 0, 0, 8):
                plans.use(guarded, head_chunks=chunks)
                peaks[chunks], _ = measured(lambda: guarded.backward(partial(heads.loss, model), batch))
                guarded.step()
        return peaks

    for peaks in ranks.run(case):
        assert 0 < peaks[8] <= peaks[0]


def rows_of_text(rows, length):
    return on_device(architectures.batch("CAUSAL_LM", rows, length))


@pytest.mark.parametrize("share", [0.97, 0.6])
def test_the_allocator_shows_how_many_blocks_it_takes(share):
    def case():
        model = deep_llama()
        batch = rows_of_text(8, 48)
        need, _ = measured(lambda: heads.loss(model, batch).backward())
        model.zero_grad()
        simcuda.allow(share * need)
        with Guarded(model) as guarded:
            guarded.backward(partial(heads.loss, model), batch)
            return losses.metrics_of(guarded)

    (metrics,) = ranks.run(case, 1)
    assert metrics["retries"] == 2 and metrics["recomputed_blocks"] <= 26 * (1.45 - share)


def test_the_allocator_shows_how_many_rows_fit():
    def case():
        model = nn.Linear(1, 4096).to(devices.own())
        x = torch.randn(256, 1, device=devices.own())
        simcuda.allow(20 * 4 * 4096)
        with Guarded(
            nn.Sequential(model, nn.Linear(1, 1).to(devices.own())), auto_microbatch={"weight": "sum"}
        ) as guarded:
            guarded.backward(lambda part: model(part).sum(), x)
            return losses.metrics_of(guarded)

    (metrics,) = ranks.run(case, 1)
    assert metrics["retries"] <= 3 and 4 <= metrics["train_microbatch_size"] <= 20


@pytest.mark.parametrize("precision", ["float32", "autocast", "autocast, frozen"])
def test_offloading_pins_what_it_frees(precision):
    def case():
        model = deep_llama(num_hidden_layers=8, hidden_size=128, intermediate_size=512, head_dim=64)
        model.model.layers.requires_grad_("frozen" not in precision)
        batch = rows_of_text(4, 32)

        def compute(part):
            with torch.autocast("cuda", torch.bfloat16, enabled="autocast" in precision):
                loss = heads.loss(model, part)
            held.append(simcuda.statistics()["allocated"])
            return loss

        held = []
        gradients = []
        pinned = []
        with Guarded(model) as guarded:
            for is_on in (False, False, True):
                model.zero_grad()
                plans.use(guarded, offloads_activations=is_on)
                pinned.append(measured(lambda: guarded.backward(compute, batch))[1])
                gradients.append(model.model.embed_tokens.weight.grad.cpu())
        assert torch.equal(gradients[1], gradients[2])
        return pinned[2] / (held[1] - held[2])

    (ratio,) = ranks.run(case, 1)
    assert 0.3 < ratio < (1.05 if precision == "float32" else 0.8)


def test_offloading_copies_a_storage_once_for_aliases_that_are_no_views():
    class Detaching(torch.autograd.Function):
        """ZeRO-3 passes each module's inputs through such a function."""

        forward = staticmethod(lambda _, x: x.detach())
        backward = staticmethod(lambda _, gradient: gradient)

    def case():
        layer = nn.Linear(8, 1024).to(devices.own())
        x = torch.randn(256, 8, device=devices.own())

        def compute(part):
            hidden = layer(part)
            return sum(Detaching.apply(hidden).sin().sum() for _ in range(4))

        with Guarded(layer) as guarded:
            plans.use(guarded, offloads_activations=True)
            return measured(lambda: guarded.backward(compute, x))[1]

    (pinned,) = ranks.run(case, 1)
    assert 2**20 <= pinned < 1.2 * 2**20


def test_offloading_keeps_views_that_are_written_to_in_turn():
    def case():
        cell = nn.Linear(8, 16).to(devices.own())
        x = torch.randn(4, 8, device=devices.own())

        def compute(part):
            gates = cell(part)
            first, second = gates.unsafe_chunk(2, 1)
            return (first.sigmoid_() * second.tanh_()).sum()

        (expected,) = torch.autograd.grad(compute(x), cell.weight)
        with Guarded(cell) as guarded:
            plans.use(guarded, offloads_activations=True)
            guarded.backward(compute, x)
        assert torch.equal(cell.weight.grad, expected)

    ranks.run(case, 1)


def many_sines(model, batch):
    x = model(batch)
    for _ in range(30):
        x = x.sin()
    return x.mean().sqrt().nan_to_num()


def test_offloading_stops_before_the_host_runs_out():
    def case():
        model = nn.Linear(256, 256).to(devices.own())
        x = torch.randn(1024, 256, device=devices.own())
        pinned = simcuda.statistics()["pinned"]
        host_memory.spare_bytes = lambda: 6 * 2**20 - (simcuda.statistics()["pinned"] - pinned)
        simcuda.allow(10 * 2**20)
        with (
            pytest.raises(keepstep.OutOfMemoryError, match="The host had room for only"),
            Guarded(model) as guarded,
        ):
            guarded.backward(partial(many_sines, model), x)
        assert simcuda.statistics()["pinned_peak"] - pinned < 6.1 * 2**20

    ranks.run(case, 1)


def test_the_last_error_has_the_allocators_figures():
    def case():
        model = nn.Linear(512, 512, bias=False).to(devices.own())
        optimizer = torch.optim.Adam(model.parameters())
        kept = []

        def compute(x):
            kept.extend([model(x).detach()] * torch.is_grad_enabled() * (len(kept) < step))
            first = model(x)
            second = model(x)
            third = model(x)
            return (first + second + third).mean()

        with Guarded(model, optimizer) as guarded:
            simcuda.allow(40 * 2**20)
            for step in range(30):  # noqa: B007
                guarded.backward(compute, torch.randn(1024, 512, device=devices.own()))
                guarded.step()

    (error,) = ranks.errors(case, 1)
    held = r"cuda:0 held: weights 1 MiB, gradients 0 B, optimizer state 2 MiB, activations \d MiB"
    assert re.search(held, error), error
    assert re.search(r"has grown, from 0 B at step 2 to .* tensors of shapes such as \(1024, 512\)", error), (
        error
    )


def test_an_evaluation_that_cannot_be_split_gets_the_optimizers_room():
    def case():
        torch.manual_seed(0)
        model = nn.Linear(1024, 1024, bias=False).to(devices.own())
        optimizer = torch.optim.Adam(model.parameters())
        x = torch.randn(512, 1024, device=devices.own())

        def compute(part):
            output = model(part)
            return (output @ output.T / 100).logsumexp(1).mean()

        with Guarded(model, optimizer) as guarded:
            guarded.backward(compute, x)
            guarded.step()
            state = {name: each.cpu() for name, each in optimizer.state[model.weight].items()}
            expected = guarded.evaluate(compute, x)
            simcuda.allow(1.5 * 2**20)
            assert torch.equal(guarded.evaluate(compute, x), expected)
            assert losses.metrics_of(guarded)["optimizer_offloading"] == 1
            with pytest.raises(
                keepstep.OutOfMemoryError, match=r"(?s)does not follow.*state to the host was not enough"
            ):
                guarded.evaluate(lambda part: compute(part.repeat(4, 1)), x)
        torch.testing.assert_close(
            {name: each.cpu() for name, each in optimizer.state[model.weight].items()}, state
        )

    ranks.run(case, 1)


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2", "zero2", "zero3"])
@pytest.mark.in_ci(engine=["fsdp2", "zero2"])
def test_training_goes_on_after_the_optimizers_state_was_moved(engine):
    class Contrastive(hf.Trainer):
        def prediction_step(self, model, inputs, *args, **options):
            loss, *_ = super().prediction_step(model, inputs, *args, **options)
            is_away = not any(moment.untyped_storage().nbytes() for moment in moments(self))
            if ranks.rank() == 1 and self.is_short and len(inputs["labels"]) > 2 and not is_away:
                raise torch.OutOfMemoryError("CUDA out of memory. (injected)")
            return loss * len(inputs["labels"]) ** 2, None, None

    def moments(trainer):
        optimizer = trainer.optimizer
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        found = [state["exp_avg"] for state in optimizer.state.values()]
        return [getattr(each, "_local_tensor", each) for each in found]

    def run(*callbacks):
        trainer = runs.trainer(
            engine, callbacks, kind=Contrastive, optim="adamw_torch", eval_strategy="steps", eval_steps=2
        )
        trainer.is_short = bool(callbacks)
        trainer.train()
        return (runs.weights(trainer), runs.logs(trainer)), runs.metrics(trainer)

    for (found, metrics), (expected, _) in ranks.run(lambda: (run(KeepStep()), run())):
        runs.assert_alike(found, expected)
        assert metrics["optimizer_offloading"] == 1


@pytest.mark.parametrize("concatenates", [True, False])
def test_gathered_logits_do_not_fill_the_device(concatenates):
    def predict(*callbacks):
        trainer = runs.trainer(
            None,
            callbacks,
            heads.MODELS["llama"],
            eval_do_concat_batches=concatenates,
            per_device_eval_batch_size=1,
        )
        if callbacks:  # A batch takes two copies, so there is no room for the last batch's.
            simcuda.allow(2.6 * heads.LOGITS_BYTES)
        rows = [
            {name: each[: heads.TOKENS - n] for name, each in row.items()}
            for n, row in enumerate(heads.rows(11))
        ]
        found = trainer.predict(rows)[:2]
        assert trainer.args.eval_accumulation_steps is None
        return found, runs.metrics(trainer)

    (((expected, _), (found, metrics)),) = ranks.run(lambda: (predict(), predict(KeepStep())), 1)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert not metrics


def test_the_head_is_cut_if_the_batch_fails_before_it_and_one_sample_fails_at_it():
    def case():
        sizes = {"vocab_size": 4096, "intermediate_size": 256, "max_position_embeddings": 128}
        model = architectures.build("CAUSAL_LM", "llama", **sizes).to(devices.own())
        model.activation_checkpointing_enable()
        batch = rows_of_text(16, 128)
        heads.loss(model, batch).backward()
        wanted = model.lm_head.weight.grad.cpu()
        model.zero_grad()
        simcuda.allow(3.5e6)
        with Guarded(model) as guarded:
            guarded.backward(partial(heads.loss, model), batch)
            torch.testing.assert_close(model.lm_head.weight.grad.cpu(), wanted)
            assert {"head_chunks", "train_microbatch_size"} <= losses.metrics_of(guarded).keys()

    ranks.run(case, 1)


def test_an_evaluation_whose_logits_do_not_fit_names_the_batch_size():
    def case():
        trainer = runs.trainer(None, [KeepStep()], heads.MODELS["llama"], per_device_eval_batch_size=4)
        simcuda.allow(3 * heads.LOGITS_BYTES)
        with pytest.raises(keepstep.OutOfMemoryError, match="Set per_device_eval_batch_size to 1"):
            trainer.predict(heads.rows(4))

    ranks.run(case, 1)
