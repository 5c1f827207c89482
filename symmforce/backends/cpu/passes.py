"""Running the kernel `sites` over a set of atoms, once for each pass that the model takes."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from symmforce.backends.cpu.compiler.kernel import aligned_zeros
from symmforce.backends.cpu.kernels.messages import message_row_size
from symmforce.backends.cpu.kernels.mlp import BLOCK
from symmforce.backends.cpu.kernels.sites import SiteForm, sites
from symmforce.backends.cpu.packing import PackedNetwork
from symmforce.backends.cpu.team import team
from symmforce.backends.interface import Meanwhile

ATOM_COST = 40  # An atom's invariants and MLP take about as long as this many edges.
# At most, in a forward pass. Small tasks even out threads that start at different times.
TASKS_PER_THREAD = 8


class SiteInputs:
    """Atoms with their edges as in a `Batch`, and the order in which the kernel takes them.

    With messages, every edge must have its reverse.
    """

    def __init__(
        self,
        vectors: np.ndarray,
        first: np.ndarray,
        pair: np.ndarray,
        element: np.ndarray,
        neighbor: np.ndarray,
    ) -> None:
        self.vectors = vectors
        self.first = first
        self.pair = pair
        self.element = element
        self.neighbor = neighbor
        self._counts = first[1:] - first[:-1]
        self._by_element = element.argsort(kind="stable")
        self.most_edges = int(self._counts.max(initial=0))

    def __len__(self) -> int:
        return len(self.element)

    def shares(self, most: int) -> tuple[np.ndarray, list[tuple[int, int]]]:
        """Return the atoms by element, and the starts and stops of up to `most` tasks of equal cost."""
        atoms = self._by_element
        count = min(most, len(atoms) // BLOCK)
        if count <= 1:
            return atoms, [(0, len(atoms))]
        cost = (self._counts[atoms] + ATOM_COST).cumsum()
        inner = cost.searchsorted(np.arange(1, count) * (cost[-1] / count))
        return atoms, list(pairwise([0, *inner.tolist(), len(atoms)]))


class Passes:
    """The plain or the dual form of every pass, with a workspace for each thread and the rounds' messages."""

    def __init__(self, networks: Sequence[PackedNetwork], forms: Sequence[SiteForm]) -> None:
        self.forms = forms
        sizes, parts = forms[0].sizes, forms[0].parts
        self.calls = [networks[form.depth].call(sites, form) for form in self.forms]
        self._dtype, self._threads = networks[0].dtype, networks[0].threads
        self._most_edges = self._workspaces = -1
        # Each round has a buffer of messages and one of replies.
        self._buffers = np.empty((sizes.messages, 2, 0, message_row_size(sizes, parts)))
        for form, call in zip(self.forms, self.calls, strict=True):
            if form.sends:
                call.set(next_radial=networks[form.depth + 1].arrays["radial"])

    def allocate(self, atoms: int, most_edges: int, threads: int) -> None:
        """Allocate the workspaces and buffers for `atoms` atoms with up to `most_edges` edges each."""
        if most_edges > self._most_edges or threads > self._workspaces:
            self._most_edges, self._workspaces = most_edges + most_edges // 8, threads
            size = max(form.workspace_size(self._most_edges) for form in self.forms)
            workspace = aligned_zeros((threads, size), self._dtype)
            for form, call in zip(self.forms, self.calls, strict=True):
                call.set(
                    workspace=workspace, workspace_row=size, member_size=form.member_size(self._most_edges)
                )
        rounds, _, rows, size = self._buffers.shape
        if rounds and atoms > rows:
            self._buffers = aligned_zeros((rounds, 2, atoms + atoms // 8, size), self._dtype)
            for form, call in zip(self.forms, self.calls, strict=True):
                if form.sizes.messages:
                    messages, replies = self._buffers[form.depth - 1]
                    next_messages, next_replies = self._buffers[form.depth % rounds]
                    call.set(messages=messages, replies=replies)
                    call.set(next_messages=next_messages, next_replies=next_replies)

    def run(
        self,
        inputs: SiteInputs,
        most_tasks: int,
        by_depth: Sequence[dict[str, Any]],
        meanwhile: Meanwhile = None,
        after_sending: Callable[[], None] | None = None,
    ) -> int:
        """Give each stage its further arguments, and return the number of tasks in a pass.

        `after_sending` is called before the first pullback.
        """
        self.allocate(len(inputs), inputs.most_edges, self._threads)
        rounds = len(self._buffers)
        shared = {"first": inputs.first, "pair": inputs.pair, "element": inputs.element}
        if rounds or self.forms[0].sizes.charges:
            shared["site"] = np.arange(len(inputs), dtype=np.int32)
        if rounds:
            shared |= {"far_site": inputs.neighbor, "reply_row": shared["site"]}
        atoms, shares = inputs.shares(most_tasks if self._threads > 1 else 1)
        for form, call in zip(self.forms, self.calls, strict=True):
            if after_sending and not form.only_sends:
                after_sending()
                after_sending = None
            arguments = shared | by_depth[form.depth] | {"atoms": atoms}
            call.set(**{name: value for name, value in arguments.items() if name in call.kernel.declared})
            team(self._threads).run([(call, *share) for share in shares], meanwhile)
            meanwhile = None
        return len(shares)
