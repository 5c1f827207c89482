from itertools import permutations

from ase.build import bulk

from symmforce.data.cutoff import choose_cutoff
from symmforce.data.frame import Frame


def test_the_order_of_large_frames_does_not_change_the_cutoff(monkeypatch):
    monkeypatch.setattr("symmforce.data.cutoff.MAX_SAMPLE_ATOMS", 100)
    frames = [Frame(bulk("Cu", a=a, cubic=True).repeat(3), {}) for a in (3.2, 3.9, 4.4, 5.0)]
    cutoffs = {choose_cutoff(order) for order in permutations(frames)}
    assert len(cutoffs) == 1
    assert choose_cutoff(frames[:1]) < cutoffs.pop() < choose_cutoff(frames[-1:])
