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
CHECKPOINT_EVERY = 195
"""Updates: an epoch."""
TURN = 10
UPDATES = int(os.environ["BENCHMARK_UPDATES"])


def parts():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = work.fashion_model()
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def begin(rank):
    with open(f"{work.FOLDER}/pids", "a") as file:
        print(os.getpid(), file=file)
    diary = os.open(f"{work.FOLDER}/updates", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    if os.path.exists(f"{work.FOLDER}/turn-plain"):
        return taking_turns(
            *(("plain", "budwood") if sys.argv[2] == "plain" else ("budwood", "plain"))
        )
    return lambda update: rank() or os.write(diary, b"%d %f\n" % (update, time.monotonic()))


def taking_turns(own, other):
    """Two loops run in turn on one core, and each notes how long its turns take."""
    mine, theirs = (os.open(f"{work.FOLDER}/turn-{name}", os.O_RDWR) for name in (own, other))
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    began = None

    def noted(update):
        nonlocal began
        if update % TURN == 0:
            if began is not None:
                with open(f"{work.FOLDER}/{own}", "a") as file:
                    print(time.perf_counter() - began, file=file)
            if began is not None or own == "plain":
                os.write(theirs, b"!")
            if update + TURN < UPDATES:
                os.read(mine, 1)
            began = time.perf_counter()

    return noted


def lag(rank, data, samples):
    """The seconds by which the second worker's forward and backward are drawn out, if at all."""
    if rank != 1 or "BENCHMARK_SLOW" not in os.environ:
        return 0
    model, (x, y) = work.fashion_model(), (part[:samples] for part in data)

    def once():
        model.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()

    usual = median(timeit.repeat(once, number=1, repeat=25))
    return (float(os.environ["BENCHMARK_SLOW"]) - 1) * usual


def by_hand(data, rank=0, size=1, load=None, save=None):
    """The plain loop, and with `size` above 1 the usual one for DDP."""
    (x, y), (model, optimizer), noted = data, parts(), begin(lambda: rank)
    first, delay = 0, lag(rank, data, BATCH // size)
    if load and (state := load()):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["update"]
    ddp = nn.parallel.DistributedDataParallel
    trained = ddp(model, gradient_as_bucket_view=True) if size > 1 else model
    for update in range(first, UPDATES):
        epoch, index = divmod(update, CHECKPOINT_EVERY)
        if index == 0 or update == first:
            order = torch.randperm(len(y), generator=torch.Generator().manual_seed(epoch))
        ids = order[index * BATCH : (index + 1) * BATCH].chunk(size)[rank]
        optimizer.zero_grad()
        delay and time.sleep(delay)
        logits = trained(x.index_select(0, ids))
        nn.functional.cross_entropy(logits, y.index_select(0, ids)).backward()
        optimizer.step()
        noted(update)
        if save and index + 1 == CHECKPOINT_EVERY:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save(state | {"update": update + 1})


def plain():
    by_hand(work.fashion_data()[0])


def budwood(workers, mode=None):
    import budwood as bw
    from budwood.torch import backward

    def train(config, data):
        (model, optimizer), noted = parts(), begin(lambda: not mode and bw.context().world_rank)
        delay = lag(bw.context().world_rank, data, BATCH)

        def loss(data):
            delay and time.sleep(delay)
            return nn.functional.cross_entropy(model(data[0]), data[1])

        for _ in bw.steps(UPDATES // CHECKPOINT_EVERY, model=model, optimizer=optimizer):
            for batch in bw.batches(data, batch_size=BATCH):
                backward(model, loss, batch)
                optimizer.step()
                noted(batch.index)

    data = tuple(part[: CHECKPOINT_EVERY * BATCH] for part in work.fashion_data()[0])
    workers = 1 if workers == "1" else (1, int(workers))
    how = (
        {"workers": 2, "strategy": bw.ParameterServer(mode=mode)} if mode else {"workers": workers}
    )
    bw.train(train, args={"data": data}, path=f"{work.FOLDER}/run", quiet=True, **how)


def torchrun(*tuned):
    from torch.distributed.run import main

    options = ["--nproc-per-node=2", "--max-restarts=100", "--master-addr=127.0.0.1"]
    options += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    main([*options, "--module", "benchmarks.tools.training", "training", "rank", *tuned])


def rank(tuned=""):
    import torch.distributed as dist

    if tuned:  # Gloo's threads then do not push each other off the cores.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    path, (own, size) = (
        f"{work.FOLDER}/state.pt",
        (int(os.environ[n]) for n in ("RANK", "WORLD_SIZE")),
    )
    # Under a prefix, or after a restart gloo would read the addresses of the dead ranks.
    store = dist.PrefixStore(
        os.environ["TORCHELASTIC_RESTART_COUNT"], next(dist.rendezvous("env://"))[0]
    )
    dist.init_process_group("gloo", store=store, rank=own, world_size=size)

    def save(state):
        if own == 0:
            torch.save(state, f"{path}.partial")
            os.rename(f"{path}.partial", path)

    by_hand(
        work.fashion_data()[0], own, size, lambda: os.path.exists(path) and torch.load(path), save
    )
    dist.destroy_process_group()


def ray_train():
    from benchmarks import offline

    offline.require_offline()
    import tempfile

    import ray
    from ray import train
    from ray.train.torch import TorchTrainer

    def loop():
        own = train.get_context().get_world_rank()

        def load():
            return (last := train.get_checkpoint()) and torch.load(f"{last.path}/state.pt")

        def save(state):
            with tempfile.TemporaryDirectory() as folder:
                if own == 0:
                    torch.save(state, f"{folder}/state.pt")
                train.report({}, None if own else train.Checkpoint.from_directory(folder))

        by_hand(work.fashion_data()[0], own, 2, load, save)

    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False)
    where = train.RunConfig(
        storage_path=work.FOLDER, failure_config=train.FailureConfig(max_failures=-1)
    )
    TorchTrainer(loop, scaling_config=train.ScalingConfig(num_workers=2), run_config=where).fit()


def stall(tool):
    """Prints how long each of several saves of 100 MB holds the loop up."""
    import budwood as bw

    def train(config):
        model = nn.Sequential(*(nn.Linear(1581, 1581, bias=False) for _ in range(10)))
        objects, ended = {"model": model} if tool == "budwood" else {}, None
        for step in bw.steps(9, **objects):
            began = time.perf_counter()
            if ended and step > 1:
                with open(f"{work.FOLDER}/stalls", "a") as file:
                    print(began - ended, file=file)
            longest = 0
            while (
                now := time.perf_counter()
            ) < began + 0.6:  # Also finds a writer that hogs the GIL.
                time.sleep(0.001)
                longest = max(longest, time.perf_counter() - now - 0.001)
            ended = time.perf_counter() - longest
            if not objects:
                torch.save(model.state_dict(), f"{work.FOLDER}/state-{step}.pt")

    bw.train(train, checkpoint_every=0, path=f"{work.FOLDER}/run", quiet=True)


if __name__ == "__main__":
    globals()[sys.argv[2]](*sys.argv[3:])
