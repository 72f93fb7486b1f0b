"""The methods by their coefficients, from which both engines step them."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np


class Tableau(NamedTuple):
    """A method. `tables` holds its arrays under the names that the stepper uses."""

    family: str
    """"explicit", where the last stage is the next step's first, or "rosenbrock"."""
    error_order: int
    tables: dict[str, np.ndarray]
    interpolates: bool = False
    """Whether `DENSE` is as accurate as the steps. If not, it only says where to end one."""

    @property
    def is_adaptive(self) -> bool:
        return self.family == "rosenbrock" or bool(self.tables["ERROR"].any())


def _lower(rows: list[list[float]]) -> np.ndarray:
    size = len(rows) + 1
    return np.array([[*row, *[0.0] * (size - len(row))] for row in [[], *rows]])


def _tsit5() -> Tableau:
    """Tsitouras (2011), with its free interpolant of order 4."""
    a = _lower([
        [0.161],
        [-0.008480655492356989, 0.335480655492357],
        [2.8971530571054935, -6.359448489975075, 4.3622954328695815],
        [5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525],
        [5.86145544294642, -12.92096931784711, 8.159367898576159, -0.071584973281401,
         -0.028269050394068383],
        [0.09646076681806523, 0.01, 0.4798896504144996, 1.379008574103742, -3.290069515436081,
         2.324710524099774],
    ])  # fmt: skip
    nodes = [0, 0.161, 0.327, 0.9, 0.9800255409045097, 1, 1]
    error = [
        0.0017800110522257773, 0.0008164344596567463, -0.007880878010261994, 0.1447110071732629,
        -0.5823571654525552, 0.45808210592918686, -1 / 66,
    ]  # fmt: skip
    dense = [  # a row for each stage: the weights of theta, ..., theta^4
        [1, -2.763706197274826, 2.9132554618219126, -1.0530884977290216],
        [0, 0.1317, -0.2234, 0.1017],
        [0, 3.9302962368947516, -5.941033872131505, 2.490627285651253],
        [0, -12.411077166933676, 30.33818863028232, -16.548102889244902],
        [0, 37.50931341651104, -88.1789048947664, 47.37952196281928],
        [0, -27.896526289197286, 65.09189467479366, -34.87065786149661],
        [0, 1.5, -4, 2.5],
    ]
    tables = {"A": a, "NODES": nodes, "ERROR": error, "DENSE": np.transpose(dense)}
    return Tableau("explicit", 5, {name: np.array(x, float) for name, x in tables.items()}, True)


def explicit(rows: Any, weights: Any, error: Any, order: int) -> Tableau:
    """A Runge-Kutta pair from its Butcher tableau. Above order 3, it lands on save times.

    `rows` lie below the diagonal, and `error` is `weights` less those of the lower order. Unless
    the last stage is at the step's end already, one is added there, for the next step to reuse.
    """
    rows = [list(row) for row in rows]
    if not (rows and np.array_equal([*rows[-1], 0], weights)):
        rows, error = [*rows, list(weights)], [*error, 0]
    a = _lower(rows)
    first, *_, last = np.eye(len(a))
    hermite = np.array([first, 3 * a[-1] - 2 * first - last, first + last - 2 * a[-1]])
    nodes = np.array([math.fsum(row) for row in a[:-1]] + [1.0])
    nodes = np.where(np.abs(nodes - 1) < 1e-12, 1.0, nodes)
    tables = {"A": a, "NODES": nodes, "ERROR": np.array(error, float), "DENSE": hermite}
    return Tableau("explicit", order, tables, order <= 3 and any(error))


def _euler() -> Tableau:
    return explicit([], [1], [0], 1)


def _rk4() -> Tableau:
    return explicit([[1 / 2], [0, 1 / 2], [0, 0, 1]], [1 / 6, 1 / 3, 1 / 3, 1 / 6], [0] * 4, 4)


def _bosh3() -> Tableau:
    """Bogacki and Shampine (1989)."""
    weights = [2 / 9, 1 / 3, 4 / 9, 0]
    error = np.subtract(weights, [7 / 24, 1 / 4, 1 / 3, 1 / 8])
    return explicit([[1 / 2], [0, 3 / 4], weights[:3]], weights, error, 3)


def _dopri5() -> Tableau:
    """Dormand and Prince (1980), with the quartic through Shampine's midpoint (1986)."""
    weights = [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84, 0]
    rows = [
        [1 / 5],
        [3 / 40, 9 / 40],
        [44 / 45, -56 / 15, 32 / 9],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
        weights[:6],
    ]
    lower = [5179 / 57600, 0, 7571 / 16695, 393 / 640, -92097 / 339200, 187 / 2100, 1 / 40]
    middle = np.array([
        6025192743 / 30085553152, 0, 51252292925 / 65400821598, -2691868925 / 45128329728,
        187940372067 / 1594534317056, -1776094331 / 19743644256, 11237099 / 235043384,
    ]) / 2  # fmt: skip
    tables = explicit(rows, weights, np.subtract(weights, lower), 5).tables
    cubic = np.vstack([tables["DENSE"], np.zeros(7)])
    bump = np.outer([0, 16, -32, 16], middle - 0.5 ** np.arange(1, 5) @ cubic)
    return Tableau("explicit", 5, tables | {"DENSE": cubic + bump}, True)


def _chord() -> Tableau:
    """Euler's step as a straight line, for rates that are those of a whole step."""
    return Tableau("explicit", 1, _euler().tables | {"DENSE": np.array([[1.0, 0.0]])}, True)


def _dopri8() -> Tableau:
    """Prince and Dormand (1981)."""
    from diffrax import Dopri8

    return tableau(Dopri8())


def _rodas5p() -> Tableau:
    """Steinebach (2023). The last stage is the error estimate. It lands on save times, because an
    interpolant's error in the stiff components is not controlled."""
    late = [-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256,
            0.030198172008377946]  # fmt: skip
    a = _lower([
        [3.0],
        [2.849394379747939, 0.45842242204463923],
        [-6.954028509809101, 2.489845061869568, -10.358996098473584],
        [2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641],
        late,
        [*late, 1],
        [*late, 1, 1],
    ])  # fmt: skip
    coupling = _lower([
        [-14.155112264123755],
        [-17.97296035885952, -2.859693295451294],
        [147.12150275711716, -1.41221402718213, 71.68940251302358],
        [165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306],
        [24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125,
         -0.6610691825249471],
        [30.91273214028599, -3.1208243349937974, 77.79954646070892, 34.28646028294783,
         -19.097331116725623, -28.087943162872662],
        [37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047,
         -40.06618937091002, -54.66780262877968, -9.48861652309627],
    ])  # fmt: skip
    nodes = [0, 0.6358126895828704, 0.4095798393397535, 0.9769306725060716, 0.4288403609558664,
             1, 1, 1]  # fmt: skip
    gammas = [0.21193756319429014, -0.42387512638858027, -0.3384627126235924, 1.8046452872882734,
              2.325825639765069, 0, 0, 0]  # fmt: skip
    # y(theta) = y0 + theta (y1 - y0) + theta (1 - theta) (h0 + theta h1 + theta^2 h2) . k
    h = np.array([
        [25.948786856663858, -2.5579724845846235, 10.433815404888879, -2.3679251022685204,
         0.524948541321073, 1.1241088310450404, 0.4272876194431874, -0.17202221070155493],
        [-9.91568850695171, -0.9689944594115154, 3.0438037242978453, -24.495224566215796,
         20.176138334709044, 15.98066361424651, -6.789040303419874, -6.710236069923372],
        [11.419903575922262, 2.8879645146136994, 72.92137995996029, 80.12511834622643,
         -52.072871366152654, -59.78993625266729, -0.15582684282751913, 4.883087185713722],
    ])  # fmt: skip
    dense = np.array([[*late, 1, 1, 1] + h[0], h[1] - h[0], h[2] - h[1], -h[2]])
    tables = {"A": a, "COUPLING": coupling, "NODES": nodes, "GAMMAS": gammas, "DENSE": dense}
    return Tableau("rosenbrock", 5, {name: np.array(x, float) for name, x in tables.items()})


METHODS = {
    "tsit5": _tsit5,
    "dopri5": _dopri5,
    "dopri8": _dopri8,
    "bosh3": _bosh3,
    "rk4": _rk4,
    "euler": _euler,
    "rodas5p": _rodas5p,
}
CHORD = "chord"
"""The method of a solve with noise, which a user does not name."""


def has_tableau(method: Any) -> bool:
    """Of a name, or of a diffrax solver."""
    if isinstance(method, str):
        return method in METHODS or method == CHORD
    from diffrax import AbstractERK

    return isinstance(method, AbstractERK) and type(method).step == AbstractERK.step


@functools.cache
def tableau(method: Any) -> Tableau:
    if isinstance(method, str):
        return _chord() if method == CHORD else METHODS[method]()
    from diffrax import ODETerm

    source, order = method.tableau, method.error_order(ODETerm(lambda t, y, _: y))
    return explicit(source.a_lower, source.b_sol, source.b_error, order)
