import diffrax
import numpy as np

from ude.core.tableaus import tableau


def test_tsit5_matches_diffrax():
    tables, theirs = tableau("tsit5").tables, diffrax.Tsit5.tableau
    for row, expected in zip(tables["A"][1:], theirs.a_lower, strict=True):
        np.testing.assert_allclose(row[: len(expected)], expected, rtol=1e-15)
    np.testing.assert_allclose(tables["NODES"][1:], theirs.c, rtol=1e-15)
    np.testing.assert_allclose(tables["ERROR"], theirs.b_error, rtol=1e-14)


def test_tsit5_interpolant_is_exact_for_quartics_and_meets_the_step():
    tables = tableau("tsit5").tables
    for power in range(4):
        integrals = tables["DENSE"] @ tables["NODES"] ** power
        np.testing.assert_allclose(integrals, np.eye(4)[power] / (power + 1), atol=1e-13)
    np.testing.assert_allclose(tables["DENSE"].sum(0), tables["A"][-1], atol=1e-13)
