"""What a run has learned beside its winner: a few sentences, each said only if it applies."""

from __future__ import annotations

from budwood.results.contents import RunContents
from budwood.results.findings import edges, luck, missing, spikes, stopping


def findings_of(run: RunContents) -> list[str]:
    if run._record.kind == "train" or not run._goal.objectives:
        return []
    sentences = [
        missing.skipped_steps(run),
        missing.never_returned(run),
        missing.known_winner(run),
        missing.unconfirmed(run),
        luck.partial_scores(run),
        luck.missing_repeats(run),
        spikes.spike(run) or luck.close_race(run),
        edges.best_at_an_edge(run),
        stopping.early_steps_mislead(run),
        stopping.unknown_length(run) or stopping.overstated_length(run),
    ]
    return [sentence for sentence in sentences if sentence]


def warnings_of(run: RunContents) -> list[str]:
    """Return the findings by which the winner is probably wrong. Even a quiet run shows them."""
    if run._record.kind == "train" or not run._goal.objectives:
        return []
    sentences = [
        missing.skipped_steps(run),
        missing.never_returned(run),
        luck.missing_repeats(run),
        spikes.spike_among_measurements(run),
    ]
    return [sentence for sentence in sentences if sentence]
