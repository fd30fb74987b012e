"""One training loop, as each tool would have it. Each update's end is noted by one process."""

import os
import sys
import time
import timeit
from statistics import median

import torch
from torch import nn

from benchmarks import work

BATCH = 256
UPDATES_IN_AN_EPOCH = 195
UPDATES_IN_A_TURN = 10
UPDATES = int(os.environ["BENCHMARK_UPDATES"])


def make_model_and_optimizer():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = work.fashion_model()
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def start_logging(should_log):
    """Return the function to call after each update, in every process.

    `should_log` is asked at each update, since a process's rank may change. Each process also keeps
    the time of its latest update in a file under "ranks", which shows that it is training.
    """
    if os.path.exists(f"{work.FOLDER}/turn-plain"):
        if sys.argv[1] == "plain":
            return start_taking_turns("plain", other_name="budwood")
        return start_taking_turns("budwood", other_name="plain")
    log = os.open(f"{work.FOLDER}/updates", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.makedirs(f"{work.FOLDER}/ranks", exist_ok=True)
    latest = os.open(f"{work.FOLDER}/ranks/{os.getpid()}", os.O_WRONLY | os.O_CREAT)

    def after_update(update, samples=BATCH):
        now = time.monotonic()
        os.pwrite(latest, b"%20f" % now, 0)
        if should_log():
            os.write(log, b"%d %f %d\n" % (update, now, samples))

    return after_update


def start_taking_turns(own_name, other_name):
    """Return the function by which two loops take turns on one core, and time their turns.

    A loop waits for its turn by reading from its own pipe. The plain loop gives the first signal.
    """
    own_pipe = os.open(f"{work.FOLDER}/turn-{own_name}", os.O_RDWR)
    other_pipe = os.open(f"{work.FOLDER}/turn-{other_name}", os.O_RDWR)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    began = None

    def after_update(update):
        nonlocal began
        if update % UPDATES_IN_A_TURN != 0:
            return
        if began is not None:
            with open(f"{work.FOLDER}/{own_name}", "a") as file:
                print(time.perf_counter() - began, file=file)
        if began is not None or own_name == "plain":
            os.write(other_pipe, b"!")
        if update + UPDATES_IN_A_TURN < UPDATES:
            os.read(own_pipe, 1)
        began = time.perf_counter()

    return after_update


def extra_seconds(rank, data, samples):
    """Return the seconds by which a rank's forward and backward are drawn out.

    Only rank 1 is slowed, and only if BENCHMARK_SLOW gives the factor.
    """
    if rank != 1 or "BENCHMARK_SLOW" not in os.environ:
        return 0
    model = work.fashion_model()
    images, labels = (tensor[:samples] for tensor in data)

    def forward_and_backward():
        model.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()

    usual_seconds = median(timeit.repeat(forward_and_backward, number=1, repeat=25))
    return (float(os.environ["BENCHMARK_SLOW"]) - 1) * usual_seconds


def use_batch_scheduling():
    """Gloo's threads then do not push each other off the cores."""
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def train_by_hand(rank=0, world_size=1, load=None, save=None):
    """Run the plain loop, or with a `world_size` above 1 the usual loop for DDP.

    `save` is given the state after each epoch, and `load` returns the last such state or None.
    """
    data = work.fashion_data()[0]
    images, labels = data
    model, optimizer = make_model_and_optimizer()
    after_update = start_logging(lambda: rank == 0)
    delay = extra_seconds(rank, data, BATCH // world_size)
    first_update = 0
    state = load() if load else None
    if state is not None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first_update = state["update"]
    wrapped = model
    if world_size > 1:
        wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    for update in range(first_update, UPDATES):
        epoch, index = divmod(update, UPDATES_IN_AN_EPOCH)
        order = work.order_of_epoch(epoch, len(labels))
        ids = order[index * BATCH : (index + 1) * BATCH].chunk(world_size)[rank]
        optimizer.zero_grad()
        if delay:
            time.sleep(delay)
        logits = wrapped(images.index_select(0, ids))
        nn.functional.cross_entropy(logits, labels.index_select(0, ids)).backward()
        optimizer.step()
        after_update(update)
        if save and index + 1 == UPDATES_IN_AN_EPOCH:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save(state | {"update": update + 1})


def plain():
    train_by_hand()


def budwood(workers, server_mode=None):
    import budwood as bw
    from budwood.torch import backward

    def should_log():
        # Under a parameter server, each worker makes updates of its own.
        return server_mode is not None or bw.context().world_rank == 0

    def train(config, data):
        model, optimizer = make_model_and_optimizer()
        after_update = start_logging(should_log)
        delay = extra_seconds(bw.context().world_rank, data, BATCH)

        def loss(batch_data):
            if delay:
                time.sleep(delay)
            images, labels = batch_data
            return nn.functional.cross_entropy(model(images), labels)

        for _ in bw.steps(UPDATES // UPDATES_IN_AN_EPOCH, model=model, optimizer=optimizer):
            for batch in bw.batches(data, batch_size=BATCH):
                backward(model, loss, batch)
                optimizer.step()
                after_update(batch.index)

    data = tuple(tensor[: UPDATES_IN_AN_EPOCH * BATCH] for tensor in work.fashion_data()[0])
    if server_mode is not None:
        options = {"workers": 2, "strategy": bw.ParameterServer(mode=server_mode)}
    elif workers == "1":
        options = {"workers": 1}
    else:
        options = {"workers": (1, int(workers))}
    bw.train(train, args={"data": data}, path=f"{work.FOLDER}/run", quiet=True, **options)


class Rows(torch.utils.data.TensorDataset):
    """Gives a batch with one `index_select` for each tensor, as the other loops take theirs."""

    def __getitems__(self, ids):
        index = torch.tensor(ids)
        return [tensor.index_select(0, index) for tensor in self.tensors]


def is_first_worker():
    import budwood as bw

    return bw.context().world_rank == 0


def train_on_rows(train, workers):
    """Have Budwood call `train(config, data)` on up to `workers` elastic workers."""
    import budwood as bw

    data = Rows(*(tensor[: UPDATES_IN_AN_EPOCH * BATCH] for tensor in work.fashion_data()[0]))
    sizes = 1 if workers == "1" else (1, int(workers))
    bw.train(train, args={"data": data}, workers=sizes, path=f"{work.FOLDER}/run", quiet=True)


def prepared(workers):
    import budwood as bw
    from budwood.torch import prepare

    def train(config, data):
        model, optimizer = make_model_and_optimizer()
        after_update = start_logging(is_first_worker)
        loader = torch.utils.data.DataLoader(data, BATCH, shuffle=True, collate_fn=tuple)
        loader = prepare(model, loader)
        update = 0
        for _ in bw.steps(UPDATES // UPDATES_IN_AN_EPOCH, model=model):
            for images, labels in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
                after_update(update)
                update += 1

    train_on_rows(train, workers)


def torchrun(*tuned):
    from torch.distributed.run import main

    options = ["--nproc-per-node=2", "--max-restarts=100", "--master-addr=127.0.0.1"]
    options += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    main([*options, "--module", "benchmarks.tools.training", "ddp_rank", *tuned])


def ddp_rank(tuned=""):
    """Run one of the processes that `torchrun` starts."""
    import torch.distributed as dist

    if tuned:
        use_batch_scheduling()
    path = f"{work.FOLDER}/state.pt"
    rank = int(os.environ["RANK"])
    world_size = int(os.environ["WORLD_SIZE"])
    # Without a new prefix after each restart, gloo would read the addresses of the dead ranks.
    shared_store, _, _ = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], shared_store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)

    def load():
        return torch.load(path) if os.path.exists(path) else None

    def save(state):
        if rank == 0:
            torch.save(state, f"{path}.partial")
            os.rename(f"{path}.partial", path)

    train_by_hand(rank, world_size, load, save)
    dist.destroy_process_group()


def ray_train():
    from benchmarks import offline

    offline.require_offline()
    import tempfile

    import ray
    from ray import train
    from ray.train.torch import TorchTrainer

    def loop():
        rank = train.get_context().get_world_rank()

        def load():
            checkpoint = train.get_checkpoint()
            return torch.load(f"{checkpoint.path}/state.pt") if checkpoint else None

        def save(state):
            with tempfile.TemporaryDirectory() as folder:
                checkpoint = None
                if rank == 0:
                    torch.save(state, f"{folder}/state.pt")
                    checkpoint = train.Checkpoint.from_directory(folder)
                train.report({}, checkpoint)

        train_by_hand(rank, 2, load, save)

    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False)
    run_config = train.RunConfig(
        storage_path=work.FOLDER, failure_config=train.FailureConfig(max_failures=-1)
    )
    scaling_config = train.ScalingConfig(num_workers=2)
    TorchTrainer(loop, scaling_config=scaling_config, run_config=run_config).fit()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
