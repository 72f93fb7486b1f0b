"""SBML's meaning is checked on right-hand sides and initial values, and by one solve."""

import math
import re

import libsbml
import numpy as np
import pytest

import ude
from ude.api.simulate import ensemble
from ude.runs import forward
from ude.runs.config import read_config
from ude.runs.resolved import resolved
from ude.runs.setup import prepare

pytestmark = pytest.mark.usefixtures("x64")
TIMES = "simulate.times=[0, 1]"


def opened(path, *overrides):
    """The initial values, and a function that gives the rates, both by name."""
    parts, data = ensemble(read_config(path, [TIMES, *overrides]))

    def rates(t, **y):
        found = parts.model(t, np.array([float(y[state]) for state in parts.states]))
        return dict(zip(parts.states, found.tolist(), strict=True))

    return dict(zip(parts.states, parts.initial({}, data.first)[0], strict=True)), rates


FORMULAS = {
    "-x^2 - (x - 3) - 1/(2*x)/4": -0.25 + 2.5 - 0.25,
    "(-x)^2*2^-x + (2^x)^3": 0.25 * 2**-0.5 + 2**1.5,
    "root(3, 8*x) + sqrt(x) + log(2, x) + log10(x) + ln(x)": (
        4 ** (1 / 3) + 0.5**0.5 - 1 + math.log10(0.5) + math.log(0.5)
    ),
    "sec(x) + coth(x) + arccot(x) + arcsech(x)": (
        1 / math.cos(0.5) + 1 / math.tanh(0.5) + math.atan(2) + math.acosh(2)
    ),
    "piecewise(1, x > 1, 2, 0 < x < 1 && !(time < 1), 3)": 2,
    "piecewise(1, xor(true, x > 0, x < 1) || false, 0) + piecewise(2, implies(x > 1, false), 0)": 3,
    "quotient(-7, 2) + 10*rem(-7, 2) + ceil(x) + floor(-x) + max(x, 1, -2) + abs(-x)": -11.5,
    "exponentiale + pi + avogadro*1e-23 + 1.1e-5*time": math.e + math.pi + 6.02214179 + 2.2e-5,
    "hill(twice(x), x + 1) + t + data": 1 / 2.5 + 5 + 7,
    "floor(log10(2000*x)) + floor(log(3, 486*x))": 3 + 5,
    "rateOf(x) + rateOf(t)": -1.5,
    "and(4*x) + or(3) + and() + or()": 3,
    "+".join(["x"] * 400): 200,
}


@pytest.mark.filterwarnings("ignore:.*within a range")
def test_each_formula_has_its_value(sbml):
    path = sbml(
        parameters={"x": 0.5, "t": 5, "data": 7} | {f"y{i}": 0 for i in range(len(FORMULAS))},
        rules={"x'": "-3*x"} | {f"y{i}'": text for i, text in enumerate(FORMULAS)},
        functions={"twice": "lambda(x, 2*x)", "hill": "lambda(K, x, K/(K + x))"},
    )
    start, rates = opened(path)
    assert list(rates(2, **start).values())[1:] == pytest.approx(list(FORMULAS.values()), 1e-13)


@pytest.mark.parametrize("level", [(2, 4), (3, 1)])
def test_species_follow_their_units_and_compartments(sbml, level):
    path = sbml(
        compartments={"cell": 2, "bud": 4},
        species={
            "A": {"InitialAmount": 6},
            "N": {"InitialConcentration": 5, "HasOnlySubstanceUnits": True},
            "X": {"InitialConcentration": 7, "BoundaryCondition": True},
            "G": {"InitialConcentration": 0.5, "Compartment": "bud"},
        },
        parameters={"k": 100, "first": None},
        starts={"first": "2*A"},
        rules={"bud'": "G"},
        reactions=[("r", "2 A + X -> N + 3 G", "k*A*X", {"k": 0.1}), ("s", "-> A", "k + first")],
        level=level,
    )
    start, rates = opened(path)
    assert start == {"bud": 4, "A": 3, "N": 10, "G.amount": 2, "first": 6}
    expected = {"bud": 0.5, "A": (106 - 2 * 0.7) / 2, "N": 0.7, "G.amount": 2.1, "first": 0}
    assert rates(0, **start | {"A": 1}) == pytest.approx(expected)


def test_any_compartment_with_a_size_dilutes(sbml):
    path = sbml(
        compartments={"cell": None, "bud": 1, "point": 2, "bare": None},
        species={
            name: {"InitialAmount": 6, "Compartment": home}
            for name, home in {"A": "cell", "B": "bud", "P": "point", "N": "bare"}.items()
        },
        rules={"bud'": "1", "cell": "B"},
        reactions=[("r", "P + N ->", "A")],
    )
    text = re.sub('id="(point|bare)"', r'\g<0> spatialDimensions="0"', path.read_text())
    path.write_text(text)
    start, rates = opened(path)
    assert start == {"bud": 1, "A.amount": 6, "B.amount": 6, "P": 3, "N": 6}
    later = rates(0, **start | {"bud": 4})  # B and the cell are 1.5, so A is 4
    assert (later["P"], later["N"]) == (-2, -4)


@pytest.mark.parametrize(
    ("parts", "event", "expected"),
    [
        ({"events": [("time > 1", {"cell": "4*cell"})]}, None, 3 / 4 + 1),
        ({"events": [("time > 1", {"S": "10", "cell": "4*cell"})]}, None, 10 / 4 + 1),
        ({"events": [("time > 1", {"r": "3"})], "rules": {"cell": "2*r^2"}}, None, 3 / 9 + 1),
        ({"events": [("time > 1", {"cell": "1"})], "rules": {"cell'": "3"}}, None, 3 * 5 + 1),
        ({}, "{when: t > 1, set: {cell: 8}}", 3 / 4 + 1),
    ],
    ids=["resized", "set too", "by a rule", "growing", "by the config"],
)
def test_an_event_that_resizes_keeps_the_amount_under_a_rate_rule(sbml, parts, event, expected):
    rules = {"S'": "1"} | parts.get("rules", {})
    given = {"compartments": {"cell": 2}, "species": {"S": 2}, "parameters": {"r": 1}}
    path = sbml(**given | parts | {"rules": rules})
    overrides = [f"model.events.grow={event}", "model.states.cell=2", "model.equations.cell=0"]
    parts, data = ensemble(read_config(path, [TIMES, *(overrides if event else ())]))
    y0, given = parts.initial({}, data.first)[0], {"events": parts.model.events()}
    ys = ude.solve(parts.model, y0, np.array([0, 2]), **given, method="tsit5").ys
    assert ys[-1, parts.states.index("S")] == pytest.approx(expected)


def test_events_keep_their_meaning_when_they_meet(sbml):
    events = [
        ("x > 1", {"x": "0"}),
        ("x > 1", {"kept": "kept + 1"}),
        ("x > 1", {"lapsed": "1"}, {"lapses": True}),
        ("time >= 1.5", {"a": "b", "level": "2"}, {"priority": "-1"}),
        ("time >= T", {"b": "a"}, {"priority": "2"}),
        ("time > 0", {"level": "1"}),
        ("level >= 1", {"once": "once + 1", "speed": "1"}),
        ("h >= 0.5", {"speed": "0", "stops": "stops + 1"}),
        ("level == 2", {"speed": "b"}),
    ]
    zeros = dict.fromkeys(["x", "kept", "lapsed", "level", "once", "h", "speed", "stops"], 0)
    rules, others = {"x'": "1", "h'": "speed"}, {"a": 3, "b": 4, "T": 1.5}
    path = sbml(parameters=zeros | others, rules=rules, events=events)
    parts, data = ensemble(read_config(path, [TIMES]))
    y0, given = parts.initial({}, data.first)[0], {"events": parts.model.events()}
    ys = ude.solve(parts.model, y0, np.array([0, 2.5]), **given, method="tsit5").ys
    end = dict(zip(parts.states, ys[-1].tolist(), strict=True))
    expected = {"x": 0.5, "kept": 2, "lapsed": 0, "a": 4, "b": 3, "once": 1, "stops": 1, "h": 3.5}
    assert {name: end[name] for name in expected} == pytest.approx(expected)


def test_only_a_trigger_that_holds_at_its_own_time_comes_ahead_of_it(sbml):
    events = [(when, {"x": "0"}) for when in ("time >= 5", "time > 5")]
    model = ensemble(read_config(sbml(parameters={"x": 1}, events=events), [TIMES]))[0].model
    closed, strict = (event.condition(5.0, np.ones(1), None) for event in model.events())
    assert strict < 0 < closed < 1e-11


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_a_value_at_an_event_s_own_time_is_after_it_if_the_trigger_holds_there(sbml, precision):
    counts = {
        **{"time >= 2.5": 1, "time == 1 || time == 2.5": 2, "due": 1, "!(time < T + 1)": 1},
        **{"time > 2.5": 0, "2*time > 5": 0},
    }
    names = [f"n{i}" for i in range(len(counts))]
    path = sbml(
        parameters=dict.fromkeys(names, 0) | {"T": 1.5, "due": None},
        rules={"due": "time - T >= 1"},
        events=[(when, {n: f"{n} + 1"}) for when, n in zip(counts, names, strict=True)],
    )
    solver = f"solver={{method: tsit5, precision: {precision}}}"
    kept = path.with_name("kept.yaml")
    kept.write_text(resolved(read_config(path, ["simulate.times=[2.5]", solver]), {}))
    config = read_config(kept)
    run = forward.simulate(*ensemble(config), config.keys.solver)
    assert run.states[0][0].tolist() == list(counts.values())


def test_a_start_is_checked_with_the_config_s_own_values(sbml):
    events = [("x > limit", {"x": "0"}, {"eager": True})]
    path = sbml(parameters={"x": 1, "limit": 0}, rules={"x'": "1"}, events=events)
    assert opened(path, "model.parameters.limit=2")[0] == {"x": 1}
    with pytest.raises(ude.InputError, match="fires at the start"):
        opened(path, "model.parameters.limit=2", "model.states.x=3")
    with pytest.warns(ude.UdeWarning, match="That depends on limit"):
        read_config(path, ["model.parameters.limit={guess: 2}"])


@pytest.mark.parametrize(
    "changes",
    [
        ["model.replace.cell=2 + t"],
        ["model.replace.g=1 + t/2"],
        ["model.states.g=1", "model.equations.g=0.5"],
    ],
)
def test_a_compartment_that_a_config_lets_grow_dilutes(sbml, changes):
    path = sbml(
        compartments={"cell": None},
        species={"A": 3},
        parameters={"g": 1, "seen": 0},
        rules={"cell": "2*g", "seen'": "A"},
    )
    start, rates = opened(path, *changes)
    assert start["A.amount"] == 6
    assert rates(2, **start | {"g": 2})["seen"] == pytest.approx(6 / 4)
    assert "A.amount" not in opened(path, "model.replace.cell=4*g")[0]


def test_rate_of_follows_the_config_s_equation(sbml):
    path = sbml(parameters={"x": 0, "y": 0, "k": 1}, rules={"x'": "1", "y'": "rateOf(x)+rateOf(k)"})
    assert opened(path, "model.equations.x=7")[1](0, x=0, y=0) == {"x": 7, "y": 7}
    with pytest.raises(ude.InputError, match=r"uses rateOf\(k\)"):
        opened(path, "model.replace.k=t")


def test_initial_values_hold_at_zero_unless_a_start_is_set(sbml, tmp_path):
    path = sbml(parameters={"x": None}, starts={"x": "1 + time"}, rules={"x'": "1"})
    (tmp_path / "d.csv").write_text("t,x\n3,4\n4,5\n")

    def start(source, *overrides):
        config = read_config(source, overrides)
        (tmp_path / "kept.yaml").write_text(resolved(config, {}))
        parts, data = ensemble(config)
        return data.t0[0], parts.initial({}, data.first)[0, 0]

    for times in ("simulate.times=[3, 4]", "data.path=d.csv"):
        assert start(path, times) == start(tmp_path / "kept.yaml") == (0, 1)
        assert start(path, times, "data.start=2") == start(tmp_path / "kept.yaml") == (2, 3)
    with pytest.raises(ude.InputError, match=r"set data\.start"):
        start(path, "simulate.times=[-1, 1]")


@pytest.mark.slow
@pytest.mark.parametrize("truth", ["model.xml", "{sbml: model.xml}"])
def test_generated_data_start_at_zero_too(sbml, tmp_path, truth):
    path = sbml(parameters={"x": 1}, rules={"x'": "1"})
    generate = f"data.generate={{times: [3, 4], model: {truth}}}"
    (tmp_path / "c.yaml").write_text("model: {states: {x: data}, equations: {x: 1}}")
    for source, t0 in ((path, 0), (tmp_path / "c.yaml", 3)):
        data = ensemble(read_config(source, [generate]))[1]
        assert (data.t0[0], *data.ys[0][:, 0]) == pytest.approx((t0, 4, 5))


def test_a_column_of_a_diluted_species_is_not_dropped_silently(sbml, tmp_path):
    path = sbml(species={"A": 1}, parameters={"x": 0}, rules={"cell'": "1", "x'": "A"})
    (tmp_path / "d.csv").write_text("t,x,A\n0,0,1\n1,0.7,0.5\n")
    with pytest.warns(ude.UdeWarning, match='the column "A" is not used'):
        prepare(read_config(path, ["data.path=d.csv"]))


@pytest.mark.parametrize(
    ("old", "same", "other"),
    [
        ("<kineticLaw", 'substanceUnits="mole"', 'substanceUnits="item"'),
        ('<species id="A"', 'spatialSizeUnits="litre"', 'spatialSizeUnits="dimensionless"'),
    ],
)
def test_units_that_early_versions_convert_are_refused(conversion, old, same, other):
    text = (path := conversion(level=(2, 1))).read_text()
    path.write_text(text.replace(old, f"{old} {same}"))
    assert opened(path)[0] == {"A": 9, "B": 9}
    path.write_text(text.replace(old, f"{old} {other}"))
    with pytest.raises(ude.InputError, match="an implied conversion of units"):
        opened(path)


def test_level_1_has_a_default_volume_and_denominators(tmp_path):
    (tmp_path / "m.xml").write_text("""
<sbml xmlns="http://www.sbml.org/sbml/level1" level="1" version="2"><model name="m">
<listOfCompartments><compartment name="c"/></listOfCompartments>
<listOfSpecies><species name="A" compartment="c" initialAmount="3"/></listOfSpecies>
<listOfReactions><reaction name="r"><listOfReactants>
<speciesReference species="A" stoichiometry="3" denominator="2"/></listOfReactants>
<kineticLaw formula="log(A) + sqr(A)"/></reaction></listOfReactions></model></sbml>""")
    start, rates = opened(tmp_path / "m.xml")
    assert rates(0, **start) == pytest.approx({"A": -1.5 * (math.log(3) + 9)})


def test_conversion_factors_scale_reactions_only(sbml):
    path = sbml(
        compartments={"cell": 2},
        species={"A": 1, "B": {"InitialAmount": 2, "ConversionFactor": "own"}, "C": 1},
        parameters={"own": 5, "shared": 3},
        rules={"C'": "B"},
        reactions=[("r", "A + A -> B", "7")],
    )
    path.write_text(path.read_text().replace("<model", '<model conversionFactor="shared"'))
    start, rates = opened(path)
    assert rates(0, **start) == {"A": -2 * 7 * 3 / 2, "B": 7 * 5 / 2, "C": 1}


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"rules": {"0": "time - 1"}}, r"model.xml, line \d+: this algebraic rule has no variable"),
        ({"rules": {"x'": "delay(x, x)"}}, "has a delay that changes"),
        ({"rules": {"x'": "factorial(x)"}}, '"factorial"'),
        ({"rules": {"x'": "f(x)"}, "functions": {"f": "lambda(x, f(x))"}}, "calls itself"),
        ({"rules": {"x'": "unset"}}, "unset has no value"),
        ({"events": [("x > 0", {"x": "0"}, {"eager": True})]}, "fires at the start"),
        ({"events": [("time == x || time == 2", {"x": "0"})]}, "the time for equality"),
        ({"rules": {"y": "y + time"}, "events": [("y > 1", {"x": "0"})]}, "itself"),
        ({"events": [("x > 2", {"x": "0"}, {"priority": "x"})] * 2}, "priority .* is a formula"),
        ({"events": [("x > 2", {"x": "0"}, {"priority": "1"})] * 2}, "a random order"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(sbml, parts, message):
    with pytest.raises(ude.InputError, match=message):
        opened(sbml(parameters={"x": 1, "y": 0, "unset": None}, **parts))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<sbml ", '<!DOCTYPE sbml [<!ENTITY a "b">]><sbml ', "DOCTYPE"),
        ("</sbml>", "", "not valid XML"),
        ('symbol="B"', 'symbol="A"', "A has two initial assignments"),
        ("<ci> a0 </ci>", "<cn> 2,5 </cn>", '"2,5" is not a decimal number'),
        ("<ci> a0 </ci>", '<cn type="integer"> 2.5 </cn>', "of the type integer"),
        ('initialConcentration="9"', 'initialConcentration="9" initialAmount="1"', "A has both"),
        ('fast="false"', 'fast="true"', r'a fast reaction \("fwd"\)'),
    ],
)
def test_a_file_is_checked_before_it_is_read(conversion, old, new, message):
    path = conversion(level=(3, 1))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ude.InputError, match=message):
        opened(path)


HYBRID = """\
model:
  sbml: model.xml
  parameters: {k1: {guess: 2, min: 0}}
  states: {B: 5}
  networks: {U: {hidden: [3]}}
  replace:
    rev: B*U(A, B)
"""


def test_a_config_replaces_a_rate_with_a_network(conversion, tmp_path):
    conversion()
    (tmp_path / "c.yaml").write_text(HYBRID)
    parts, _ = ensemble(read_config(tmp_path / "c.yaml", [TIMES]))
    back = 4 * parts.model.networks["U"](3.0, 4.0)[0]
    np.testing.assert_allclose(parts.model(0, np.array([3.0, 4])), [back - 6, 6 - back])
    assert opened(tmp_path / "c.yaml")[0] == {"A": 1, "B": 5}
    for old, new, message in [
        ("rev:", "rew:", r'(?s)line 7: "rew" is not a reaction.*Did you mean "rev"'),
        ("k1:", "k3:", '"k3" is not in model.xml, and nothing uses it'),
        ("k1:", "A:", "Set it under `states`"),
    ]:
        (tmp_path / "c.yaml").write_text(HYBRID.replace(old, new))
        with pytest.raises(ude.InputError, match=message):
            read_config(tmp_path / "c.yaml")


@pytest.mark.slow
def test_the_replaced_rate_is_learned_and_its_run_needs_no_sbml(conversion, tmp_path):
    model = conversion()
    data = """
data:
  generate:
    model: {sbml: model.xml}
    times: {from: 0, to: 4, step: 0.2}
    trajectories: 6
    vary: {a0: {uniform: [1, 3]}}
"""
    config = HYBRID.replace("{k1: {guess: 2, min: 0}}", "{}").replace("  states: {B: 5}\n", "")
    (tmp_path / "c.yaml").write_text(config + data)
    ude.train(tmp_path / "c.yaml", out=tmp_path / "run")
    model.unlink()
    network = ude.load(tmp_path / "run").model.networks["U"]
    assert float(network(1.0, 1.0)[0]) == pytest.approx(0.6, rel=0.02)


EXPORTED = """\
model:
  parameters: {α: {guess: 0.3}, time: 2, rate constant: 1.5e-7}
  states: {x: 0.4, y: α + x}
  define: {pulse: "where(1 <= t < 3 or not t > -1, x % 0.3, -1)"}
  equations:
    x: pulse - sigmoid(y)*softplus(-x) + (x > y)*time - `rate constant`
    y: atan2(x, -y) - sqrt(clip(x, 0, 1))^3 + sign(-y)*log1p(x)/expm1(y) + ceil(x) - cot(y)
  events:
    kick: {when: x > 1 and t > 2, set: {y: -α*y}}
    rest: {when: t > 9, set: {y: 0}}
"""  # noqa: RUF001


def test_an_exported_model_is_valid_and_has_the_same_equations(tmp_path):
    (tmp_path / "c.yaml").write_text(EXPORTED, encoding="utf-8")
    path = ude.write_sbml(tmp_path / "c.yaml", tmp_path / "out.xml")
    document = libsbml.readSBMLFromFile(str(path))
    document.checkConsistency()
    assert document.getNumErrors(libsbml.LIBSBML_SEV_ERROR) == 0
    assert document.getModel().getParameter("alpha").getValue() == 0.3
    kick, rest = document.getModel().getListOfEvents()
    assert kick.getPriority().getMath().getValue() > rest.getPriority().getMath().getValue()
    assert not rest.getTrigger().getPersistent()
    (start, rates), (again, exported) = opened(tmp_path / "c.yaml"), opened(path)
    assert again == pytest.approx(start)
    for t, x, y in [(0, 0.4, 0.7), (2, 1.7, -0.2)]:
        assert exported(t, x=x, y=y) == pytest.approx(rates(t, x=x, y=y), rel=1e-13)
    event, _ = ensemble(read_config(path, [TIMES]))[0].model.events()
    assert event.condition(2.5, np.array([1.2, 1.0]), None) == pytest.approx(0.2)
    np.testing.assert_allclose(event.reset(2.5, np.array([1.2, 1.0]), None), [1.2, -0.3])

    with pytest.raises(ude.InputError, match="exists"):
        ude.write_sbml(tmp_path / "c.yaml", path)
    with pytest.raises(ude.InputError, match="`networks` cannot become SBML"):
        ude.write_sbml("example:hare_lynx", path, overwrite=True)


@pytest.mark.parametrize(
    "start", ["data: {start: 5}", "data: {path: d.csv}", "simulate: {times: [5, 6]}"]
)
def test_an_exported_model_counts_its_time_from_the_start(tmp_path, start):
    model = "model: {states: {x: 0}, equations: {x: t + 10*(t > 6) + floor(log10(x))}}"
    (tmp_path / "c.yaml").write_text(f"{model}\n{start}")
    (tmp_path / "d.csv").write_text("t,x\n5,0\n6,1\n")
    with pytest.warns(ude.UdeWarning, match=r"time \+ 5 for t"):
        path = ude.write_sbml(tmp_path / "c.yaml", tmp_path / "out.xml")
    assert "<log/>" in path.read_text()
    rates = opened(path)[1]
    assert [rates(t, x=1000)["x"] for t in (0.5, 2)] == [5.5 + 3, 17 + 3]


def simulated(path, times):
    config = read_config(path, [f"simulate.times={times}", "solver.rtol=1e-9"])
    parts, data = ensemble(config)
    run = forward.simulate(parts, data, config.keys.solver)
    return dict(zip(parts.states, run.states[0].T, strict=True)), run.status[0]


@pytest.mark.promise
def test_algebraic_rules_find_their_variables_and_may_hold_a_delay(sbml):
    path = sbml(
        species={"A": 2},
        parameters={"u": None, "v": 5},
        reactions=[("loss", "A ->", "u")],
        rules={"0": "u + v - A - 2*delay(A, 1)", "10": "v - A"},
    )
    found, _ = simulated(path, [0, 1, 1.5])
    np.testing.assert_allclose(found["A"], [2, -2, -3], rtol=1e-7)  # A' = -2 A(t - 1)
    np.testing.assert_allclose(found["u"], [4, 4, 0], atol=1e-6)


@pytest.mark.promise
def test_delayed_events_queue_keep_their_values_and_lapse(sbml):
    parts = {"parameters": {"x": 0, "early": 0, "late": 0, "never": 0}, "rules": {"x'": "1"}}
    crest = "sin(2*pi*x) > 0.5"  # from 1/12 to 5/12, in each unit of time
    events = [
        (crest, {"early": "early + x"}, {"delay": "1.5"}),
        ("x > 0.25", {"late": "x"}, {"delay": "2*x", "late": True}),
        (crest, {"never": "1"}, {"delay": "0.5", "lapses": True}),
    ]
    found, _ = simulated(sbml(**parts, events=events), [0, 1.5, 2, 3, 4])
    np.testing.assert_allclose(found["early"], np.array([0, 0, 1, 13, 26]) / 12, rtol=1e-7)
    np.testing.assert_allclose([found["late"][1:], found["never"][1:]], [[0.75] * 4, [0] * 4])
    crowded = [(crest, {"early": "x"}, {"delay": "9"})]
    assert simulated(sbml(**parts, events=crowded), [0, 5])[1] == ude.Status.NOT_FINITE
