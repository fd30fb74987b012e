"""Reading the figures that `run.plot` gives."""


def points(figure, name=None, mode="markers"):
    traces = (t for t in figure.data if t.mode == mode and name in (None, t.name))
    return [p for t in traces for p in zip(t.x, t.y, t.customdata, strict=True) if p[0] is not None]


def trace_named(figure, name):
    return next(trace for trace in figure.data if trace.name == name)


def notes_of(figure):
    return " ".join(each.text for each in figure.layout.annotations if each.name == "note")
