"""The programs under examples/ run, and do what they say."""

import gzip
import importlib
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import budwood as bw
from tests.helpers import WITHOUT_COMPILER

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_the_demo_tunes_a_real_model(scripts):
    output = scripts.finish(scripts.start(EXAMPLES / "digits.py", "--trials", 20))
    best = bw.load("runs/digits").best
    assert best.score > 0.93
    assert f"the best model scores {best.score:.6g}." in output


@pytest.fixture
def images():
    """Writes made-up images, under the names and in the format of Fashion-MNIST's files."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 10, 600, dtype=np.uint8)
    pixels = rng.integers(0, 50, (10, 784))[labels] + rng.integers(0, 200, (600, 784))
    Path("train-images-idx3-ubyte.gz").write_bytes(
        gzip.compress(bytes(16) + pixels.astype("u1").tobytes())
    )
    Path("train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))


@pytest.mark.slow
def test_the_elastic_example_outlives_its_kills(scripts, images, two_cores):
    arguments = "--data", ".", "--epochs", 80, "--kill-every", 0.5
    process = scripts.start(EXAMPLES / "elastic.py", *arguments, env=WITHOUT_COMPILER)
    output = scripts.finish(process)
    assert "the other workers continue" in output
    assert len(bw.load("runs/elastic").best.history) == 80


@pytest.mark.slow
def test_the_torch_example_gets_its_accuracy_again(scripts, images):
    process = scripts.start(EXAMPLES / "fashion_mnist.py", "--data", ".", "--trials", 9)
    output = scripts.finish(process)
    reported, reloaded = re.search(r"accuracy (\S+), reloaded (\S+)", output).groups()
    assert reported == reloaded == str(bw.load("runs/fashion-mnist").best.score)


@pytest.mark.slow
def test_pbt_beats_fixed_values_on_the_toy_problem_of_its_paper(scripts):
    output = scripts.finish(scripts.start(EXAMPLES / "pbt_toy.py", "--plot", "modes.png"))
    scores = {mode: float(score) for mode, score in re.findall(r"(.+): (\S+)", output)}
    assert scores["Neither"] == 0.39
    assert scores["PBT"] > 1.19
    assert Path("modes.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_one_shot_search_scores_parts_of_shared_weights(scripts):
    scripts.finish(scripts.start(EXAMPLES / "one_shot_search.py", env=WITHOUT_COMPILER))
    run = bw.load("runs/one-shot")
    first, second, *scorers = run.trials
    assert {trial.status for trial in run.trials} == {"completed"}
    assert (first.score, second.score, first.parent, second.parent) == (None, None, None, 0)
    assert len(scorers) == 27
    assert {trial.parent for trial in scorers} == {1}
    assert "model.head.weight" in run.best.weights_taken
    assert run.best.score < 0.5
    assert first.checkpoint.step == second.checkpoint.step == 10


@pytest.mark.slow
def test_the_ratings_example_learns_under_kills(scripts):
    rng = np.random.default_rng(0)
    users = rng.integers(0, 200, 8000)
    items = rng.integers(0, 100, 8000)
    tastes = rng.normal(size=200)
    ratings = (7.5 + tastes[users] + tastes[::-1][items] + rng.normal(size=8000)).round()
    rows = [
        f"{user << 40};{item};{rating:.0f}"
        for user, item, rating in zip(users, items, ratings, strict=True)
    ]
    Path("ratings.csv").write_text("\r\n".join(["\ufeffuser;movie;rating", *rows]))
    arguments = "ratings.csv", "--epochs", 25, "--kill-every", 0.6
    process = scripts.start(EXAMPLES / "ratings.py", *arguments, env=WITHOUT_COMPILER)
    output = scripts.finish(process)
    assert float(re.search(r"AUC (\S+)", output)[1]) > 0.85
    assert "killed by SIGKILL" in output


@pytest.mark.slow
def test_the_ratings_example_updates_a_capped_model_and_serves_it(monkeypatch, capfd):
    """It runs in this process, as its imports would take most of the time of a new process."""
    importlib.import_module("torch._dynamo")  # Otherwise each job's workers would import this.
    rng = np.random.default_rng(0)
    users = rng.integers(0, 10**9, 15_000)
    items = rng.integers(0, 20, 15_000)
    rows = np.stack([users, items, items // 2 + 3, np.arange(15_000) // 500], axis=1)
    np.savetxt("ratings.csv", rows, "%d", ",", header="user,movie,rating,day", comments="")
    command = "ratings.py ratings.csv --period 10 --epochs 1 --max-memory 1MB"
    monkeypatch.setattr("sys.argv", command.split())
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / "ratings.py"), run_name="__main__")
    output = capfd.readouterr().out
    [row] = [line.split() for line in output.splitlines() if line.lstrip().startswith("19 ")]
    assert all(float(auc) > 0.9 for auc in row[1:4])
    assert row[4:] == ["10", "20", "9,615", "10,000"]  # These are the batches, and then the rows.
    assert "A process without Budwood gave the same 5,000 predictions." in output


def plain_version(source):
    """Returns the program without Budwood, and the number of lines that this has changed."""
    source, added = re.subn(r"^.*  # Added\.\n", "", source, flags=re.MULTILINE)
    source, replaced = re.subn(r"^( *)\S.*  # Was: (.*)$", r"\1\2", source, flags=re.MULTILINE)
    return source, added + replaced


RUN_WITH_A_TINY_MODEL = """
import runpy, sys, torch._dynamo, transformers

transformers.logging.disable_progress_bar()  # Its thread would keep the runs from forking.
transformers.set_seed(0)
sizes = {"vocab_size": 384, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
tiny = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.5, **sizes)
transformers.LlamaForCausalLM(tiny).save_pretrained("tiny")
transformers.ByT5Tokenizer().save_pretrained("tiny")

programs = sys.argv[1:]
sys.argv[1:] = ["--model", "tiny", "--updates", "20"]
for program in programs:
    runpy.run_path(program)
"""


@pytest.mark.slow
def test_at_most_four_changed_lines_train_a_plain_program_on_two_workers(scripts, two_cores):
    metrics = {
        "image_classifier": ("runs/images", "accuracy"),
        "small_gpt": ("runs/gpt", "loss"),
        "lora": ("runs/lora", "eval_loss"),
    }
    for name in metrics:
        source, changed_lines = plain_version((EXAMPLES / f"{name}.py").read_text())
        assert changed_lines <= 4
        assert "budwood" not in source
        Path(f"plain_{name}.py").write_text(source)
    # One process runs all the programs, as importing torch takes longer than they do.
    paths = [EXAMPLES / f"{name}.py" for name in metrics]
    paths += [f"plain_{name}.py" for name in metrics]
    env = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    output = scripts.finish(scripts.start(scripts.write(RUN_WITH_A_TINY_MODEL), *paths, env=env))
    for path, metric in metrics.values():
        pattern = rf"^(?:\w+ \d+: {metric} |{{'{metric}': '?)([\d.]+)(?:$|.*'eval_runtime')"
        plain_result = re.findall(pattern, output, re.MULTILINE)[-1]
        job = bw.load(path).best
        assert job.history[-1][metric] == pytest.approx(float(plain_result), abs=0.01)
        assert (len(job._record.attempts[0].members), job.inexact) == (2, None)


def test_the_slurm_guide_shows_the_example_script():
    guide = EXAMPLES.parent / "docs/guides/slurm.md"
    assert (EXAMPLES / "slurm.sh").read_text() in guide.read_text()
