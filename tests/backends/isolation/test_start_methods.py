"""A loader's processes can use the script's data set, whichever start method is the default."""

import pytest
import torch  # noqa: F401  The scripts need it.

import budwood as bw
from tests.helpers import WITHOUT_COMPILER

LOADERS = """
import multiprocessing, threading
from torch.utils.data import DataLoader, Dataset

class Data(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index, os.getpid()

def fn(config):
    assert multiprocessing.get_start_method() == sys.argv[1]
    batches = list(DataLoader(Data(), batch_size=2, num_workers=1))
    for _ in bw.steps(1):
        # Fewer batches than these would be loaded by the trial's own process.
        batches += [batch.data for batch in bw.batches(Data(), batch_size=2, count=8, prefetch=1)]
    assert all(os.getpid() not in pids for _, pids in batches)
    return sum(int(indexes.sum()) for indexes, _ in batches)

def main():
    if sys.argv[2] == "fresh":
        threading.Thread(target=time.sleep, args=(999,), daemon=True).start()
    bw.train(fn, minimize="y", path="job", restarts=0)

"""
CALLS = {"no guard": "main()", "guard": "if __name__ == '__main__':\n    main()"}


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("fork_server", ["forked", "fresh"])
@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_loader_with_workers_loads_the_scripts_data_set(scripts, method, fork_server, call):
    variables = WITHOUT_COMPILER | {"TEST_START_METHOD": method}
    scripts.run(LOADERS + CALLS[call], method, fork_server, env=variables)
    assert bw.load("job").best.score == 30
    assert not scripts.alive()
