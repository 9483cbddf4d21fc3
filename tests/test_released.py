"""What was written against a release, or stored by one, keeps working. `released/` has a folder for each."""

import pickle
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch

from keepstep._config import winning_requests
from keepstep._guards import auto_microbatch
from support import public_api, ranks, released_jobs, toy

RELEASES = sorted(Path(__file__).with_name("released").iterdir())
ADDED_KEYWORDS = [
    ", allow_inexact_split=False",
    ", health_check=True, exact_resume=True",
    "*, same_data=False",
    ", *, epoch=None, done_when_saved=False",
    ", *, accelerator=None, fabric=None",
    ", optimizer=None, divide_by=1",
    ", optimizer=None, *, max_grad_norm=None",
]
# In a loop of the kind that the release had, the new default acts as the old one.
NEW_DEFAULTS = {"accumulate=None": "accumulate=False"}
# A program that passes one of these must change, as the changelog says. A stored callback may still hold one.
REMOVED_ARGUMENTS = {"ElasticResume": "convert_dir=None, "}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
each_release_with_bookmarks = pytest.mark.parametrize(
    "release", [each for each in RELEASES if (each / "transformers").exists()], ids=lambda path: path.name
)


def without_removed_arguments(line):
    for name, argument in REMOVED_ARGUMENTS.items():
        if f".{name}(" in line:
            line = line.replace(argument, "")
    return line


@each_release
def test_the_public_names_and_signatures(release, pytestconfig):
    packages = ["keepstep", "keepstep.loop", "keepstep_lightning"]
    if pytestconfig.getoption("--environment") == "composer":
        packages.append("keepstep_composer")
    else:
        packages.append("keepstep_transformers")
    now = {line for package in packages for line in public_api.describe(package)}
    for added in ADDED_KEYWORDS:
        now |= {line.replace(added, "") for line in now}
    for new, old in NEW_DEFAULTS.items():
        now |= {line.replace(new, old) for line in now}

    prefixes = tuple(f"{package}." for package in packages)
    lines = (release / "api.txt").read_text().splitlines()
    released = {without_removed_arguments(line) for line in lines if line.startswith(prefixes)}
    assert released - now == set()


@each_release
def test_the_entry_points(release):
    for group, name, value in map(str.split, (release / "entry_points.txt").read_text().splitlines()):
        assert entry_points(group=group)[name].value == value


@pytest.fixture
def same_hardware(monkeypatch, release):
    saved = torch.load(release / "ddp.ckpt", weights_only=True)["keepstep"]["microbatch"]
    monkeypatch.setattr(auto_microbatch, "_device_memory", lambda _: saved["device_memory_gib"])


@each_release
@pytest.mark.current
def test_lightning_resumes_with_the_size_the_table_and_each_ranks_place(release, same_hardware, caplog):
    def case():
        return *released_jobs.with_lightning("ddp", 4, resume=release / "ddp.ckpt"), caplog.text

    results = ranks.run(case)
    size = torch.load(release / "ddp.ckpt", weights_only=True)["keepstep"]["microbatch"]["train"]
    model = toy.with_positions(toy.Net())
    optimizer = toy.sgd(model.parameters())
    for step, present in enumerate([[0, 1], [1], [1], [1]]):
        for batch in (toy.batch(step, rank) for rank in present):
            # A release that has saved a size has split the batch, although positions matter.
            for part in batch.chunk(2 if size and step < 2 else 1):
                (toy.error(model(part), part) * len(part) / len(batch) / len(present)).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.blocks[1].up[0].grow(4)  # as the engine knows it
    expected = dict(model.named_parameters())
    toy.assert_same([weights for weights, *_ in results], expected, "net.")
    assert [(sizes, rows) for _, sizes, rows, _ in results] == [([], [8]), ([8] * 2, [8])]
    assert ("resuming at a microbatch size of 4" in results[0][-1]) == bool(size)


@each_release
@pytest.mark.current
def test_lightning_resumes_zero_at_another_world_size(release, caplog):
    def case():
        weights, _, _ = released_jobs.with_lightning("zero3", 3, resume=release / "zero2")
        return weights, caplog.text

    ((weights, said),) = ranks.run(case, 1)
    steps = [[toy.batch(step, rank) for rank in range(2)] for step in range(2)]
    toy.assert_same([weights], toy.uneven_reference([*steps, [toy.batch(0, 0)]]), "net.")
    assert "the global batch size changes from 16 to 8" in said


@each_release
@pytest.mark.current
def test_a_pickled_callback(release):
    from support import lightning_runs

    callback = pickle.loads((release / "callback.pickle").read_bytes())
    module = lightning_runs.Module()
    lightning_runs.fit(module, callbacks=[callback])
    assert module.net.training and not module.net.head.training


@each_release
@pytest.mark.current
def test_a_pickled_callback_loses_only_its_removed_argument(release):
    callback = pickle.loads((release / "callback.pickle").read_bytes())
    (stored,) = [request.options for request in callback._requests if request.name == "ElasticResume"]
    assert "convert_dir" in stored
    stored.update(convert_dir="copies", max_concurrent_loads=2)
    assert winning_requests([callback])["ElasticResume"].options == {"max_concurrent_loads": 2}


@each_release
@pytest.mark.composer
def test_composer_resumes_with_the_size(release):
    results = ranks.run(lambda: released_jobs.with_composer(4, load_path=str(release / "composer.pt")))
    toy.assert_same([weights for weights, _ in results], toy.reference(4), "net.")
    assert [size for _, size in results] == [4, 4]


@each_release_with_bookmarks
@pytest.mark.current
@pytest.mark.parametrize("kind", released_jobs.NOISY_KINDS)
def test_lightning_resumes_exactly_from_a_bookmark(release, kind, caplog):
    def case():
        unbroken = released_jobs.with_noise_under_lightning(kind)
        return unbroken, released_jobs.with_noise_under_lightning(kind, release / f"{kind}.ckpt"), caplog.text

    for unbroken, resumed, said in ranks.run(case):
        toy.assert_same([resumed], unbroken, tolerance=1e-5)
        assert "may differ" not in said


@each_release_with_bookmarks
@pytest.mark.current
def test_transformers_resumes_exactly_from_its_file(release):
    def case():
        checkpoint = str(release / "transformers" / "checkpoint-5")
        return [released_jobs.with_noise_under_transformers(resume) for resume in (None, checkpoint)]

    for unbroken, resumed in ranks.run(case):
        toy.assert_same([resumed], unbroken, tolerance=1e-5)


@each_release_with_bookmarks
@pytest.mark.current
def test_the_plain_loop_of_its_manual_resumes_exactly_from_its_state_and_from_a_new_one(
    release, tmp_path, caplog
):
    run = released_jobs.with_noise_in_a_plain_loop
    unbroken, _ = ranks.run(lambda: run(save=tmp_path / "new.pt"))
    for checkpoint in (release / "plain_loop.pt", tmp_path / "new.pt"):
        for resumed, said in ranks.run(lambda checkpoint=checkpoint: (run(checkpoint), caplog.text)):
            toy.assert_same([resumed], unbroken, tolerance=1e-5)
            assert not said
