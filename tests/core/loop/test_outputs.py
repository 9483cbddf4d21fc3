"""What a `compute_loss` returns beside its loss is that of the whole batch, whatever remedy has run."""

from collections import namedtuple

import pytest
import torch
from torch import nn

import keepstep
from keepstep.loop import Guarded
from support import engines, prepared, ranks, toy

Pair = namedtuple("Pair", "loss outputs")
FORMS = {
    "pair": lambda loss, y: (loss, y),
    "named tuple": Pair,
    "several": lambda loss, y: (loss, {"rows": y, "positive": (y > 0).sum()}, y.mean()),
    "mapping": lambda loss, y: {"rows": y, "loss": loss},
}
FAILURES = {"healthy": 0, "retried": 1, "split": toy.UNTIL_SPLIT}


def in_form(form, model, x):
    y = model(x)
    return form(toy.error(y, x), y)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("failures", FAILURES)
def test_it_comes_back_in_its_form_and_detached(form, failures, caplog):
    times = FAILURES[failures]
    model = toy.Net(toy.Fault("backward", -1, ranks=(0,) * bool(times), times=times))
    expected = in_form(FORMS[form], toy.Net(), toy.batch(0))
    with Guarded(model, auto_microbatch={"weight": "samples"}) as guarded:
        found = guarded.backward(lambda x: in_form(FORMS[form], model, x), toy.batch(0))
    assert type(found) is type(expected)
    torch.testing.assert_close(found, expected)
    assert not any(each.requires_grad for each in torch.utils._pytree.tree_leaves(found))
    assert ("in parts of" in caplog.text) == (failures == "split")


def test_an_output_that_the_parts_do_not_give_rules_out_the_split(caplog):
    model = toy.Net(toy.Fault("backward", -1, ranks=(0,), times=toy.UNTIL_SPLIT))

    def with_median(loss, y):
        return loss, y.median()

    with Guarded(model, auto_microbatch={"weight": "samples"}) as guarded:
        found = guarded.backward(lambda x: in_form(with_median, model, x), toy.batch(0))
    torch.testing.assert_close(found, in_form(with_median, toy.Net(), toy.batch(0)))
    assert "not split, because its output[1] does not follow from its values for the parts" in caplog.text


def test_rows_with_no_labels_are_in_the_outputs_and_add_no_gradient():
    def loss(model, batch):
        if torch.is_grad_enabled() and len(batch["x"]) > limit:
            raise torch.OutOfMemoryError("CUDA out of memory. (injected)")
        logits = model(batch["x"])
        total = nn.functional.cross_entropy(logits, batch["labels"], reduction="sum")
        return total / (batch["labels"] != -100).sum(), logits

    batch = {"x": toy.batch(0), "labels": torch.tensor([-100, -100, 1, 2, 3, -100, 4, 5])}
    model = toy.Net()
    whole = toy.Net()
    limit = toy.BATCH
    expected = loss(whole, batch)
    expected[0].backward()
    limit = 2
    with Guarded(model, auto_microbatch={"weight": "tokens"}) as guarded:
        for _ in range(2):
            model.zero_grad()
            torch.testing.assert_close(guarded.backward(lambda each: loss(model, each), batch), expected)
            for found, wanted in zip(model.parameters(), whole.parameters(), strict=True):
                torch.testing.assert_close(found.grad, wanted.grad)


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (lambda loss, y: y, r"a tensor of shape \(8, 8\)"),
        (lambda loss, y: (y, loss), r"a tuple whose item 0 is a tensor of shape \(8, 8\)"),
        (lambda loss, y: {"logits": y}, r"a dict with no loss among its keys \['logits'\]"),
        (lambda loss, y: loss.item(), "a float with no loss"),
        (lambda loss, y: (loss.item(), y), "a tuple whose item 0 is a float"),
        (lambda loss, y: (), "a tuple with no loss"),
    ],
)
def test_a_value_with_no_loss_is_refused(form, cause):
    model = toy.Net()
    with pytest.raises(keepstep.ConfigurationError, match=f"returned {cause}"), Guarded(model) as guarded:
        guarded.backward(lambda x: in_form(form, model, x), toy.batch(0))


def test_a_rank_with_no_loss_still_gets_its_outputs():
    def case():
        model, optimizer = engines.wrap("ddp", toy.Net())
        form = [FORMS["pair"], lambda loss, y: (None, y)][ranks.rank()]
        with Guarded(model, optimizer) as guarded:
            loss, rows = guarded.backward(lambda x: in_form(form, model, x), toy.batch(0))
        torch.testing.assert_close(rows, toy.Net()(toy.batch(0)))
        return loss is None

    assert ranks.run(case) == [False, True]


@pytest.mark.current
@pytest.mark.parametrize("engine", prepared.ENGINES)
@pytest.mark.in_ci(engine=["ddp"])
def test_a_stock_models_batch_is_split_under_accelerate_with_no_declaration(engine, caplog):
    from support import transformers_runs

    def run(limit):
        accelerator = prepared.accelerator_for(engine, 2, unit="LlamaDecoderLayer")
        net = transformers_runs.language_model()
        rows = transformers_runs.token_rows(16 * ranks.world_size())
        loader = torch.utils.data.DataLoader(rows, batch_size=4)

        def limited(_, args):
            if torch.is_grad_enabled() and len(args[0]) > limit and ranks.rank() == ranks.world_size() - 1:
                raise torch.OutOfMemoryError("CUDA out of memory. (injected)")

        activation = net.model.layers[-1].mlp.act_fn
        activation.register_forward_pre_hook(limited)
        model, optimizer, loader = accelerator.prepare(net, toy.sgd(net.parameters()), loader)
        seen = []
        with Guarded(model, optimizer, accelerator=accelerator) as guarded:
            for batch in loader:
                outputs = guarded.backward(lambda each: model(**each), batch)
                guarded.step()
                seen.append([outputs.loss, accelerator.gather_for_metrics(outputs.logits)])
        return {"weights": prepared.weights(model), "seen": seen}, outputs.past_key_values

    def case():
        expected, _ = run(limit=4)
        found, cache = run(limit=2)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
        assert cache is None
        return caplog.text

    assert "Redoing the batch in parts of 2" in ranks.run(case, prepared.world_of(engine))[0]


@pytest.mark.current
def test_a_batch_whose_step_gathers_is_redone_whole(caplog):
    def case():
        accelerator = prepared.accelerator_for("ddp")
        net = toy.Net(toy.Fault("backward", -1, times=toy.UNTIL_SPLIT))
        model, optimizer = accelerator.prepare(net, toy.sgd(net.parameters()))

        def gathering(loss, y):
            return loss, accelerator.gather_for_metrics(y.detach())

        with Guarded(
            model, optimizer, accelerator=accelerator, auto_microbatch={"weight": "samples"}
        ) as guarded:
            _, rows = guarded.backward(lambda x: in_form(gathering, model, x), toy.batch(0))
        torch.testing.assert_close(rows, toy.Net()(torch.cat([toy.batch(0, 0), toy.batch(0, 1)])))
        return caplog.text

    assert "gather_for_metrics would see only that part" in ranks.run(case)[0]
