"""Each engine's optimizer against the formulas, written out in float64."""

import numpy as np
import pytest

from common.engines import update_rule
from common.settings.schema import UpdateSettings
from tests.support import relative_error, schedule_of

SHAPES = {"conv": (8, 4, 3, 3), "gamma": (8,), "dense": (5, 70), "twin": (70, 5), "bias": (5,)}
RULES = {
    "lars": {"optimizer": "lars"},
    "lars-reference": {"optimizer": "lars", "lars_form": "reference"},
    "sgd": {"optimizer": "sgd"},
    "adamw": {"optimizer": "adamw", "adam_beta2": 0.99, "adam_epsilon": 1e-3},
}


class Formula:
    def __init__(self, settings, weights):
        self.s, self.t = settings, 0
        self.w = {name: np.float64(value) for name, value in weights.items()}
        self.m, self.v = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)

    def step(self, gradients, lr):
        s, m, v = self.s, self.m, self.v
        self.t += 1
        total = np.sqrt(sum((np.float64(g) ** 2).sum() for g in gradients.values()))
        clip = min(1, s.clip_global_norm / total) if s.clip_global_norm else 1
        for name, w in self.w.items():
            g, wd = np.float64(gradients[name]) * clip, s.wd * (w.ndim > 1)
            if s.optimizer == "adamw":
                m[name] = s.mom * m[name] + (1 - s.mom) * g
                v[name] = s.adam_beta2 * v[name] + (1 - s.adam_beta2) * g**2
                spread = np.sqrt(v[name] / (1 - s.adam_beta2**self.t)) + s.adam_epsilon
                w -= lr * (m[name] / (1 - s.mom**self.t) / spread + wd * w)
                continue
            if s.optimizer == "sgdw":  # Composer's, whose decay is lr / peak times its own constant
                m[name] = s.mom * m[name] + g
                w *= 1 - lr * s.wd
                w -= lr * m[name]
                continue
            w_norm, g_norm, trust = np.linalg.norm(w), np.linalg.norm(g), 1
            if s.optimizer == "lars" and w.ndim > 1 and w_norm > 0 and g_norm > 0:
                trust = s.lars_eta * w_norm / (g_norm + wd * w_norm)
            inside, outside = (lr, 1)
            if s.optimizer == "lars" and s.lars_form == "nvidia":
                inside, outside = (1, lr)
            m[name] = s.mom * m[name] + inside * trust * (g + wd * w)
            w -= outside * m[name]


class Harness:
    """Drives one engine's optimizer with NumPy arrays."""

    def __init__(self, engine, settings, weights):
        self.engine = engine
        if engine == "mxnet":
            from mxnet import nd

            from common.engines.mxnet.optimizer import Optimizer

            self.weights = {name: nd.array(w, dtype=w.dtype) for name, w in weights.items()}
            self.gradients = {name: w.zeros_like() for name, w in self.weights.items()}
            self.optimizer = Optimizer(settings, self.weights, self.gradients)
        else:
            import torch

            from common.engines.torch.optimizer import Optimizer

            self.weights = {name: torch.tensor(w) for name, w in weights.items()}
            for name, w in self.weights.items():  # as the model lays them out
                self.weights[name] = w.to(memory_format=torch.channels_last) if w.dim() == 4 else w
            self.optimizer = Optimizer(settings, self.weights, fused=engine == "triton")
            self.gradients = self.optimizer.grads.views

    def read(self, tensors):
        get = "asnumpy" if self.engine == "mxnet" else "numpy"
        return {name: getattr(tensor, get)().copy() for name, tensor in tensors.items()}

    @property
    def scale(self):
        return self.read(self.optimizer.counters)["loss_scale"].item()

    def step(self, gradients, lr):
        for name, gradient in gradients.items():
            target, scaled = self.gradients[name], np.float32(gradient) * self.scale
            target[:] = scaled if self.engine == "mxnet" else target.new_tensor(scaled)
        lr = lr if self.engine == "mxnet" else target.new_tensor([lr])
        return self.read({"applied": self.optimizer.step(lr)})["applied"].item()

    def state(self):
        state = {"weights": self.weights, "masters": self.optimizer.masters, **self.optimizer.slots}
        return {(kind, n): v for kind, part in state.items() for n, v in self.read(part).items()}


def draw(random, dtype, std=1.0):
    return {
        name: random.normal(0, std, shape).astype(dtype if len(shape) > 1 else "float32")
        for name, shape in SHAPES.items()
    }


@pytest.mark.parametrize("clip", [None, 2.6])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("rule", RULES)
def test_follows_the_formula_through_a_schedule(engine_name, rule, dtype, clip):
    settings = UpdateSettings(wd=0.02, lars_eta=0.01, clip_global_norm=clip, **RULES[rule])
    peak = f"--lr={2 if 'lars' in rule else 0.05}"
    schedule = schedule_of(
        "--num-epochs=6", "--warmup-epochs=2", "--batch-size=1", peak, samples=10
    )
    random = np.random.default_rng(0)
    start = draw(random, dtype)
    start["twin"][:] = 0  # no trust ratio exists for it at first
    formula, harness = Formula(settings, start), Harness(engine_name, settings, start)
    for step in range(1, 61):
        gradients, lr = draw(random, dtype, 0.05 + step / 1000), schedule.learning_rate(step)
        if step == 7:
            gradients["conv"][:] = 0
        if step % 20 == 5 and dtype == "float16":  # skipped steps must leave no trace
            assert not harness.step(gradients | {"dense": gradients["dense"] * np.nan}, lr)
            continue
        formula.step(gradients, lr)
        assert harness.step(gradients, lr)
    found = harness.state()
    for name, expected in formula.w.items():
        master = found["masters", name]
        assert relative_error(master - start[name], expected - start[name]) < 1e-4, name
        assert (found["weights", name] == master.astype(start[name].dtype)).all()


@pytest.mark.parametrize(("rule", "lr"), [("lars", 2e-3), ("sgd", 2e-5), ("adamw", 2e-5)])
def test_updates_too_small_for_fp16_add_up(engine_name, rule, lr):
    settings = UpdateSettings(wd=0, **RULES[rule])
    start = {name: np.ones_like(w) for name, w in draw(np.random.default_rng(), "float16").items()}
    gradients = {name: w / 8 for name, w in start.items()}
    formula, harness = Formula(settings, start), Harness(engine_name, settings, start)
    for _ in range(200):
        before = formula.w["conv"].copy()
        formula.step(gradients, lr)
        harness.step(gradients, lr)
        assert (np.float16(1 - (before - formula.w["conv"])) == 1).all()
    found = harness.state()
    assert (found["weights", "conv"] < 1).all()
    assert relative_error(1 - found["masters", "conv"], 1 - formula.w["conv"]) < 2e-3


@pytest.mark.parametrize("poison", [np.inf, np.nan])
@pytest.mark.parametrize("rule", RULES)
def test_overflow_changes_nothing_but_the_scale(engine_name, rule, poison):
    random = np.random.default_rng(1)
    settings = UpdateSettings(clip_global_norm=1.0, **RULES[rule])
    harness = Harness(engine_name, settings, draw(random, "float16"))
    harness.step(draw(random, "float16"), 0.1)
    before, scale = harness.state(), harness.scale
    gradients = draw(random, "float16")
    gradients["gamma"][3] = poison
    assert not harness.step(gradients, 0.2)
    assert harness.scale == scale / 2
    for key, value in harness.state().items():
        assert (value == before[key]).all(), key


def test_scale_doubles_after_a_clean_streak(engine_name, monkeypatch):
    monkeypatch.setattr(update_rule, "GROWTH_INTERVAL", 3)
    random = np.random.default_rng(2)
    harness = Harness(engine_name, UpdateSettings(), draw(random, "float16"))
    first, scales = harness.scale, []
    for _ in range(7):
        harness.step(draw(random, "float16", 0.1), 0.1)
        scales.append(harness.scale / first)
    assert scales == [1, 1, 2, 2, 2, 4, 4]


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (512, 32, 1, 1), (256, 64, 3, 3)])
def test_muon_steps_along_the_polar_factor_of_each_block(shape):
    settings = UpdateSettings(optimizer="muon", lars_eta=0.01, wd=0.02)
    random, lr = np.random.default_rng(3), 0.5
    first, second, start = (
        {"conv": np.float32(random.normal(size=shape)), "gamma": np.float32(random.normal(size=8))}
        for _ in range(3)
    )
    harness = Harness("torch", settings, start)
    harness.step(first, lr)
    before = harness.read(harness.weights)
    harness.step(second, lr)
    after = harness.read(harness.weights)
    ahead = {name: 0.19 * second[name] + 0.081 * first[name] for name in start}  # at momentum 0.9
    assert relative_error(before["gamma"] - after["gamma"], lr * ahead["gamma"]) < 1e-4
    step = (before["conv"] * (1 - lr * settings.wd) - after["conv"]).reshape(shape[0], -1)
    assert np.linalg.norm(step) == pytest.approx(lr * 0.01 * np.sqrt(2 * shape[0]), rel=1e-3)
    parts = 2 if shape[0] == 256 else 1
    blocks = np.split(ahead["conv"].reshape(step.shape), parts)
    for found, block in zip(np.split(step, parts), blocks, strict=True):
        left, _, right = np.linalg.svd(block, full_matrices=False)
        in_its_axes = left.T @ found @ right.T
        values = np.diag(in_its_axes)
        assert relative_error(in_its_axes, np.diag(values)) < 1e-2
        assert 0 < values.max() < 1.8 * values.min()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.08)])
def test_muon_in_a_gpus_tiles_is_muon_on_each_update(dtype, tolerance):
    import torch

    from common.engines.torch.buffers import FlatBuffer
    from common.engines.torch.muon import Orthogonalizer, TiledOrthogonalizer

    torch.manual_seed(0)
    shapes = [(5, 70), (64, 3, 7, 7), (256, 64, 3, 3), (512, 256, 1, 1), (300, 20, 1, 1), (8,)]
    tensors = {str(shape): torch.empty(shape) for shape in shapes}
    for name, tensor in tensors.items():
        tensors[name] = (
            tensor.to(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor
        )
    expected, found = FlatBuffer(tensors), FlatBuffer(tensors)
    for power, view in enumerate(expected.views.values()):  # no block may feel another's scale
        view.normal_(std=10.0**-power)
    found.rows.copy_(expected.rows)

    Orthogonalizer(list(expected.views.values())[1:-1], torch.float32)()
    TiledOrthogonalizer(list(found.views.values())[1:-1], getattr(torch, dtype))()
    for name, view in expected.views.items():
        assert relative_error(found.views[name].numpy(), view.numpy()) < tolerance, name
    assert not found.rows[expected.rows == 0].any()


def test_muon_evens_out_singular_values_that_differ_thirtyfold():
    settings = UpdateSettings(optimizer="muon", wd=0)
    harness = Harness("torch", settings, {"conv": np.zeros((8, 8, 1, 1), np.float32)})
    harness.step({"conv": np.diag(np.geomspace(1, 30, 8))[..., None, None]}, 1)
    values = -np.diag(harness.read(harness.weights)["conv"][..., 0, 0])
    assert 0 < values.max() < 1.8 * values.min()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("engine", "rule"),
    [("torch", "sgdw"), ("triton", "sgdw"), ("triton", "lars"), ("triton", "sgd")],
)
def test_decoupled_decay_and_the_gpu_kernel_follow_the_formula(engine, rule, dtype):
    settings = UpdateSettings(optimizer=rule, wd=0.02, lars_eta=0.01)
    random = np.random.default_rng(0)
    start = draw(random, dtype)
    harness, formula = Harness(engine, settings, start), Formula(settings, start)
    for lr in (0.1, 0.4, 0.2):
        gradients = draw(random, "float32", 0.1)
        formula.step(gradients, lr)
        harness.step(gradients, lr)
        if dtype == "float16":
            assert not harness.step({"dense": np.full(SHAPES["dense"], np.nan)}, 5.0)

    state = harness.state()
    for name, expected in formula.w.items():
        assert relative_error(state["masters", name] - start[name], expected - start[name]) < 1e-4
        assert (state["weights", name] == state["masters", name].astype(start[name].dtype)).all()
