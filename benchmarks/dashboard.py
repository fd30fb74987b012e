"""How soon the dashboard of a large run can be used."""

import math
import tempfile
import time
from statistics import median

import budwood as bw

TRIALS = 10_000
STEPS = 10
_TABS = ("Trials", "Parameters", "Timeline")


def _train(config):
    for step in bw.steps(STEPS):
        loss = (math.log10(config["lr"]) + 2) ** 2 + config["a"] * config["depth"] + 1 / (step + 1)
        bw.report(loss=loss, accuracy=1 / (1 + loss))


def _time_one_visit(browser, folder):
    """Return the seconds that each of a user's actions takes, by the action's description."""
    from benchmarks.browser import dashboard, settled

    seconds = {}

    def end_action(description):
        nonlocal began
        settled(page)
        seconds[description] = time.monotonic() - began
        began = time.monotonic()

    page = browser.new_page()
    time.sleep(2)  # A user's browser is open already, and at rest.
    began = time.monotonic()
    with page, dashboard(folder) as url:
        page.goto(url, wait_until="commit")
        page.wait_for_selector("#leaders tbody tr")
        end_action("from the command to the whole overview")
        for tab in _TABS:
            page.get_by_role("link", name=tab, exact=True).click()
            page.wait_for_selector(f'nav [aria-current]:text("{tab}")')
            end_action(f"the tab {tab}")
        page.get_by_label("Filter").fill("lr < 0.01")
        page.keyboard.press("Enter")
        end_action("a filter")
    return seconds


def main(rounds):
    from benchmarks.browser import chromium

    space = {name: bw.uniform(0, 1) for name in "abcde"}
    space["lr"] = bw.loguniform(1e-4, 1)
    space["depth"] = bw.integer(1, 8)
    space["kind"] = bw.choice(["x", "y", "z"])
    options = {"searcher": "random", "scheduler": None, "seed": 0, "quiet": True}
    with tempfile.TemporaryDirectory() as folder:
        bw.tune(_train, space, minimize="loss", trials=TRIALS, path=folder, **options)
        with chromium() as browser:
            results = [_time_one_visit(browser, folder) for _ in range(rounds)]
    print(f"\nThe dashboard of {TRIALS:,} trials of {STEPS} steps, in Chromium (s)")
    for name in results[0]:
        print(f"  {name:42}{median(result[name] for result in results):6.2f}", flush=True)
