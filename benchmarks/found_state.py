"""What it costs to find state: the same loops with `find_state` on and off."""

import time

from benchmarks import work
from benchmarks.compare import Comparison

SETTINGS = ["finding", "not finding"]


def _run(launch, case, setting):
    """Return the seconds of the whole process."""
    began = time.monotonic()
    launch.start("tools.found_state", case, setting)
    launch.finish()
    return time.monotonic() - began


def found_fashion(launch, setting):
    """Dividing by the time inside the loops' bodies cancels the drift of the machine's speed."""
    seconds = _run(launch, "fashion", setting)
    print(f"    {setting}: {seconds:.2f} s", flush=True)
    return 1000 * seconds / (sum(launch.numbers("training")) / 2)


def found_reports(launch, setting):
    _run(launch, "reports", setting)
    stamps = launch.numbers("stamps")
    assert len(stamps) == work.REPORTING_TRIALS * work.REPORTS
    return (len(stamps) - 1) / (max(stamps) - min(stamps))


def found_data(launch, setting):
    seconds = _run(launch, "data", setting)
    print(f"    {setting}: {seconds:.2f} s", flush=True)
    files = (launch.folder / "run/checkpoints").glob("*/*")
    return sum(file.stat().st_size for file in files) / 1e3


CASES = [
    Comparison(found_fashion, "32 Fashion-MNIST trials, ms for each second of training", SETTINGS),
    Comparison(found_reports, "Reports a second, from a loop with state", SETTINGS),
    Comparison(found_data, "All checkpoints of a loop that can see 2 GB of data (kB)", SETTINGS),
]
