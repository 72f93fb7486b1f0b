import h5py
import jax
import numpy as np
import pytest
import scipy.signal
import yaml
from scipy.integrate import solve_ivp

import ude
from ude.formats.petab.files import read_files


def write_network(path, layers, steps, inputs=("x",)):
    """Each step is (a layer's id or a function, its arguments), and is named n0, n1 and so on."""
    forward = [{"name": name, "op": "placeholder", "target": name} for name in inputs]
    for i, (target, args, *options) in enumerate(steps):
        op = "call_module" if target in layers else "call_function"
        node = {"name": f"n{i}", "op": op, "target": target, "args": args}
        forward.append(node | {"kwargs": dict(*options)})
    forward.append({"name": "out", "op": "output", "target": "out", "args": [forward[-1]["name"]]})
    layers = [{"layer_id": k, "layer_type": v[0], "args": v[1]} for k, v in layers.items()]
    path.write_text(yaml.safe_dump({"nn_model_id": "net", "layers": layers, "forward": forward}))
    return path


def layer(tmp_path, kind, **args):
    return ude.read_network(write_network(tmp_path / "n.yaml", {"l": (kind, args)}, [("l", ["x"])]))


X = np.arange(1.0, 8)[None] * [1, -1, 1, 1, -1, 1, 1]


@pytest.mark.parametrize(
    ("kind", "args", "expected"),
    [
        ("MaxPool1d", {"kernel_size": 2, "ceil_mode": True}, [1, 4, 6, 7]),
        (
            "MaxPool1d",
            {"kernel_size": 2, "dilation": 3, "stride": 1, "padding": 1},
            [3, 4, -2, 6, 7, -5],
        ),
        ("AvgPool1d", {"kernel_size": 3, "padding": 1}, [-1 / 3, 2 / 3, 13 / 3]),
        (
            "AvgPool1d",
            {"kernel_size": 3, "padding": 1, "count_include_pad": False},
            [-0.5, 2 / 3, 6.5],
        ),
        ("LPPool1d", {"norm_type": 2, "kernel_size": 2, "stride": 4}, [5**0.5, 61**0.5]),
        ("AdaptiveAvgPool1d", {"output_size": 3}, [2 / 3, 2 / 3, 8 / 3]),
        ("AdaptiveMaxPool1d", {"output_size": [2]}, [4, 7]),
        ("InstanceNorm1d", {"num_features": 1, "eps": "0e0"}, (X[0] - 2) / 4),
        ("Hardtanh", {"min_val": -3, "max_val": 2}, [1, -2, 2, 2, -3, 2, 2]),
    ],
)
def test_a_layer_without_weights(tmp_path, kind, args, expected):
    network = layer(tmp_path, kind, **args)
    np.testing.assert_allclose(jax.jit(lambda x: network(x))(X), [expected], rtol=1e-6)


def test_functions_take_their_arguments_by_place_or_by_name(tmp_path):
    steps = [("max_pool1d", ["x", 2], {"stride": 3}), ("leaky_relu", ["x", 0.5])]
    steps += [("cat", [["n0", "n1"]], {"dim": 1})]
    network = ude.read_network(write_network(tmp_path / "n.yaml", {}, steps))
    np.testing.assert_allclose(jax.jit(lambda x: network(x))(X), [[1, 4, 1, -1, 3, 4, -2.5, 6, 7]])


def test_arithmetic_and_an_axis_as_the_official_exporter_writes_them(tmp_path):
    steps = [("truediv", ["x", 4]), ("pow", ["n0", 2]), ("neg", ["n1"]), ("exp", ["n2"])]
    steps += [("cat", [["x", "n3"], 1], {"dim": 0})]
    network = ude.read_network(write_network(tmp_path / "n.yaml", {}, steps))
    expected = np.hstack([X, np.exp(-((X / 4) ** 2))])
    np.testing.assert_allclose(jax.jit(lambda x: network(x))(X), expected, rtol=1e-6)


def test_a_convolution_correlates_and_its_transpose_is_its_adjoint(tmp_path, x64):
    shared = {
        "kernel_size": [3, 2],
        "stride": [2, 1],
        "padding": [1, 0],
        "groups": 2,
        "bias": False,
    }
    forward = layer(tmp_path, "Conv2d", in_channels=2, out_channels=4, **shared)
    x, y = (np.random.default_rng(0).normal(size=shape) for shape in [(2, 6, 5), (4, 3, 4)])
    kernel, padded = forward.weights["l"]["weight"], np.pad(x[1], [(1, 1), (0, 0)])
    expected = scipy.signal.correlate2d(padded, kernel[3, 0], "valid")[::2]
    np.testing.assert_allclose(forward(x)[3], expected)
    shared["output_padding"] = [1, 0]
    back = layer(tmp_path, "ConvTranspose2d", in_channels=4, out_channels=2, **shared)
    back.weights["l"]["weight"] = kernel
    assert np.vdot(back(y), x) == pytest.approx(np.vdot(y, forward(x)))


@pytest.mark.slow
def test_dropout_acts_only_with_a_key(tmp_path):
    x, key = np.random.default_rng(0).normal(size=(4000, 5)), jax.random.key(0)
    channels, alpha = layer(tmp_path, "Dropout1d", p=0.25), layer(tmp_path, "AlphaDropout", p=0.25)
    np.testing.assert_allclose(channels(x), x, rtol=1e-6)
    gains = np.round(np.asarray(channels(x, key=key)) / x, 3)
    assert np.ptp(gains, axis=1).max() == 0 and gains.mean() == pytest.approx(1, abs=0.04)
    kept = np.asarray(alpha(x, key=key))
    assert [kept.mean(), kept.std()] == pytest.approx([0, 1], abs=0.03) and np.any(kept != x)


@pytest.mark.parametrize(
    ("kind", "args", "message"),
    [
        ("LSTM", {}, 'layer type "LSTM"'),
        ("Linear", {"in_features": 1}, '"out_features" of l .* is missing'),
        ("Flatten", {"order": "F"}, '"order" of l .* is not supported'),
        ("Softplus", {"gamma": 2}, "gamma"),
        ("Linear", {"in_features": 3, "out_features": 1}, r"cannot apply n0 .* shape \(1, 7\)"),
    ],
)
def test_a_fault_in_a_network_is_named(tmp_path, kind, args, message):
    with pytest.raises(ude.InputError, match=message):
        layer(tmp_path, kind, **args)(X)


RNG = np.random.default_rng(1)
W1, W2, V = RNG.normal(size=(3, 3)), RNG.normal(size=(2, 3)), RNG.normal(size=(1, 2))
IMAGES = {"one;three": np.array([0.3, -0.2]), "two": np.array([1.0, 0.5])}


@pytest.fixture
def hybrid(sbml, petab, tmp_path):
    """`net` is in the rate and in an observable, and `pre` gives the initial value."""
    sbml(parameters={"x": 1, "growth": 0, "k": 0.7}, rules={"x'": "growth - k*x"})
    sizes = {"a": (3, 3), "b": (3, 2), "c": (2, 1)}
    dense = {k: ("Linear", {"in_features": i, "out_features": o}) for k, (i, o) in sizes.items()}
    steps = [("cat", [["x", "image"]]), ("a", ["n0"]), ("tanh", ["n1"]), ("b", ["n2"])]
    write_network(tmp_path / "net.yaml", {k: dense[k] for k in "ab"}, steps, ("x", "image"))
    write_network(tmp_path / "pre.yaml", {"c": dense["c"]}, [("c", ["x"]), ("softplus", ["n0"])])
    with h5py.File(tmp_path / "arrays.h5", "w") as file:
        file["metadata/pytorch_format"] = True
        for path, array in {"net/a": W1, "net/b": W2, "pre/c": V}.items():
            file[f"parameters/{path}/weight"] = array
            file[f"parameters/{path}/bias"] = np.ones(len(array))
        for conditions, array in IMAGES.items():
            file[f"inputs/image/{conditions}"] = array
    networks = {
        name: {"location": f"{name}.yaml", "format": "YAML", "pre_initialization": name == "pre"}
        for name in ("net", "pre")
    }
    sciml = {"version": "0.1.0", "required": True, "neural_networks": networks}
    sciml |= {"array_files": ["arrays.h5"], "hybridization_files": ["hybridization.tsv"]}
    return petab(
        2,
        {"sciml": sciml},
        mapping="""petabEntityId | modelEntityId
            state | net.inputs[0][0]
            image | net.inputs[1]
            out0  | net.outputs[0][0]
            out1  | net.outputs[0][1]
            all   | net.parameters
            bias  | net.parameters[a].bias
            last  | net.parameters[b]
            k_in  | pre.inputs[0][0]
            level | pre.inputs[0][1]
            start | pre.outputs[0][0]
            early | pre.parameters""",
        hybridization="targetId|targetValue\nstate|x - k\nimage|array\ngrowth|out0\nk_in|k",
        condition="conditionId|targetId|targetValue\none|level|2\none|x|start\ntwo|level|k\nfour|level|1",
        experiment="experimentId|time|conditionId\ne|0|one\ne|1|two\nf|0|two",
        parameter="""parameterId | nominalValue | estimate | priorDistribution | priorParameters
            k     | 0.7   | true
            bias  | 0.1   | true | normal | 0;2
            all   | array | true
            last  | array | false
            early | array | true""",
        observable="observableId|observableFormula|noiseFormula\ny|x + out1|1",
        measurement="observableId|experimentId|time|measurement\ny|e|0.5|0\ny|e|2|0\ny|f|1|0",
    )


def hybrid_truth(k=0.7, w1=W1, v=V):
    def net(x, image):
        return W2 @ np.tanh(w1 @ [x - k, *image] + 0.1) + 1

    def advance(x, image, span):
        path = solve_ivp(
            lambda t, y: net(y[0], image)[0] - k * y, (0, span), [x], rtol=1e-12, atol=1e-13
        )
        return path.y[0, -1]

    (one, two), start = IMAGES.values(), np.logaddexp(0, v[0] @ [k, 2] + 1)
    ends = [advance(start, one, 0.5), advance(advance(start, one, 1), two, 1), advance(1, two, 1)]
    return np.array([x + net(x, image)[1] for x, image in zip(ends, (one, two, two), strict=True)])


def test_networks_in_a_rate_in_an_observable_and_ahead_of_the_solve(hybrid):
    problem = ude.read_petab(hybrid, engine="fused")
    np.testing.assert_allclose(problem.simulate()["simulation"], hybrid_truth(), rtol=1e-6)
    np.testing.assert_array_equal(problem.nominal["net"]["a"]["bias"], [0.1] * 3)
    score, gradient = problem.score(), problem.gradient()
    prior = 3 * (0.1**2 / 8 + np.log(2 * np.sqrt(2 * np.pi)))
    assert score["objective"] - score["nll"] == pytest.approx(prior)
    assert list(gradient["net"]) == ["a"]
    for name, at, found in [
        ("k", 0.7, gradient["k"]),
        ("w1", W1, gradient["net"]["a"]["weight"]),
        ("v", V, gradient["pre"]["c"]["weight"]),
    ]:
        step = 1e-5 * np.random.default_rng(0).normal(size=np.shape(at))
        up, down = (np.sum(hybrid_truth(**{name: at + s}) ** 2) / 2 for s in (step, -step))
        assert np.sum(found * step) == pytest.approx((up - down) / 2, rel=1e-4)


@pytest.mark.slow
def test_training_leaves_frozen_weights_alone(hybrid, tmp_path):
    ude.train(hybrid, out=tmp_path / "run")
    result = ude.load(tmp_path / "run")
    assert result.summary["train"]["chi2"] < 1e-4 < np.sum(hybrid_truth() ** 2)
    np.testing.assert_array_equal(result.values["net"]["b"]["weight"], W2)
    again = ude.read_network(tmp_path / "net.yaml", tmp_path / "run/estimates.hdf5")
    np.testing.assert_array_equal(again.weights["a"]["weight"], result.values["net"]["a"]["weight"])


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("problem.yaml", "YAML", "pytorch", '"pytorch" is code, which is never run'),
        ("mapping.tsv", "[a].bias", "[z].bias", r'no weights "\[z\]\.bias"'),
        ("mapping.tsv", "outputs[0][1]", "outputs[0][2]", "must be one entry of net's outputs"),
        ("parameter.tsv", "early\tarray\ttrue", "", "no row for pre.c.weight"),
        ("hybridization.tsv", "growth", "x", "a network cannot replace the state x"),
        ("hybridization.tsv", "k_in\tk", "", "the input k_in of pre has no value"),
        (
            "experiment.tsv",
            "f\t0\ttwo",
            "f\t0\tfour",
            'needs exactly one array in the experiment "f"',
        ),
    ],
)
def test_a_fault_in_the_wiring_is_named(hybrid, tmp_path, file, old, new, message):
    text = (tmp_path / file).read_text()
    assert old in text
    (tmp_path / file).write_text(text.replace(old, new))
    with pytest.raises(ude.InputError, match=message):
        ude.read_petab(hybrid)


def test_an_array_file_cannot_reach_another_file(hybrid, tmp_path):
    with h5py.File(tmp_path / "arrays.h5", "a") as file:
        file["inputs/other"] = h5py.ExternalLink("elsewhere.h5", "/")
    with pytest.raises(ude.InputError, match="inputs/other is a link"):
        ude.read_petab(hybrid)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        (
            "problem.yaml",
            "format_version:",
            "id: !!python/object/apply:os.mkdir [ran]\nformat_version:",
        ),
        ("net.yaml", "nn_model_id: net", "nn_model_id: !!python/object/apply:os.mkdir [ran]"),
        ("net.yaml", "target: tanh", "target: open('ran', 'w')"),
        ("net.yaml", "in_features: 3", "in_features: open('ran', 'w')"),
        ("hybridization.tsv", "x - k", "open('ran', 'w')"),
        ("condition.tsv", "level\t2", "level\topen('ran', 'w')"),
        ("parameter.tsv", "0.7", "open('ran', 'w')"),
        ("model.xml", "<ci> growth </ci>", "<ci> open('ran', 'w') </ci>"),
    ],
)
def test_code_in_any_file_is_refused_and_not_run(hybrid, tmp_path, monkeypatch, file, old, new):
    monkeypatch.chdir(tmp_path)
    text = (tmp_path / file).read_text()
    assert old in text
    (tmp_path / file).write_text(text.replace(old, new))
    with pytest.raises(ude.InputError):
        ude.read_petab(hybrid)
    assert not (tmp_path / "ran").exists()


def test_the_official_library_s_key_for_networks_is_read(hybrid, tmp_path):
    hybrid.write_text(hybrid.read_text().replace("neural_networks", "neural_nets"))
    assert list(read_files(hybrid).networks) == ["net", "pre"]
