import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ude
from ude.models import faults
from ude.models.parameters import Parameter

pytestmark = pytest.mark.usefixtures("x64")

X = 0.3
VALUES = {
    "-x^2": -0.09,
    "-x**2": -0.09,
    "2^3^2": 512,
    "2^-1*4": 2,
    "(-2)^3 + x^-2": -8 + X**-2,
    "1 - 2 - 3 + 8/4/2": -3,
    "1e-3 + .5 + 2.": 2.501,
    "2*-x": -0.6,
    "2\u00d7x \u2212 1": -0.4,
    "0 < x <= 0.3": 1,
    "1 > x > 0.5": 0,
    "x > 1 or x < 1 and not x == 0.3": 0,
    "(x > 0) & (x != 1)": 1,
    "where(x >= 1, 5, 7)": 7,
    "min(3, x, 2) + max(x, 1)": 1.3,
    "log(x) + ln(x) + log10(x) + log2(x)": 2 * math.log(X) + math.log10(X) + math.log2(X),
    "sigmoid(x) + softplus(x)": 1 / (1 + math.exp(-X)) + math.log1p(math.exp(X)),
    "-7 % 3 + mod(7.5, 2)": 3.5,
    "floor(-x) + 10*ceil(x) + clip(5, 0, x)": 9.3,
    "sin(pi/2) + cot(x) + arctan(x)": 1 + 1 / math.tan(X) + math.atan(X),
    "atan2(x, -1) + erf(x) + acosh(1 + x)": math.atan2(X, -1) + math.erf(X) + math.acosh(1.3),
    "heaviside(x) + relu(-x) + sign(-x) + abs(-x)": 0.3,
    "+".join(["x"] * 2000): 600,
}


@pytest.mark.parametrize("engine", [pytest.param("diffrax", marks=pytest.mark.slow), "fused"])
@pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=pytest.mark.slow)])
def test_the_logarithm_of_an_exact_power_is_whole(equations, engine, dtype):
    texts = {"x": "0", "y": "0", "a": "floor(log10(x)) + ceil(log10(x))"}
    model = equations(texts | {"b": "floor(log2(y)) + ceil(log2(y))"})
    most = np.finfo(dtype).maxexp * 3 // 10 - 1
    powers = np.arange(-most, most + 1)
    y0s = np.array([[float(f"1e{n}"), 2.0 ** (3 * n + n % 3), 0, 0] for n in powers], dtype)
    y0s = np.concatenate([y0s, np.array([[999.99, 8.0001, 0, 0]], dtype)])
    found = ude.solve_ensemble(model, y0s, [0, 1], engine=engine, method="tsit5", dt=1).ys[:, 1, 2:]
    expected = [*(2 * np.stack([powers, 3 * powers + powers % 3], axis=1)), [5, 7]]
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_values_match_python_arithmetic(equations):
    model = equations({"x": "0", **{f"s{i}": text for i, text in enumerate(VALUES)}})
    found = model(0.0, jnp.full(len(VALUES) + 1, X))[1:]
    assert dict(zip(VALUES, found.tolist(), strict=True)) == pytest.approx(VALUES)


def test_every_name_is_the_users(equations):
    names = {"E": 2.0, "k": 0.5, "I": 3.0, "lambda": 5.0, "\u03b2": 7.0, "exp": 1.0, "or": 2.0}
    rates = {"S": "E*k", "N": "I*I", "on": "lambda*\u03b2", "a b": "exp(exp) + or*`a b`"}
    assert equations(rates, **names)(0.0, jnp.ones(4)).tolist() == pytest.approx(
        [1, 9, 35, math.e + 2]
    )


def test_definitions_come_in_any_order_and_may_name_a_whole_network(equations):
    model = equations({"x": "a"}, define={"a": "2*b + n[1]", "b": "x + 1", "n": "U(x, b)"})
    expected = 4 + model.networks["U"](1.0, 2.0)[1]
    assert model(0.0, jnp.ones(1))[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "marked", "words"),
    [
        ("k2*sqrt(x) - k5*x", "k5", 'uses "k5", which is not defined'),
        ("2x", "x", "Write a product with *"),
        ("k2(x + 1)", "k2", "k2*(...)"),
        ("sqr(x)", "sqr", 'Did you mean "sqrt"?'),
        ("exp(x, 2)", "exp(x, 2)", "it takes 1"),
        ("1 + (x*2", "(", "never closed"),
        ("x + U(x)", "U(x)", "all 2 outputs"),
        ("U(x)[2]", "[2]", "outputs 0 to 1"),
        ("U(x)[0] + U(x, x)[1]", "U(x, x)", "2 inputs, but 1 elsewhere"),
        ("0,5*x", ",", "decimals with a point"),
        ("1 if x else 2", "if", "where(condition"),
        ("__import__('os').getcwd()", "'", "needs a number"),
        ("(" * 200 + "x" + ")" * 200, "(", "nested over"),
    ],
)
def test_errors_point_at_the_fault(equations, text, marked, words):
    with pytest.raises(ude.InputError) as caught:
        equations({"x": text}, k2=1.0)
    _, line, carets, *_ = str(caught.value).splitlines()
    assert words in str(caught.value)
    assert line[carets.index("^") : len(carets)] == marked


def test_a_cycle_is_spelled_out(equations):
    with pytest.raises(ude.InputError, match=r"a -> b -> c -> a"):
        equations({"x": "a"}, define={"a": "b", "b": "c + 1", "c": "2*a"})


PIECES = [
    *[
        "x",
        "k",
        "U",
        "(",
        ")",
        "(",
        ")",
        "[",
        "]",
        "0",
        "1.5",
        "e",
        "+",
        "-",
        "*",
        "/",
        "^",
        ",",
        "<",
        "==",
        "and",
        "not",
        "where",
        "min",
        "sqrt",
        "t",
        "`",
        "%",
        ".",
    ],
    " ",
]


def test_any_text_parses_or_gives_a_clear_error(equations):
    @settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.sampled_from(PIECES) | st.characters(), max_size=12).map("".join))
    def attempt(text):
        try:
            model = equations({"x": text}, k=2.0)
        except ude.InputError as error:
            assert str(error).startswith("m.yaml, line 1: the equation for x ")
        else:
            assert jax.eval_shape(lambda y: model(0.0, y), jnp.ones(1)).shape == (1,)

    attempt()


# Each is evaluated at x = 0, where plain JAX gives a NaN value or derivative.
SINGULAR = {
    "(x/K)^n / (1 + (x/K)^n)": 0,
    "1/(1 + (K/x)^n)": 0,
    "1/(1 + (K/x)^2)": 0,
    "exp(n*log(x))": 0,
    "exp(-K/x)": 0,
    "n*x*log(K/x)": 0,
    "K*sqrt(x)": 0,
    "K*sqrt(max(x - 1, 0))": 0,
    "sqrt(x^2 + (K*x)^2)": 0,
    "1/(1 + exp(1000*K - x + 1000))": 0,
    "1/cosh(2000*K)": 0,
    "where(x > 1, -K*sqrt(x - 1), 2)": 2,
    "where(x > 0, sin(K*x)/x, 1)": 1,
    "where(x > 0, tanh(K*log(x - n))^2, 1)": 1,
    "where(x > 0, K*asin(2 + n) + U(log(x))[0], 1)": 1,
    "-K*(x > 1)*sqrt(x - 1)": 0,
    "x > 0 and log(x - K) > 0": 0,
    "atan2(K*x, x)": 0,
}


@pytest.mark.slow
def test_singular_points_keep_their_values_and_have_zero_derivatives(equations):
    rates = {"x": "0", **{f"s{i}": text for i, text in enumerate(SINGULAR)}}
    model, y = equations(rates, K=jnp.array(0.5), n=jnp.array(0.5)), jnp.zeros(len(rates))

    def f(model):
        return model(0.0, y)[1:]

    def slope(model):
        return jax.jvp(lambda y: model(0.0, y), (y,), (jnp.ones_like(y),))[1].sum()

    assert dict(zip(SINGULAR, eqx.filter_jit(f)(model).tolist(), strict=True)) == SINGULAR
    for derivative in (eqx.filter_jacfwd(f), eqx.filter_jacrev(f)):
        assert not any(np.any(leaf) for leaf in jax.tree.leaves(eqx.filter_jit(derivative)(model)))
    second = eqx.filter_jit(eqx.filter_grad(slope))(model)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(second))


def test_guarded_derivatives_match_plain_ones_at_ordinary_points(equations):
    model = equations({"x": "sqrt(x)*y^x/log(2 + y) + exp(x/y)^2", "y": "asin(x/2)*sinh(y/x)^-3"})

    def plain(u):
        x, y = u
        first = jnp.sqrt(x) * y**x / jnp.log(2 + y) + jnp.exp(x / y) ** 2
        return jnp.stack([first, jnp.asin(x / 2) * jnp.sinh(y / x) ** -3])

    u = jnp.array([0.7, 1.3])
    for order in (jax.jacrev, jax.hessian):
        np.testing.assert_allclose(
            jax.jit(order(lambda u: model(0.0, u)))(u), jax.jit(order(plain))(u), rtol=1e-12
        )


@pytest.mark.parametrize("text", ["sqrt(1000*x)", "(x/0.001)^1.5", "where(sqrt(x) > 1, 1, 0)"])
def test_a_domain_has_slack_but_a_real_violation_shows(equations, text):
    model = equations({"x": text}, slack=1e-6)
    assert model(0.0, jnp.array([-5e-7]))[0] == 0
    assert np.isnan(model(0.0, jnp.array([-1e-5]))[0])
    cause = faults.explain(model.at(0.0, jnp.array([-1.0]), None), model.system.rates, "now")
    assert "takes sqrt of -1" in cause or "takes a power of -1e+03" in cause


def test_an_unknown_that_nothing_uses_is_named(equations):
    unknown = {name: Parameter(1.0) for name in ("limit", "spare", "k", "T")}
    model = equations({"x": "where(x > limit, k, 0) + (t > T)"}, **unknown)
    assert [note.split()[0] for note in faults.blind_spots(model, [])] == ["spare"]
