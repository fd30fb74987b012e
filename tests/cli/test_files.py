"""Reading Budwood's own run files, and W&B's sweep files."""

import json
import math
import statistics
from pathlib import Path
from random import Random

import pytest
from scipy import stats

import budwood as bw
from budwood.cli.files import sweep_space, yaml_reader
from budwood.cli.files.document import read_document
from budwood.cli.program_search import program_request
from tests.helpers import statuses

YAML = """\
command: [echo.py, "--tag={lr}"]
minimize: loss
max-steps: 5
trials: 4
seed: 1
space:
  lr: loguniform(1e-3, 1)
  pad: choice(no, 007, 1e-3, true)
  optimizer:
    choice:
      - name: adam
      - name: sgd
        momentum: uniform(0, 1, step=0.1)
"""
TOML = """\
command = "echo.py '--tag={lr}'"
minimize = "loss"
max_steps = 5
trials = 4
seed = 1

[space]
lr = "loguniform(1e-3, 1)"
pad = "choice(no, 007, 1e-3, true)"
optimizer.choice = [{name = "adam"}, {name = "sgd", momentum = "uniform(0, 1, step=0.1)"}]
"""
SWEEP = """\
program: echo.py
method: grid
name: my sweep
metric:
  name: loss
  goal: minimize
parameters:
  lr:
    values: [1e-1]
  amp:
    value: false
"""


def meaning(name, data):
    Path(name).write_bytes(data)
    request = program_request([name], [], {})
    plan = request.plan
    return request.space, request.job.args, request.seed, plan.goal, plan.trials, plan.max_steps


def test_a_file_gives_the_run_and_flags_win(cli, echo):
    Path("run.yaml").write_text(YAML)
    cli("run run.yaml --path r --trials 9 -p 'pad=grid(no, 007, 1e-3)' --maximize loss")
    trials = bw.load("r").trials
    assert len(trials) == 9
    assert {trial.config["pad"] for trial in trials} == {"no", "007", 0.001}
    config = trials[0].config
    own = [f"--optimizer.{key}={value}" for key, value in config["optimizer"].items()]
    assert echo()[0] == [f"--tag={config['lr']}", f"--pad={config['pad']}", *own]


def test_a_pasted_space_does_not_turn_a_number_into_text(cli, echo):
    cli("run --minimize loss --path r -p 'lr=grid(0.1,\xa00.01)' -- python echo.py")
    assert {trial.config["lr"] for trial in bw.load("r").trials} == {0.1, 0.01}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(("name", "text"), [("a.YML", YAML), ("a.toml", TOML), ("s.yaml", SWEEP)])
def test_files_as_people_type_them_mean_the_same(echo, encoding, name, text):
    typed = text.replace("\n", "  \r\n")
    for word in ("minimize", "loguniform", "space", "choice", "grid", "values", "metric", "false"):
        typed = typed.replace(word, word.title())
    plain = meaning("plain.yaml", (SWEEP if text is SWEEP else YAML).encode())
    assert meaning(name, typed.encode(encoding)) == plain


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (YAML, "trials", "trails", "line 4: there is no key 'trails'. Did you mean 'trials'?"),
        (YAML, "{lr}", "{lrr}", "line 1: there is no macro {lrr}. Did you mean {lr}?"),
        (YAML, "trials: 4", "trials: -4", "line 4: trials must be at least 1"),
        (YAML, "trials: 4", "trials: many", "line 4: trials: 'many' is not a whole number"),
        (YAML, "seed: 1", "searcher: grid", 'line 5: searcher="grid" cannot list'),
        (YAML, "seed: 1", "cpus: 9999", "line 5: cpus=9999 cannot fit"),
        (YAML, "seed: 1", "gpus: 99", "line 5: gpus=99 cannot fit"),
        (YAML, "seed: 1", "gpus: 1.5", "line 5: gpus must be a whole number"),
        (YAML, "seed: 1", "memory: lots", "line 5: memory must be"),
        (YAML, "seed: 1", "memory: 0MB", "line 5: memory (in bytes) must be"),
        (YAML, "seed: 1", "Trials: 1", "line 5: Trials is given twice"),
        (YAML, "seed: 1", "searcher: rnadom", "Did you mean 'random'"),
        (YAML, "  pad", "\tpad", "line 8"),
        (YAML, "loguniform(1e-3, 1)", "{min: 0, max: 1}", "line 7: this is W&B's notation"),
        (YAML, "name: adam", "{name: uniform(0, 1)}", "line 11: 'uniform(0' does not end"),
        (YAML, "seed: 1", "seed: !!python/name:os.system", "line 5: the tag"),
        (YAML, "seed: 1", "seed: &a [*a]", "nested too deeply"),
        (TOML, "echo.py ", "echo.py > out ", "line 1: no shell reads the command"),
        (TOML, "trials", "trails", "line 4: there is no key 'trails'"),
        (TOML, '"logu', '"lgu', "line 8: there is no distribution 'lguniform'"),
        (TOML, "seed = 1", "seed =", "line 5"),
        (SWEEP, "parameters", "paramters", "line 7: there is no key 'paramters'. Did you"),
        (SWEEP, "goal: minimize", "goal: maximise", "line 6: there is no goal 'maximise'. Did"),
        (SWEEP, "values", "valeus", "line 9: there is no key 'valeus'. Did you mean 'values'"),
        (SWEEP, "name: my sweep", "command:\n- ${arsg}", "line 4: there is no macro ${arsg}. Did"),
        (SWEEP, "value: false", "{min: 0.0, max: 1.0}", "line 10: method: grid cannot list"),
        (SWEEP, "value: false", "{min: 0, max: 9, q: 3}", "q has no meaning for int_uniform"),
        (SWEEP, "value: false", "{values: [1, 2], probabilities: [1]}", "add up to 1"),
        (SWEEP, "name: my sweep", "job: a/b:latest", "line 3: job needs W&B Launch"),
        (SWEEP, "name: my sweep", "metrics: [{name: a}]", "line 3: give metric or metrics"),
        (SWEEP, "echo.py", "gone.py", "line 1: there is no gone.py"),
        (SWEEP, "name: my sweep", "early_terminate: {max_iter: 9}", "line 3: early_terminate ne"),
    ],
)
def test_a_mistake_is_shown_with_its_line(cli, echo, text, old, new, message):
    name = "run.toml" if text is TOML else "run.yaml"
    Path(name).write_text(text.replace(old, new))
    assert message in cli(f"run {name} --path r", code=2)
    assert not Path("r").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32-be"])
@pytest.mark.parametrize("value", ["éèêàùçôîïë", "✓✓✓ → ★", r"^\s*[#|=]+(\d+)/\d+\]", "学习率"])
def test_unusual_text_does_not_change_how_a_file_is_decoded(encoding, value):
    Path("run.yaml").write_bytes(f"x: '{value}'".encode(encoding))
    assert read_document("run.yaml").to_plain() == {"x": value}


def test_a_file_in_a_code_page_is_refused(cli, echo):
    Path("run.yaml").write_bytes(YAML.replace("adam", "größe").encode("cp1252"))
    assert "run.yaml is not in UTF-8" in cli("run run.yaml", code=2)


@pytest.mark.parametrize(
    ("rest", "line"),
    [
        ('note = """\nrate = 1\n"""\nrate = "typo(1)"', 6),
        ('# rate = 1\nother.rate = 1\nrate = "typo(1)"', 5),
        ('net.choice = [\n{rate = 1},\n{rate = "typo(1)"},\n]', 5),
        ('[[space.net.choice]]\nrate = 1\n[[space.net.choice]]\nrate = "typo(1)"', 6),
    ],
)
def test_the_line_of_a_toml_value_is_not_that_of_a_namesake(cli, echo, rest, line):
    Path("run.toml").write_text(f'command = "echo.py"\n[space]\n{rest}')
    assert f"line {line}: there is no distribution 'typo'" in cli("run run.toml", code=2)


def test_yaml_mappings_can_be_merged():
    text = "a: &a {x: 1, y: 1}\nb: &b {x: 2, z: !!str 2}\nc: {<<: [*a, *b], y: 3}"
    assert yaml_reader.parse_yaml_file(text, "test").to_plain()["c"] == {"x": 1, "y": 3, "z": "2"}


@pytest.mark.parametrize(
    ("macro", "expected"),
    [
        ("args", ["--lr=0.1", "--amp=False"]),
        ("args_no_equals", ["--lr", "0.1", "--amp", "False"]),
        ("args_no_hyphens", ["lr=0.1", "amp=False"]),
        ("args_no_boolean_flags", ["--lr=0.1"]),
        ("args_append_hydra", ["+lr=0.1", "+amp=False"]),
        ("args_override_hydra", ["++lr=0.1", "++amp=False"]),
        ("args_json", ['{"lr": 0.1, "amp": false}']),
        ("envvar:A_VARIABLE", ["a value"]),
    ],
)
def test_the_macros_of_a_sweep_expand_as_in_wandb(cli, echo, monkeypatch, macro, expected):
    monkeypatch.setenv("A_VARIABLE", "a value")
    tokens = "${env}", "${interpreter}", "${program}", "${args_json_file}", f"${{{macro}}}"
    Path("s.yaml").write_text(SWEEP + "command:\n" + "".join(f"  - {t}\n" for t in tokens))
    cli("run s.yaml --path r")
    ((file, *rest),) = echo()
    assert rest == expected
    assert json.loads(Path(file).read_text()) == {"lr": 0.1, "amp": False}


def test_a_whole_number_with_an_exponent_reaches_the_program_as_an_int(cli, echo):
    Path("s.yaml").write_text(
        "program: echo.py\nmethod: random\nrun_cap: 1\nmetric: {name: loss}\nparameters:\n"
        "  steps: {value: 3e6}\n  width: {values: [1e3]}\n"
        "  depth: {distribution: int_uniform, min: 1e2, max: 2e2}\n"
        "  size: {distribution: q_log_uniform_values, min: 1e1, max: 1e3, q: 1e1}"
    )
    cli("run s.yaml --path r")
    (arguments,) = echo()
    values = {name: int(value) for name, value in (each.split("=") for each in arguments)}
    assert (values["--steps"], values["--width"], values["--size"] % 10) == (3_000_000, 1000, 0)
    assert 100 <= values["--depth"] <= 200


def parameter(text, is_grid=False):
    return sweep_space.to_group(yaml_reader.parse_yaml_file(f"x: {{{text}}}", "test"), is_grid)["x"]


@pytest.mark.parametrize(
    ("text", "law"),
    [
        ("min: 1e-1, max: 2", stats.uniform(0.1, 1.9)),
        ("distribution: log_uniform_values, min: 1e-3, max: 1", stats.loguniform(1e-3, 1)),
        ("distribution: inv_log_uniform_values, min: 2, max: 9", stats.loguniform(2, 9)),
        ("distribution: log_uniform, min: -3, max: 1", stats.loguniform(math.e**-3, math.e)),
        ("distribution: inv_log_uniform, min: -3, max: 1", stats.loguniform(1 / math.e, math.e**3)),
        ("distribution: normal", stats.norm()),
        ("distribution: log_normal, mu: 1, sigma: 2", stats.lognorm(2, scale=math.e)),
        ("distribution: beta", stats.uniform()),
        ("distribution: beta, a: 0.3, b: 40", stats.beta(0.3, 40)),
    ],
)
def test_the_distributions_of_a_sweep_have_the_right_quantiles(text, law):
    for share in (0.02, 0.3, 0.5, 0.9):
        value = parameter(text).from_unit(share)
        assert law.cdf(value) == pytest.approx(share, abs=1e-3)
        assert parameter(text).to_unit(value) == pytest.approx(share, abs=1e-3)


@pytest.mark.parametrize(
    ("text", "kind", "expected"),
    [
        ("min: 1, max: 3", int, {1, 2, 3}),
        ("distribution: q_uniform, min: 1, max: 3", int, {1, 2, 3}),
        ("distribution: q_uniform, min: 1, max: 3, q: 1.0", float, {1, 2, 3}),
        ("distribution: q_uniform, min: 0.12, max: 0.33, q: 0.1", float, {0.1, 0.2, 0.3}),
        ("distribution: q_log_uniform_values, min: 8, max: 32, q: 8", int, {8, 16, 24, 32}),
        ("distribution: q_log_uniform, min: 0, max: 1, q: 1", int, {1, 2, 3}),
        ("distribution: q_normal, sigma: 0.1, mu: 5, q: 5", int, {5}),
        ("distribution: q_log_normal, sigma: 0.01", int, {1}),
        ("distribution: q_beta, q: 0.5", float, {0, 0.5, 1}),
    ],
)
def test_the_rounded_distributions_of_a_sweep_give_multiples_of_q(text, kind, expected):
    distribution, rng = parameter(text), Random(0)
    values = {distribution.sample(rng) for _ in range(300)}
    assert (values, set(map(type, values))) == (expected, {kind})
    assert all(distribution.from_unit(distribution.to_unit(value)) == value for value in values)
    assert distribution.size == math.inf or set(distribution.positions()) == expected


def test_a_whole_number_with_an_exponent_is_an_int():
    options = parameter("values: [3e6, 2.5E3, [1e2], 1.0, 1e0, 1e-3, 1e30]").options
    assert repr(options) == "(3000000, 2500, [100], 1.0, 1.0, 0.001, 1e+30)"


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("min: 1, max: 8, q: 2", [1, 3, 5, 7]),
        ("min: 0, max: 10, q: 5", [0, 5, 10]),
        ("min: 0, max: 14, q: 5", [0, 5, 10]),
        ("min: 0.15, max: 0.35, q: 0.1", [0.15, 0.25, 0.35]),
        ("min: 3, max: 4, q: 5", [3]),
    ],
)
def test_a_grid_over_q_uniform_counts_from_min(text, values):
    distribution = parameter(f"distribution: q_uniform, {text}", is_grid=True)
    assert repr(list(distribution.positions())) == repr(values)


def test_several_metrics_are_objectives_and_keys_without_effect_are_noted(echo):
    Path("s.yaml").write_text(
        "program: echo.py\nmethod: custom\ncontroller: {type: local}\nparameters: {x: {value: 1}}\n"
        "metrics: [{name: loss, impute: best}, {name: acc, goal: maximize}]"
    )
    request = program_request(["s.yaml"], [], {})
    assert set(request.plan.goal.metrics) == {"loss", "acc"}
    assert "line 3: controller has no effect" in str(request.notes)
    assert "line 5: impute has no effect" in str(request.notes)


def test_probabilities_weigh_a_choice():
    distribution, rng = parameter("values: [a, b, c], probabilities: [0.1, 0, 0.9]"), Random(0)
    assert distribution.options == ("a", "c")
    assert statistics.mean(distribution.sample(rng) for _ in range(999)) == pytest.approx(0.9, 0.05)


@pytest.mark.parametrize(
    ("text", "rungs"),
    [
        ("min_iter: 1, max_iter: 81, s: 2", [9, 27]),
        ("min_iter: 3", [3, 9, 27]),
        ("max_iter: 27, s: 2", [3, 9]),
        ("min_iter: 9, eta: 2", [9, 18]),
    ],
)
def test_early_terminate_gives_the_rungs(echo, text, rungs):
    Path("s.yaml").write_text(SWEEP + f"early_terminate: {{type: hyperband, {text}}}")
    (scheduler,) = program_request(["s.yaml"], [], {}).plan.schedulers
    assert [step for step in range(30) if scheduler.rung(step) == step] == rungs


def test_a_sweep_with_no_cap_runs_until_its_target(cli, write):
    write(
        "train.py",
        """
        import wandb
        wandb.init()
        for epoch in range(1, 10):
            wandb.log({"val": {"acc": wandb.config.net["x"] - 1 / epoch}})
        """,
    )
    write(
        "sweep.yaml",
        """
        program: train.py
        method: bayes
        metric: {name: val.acc, goal: maximize, target: 0.87}
        early_terminate: {type: hyperband, min_iter: 2}
        parameters:
          net:
            parameters:
              x: {distribution: beta, a: 2, b: 2}
              y: {distribution: q_log_normal, q: 1}
              z: {values: [a, b], probabilities: [0.3, 0.7]}
        """,
    )
    out = cli("run sweep.yaml --path r --seed 0 --ordered --parallel 1")
    run = bw.load("r")
    assert "no run_cap" in out
    assert "reached the target" in run.reason
    assert {len(t.history) for t in run.trials if "ranked" in (t.reason or "")} <= {2, 6}
    assert "stopped" in statuses(run)[:-1]


def test_a_sweep_needs_no_metric(cli, echo):
    Path("s.yaml").write_text("program: echo.py\nmethod: grid\nparameters: {x: {min: 1, max: 2}}")
    cli("run s.yaml --path r")
    assert echo() == [["--x=1"], ["--x=2"]]
    assert statuses(bw.load("r")) == ["completed"] * 2
