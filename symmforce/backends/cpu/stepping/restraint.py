"""`backends.restraint` in the engine's loop. It has a few terms, so the conductor works it out alone."""

from typing import Any

from symmforce.backends.cpu.compiler.lanes import Lanes, picked, plain_function, sqrt, total, zeros
from symmforce.backends.cpu.compiler.tracing import Integer, Variable, loop, when
from symmforce.backends.cpu.stepping.arguments import AXES, Progress, cross, is_multiple
from symmforce.backends.restraint import Term

ITERATIONS = 7  # This many find an angle that lies up to 150° from its reference.


def restrain(given: Any) -> None:
    """Write the `restraint_forces` of the atoms that the terms name, and perhaps an entry of the trace."""
    value, step = Variable(zeros()), given.progress[Progress.STEP]
    for term in loop(given.terms):
        value.value += given.term_weights[term] * _term(given, term)
    with when(is_multiple(step, given.trace_interval) > 0):
        given.trace[step // given.trace_interval] = value.value
    for end in loop(6 * given.terms):
        given.restraint_forces[given.term_ends[end], AXES] = 0.0
    pull = given.stiffness * (value.value - given.restraint_center)
    for vector in loop(3 * given.terms):
        force = pull * given.term_weights[vector // 3] * given.term_gradients[vector, AXES]
        given.restraint_forces[given.term_ends[2 * vector], AXES] += force
        given.restraint_forces[given.term_ends[2 * vector + 1], AXES] -= force


def _term(given: Any, term: Integer) -> Lanes:
    """Return its value, and write its `term_gradients`."""
    b1, b2, b3 = (_vector(given, 3 * term + index) for index in range(3))
    kind, value, gradients = given.term_kinds[term], Variable(zeros()), given.term_gradients[3 * term :]
    with when(kind.equals(Term.PROJECTION)):
        gradients[0, AXES] = direction = given.term_directions[term, AXES]
        value.value = total(b1 * direction)
    with when(kind.equals(Term.DISTANCE)):
        value.value = sqrt(total(b1 * b1))
        gradients[0, AXES] = b1 / value.value
    with when(kind.equals(Term.ANGLE)):
        normal = cross(b1, b2)
        sine = sqrt(total(normal * normal))
        gradients[0, AXES] = cross(b1, normal) / (sine * total(b1 * b1))
        gradients[1, AXES] = cross(normal, b2) / (sine * total(b2 * b2))
        value.value = _angle(sine, total(b1 * b2), given.term_references[term])
    with when(kind.equals(Term.TORSION)):
        normal, other, square = cross(b1, b2), cross(b2, b3), total(b2 * b2)
        gradients[0, AXES] = first = sqrt(square) * normal / total(normal * normal)
        gradients[2, AXES] = last = sqrt(square) * other / total(other * other)
        gradients[1, AXES] = -(total(b1 * b2) * first + total(b3 * b2) * last) / square
        sine = sqrt(square) * total(b1 * other)
        value.value = _angle(sine, total(normal * other), given.term_references[term])
    return value.value


def _vector(given: Any, index: Integer) -> Lanes:
    start, end = (given.positions[given.term_ends[2 * index + side], AXES] for side in range(2))
    return picked(end - start + given.term_offsets[index, AXES], range(3))


def _angle(sine: Lanes, cosine: Lanes, reference: Lanes) -> Lanes:
    """Return atan2 near a reference. Older LLVMs lack it, so each iteration adds the sine of what is left."""
    angle, length = Variable(reference), sqrt(sine * sine + cosine * cosine)
    for _ in loop(ITERATIONS):
        left = sine * plain_function("cos", angle.value) - cosine * plain_function("sin", angle.value)
        angle.value += left / length
    return angle.value
