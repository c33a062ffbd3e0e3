"""Small models whose graph or weights foretell what a longer or larger input does to them, and their look-alikes."""

import numpy as np
import tensorflow as tf

from support.graphs import dense, normal
from support.hazards import Case, absolute_error

STEPS = {"x": normal(1, 2, 8) + normal(1500, 2, 8, scale=0.5)}  # Time comes first.
FEW_STEPS = {"x": STEPS["x"][:6]}
SLOW = np.linspace(4, 8, 8, dtype=np.float32)
TURN = np.kron(np.eye(4), [[np.cos(0.01), np.sin(0.01)], [-np.sin(0.01), np.cos(0.01)]]).astype(np.float32)
SIZES = np.float32([1, 1, 1, 1, 10, 100, 3e3, 1e5])
LARGE = {"x": np.abs(normal(16, 8)) * SIZES}
KERNEL = normal(8, 8, scale=0.3) / SIZES[:, None]
FADING = normal(64, 8, scale=0.3) * np.float32([0] * 16 + [*np.logspace(-7, 0, 48)])[:, None]
POINTS = {"x": np.abs(normal(64, 3, scale=0.5))}
AXES = np.eye(3, dtype=np.float32)
CELLS = {"x": normal(1, 8400, 8, scale=0.01)}
GRIDS = [(np.stack(np.mgrid[:size, :size], -1).reshape(-1, 2) + 0.5, 640 / size) for size in (80, 40, 20)]
ANCHORS = np.float32(np.concatenate([grid for grid, _ in GRIDS]))
STRIDES = np.float32(np.concatenate([np.full((len(grid), 1), stride) for grid, stride in GRIDS]))


def scanned(step, *sequences):
    return dense(tf.scan(lambda state, row: step(state, *row), sequences, tf.zeros([2, 8]))[-1], seed=9)


def unrolled(step, sequence, count):
    state = sequence[0]
    for i in range(1, count):
        state = step(state, sequence[i])
    return dense(state, seed=9)


def gate(x, bias=SLOW, seed=1):
    return tf.sigmoid(dense(x, scale=0.3, seed=seed) + bias)


def lstm(state, x):
    both = tf.concat([x, tf.tanh(state)], 1)
    i, f, g = tf.split(dense(both, 24, scale=0.3) + np.concatenate([-SLOW, SLOW, SLOW * 0]), 3, 1)
    return tf.sigmoid(f) * state + tf.sigmoid(i) * tf.tanh(g)


def gru(state, x):
    update = gate(tf.concat([x, state], 1), -SLOW)
    return (1 - update) * state + update * tf.tanh(dense(x))


def selective(x):
    rate = tf.nn.softplus(dense(x, scale=0.3, seed=1) - SLOW)
    return scanned(lambda state, kept, added: kept * state + added, tf.exp(-rate), rate * dense(x))


def made_transition(x):
    turn = tf.matmul(TURN, TURN)
    return scanned(lambda state, row: state @ turn + row, dense(x))


def hard_gated(state, x):
    kept = tf.clip_by_value(dense(tf.tanh(x), scale=0.003, seed=1) * 0.2 + 0.997, 0.0, 1.0)
    return kept * state + (1 - kept) * dense(x)


def prefix_scan(x):
    kept = gate(x[:1024])
    state = (1 - kept) * dense(x[:1024])
    for _ in range(10):
        state, kept = kept[1::2] * state[::2] + state[1::2], kept[1::2] * kept[::2]
    return dense(state, seed=9)


def network(points):
    return dense(tf.tanh(dense(tf.tanh(dense(points, 32, scale=2) + normal(32, scale=0.05)), 32)), 1)


def batched_slopes(x):
    values = network(x[:, None] + np.concatenate([AXES, -AXES]) * 2e-3)
    return tf.nn.l2_normalize(values[:, :3] - values[:, 3:], 1)


def joined_slope(x):
    above, below = tf.split(network(tf.concat([x + 2e-3, x - 2e-3], 0)), 2)
    return above - below


def latent_slope(x):
    latent = dense(x, 3, seed=5)
    return network(latent + 2e-3) - network(latent)


def stacked_slope(x):
    values = tf.stack([network(x + step) for step in (2e-3, -2e-3)])
    return values[0] - values[1]


def slopes_in_a_loop(x):
    def slope(axis):
        step = tf.gather(AXES * 2e-3, axis)
        return network(x + step) - network(x - step)

    return tf.map_fn(slope, tf.range(3), fn_output_signature=tf.float32)


def tetrahedron(x):
    corners = np.float32([[1, -1, -1], [-1, -1, 1], [-1, 1, -1], [1, 1, 1]])
    return tf.add_n([network(x + corner * 2e-3) * corner for corner in corners])


def stencil(x):
    far, near = (network(x + step) - network(x - step) for step in (4e-3, 2e-3))
    return near * 8 - far


def shifts(x, width):
    """Return small shifts, from a kernel whose gain suggests that they are as large as the anchors."""
    return dense(x, width, scale=30)


def reaches(x):
    odds = tf.nn.softmax(tf.reshape(shifts(x, 32), [-1, len(ANCHORS), 4, 8]))
    return tf.matmul(odds, np.arange(8, dtype=np.float32)[:, None])[..., 0]


def corners(x):
    reach = reaches(x)
    return tf.concat([ANCHORS - reach[..., :2], ANCHORS + reach[..., 2:]], -1)


def centres_and_sizes(x):
    low, high = tf.split(corners(x), 2, -1)
    return tf.concat([tf.concat([(low + high) / 2, high - low], -1) * 8, tf.sigmoid(dense(x, 2))], -1)


def prior_boxes(x):
    moves, sizes = shifts(x, 4), STRIDES / 320
    centres = moves[..., :2] * 0.1 * sizes + ANCHORS * STRIDES / 640
    extents = tf.exp(moves[..., 2:] * 0.2) * sizes
    return tf.clip_by_value(tf.concat([centres - extents / 2, centres + extents / 2], -1), 0.0, 1.0) * 640


def votes(x):
    return tf.nn.softmax(tf.transpose(shifts(x, 3), [0, 2, 1]) * 4)


def voted_boxes(x):
    """Not `corners`: some CPUs bias its half matmul, which would hide the error of the vote itself."""
    reach = tf.nn.relu(shifts(x, 4))
    return votes(x) @ (tf.concat([ANCHORS - reach[..., :2], ANCHORS + reach[..., 2:]], -1) * 8)


def stateful(build, kept=0, inputs=STEPS, limit=0.02):
    return Case(build, inputs, kept, limit=limit)


def boxes(build, kept=0, limit=1.0):
    return Case(build, CELLS, kept, absolute_error, limit=limit)


STATE = {
    "slow gate": stateful(lambda x: scanned(lambda s, f, v: f * s + (1 - f) * v, gate(x), dense(x))),
    "slow gate, update made ahead": stateful(
        lambda x: scanned(lambda s, f, added: f * s + added, f := gate(x), (1 - f) * dense(x))
    ),
    "slow gate round the value": stateful(lambda x: scanned(lambda s, f, v: v + f * (s - v), gate(x), dense(x))),
    "lstm": stateful(lambda x: scanned(lstm, x)),
    "gru": stateful(lambda x: scanned(gru, x)),
    "hard gate": stateful(lambda x: scanned(hard_gated, x)),
    "selective state space": stateful(selective),
    "leak": stateful(lambda x: scanned(lambda s, v: s * 0.98 + tf.tanh(v + dense(s, scale=0.3)) * 0.02, dense(x))),
    "leak as a ratio": stateful(lambda x: scanned(lambda s, v: (s * 499 + v) / 500, dense(x))),
    "decay alone": stateful(lambda x: dense(tf.foldl(lambda s, f: s * f, gate(x, SLOW + 3), dense(x)[0]), seed=9)),
    "product of gates": stateful(lambda x: dense(tf.math.cumprod(gate(x, SLOW + 3))[-1], seed=9)),
    "total through a matmul": stateful(lambda x: scanned(lambda s, v: s @ tf.eye(8) + v * 0.01, dense(x)), 1),
    "oscillator": stateful(lambda x: scanned(lambda s, v: s @ TURN + v, dense(x)), 1),
    "transition made from weights": stateful(made_transition, 2),
    "total under a tanh": stateful(lambda x: scanned(lambda s, v: tf.tanh(s + v * 3e-4), dense(tf.tanh(x)))),
    "relu on an identity": stateful(
        lambda x: scanned(lambda s, v: tf.nn.relu(s @ np.eye(8, dtype="f") + v * 0.01), dense(x)), 1
    ),
    "state joined to the input": stateful(
        lambda x: scanned(lambda s, v: tf.concat([s, v], 1) @ np.float32([*np.eye(8), *np.eye(8) / 99]), dense(x)), 1
    ),
    "unrolled gate": stateful(
        lambda x: unrolled(lambda s, v: (f := gate(v, SLOW + 1)) * s + (1 - f) * dense(v) * 9, x, 24), limit=0.01
    ),
    "unrolled matmul": stateful(lambda x: unrolled(lambda s, v: s @ TURN + v, dense(x), 20), 18),
    "prefix scan": stateful(prefix_scan),
    "kernel that forgets": stateful(lambda x: scanned(lambda s, v: dense(s, scale=0.4, seed=1) + v, dense(x))),
    "relu on an ordinary kernel": stateful(
        lambda x: scanned(lambda s, v: tf.nn.relu(dense(s, seed=1) + v), dense(x)), inputs=FEW_STEPS
    ),
}
LARGE_INPUTS = {
    name: Case(lambda x, first=first: dense(tf.nn.relu(first(x)), seed=9), inputs, kept, limit=0.02)
    for name, first, inputs, kept in [
        ("tiny row", lambda x: x @ KERNEL, LARGE, 1),
        ("tiny row, transposed", lambda x: tf.matmul(x, KERNEL.T, transpose_b=True), LARGE, 1),
        ("tiny row, on the left", lambda x: tf.transpose(tf.matmul(KERNEL.T, x, transpose_b=True)), LARGE, 1),
        ("tiny row, transposed ahead", lambda x: x @ tf.transpose(KERNEL.T), LARGE, 1),
        ("tiny row of an einsum", lambda x: tf.einsum("bi,ihd->bhd", x, KERNEL.reshape(8, 2, 4)), LARGE, 1),
        ("tiny channel", lambda x: tf.nn.conv1d(x[None], np.stack([KERNEL] * 3), 1, "SAME"), LARGE, 1),
        (
            "tiny row of a tensordot",
            lambda x: tf.tensordot(tf.reshape(x, [-1, 2, 4]), KERNEL.reshape(2, 4, 8), 2),
            LARGE,
            1,
        ),
        ("tiny row, with a factor", lambda x: x @ KERNEL * 30, LARGE, 1),
        ("row divided in the graph", lambda x: x @ (tf.constant(normal(8, 8)) / SIZES[:, None]), LARGE, 1),
        ("tiny row beside a layer", lambda x: tf.concat([dense(x[:, :4], 4), x[:, 4:]], 1) @ KERNEL, LARGE, 1),
        (
            "row that vanishes",
            lambda x: x @ (KERNEL / np.float32([[1]] * 7 + [[1e3]])),
            {"x": LARGE["x"] * np.float32([1] * 7 + [1e3])},
            1,
        ),
        ("tiny row behind a cross layer", lambda x: (x * (x @ KERNEL) + x) @ KERNEL, LARGE, 2),
        ("small kernel", lambda x: dense(x, scale=1e-4), {"x": normal(16, 8, scale=3e4)}, 1),
        ("result scaled down", lambda x: (dense(x) + 1) * 1e-4, {"x": normal(16, 8, scale=3e4)}, 1),
        ("dead row", lambda x: x @ (normal(8, 8) * np.float32(SIZES < 9)[:, None]), {"x": normal(16, 8)}, 0),
        ("rows that fade out", lambda x: tf.tile(x, [1, 8]) @ FADING, {"x": normal(16, 8)}, 0),
        ("tiny column", lambda x: x @ KERNEL.T, {"x": normal(16, 8)}, 0),
        ("decayed row of an inner layer", lambda x: dense(x) @ KERNEL, {"x": normal(16, 8)}, 0),
        (
            "decayed row beside an input",
            lambda x: tf.concat([x[:, 4:], dense(x, 4)], 1) @ KERNEL,
            {"x": normal(16, 8)},
            0,
        ),
        (
            "faint taps",
            lambda x: tf.nn.conv1d(x[None], normal(3, 8, 8) * np.float32([1e-7, 1, 1e-7])[:, None, None], 1, "SAME"),
            {"x": normal(16, 8)},
            0,
        ),
    ]
}
TWO_RUNS = {
    name: Case(build, POINTS, kept, limit=0.03)
    for name, build, kept in [
        ("central difference", lambda x: network(x + AXES[0] * 2e-3) - network(x - AXES[0] * 2e-3), 6),
        ("forward difference", lambda x: (network(x + 1e-3) - network(x)) / 1e-3, 6),
        ("second difference", lambda x: network(x + 0.03) + network(x - 0.03) - network(x) * 2, 9),
        ("step ahead of a normalization", lambda x: network((x + 1) / 300) - network((x - 1) / 300), 6),
        ("ratio", lambda x: tf.exp(network(x + 2e-3)) / tf.exp(network(x)) - 1, 6),
        ("relative step", lambda x: network(x * 1.002) - network(x), 6),
        ("step in a direction", lambda x: network(x + x[::-1] * 2e-3) - network(x), 6),
        ("step in one column", lambda x: network(tf.concat([x[:, :1] + 2e-3, x[:, 1:]], 1)) - network(x), 6),
        ("step in a layer's output", latent_slope, 6),
        ("five-point stencil", stencil, 12),
        ("tetrahedron", tetrahedron, 12),
        ("steps by broadcasting", batched_slopes, 3),
        ("steps in one batch", joined_slope, 3),
        ("stacked runs", stacked_slope, 6),
        ("steps in a loop", slopes_in_a_loop, 6),
        ("siamese network", lambda x: network(x[:32] - 0.1) - network(x[32:] - 0.1), 0),
        ("odd part", lambda x: network(x) - network(-x), 0),
        ("average of two runs", lambda x: network(x + 2e-3) + network(x - 2e-3), 0),
        ("two networks", lambda x: network(x + 2e-3) - dense(x, 1), 0),
    ]
}
BOXES = {
    "corners round anchors": boxes(lambda x: corners(x) * 8),
    "centres and sizes beside scores": boxes(centres_and_sizes),
    "channels ahead of anchors": boxes(lambda x: (tf.transpose(shifts(x, 2), [0, 2, 1]) + ANCHORS.T) * STRIDES.T),
    "anchors in pixels": boxes(lambda x: ANCHORS * STRIDES - tf.nn.relu(shifts(x, 2)) * STRIDES),
    "one coordinate at a time": boxes(lambda x: (shifts(x, 2)[..., 0] + ANCHORS[:, 0]) * 8),
    "prior boxes": boxes(prior_boxes),
    "corners by a matmul": boxes(
        lambda x: corners(x) @ np.float32([[1, 0, -2, 0], [0, 1, 0, -2], [1, 0, 2, 0], [0, 1, 0, 2]]) * 4, 1
    ),
    "votes for anchors": boxes(lambda x: votes(x) @ (ANCHORS * STRIDES), 1, 0.1),
    "votes for boxes": boxes(voted_boxes, 1, 0.1),
    "soft argmax": boxes(lambda x: tf.einsum("bkn,n->bk", votes(x), tf.linspace(0.0, 1.0, len(ANCHORS))) * 640, 1, 0.1),
    "votes for a layer's outputs": boxes(lambda x: votes(x) @ shifts(x, 4)),
    "votes for a wide table": boxes(lambda x: votes(x) @ normal(len(ANCHORS), 16)),
    "votes that a layer reads": boxes(lambda x: dense(votes(x) @ normal(len(ANCHORS), 4))),
}
