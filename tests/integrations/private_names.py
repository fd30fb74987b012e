"""The private and undocumented names of other libraries that Budwood relies on.

Each check looks at real objects of one library, and lists the names that it covers. To use another
such name in the source, add it here: `test_private_names.py` fails until then. The checks import
their libraries themselves, as `test_frameworks.py` runs those that need torch in its own processes.
"""

import importlib
import inspect
import pickle
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

from tests.integrations.private_uses import modules_naming


class Check(NamedTuple):
    library: str
    names: list[str]
    function: Callable[[], None]

    def run(self):
        try:
            self.function()
        except Exception as error:
            users = "".join(f"\n  {name}: {', '.join(modules_naming(name))}" for name in self.names)
            raise AssertionError(
                f"{self.library} has changed what {self.function.__name__} checks. "
                f"These modules rely on it:{users}"
            ) from error


CHECKS: list[Check] = []
NEED_TORCH = ("torch", "lightning", "torchmetrics", "transformers", "accelerate")
"""A process that holds torch is dear to fork, so pytest's own process imports none of these."""


def relies_on(library, *names):
    """Each argument holds one name, or several with spaces between them."""
    return lambda function: CHECKS.append(Check(library, " ".join(names).split(), function))


def check_libraries(*libraries):
    for check in CHECKS:
        if check.library in libraries:
            check.run()


def parameters(function):
    return " ".join(inspect.signature(function).parameters)


# torch


@relies_on("torch", "_parameters _buffers _modules _non_persistent_buffers_set _metadata")
def a_module_holds_its_parts_in_dicts():
    import torch

    norm = torch.nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    model = torch.nn.Sequential(norm)
    assert dict(model._modules) == {"0": norm}
    assert list(norm._parameters) == ["weight", "bias"]
    assert norm._buffers["running_mean"] is norm.running_mean
    assert norm._non_persistent_buffers_set == {"cache"}
    assert hasattr(model.state_dict(), "_metadata")


@relies_on(
    "torch",
    "_apply _save_to_state_dict _load_from_state_dict _extra_state",
    "_state_dict_hooks _load_state_dict_pre_hooks",
)
def a_module_calls_the_methods_that_we_override():
    import torch

    class Layer(torch.nn.Module):
        def _apply(self, *_):
            calls.append("apply")

        def _save_to_state_dict(self, state_dict, prefix, keep_vars):
            calls.append("save")
            super()._save_to_state_dict(state_dict, prefix, keep_vars)

        def _load_from_state_dict(self, state, prefix, metadata, strict, missing, extra, errors):
            calls.append("load")

        def get_extra_state(self):
            return 1

    calls = []
    layer = Layer()
    layer.double()
    state = layer.state_dict()
    layer.load_state_dict(state)
    assert (calls, dict(state)) == (["apply", "save", "load"], {"_extra_state": 1})
    layer.register_state_dict_post_hook(lambda *_: None)
    layer.register_load_state_dict_pre_hook(lambda *_: None)
    assert len(layer._state_dict_hooks) == len(layer._load_state_dict_pre_hooks) == 1


@relies_on("torch", "_version _backward_hooks _post_accumulate_grad_hooks _values _assert_async")
def a_tensor_counts_its_changes_and_holds_its_hooks():
    import torch

    tensor = torch.ones(2, requires_grad=True)
    version = tensor._version
    tensor.detach().add_(1)
    assert tensor._version > version
    tensor.register_hook(print)
    tensor.register_post_accumulate_grad_hook(repr)
    assert list(tensor._backward_hooks.values()) == [print]
    assert list(tensor._post_accumulate_grad_hooks.values()) == [repr]
    uncoalesced = torch.sparse_coo_tensor([[0, 0]], [1, 2], check_invariants=True)
    assert uncoalesced._values().tolist() == [1, 2]
    torch._assert_async(torch.tensor(True), "a message")


@relies_on("torch", "_cdata _untyped_storage _load_from_bytes _open_zipfile_writer")
def storages_are_pickled_and_written_as_we_expect():
    import torch

    tensor = torch.ones(4)
    handle = tensor.untyped_storage()._cdata
    assert handle == tensor[2:].untyped_storage()._cdata != torch.ones(4).untyped_storage()._cdata
    typed_storage = tensor.__reduce_ex__(5)[1][0]
    assert typed_storage._untyped_storage._cdata == handle
    assert b"_load_from_bytes" in pickle.dumps(tensor)
    assert parameters(torch.serialization._open_zipfile_writer) == "name_or_buffer"
    assert "_open_zipfile_writer" in torch.save.__code__.co_names


@relies_on("torch", "_C _current_graph_task_id _execution_engine queue_callback")
def a_queued_callback_runs_at_the_end_of_its_backward_pass():
    import torch

    def queue(_):
        passes.append(torch._C._current_graph_task_id())
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: gradients.append(first.grad.item()))

    passes = []
    gradients = []
    first, last = (torch.ones((), requires_grad=True) for _ in range(2))
    last.register_post_accumulate_grad_hook(queue)
    for _ in range(2):
        (first * 2 * last).backward()
    assert (len(set(passes)), gradients) == (2, [2, 4])


@relies_on(
    "torch",
    "_saved_reduction _saved_total_weight _saved_target _saved_other",
    "NllLoss SumBackward DivBackward AddBackward SubBackward NegBackward MulBackward",
)
def the_graph_of_a_loss_shows_its_divisor():
    import torch

    logits = torch.ones(3, 2, requires_grad=True)
    targets = torch.tensor([0, 1, -100])
    mean = torch.nn.functional.cross_entropy(logits, targets).grad_fn
    assert mean.name().startswith("NllLoss")
    assert (mean._saved_total_weight, mean._saved_target.numel()) == (2, 3)
    total = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    assert (mean._saved_reduction, total.grad_fn._saved_reduction) == (1, 2)
    assert (total / 5).grad_fn._saved_other == 5
    results = {"Sum": logits.sum(), "Div": total / 5, "Add": total + 1, "Sub": total - 1}
    for name, result in (results | {"Neg": -total, "Mul": total * 2}).items():
        assert result.grad_fn.name().startswith(f"{name}Backward")


@relies_on(
    "torch",
    "_get_iterator _iterator _reset _base_seed _utils _MultiProcessingDataLoaderIter",
)
def a_loader_makes_and_resets_its_iterator():
    import torch
    from torch.utils.data._utils.pin_memory import pin_memory

    from budwood.torch.prepared.passes import draw_seed

    class Iterator:
        def _reset(self, loader):
            resets.append(loader)

    loader = torch.utils.data.DataLoader(range(2), generator=torch.Generator().manual_seed(1))
    seed = iter(loader)._base_seed
    loader.generator.manual_seed(1)
    assert draw_seed(loader) == seed
    resets = []
    loader = torch.utils.data.DataLoader(range(2), num_workers=1, persistent_workers=True)
    assert loader._iterator is None
    loader._get_iterator = Iterator
    assert loader.__iter__() is loader.__iter__() and resets == [loader]
    with_workers = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    assert parameters(with_workers._reset).startswith("self loader")
    assert pin_memory({"name": "text"}) == {"name": "text"}


@relies_on("torch", "_last_lr _schedulers _wrapped_by_lr_sched _step_supports_amp_scaling _device")
def optimizers_schedulers_and_scalers_have_their_marks():
    import torch

    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.5, fused=True)
    assert optimizer._step_supports_amp_scaling
    assert "_step_supports_amp_scaling" in inspect.getsource(torch.amp.GradScaler.step)
    assert not hasattr(optimizer.step, "_wrapped_by_lr_sched")
    schedulers = torch.optim.lr_scheduler
    inner = [schedulers.StepLR(optimizer, 1), schedulers.StepLR(optimizer, 2)]
    assert hasattr(optimizer.step, "_wrapped_by_lr_sched")
    assert inner[0]._last_lr == [0.5]
    assert list(schedulers.SequentialLR(optimizer, inner, [1])._schedulers) == inner
    assert list(schedulers.ChainedScheduler(inner)._schedulers) == inner
    assert torch.amp.GradScaler("cpu")._device == "cpu"


@relies_on("torch", "_make_wrapper_subclass _disabled_torch_function_impl _pytree")
def a_tensor_can_have_no_memory_of_its_own():
    import torch
    from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

    class Wrapper(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
            return torch.tensor(7)

    wrapper = Wrapper._make_wrapper_subclass(Wrapper, (3,), dtype=torch.float32, device="cpu")
    assert (wrapper.shape, wrapper.sum()) == ((3,), 7)
    assert tree_leaves(tree_map(str, tree_map_only(int, abs, {"a": [-1, -2.0]}))) == ["1", "-2.0"]


@relies_on(
    "torch",
    "_GLOBAL_DEVICE_CONTEXT _get_default_device _len_torch_function_stack",
    "_len_torch_dispatch_stack _get_fp32_precision_getter _set_fp32_precision_setter",
    "_global_forward_pre_hooks _global_forward_hooks _global_backward_pre_hooks",
    "_global_backward_hooks _global_optimizer_pre_hooks _global_optimizer_post_hooks",
)
def the_switches_of_torch_can_be_read():
    """The source leaves out in silence a switch that it cannot read."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook
    from torch.utils.flop_counter import FlopCounterMode

    from budwood.backends.isolation import library_switches

    def read():
        switches = library_switches.of_torch(torch)
        expected = [each for each in switches if has_precisions or "fp32" not in each.name]
        return {switch.name: switch.read() for switch in expected}

    def changed():
        return {name for name, value in read().items() if value != before[name]}

    has_precisions = torch.__version__ >= "2.9"
    before = read()
    with register_optimizer_step_post_hook(print):
        assert changed() == {"torch's global hooks"}
    with FlopCounterMode(display=False):
        assert "torch's dispatch modes" in changed()
    torch.set_default_device("meta")
    assert {"torch's default device", "torch's function modes"} <= changed()
    switches = {switch.name: switch for switch in library_switches.of_torch(torch)}
    switches["torch's default device"].write(None)
    assert torch.get_default_device().type == "cpu"
    if has_precisions:
        precision = torch._C._get_fp32_precision_getter("generic", "all")
        torch._C._set_fp32_precision_setter("generic", "all", precision)
    assert not changed()


@relies_on("torch", "_lazy_call _rendezvous_handlers _env_rendezvous_handler _timeout")
def a_process_group_can_be_steered():
    import torch.distributed

    rendezvous = sys.modules["torch.distributed.rendezvous"]
    assert rendezvous._rendezvous_handlers["env"] is rendezvous._env_rendezvous_handler
    assert parameters(torch.cuda._lazy_call).startswith("callable")
    # A build without NCCL lacks its options, which have the same base class as those of gloo.
    assert torch.distributed.ProcessGroupGloo._Options()._timeout.total_seconds() > 0


@relies_on(
    "torch",
    "_dynamo _TorchDynamoContext _TorchCompile _inductor _ops _distributed_c10d",
    "_script _trace _fully_shard _fsdp_ _composable DTensor",
)
def the_classes_that_found_state_knows_by_name_exist():
    import torch
    from torch.distributed._composable.contract import RegistryItem
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
    from torch.distributed.tensor import DTensor

    from budwood.trial.found import layouts

    machinery = [
        importlib.import_module("torch._dynamo.eval_frame").OptimizeContext,
        importlib.import_module("torch._inductor.custom_graph_pass").CustomGraphPass,
        torch._TorchCompileWrapper,
        type(torch.ops.aten.add.Tensor),
        torch.distributed.FileStore,
        FSDPState,
        RegistryItem,
    ]
    assert [each for each in machinery if layouts._rule_for(each) is not layouts.LEFT_ALONE] == []
    for scripted in (torch.jit.RecursiveScriptModule, torch.jit.TracedModule):
        assert layouts._rule_for(scripted).facets == (layouts.facets.SCRIPT_MODULE,)
    assert layouts._rule_for(torch.Generator).content is layouts.contents.RNG_WITH_GET_STATE
    assert DTensor.__name__ == "DTensor"


@relies_on(
    "torch",
    "DistributedSampler RandomSampler SequentialSampler SubsetRandomSampler WeightedRandomSampler",
)
def these_samplers_draw_their_whole_order_for_the_first_index():
    import torch
    from torch.utils import data

    for sampler in (
        data.DistributedSampler(range(99), 1, 0),
        data.RandomSampler(range(99)),
        data.RandomSampler(range(99), replacement=True),
        data.SequentialSampler(range(99)),
        data.SubsetRandomSampler(range(99)),
        data.WeightedRandomSampler([1] * 99, 99),
    ):
        indexes = iter(sampler)
        next(indexes)
        state = torch.get_rng_state()
        assert len(list(indexes)) == 98 and torch.equal(torch.get_rng_state(), state)


# Lightning and torchmetrics


def _fit_lightning(look):
    """Train for an epoch, and call `look` with the trainer at the end of the last batch."""
    import lightning
    import torch
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Net(lightning.LightningModule):
        def __init__(self, rate=0.1):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, x):
            self.log("x", x.mean(), on_epoch=True)
            return self.layer(x).mean()

        def validation_step(self, x):
            pass

        def on_train_batch_end(self, outputs, batch, index):
            if index == 1:
                look(self.trainer)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    off = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    off |= {"enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=1, plugins=LightningEnvironment(), **off)
    loader = torch.utils.data.DataLoader(torch.tensor([[1.0], [2.0]]))
    trainer.fit(Net(), loader, loader)
    assert trainer.global_step == 2


@relies_on(
    "lightning",
    "_signal_connector register_signal_handlers _checkpoint_connector _loaded_checkpoint",
    "restore_model _early_exit swa_start",
    "restore_callbacks restore_training_state _data_connector _root_device _hparams",
    "_restarting _loaded_from_state_dict _resuming_from_checkpoint _should_accumulate",
    "on_run_start on_advance_start on_advance_end epoch_progress batch_progress optim_progress",
    "_training_step _val_check_time_interval val_check_batch parallel_devices",
)
def the_loops_of_lightning_have_the_methods_that_we_wrap():
    import lightning

    def look(trainer):
        fit_loop = trainer.fit_loop
        loop = fit_loop.epoch_loop
        connector = trainer._checkpoint_connector
        for method in (
            trainer._signal_connector.register_signal_handlers,
            trainer._data_connector.prepare_data,
            *(
                connector.restore_model,
                connector.restore_callbacks,
                connector.restore_training_state,
            ),
            *(fit_loop.on_run_start, fit_loop.on_advance_start, fit_loop.on_advance_end),
            loop.reset,
        ):
            assert parameters(method) == "", method
        for method in (loop.on_run_start, loop.advance, loop.on_advance_end):
            assert parameters(method) == "data_fetcher", method
        for method in (loop.automatic_optimization._training_step, loop.manual_optimization.run):
            assert parameters(method) == "kwargs", method
        flags = {"_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint"}
        assert all(flags <= vars(each).keys() for each in (fit_loop, loop, loop.val_loop))
        assert (connector._loaded_checkpoint, fit_loop._should_accumulate()) == ({}, False)
        assert (trainer._val_check_time_interval, trainer.val_check_batch) == (None, 2)
        assert trainer.strategy.root_device is trainer.strategy._root_device
        assert trainer.lightning_module._hparams == {"rate": 0.1}
        assert (fit_loop.epoch_progress.current.started, loop.batch_progress.total.ready) == (1, 2)
        assert loop.automatic_optimization.optim_progress.optimizer.step.total.completed == 2
        assert not hasattr(trainer.strategy, "parallel_devices")

    _fit_lightning(look)
    callbacks = lightning.pytorch.callbacks
    for finder in (callbacks.BatchSizeFinder(), callbacks.LearningRateFinder()):
        assert finder._early_exit is False
    assert callbacks.StochasticWeightAveraging(0.1, swa_epoch_start=3).swa_start == 2
    assert hasattr(lightning.pytorch.strategies.DDPStrategy, "parallel_devices")


@relies_on(
    "lightning",
    "_combined_loader _should_reload_train_dl _should_reload_val_dl _last_val_dl_reload_epoch",
    "_set_sampler_epoch setup_data fetched iterator_wrapper",
    "_logger_connector _callback_metrics _first_loop_iter _results",
    "has_reset cumulated_batch_size metric_attribute",
)
def lightning_keeps_its_loaders_and_its_logs_where_we_look():
    from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher

    from budwood.integrations import _lightning_metrics

    def look(trainer):
        fit_loop = trainer.fit_loop
        val_loop = fit_loop.epoch_loop.val_loop
        fetcher = fit_loop._data_fetcher
        assert fit_loop._combined_loader.flattened == [trainer.train_dataloader]
        assert val_loop._combined_loader.flattened == [trainer.val_dataloaders]
        assert not (fit_loop._should_reload_train_dl or val_loop._should_reload_val_dl)
        assert val_loop._last_val_dl_reload_epoch == 0
        assert parameters(fit_loop.setup_data) == parameters(val_loop.setup_data) == ""
        set_sampler_epoch = sys.modules[type(fit_loop).__module__]._set_sampler_epoch
        assert parameters(set_sampler_epoch) == "dataloader epoch"
        assert (fetcher.fetched, fetcher.done) == (2, True)
        assert fetcher.combined_loader._iterator and fetcher.iterator
        assert not hasattr(fetcher, "iterator_wrapper")
        taking_an_iterator = _DataLoaderIterDataFetcher()
        taking_an_iterator.setup(fetcher.combined_loader)
        assert taking_an_iterator.__iter__().iterator_wrapper

        connector = trainer._logger_connector
        assert trainer.callback_metrics is connector._callback_metrics
        assert connector._first_loop_iter is False
        result = fit_loop.epoch_loop._results["training_step.x"]
        totals = _lightning_metrics._capture(result)["totals"]
        assert totals == {"value": 3, "cumulated_batch_size": 2, "_forward_cache": 2}
        assert result.has_reset is False

    _fit_lightning(look)


@relies_on("torchmetrics", "_forward_cache _computed _defaults _reductions")
def a_metric_keeps_its_results_and_knows_how_its_states_add_up():
    import torch
    from torchmetrics import SumMetric
    from torchmetrics.utilities.data import dim_zero_sum

    metric = SumMetric()
    metric(torch.tensor(1.0))
    assert metric(torch.tensor(2.0)) is metric._forward_cache
    assert metric.compute() == metric._computed == 3
    assert (metric._defaults, metric._reductions) == ({"sum_value": 0}, {"sum_value": dim_zero_sum})


# transformers and Accelerate


@relies_on(
    "transformers",
    "_init_training_state _load_optimizer_and_scheduler _load_rng_state _get_output_dir",
    "_get_num_items_in_batch _track_num_input_tokens _maybe_log_save_evaluate",
    "_save_checkpoint _finalize_training _internal_call get_resumed_dataloader get_batch_samples",
    "_issue_warnings_after_load jit_manager",
    "_tr_loss _total_loss_scalar _globalstep_last_logged _initial_global_step",
)
def the_trainer_has_and_calls_the_methods_that_we_wrap():
    import torch
    import transformers
    from transformers.trainer_jit_checkpoint import JITCheckpointCallback

    class Net(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).mean()}

    def noting(name, method):
        return lambda *given, **named: called.add(name) or method(*given, **named)

    first_parameters = {
        "_init_training_state": "max_steps num_update_steps_per_epoch",
        "_load_optimizer_and_scheduler": "checkpoint",
        "_load_rng_state": "checkpoint",
        "_get_output_dir": "trial",
        "_get_num_items_in_batch": "batch_samples device",
        "_track_num_input_tokens": "inputs",
        "_maybe_log_save_evaluate": "tr_loss",
        "_save_checkpoint": "model trial",
        "_finalize_training": "trial",
        "_issue_warnings_after_load": "load_result",
        "get_resumed_dataloader": "",
        "get_batch_samples": "epoch_iterator num_batches",
        "save_model": "output_dir _internal_call",
    }
    called = set()
    for updates, checkpoint in ((1, None), (2, "private-names/checkpoint-1")):
        arguments = transformers.TrainingArguments(
            "private-names", max_steps=updates, per_device_train_batch_size=1, disable_tqdm=True
        )
        trainer = transformers.Trainer(Net(1, 1), arguments, train_dataset=[{"x": [1.0]}] * 2)
        for name, expected in first_parameters.items():
            assert parameters(getattr(trainer, name)).startswith(expected), name
            setattr(trainer, name, noting(name, getattr(trainer, name)))
        trainer.train(checkpoint)
    assert JITCheckpointCallback().jit_manager is None
    assert called == first_parameters.keys()
    assert trainer._total_loss_scalar == trainer._tr_loss.item()
    assert trainer._globalstep_last_logged == trainer._initial_global_step == 1


@relies_on("transformers", "LengthGroupedSampler")
def the_sampler_by_length_draws_its_whole_order_at_once():
    import torch
    from transformers.trainer_pt_utils import LengthGroupedSampler

    indexes = iter(LengthGroupedSampler(2, lengths=list(range(99))))
    next(indexes)
    state = torch.get_rng_state()
    assert len(list(indexes)) == 98 and torch.equal(torch.get_rng_state(), state)


@relies_on(
    "accelerate",
    "_shared_state DataLoaderAdapter base_dataloader synchronized_generator SeedableRandomSampler",
)
def accelerate_shares_its_state_and_wraps_a_loader():
    import torch
    from accelerate import Accelerator, data_loader, state

    accelerator = Accelerator()
    for cls in (state.PartialState, state.AcceleratorState, state.GradientState):
        assert vars(cls()) is cls._shared_state
    ranks = {"distributed_type", "backend", "num_processes", "process_index", "local_process_index"}
    assert ranks <= state.PartialState._shared_state.keys()
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(2)))
    assert isinstance(loader, data_loader.DataLoaderAdapter)
    assert type(loader.base_dataloader) is torch.utils.data.DataLoader
    assert (len(list(loader)), loader.iteration, loader.synchronized_generator) == (2, 1, None)
    assert issubclass(data_loader.SeedableRandomSampler, torch.utils.data.RandomSampler)


# The libraries that need no torch


@relies_on(
    "sklearn",
    "_validation _fit_and_score _warn_or_raise_about_fit_failures _check_method_params",
    "_search _yield_masked_array_for_each_param _get_scorers _scorers _select_best_index",
    "_get_routed_params_for_fit _check_refit_for_multimetric",
    "_validate_params _parameter_constraints _skl_callbacks",
)
def a_search_of_scikit_learn_is_made_of_these_parts():
    import numpy as np
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import RandomizedSearchCV, _search, _validation
    from sklearn.utils.validation import _check_method_params

    search = RandomizedSearchCV(Ridge(), {}, scoring=["r2"], refit="r2")
    for function, first_parameters in (
        (search._get_routed_params_for_fit, "params"),
        (search._check_refit_for_multimetric, "scores"),
        (search._select_best_index, "refit refit_metric results"),
        (_search._yield_masked_array_for_each_param, "candidate_params"),
        (_validation._warn_or_raise_about_fit_failures, "results error_score"),
        (_validation._fit_and_score, "estimator X y scorer train test verbose parameters"),
        (_check_method_params, "X params"),
    ):
        assert parameters(function).startswith(first_parameters), function
    search._validate_params()
    assert search._parameter_constraints.keys() == search.get_params(deep=False).keys()
    scorer, _ = search._get_scorers()
    assert list(scorer._scorers) == ["r2"]
    search._check_refit_for_multimetric({"r2": 1})
    assert search._select_best_index("r2", "r2", {"rank_test_r2": np.array([2, 1])}) == 1
    x = np.arange(4.0)[:, None]
    routed = search._get_routed_params_for_fit(_check_method_params(x, params={"groups": x}))
    assert (routed.estimator.fit, list(routed.splitter.split)) == ({}, ["groups"])
    arguments = {"scorer": scorer, "train": [0, 1], "test": [2, 3], "parameters": {"alpha": 2}}
    arguments |= {"verbose": 0, "fit_params": {}, "score_params": routed.scorer.score}
    outcome = _validation._fit_and_score(Ridge(), x, x, return_times=True, **arguments)
    assert outcome.keys() == {"fit_error", "test_scores", "fit_time", "score_time"}
    _validation._warn_or_raise_about_fit_failures([{"fit_error": None}], np.nan)
    assert list(dict(_search._yield_masked_array_for_each_param([{"a": 1}]))) == ["param_a"]
    if hasattr(search, "set_callbacks"):
        from sklearn.callback import ScoringMonitor

        assert search.set_callbacks(ScoringMonitor(scoring="r2"))._skl_callbacks


@relies_on("sklearn", "_optimizer lr_schedule nesterov _config _global_config")
def a_network_of_scikit_learn_keeps_its_optimizer():
    import sklearn
    from sklearn.neural_network import MLPRegressor

    network = MLPRegressor(solver="sgd", learning_rate_init=0.5).partial_fit([[0]], [0])
    optimizer = network._optimizer
    assert (optimizer.learning_rate_init, optimizer.learning_rate) == (0.5, 0.5)
    assert (optimizer.lr_schedule, optimizer.nesterov) == ("constant", True)
    assert network.partial_fit([[0]], [0])._optimizer is optimizer
    with sklearn.config_context(assume_finite=True):
        assert sklearn._config._global_config["assume_finite"] is False


@relies_on("scipy", "DiscreteDistribution xk pk numargs shapes")
def the_distributions_of_scipy_show_their_kind_and_their_arguments():
    from scipy import stats

    frozen = stats.gamma(2, scale=3)
    assert (frozen.args, frozen.kwds, frozen.dist.shapes) == ((2,), {"scale": 3}, "a")
    assert (stats.gamma.numargs, stats.expon.numargs) == (1, 0)
    listed = stats.rv_discrete(values=([1, 2], [0.25, 0.75]))
    assert (listed.xk.tolist(), listed.pk.tolist()) == ([1, 2], [0.25, 0.75])
    if hasattr(stats, "Binomial"):
        assert "DiscreteDistribution" in [base.__name__ for base in stats.Binomial.__mro__]


@relies_on("numpy", "_ArrayFunctionDispatcher _generator _npyio_impl")
def the_classes_of_numpy_that_found_state_knows_by_name_exist():
    import numpy as np

    from budwood.trial.found import layouts

    assert layouts._rule_for(type(np.sum)) is None
    assert layouts._rule_for(np.random.Generator).facets == (layouts.facets.BIT_GENERATOR,)
    assert layouts._rule_for(np.lib.npyio.NpzFile) == layouts.Layout()


@relies_on("pandas", "NAType")
def pandas_keeps_its_options_in_one_dict():
    import pandas as pd

    with pd.option_context("display.width", 7):
        assert sys.modules["pandas._config.config"]._global_config["display"]["width"] == 7
    assert type(pd.NA).__name__ == "NAType"


@relies_on("datasets", "_ex_iterable ex_iterable")
def a_stream_of_hugging_face_shows_its_stages():
    import datasets

    from budwood.data.streams import _may_hold_a_buffer

    stream = datasets.Dataset.from_dict({"x": [1, 2]}).to_iterable_dataset()
    assert not _may_hold_a_buffer(stream.map(dict)._ex_iterable)
    assert _may_hold_a_buffer(stream.shuffle(seed=0).map(dict)._ex_iterable)


@relies_on("xgboost", "num_boost_round cvfolds gradient_booster dart_train_param")
def xgboost_shows_its_rounds_its_folds_and_its_kind_of_booster():
    import json

    import xgboost

    from budwood.trial.frames import variable_of_a_caller

    class Look(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            seen[variable_of_a_caller("xgboost.training", "num_boost_round")] = model

    seen = {}
    data = xgboost.DMatrix([[0], [1], [2], [3]], [0, 1, 2, 3], nthread=1)
    xgboost.train({"nthread": 1}, data, 1, callbacks=[Look()])
    xgboost.cv({"nthread": 1}, data, 2, nfold=2, callbacks=[Look()])
    assert [fold.bst.num_boosted_rounds() for fold in seen[2].cvfolds] == [2, 2]
    assert json.loads(seen[1].save_config())["learner"]["gradient_booster"]["name"] == "gbtree"
    with warnings.catch_warnings(action="ignore"):
        dart = xgboost.train({"nthread": 1, "booster": "dart", "rate_drop": 0.5}, data, 1)
    dropping = json.loads(dart.save_config())["learner"]["gradient_booster"]["dart_train_param"]
    assert (float(dropping["rate_drop"]), float(dropping["one_drop"])) == (0.5, 0)


@relies_on("lightgbm", "order boosters leaf_value")
def lightgbm_orders_its_callbacks_and_writes_its_leaves_as_text():
    import lightgbm
    import numpy as np

    from budwood.integrations.lightgbm import Report

    assert lightgbm.record_evaluation({}).order < Report.order < lightgbm.early_stopping(1).order
    assert vars(lightgbm.CVBooster())["boosters"] == []
    data = lightgbm.Dataset(np.arange(50.0)[:, None], np.arange(50.0))
    booster = lightgbm.train({"verbose": -1, "num_threads": 1}, data, 1)
    assert "best_score" in vars(booster) and "\nleaf_value=" in booster.model_to_string()


@relies_on("hydra", "run_job load_sweep_config repository load_config get_group_options")
def hydra_composes_and_runs_a_job_through_these_calls():
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra._internal.utils import create_config_search_path
    from hydra.core.utils import run_job

    expected = {"task_function", "config", "job_dir_key", "job_subdir_key", "hydra_context"}
    assert expected <= set(parameters(run_job).split())
    loader = ConfigLoaderImpl(create_config_search_path(None))
    assert parameters(loader.load_sweep_config).endswith("_config sweep_overrides")
    assert parameters(loader.repository.load_config) == "config_path"
    assert {"config_name", "overrides"} <= set(parameters(loader.get_group_options).split())


@relies_on("optuna", "_constraints_func _rng LazyRandomState")
def a_sampler_of_optuna_shows_its_generators_and_its_constraints():
    import optuna

    def generators(sampler):
        return [each for each in vars(sampler).values() if type(each).__name__ == "LazyRandomState"]

    assert [each._rng for each in generators(optuna.samplers.RandomSampler())] == [None]
    (seeded,) = generators(optuna.samplers.TPESampler(seed=1))
    assert seeded._rng is seeded.rng
    with warnings.catch_warnings(action="ignore"):
        assert optuna.samplers.TPESampler(constraints_func=abs)._constraints_func is abs
