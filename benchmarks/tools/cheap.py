"""One search of the case `cheap`, with a tool at its defaults. It prints the best loss last."""

import os
import sys

from benchmarks.cheap_problems import PROBLEMS, TRIALS


def with_budwood(problem, seed):
    import budwood as bw

    space = {name: getattr(bw, kind)(*rest) for name, (kind, *rest) in problem.space.items()}
    return bw.tune(problem.loss, space, minimize="loss", trials=TRIALS, seed=seed).best.score


def with_optuna(problem, seed):
    import optuna

    def suggest(trial, name, kind, *rest):
        if kind == "choice":
            return trial.suggest_categorical(name, *rest)
        if kind == "integer":
            return trial.suggest_int(name, *rest)
        return trial.suggest_float(name, *rest, log=kind == "loguniform")

    def objective(trial):
        config = {name: suggest(trial, name, *each) for name, each in problem.space.items()}
        return problem.loss(config)

    # Optuna would log every trial, while Budwood leaves out the lines that nobody could read.
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, TRIALS)
    return study.best_value


tool, problem_name, seed_text = sys.argv[1:]
os.chdir(os.environ["BENCHMARK_FOLDER"])
search = {"Budwood": with_budwood, "Optuna": with_optuna}[tool]
print(search(PROBLEMS[problem_name], int(seed_text)))
