"""Against the real libraries, each in a process of its own, as they start threads."""

import pytest

LIGHTNING = """
    import lightning, torch
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from budwood.integrations.lightning import fit
    from tests.integrations.private_names import check_libraries

    check_libraries("torch", "lightning", "torchmetrics")
    METRIC = "val_loss"

    class Net(lightning.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.lr, self.layer = lr, torch.nn.Linear(2, 1)

        def training_step(self, x):
            self.log("learning_rate", self.optimizers().param_groups[0]["lr"])
            return (self.layer(x) - 1).square().mean()

        def validation_step(self, x):
            self.log("val_loss", (self.layer(x) - 1).square().mean())

        def on_train_epoch_end(self):
            self.log("late", float(self.current_epoch))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), self.lr, momentum=0.5)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]

    def fn(config):
        data = torch.utils.data.DataLoader(torch.rand(16, 2), 4, shuffle=True)
        off = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        every = config.get("every", 1)
        # Lightning would start MPI to look for a cluster, and the driver could then not fork.
        trainer = lightning.Trainer(
            max_epochs=4, check_val_every_n_epoch=every, plugins=LightningEnvironment(), **off
        )
        fit(trainer, Net(config["lr"]), data, torch.utils.data.DataLoader(data.dataset, 16))
"""
TRANSFORMERS = """
    import torch, tqdm, transformers
    from budwood.integrations.transformers import train
    from tests.integrations.private_names import check_libraries

    tqdm.tqdm.monitor_interval = 0
    # An older Trainer is saved only at steps, and trains on one worker.
    is_recent = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
    if is_recent:
        check_libraries("transformers", "accelerate")
    METRIC = "eval_loss"

    def fn(config):
        sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
        shape = transformers.BertConfig(vocab_size=8, intermediate_size=4, **sizes)
        data = [{"input_ids": [n, 1], "labels": n % 2} for n in range(8)]
        arguments = transformers.TrainingArguments(
            "out", learning_rate=config["lr"], num_train_epochs=4, per_device_train_batch_size=4,
            eval_strategy="epoch", logging_strategy="epoch", save_strategy="no", disable_tqdm=True,
        )
        model = transformers.BertForSequenceClassification(shape)
        train(transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data))
"""
PREPARING = """
    import gc, torch, tqdm
    from tests.helpers import PauseEveryStep, column
    from tests.preload import preload

    import budwood.integrations._groups.bridge  # Each worker of a group would import it anew.
    preload()
    gc.freeze()  # The Trainer collects garbage in each call, which would take most of the time.
    tqdm.tqdm.monitor_interval = 0  # Its thread would make each later run start a new interpreter.
"""
PAUSING = """
    options = {"backend": "inline", "seed": 0, "quiet": True, "minimize": METRIC}
    whole = bw.train(fn, {"lr": 0.1}, **options).best
    paused = bw.train(fn, {"lr": 0.1}, scheduler=PauseEveryStep(), **options).best
    assert len(paused._record.attempts) == len(whole.history) == 4
    assert column(paused, METRIC) == column(whole, METRIC)

    early = bw.train(fn, {"lr": 0.1}, max_steps=2, **options).best
    assert early.status == "completed" and len(early.history) == 2
    copy = bw.train(fn, {"lr": 0.2}, start_from=early.latest_checkpoint, **options).best
    assert column(copy, "step") == [3, 4]
    assert abs(column(copy, "learning_rate")[0] / column(whole, "learning_rate")[2] - 2) < 1e-6

    options["backend"] = "local"
    run = bw.tune(fn, {"lr": bw.loguniform(1e-3, 0.3)}, trials=6, **options)
    assert min(len(trial.history) for trial in run.trials) < 4
    assert not any(trial.error for trial in run.trials)
    saved = run.best.checkpoint.load()
    fn({"lr": 0.1})
"""


@pytest.fixture
def check(scripts, request):
    root = request.config.rootpath
    environment = {"OMP_NUM_THREADS": "1", "PYTHONPATH": f"{root / 'src'}:{root}"}
    return lambda source: scripts.run(source, env=environment)


def test_lightning(check):
    then = """
    assert "layer.weight" in torch.load(saved["lightning"])["state_dict"]
    sparse = bw.train(fn, {"lr": 0.1, "every": 2}, **options).best
    assert [value is None for value in column(sparse, METRIC)] == [True, False] * 2
    assert column(sparse, "late") == [0, 1, 2, 3]
    try:
        bw.train(lambda config: (fn(config), fn(config)), {"lr": 0.1}, **options)
    except bw.RunFailed as error:
        assert "a second call" in str(error)
    else:
        raise AssertionError("a second fit would train nothing")

    from tests.integrations import lightning_resumes, lightning_workers
    lightning_resumes.check_each_validation_is_a_step()
    lightning_resumes.check_a_run_of_the_first_release_keeps_epochs_as_steps()
    lightning_workers.check_pauses_and_files()
    print("all is well")
    """
    assert "all is well" in check(LIGHTNING + PREPARING + PAUSING + then)


@pytest.mark.slow
def test_lightning_with_every_option_and_fault(check):
    then = """
    from tests.integrations import groups, lightning_options, lightning_resumes, lightning_workers
    lightning_options.check_all()
    lightning_resumes.check_all()
    lightning_workers.check_all()
    groups.check_a_driver_that_cannot_fork(lightning_workers.train)
    print("all is well")
    """
    assert "all is well" in check(LIGHTNING + PREPARING + then)


def test_transformers(check):
    then = """
    transformers.BertForSequenceClassification.from_pretrained(saved["transformers"])
    assert not list(Path("out").glob("*/checkpoint-*"))

    from tests.integrations import trainer_resumes, trainer_workers
    if is_recent:
        trainer_resumes.check_evaluations_inside_epochs()
        trainer_workers.check_pauses_and_the_best_model()
    print("all is well")
    """
    assert "all is well" in check(TRANSFORMERS + PREPARING + PAUSING + then)


@pytest.mark.slow
def test_transformers_with_every_option_and_fault(check):
    then = """
    from tests.integrations import groups, trainer_resumes, trainer_workers
    if is_recent:
        trainer_resumes.check_all()
        trainer_workers.check_all()
        groups.check_a_driver_that_cannot_fork(trainer_workers.train)
    print("all is well")
    """
    assert "all is well" in check(TRANSFORMERS + PREPARING + then)


@pytest.mark.slow
def test_lightgbm(check):
    source = """
    import lightgbm, numpy
    from budwood.integrations.lightgbm import Report

    x = numpy.random.default_rng(0).random((400, 3))
    y = x.sum(1)

    def fn(config):
        valid = [lightgbm.Dataset(x[300:], y[300:])]
        data = lightgbm.Dataset(x[:300], y[:300])
        lightgbm.train(config, data, 45, valid, ["valid"], callbacks=[Report(every=10)])

    space = {"learning_rate": bw.loguniform(1e-3, 1), "metric": "l2", "verbose": -1}
    run = bw.tune(fn, space, minimize="valid/l2", trials=12, seed=0, ordered=True)
    assert [entry["rounds"] for entry in run.best.history] == [10, 20, 30, 40, 45]
    assert min(len(trial.history) for trial in run.trials) < 5
    model = lightgbm.Booster(model_str=run.best.checkpoint.load()["lightgbm"])
    assert abs(((model.predict(x[300:]) - y[300:]) ** 2).mean() - run.best.score) < 1e-6

    def stops_by_itself(config):
        model = lightgbm.LGBMRegressor(verbose=-1)
        callbacks = [lightgbm.early_stopping(2), Report()]
        model.fit(x, y, eval_set=[(x, -y)], callbacks=callbacks)

    job = bw.train(stops_by_itself, minimize="valid_0/l2").best
    assert job.history[0]["rounds"] < 10 and job.checkpoint
    print("all is well")
    """
    assert "all is well" in check(source)


@pytest.mark.slow
def test_tensorboard_and_mlflow_follow_a_run_that_is_continued(check):
    source = """
    import mlflow
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from budwood.integrations.mlflow import MLflow
    from budwood.integrations.tensorboard import TensorBoard

    def fn(config):
        for step in bw.steps(3, state={}):
            bw.report({"odd (name)": 1}, loss=step / config["net"]["x"], note="text")
        bw.note(features=["age"])

    space, store = {"net": {"x": bw.grid([1, 0])}, "kind": int}, "sqlite:///mlflow.db"
    for steps in (2, 99):
        callbacks = [TensorBoard(), MLflow("trials", tracking_uri=store)]
        options = {"total_steps": steps, "parallel": 1, "callbacks": callbacks}
        bw.tune(fn, space, minimize="loss", path="r", **options)
        runs = mlflow.MlflowClient(store).search_runs(["1"])
        assert "RUNNING" not in [run.info.status for run in runs]

    events = EventAccumulator("r/tensorboard/trial-0").Reload()
    assert [(e.step, e.value) for e in events.Scalars("loss")] == [(1, 0), (2, 1), (3, 2)]
    assert b"net.x" in b"".join(events.PluginTagToContent("hparams").values())

    client = mlflow.MlflowClient(store)
    failed, done = client.search_runs([client.get_experiment_by_name("trials").experiment_id])
    assert (failed.info.status, done.info.status) == ("FAILED", "FINISHED")
    assert "ZeroDivisionError" in failed.data.tags["budwood.reason"]
    assert done.data.tags["note.features"] == "['age']"
    assert (done.data.params["net.x"], done.data.metrics["odd _name_"]) == ("1", 1)
    assert [m.value for m in client.get_metric_history(done.info.run_id, "loss")] == [0, 1, 2]

    board = TensorBoard("board")
    Path("board").mkdir()
    Path("board/trial-0").touch()
    assert bw.train(fn, {"net": {"x": 1}}, callbacks=[board]).best.status == "completed"
    print("all is well")
    """
    out = check(source)
    assert "all is well" in out
    assert out.count("will lack some of this run") == 1


def test_an_mlflow_server_that_is_down_holds_up_neither_a_run_nor_its_start(check):
    source = """
    import http.server, json, threading
    from budwood.integrations import _tracker
    from budwood.integrations import mlflow

    class Server(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            found = {"experiment_id": "1", "name": "trials", "lifecycle_stage": "active"}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"experiment": found}).encode())

    server = http.server.HTTPServer(("127.0.0.1", 0), Server)
    threading.Thread(target=server.handle_request).start()
    uri = f"http://127.0.0.1:{server.server_port}"
    tracker = mlflow.MLflow("trials", tracking_uri=uri)
    server.server_close()
    _tracker._PATIENCE = mlflow._SECONDS_TO_ANSWER = 0.2
    print(bw.train(lambda config: 1, callbacks=[tracker], backend="inline").best.status)
    try:
        mlflow.MLflow("trials", tracking_uri=uri)
    except bw.BudwoodError as error:
        print(error)
    """
    out = check(source)
    assert "completed\nthe MLflow server has not answered" in out
    assert "MLflow will lack some of this run" in out
