"""A small fleet that spans several of a lake's windows, and ways to treat it as a large one."""

from tests.support.fleets import Fleet, traffic
from tracekit.lake import examining, planning, recording
from tracekit.lake.place import Lake

# A window begins 100 s after the tests' epoch, and every 300 s from then.
EDGE_S = 100


def write_fleet(path, *, until_s=200, slow_s=(EDGE_S - 12, EDGE_S + 12), replicas=4, per_s=2):
    """Steps take 100 ms. For a while, replica 2 takes three times as long."""

    def step_ms(replica, at_s, _, sound_ms):
        return 9 * sound_ms * (3 if replica == 2 % replicas and slow_s[0] <= at_s < slow_s[1] else 1)

    return Fleet(replicas, step_ms=step_ms).run(traffic(per_s, until_s)).write(path)


def as_if_large(monkeypatch):
    """Then a task takes two instances and one window, and a selection is read with the least around it."""
    monkeypatch.setattr(examining, "_BATCH_SPANS", 1)
    monkeypatch.setattr(recording, "_FEW_SPANS", 0)
    for module, name in ((examining, "FOR_A_ROLLUP"), (recording, "FOR_A_DIAGNOSIS"), (recording, "FOR_ONE_REQUEST")):
        monkeypatch.setattr(module, name, getattr(planning, name)._replace(margin_spans=0, peer_spans=0))


def files_read(monkeypatch):
    """A list that the paths of span files are added to as they are read."""
    read, fetched = [], Lake.fetched
    monkeypatch.setattr(Lake, "fetched", lambda lake, paths: read.extend(paths) or fetched(lake, paths))
    return read
