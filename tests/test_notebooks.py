"""Each notebook runs from top to bottom: at reduced size, and as it stands with --slow."""

import os
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import KernelManager
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"

# What replaces the cell that is tagged "parameters", and what must hold at the end.
CASES = {
    "1_hare_lynx": (
        "OVERRIDES = ['fit.starts=1', 'fit.holdout=0', 'fit.weight_decay=1e-3']\n"
        "OVERRIDES += ['solver.method=tsit5']",
        "assert errors.notna().sum() == 4 and comparison.best == errors.idxmin()\n"
        "assert abs(errors['mechanistic'] - mechanistic.summary['test']['rmse']) < 1e-9",
    ),
    "2_lorenz_ensemble": (
        "TRAJECTORIES, TIMED = 100, ['solve']\n"
        "FIT = dict(steps=300, starts=1, finish='none', holdout=0)",
        "assert speeds['difference'].max() < 1e-2 and error < (0.15 if FIT else 0.02)",
    ),
    "3_drug_study": (
        "SUBJECTS, FIT = 12, dict(starts=1, holdout=0, method='tsit5')",
        "assert comparison.best == 'learned'\n"
        "assert abs(fits['learned'].model.clearance(4.0)[0] - 12 / (4 + 4)) < 0.3",
    ),
    "4_own_loop": (
        "STEPS = 500",
        "assert abs(stiffness - 4) < 0.05 and abs(friction - true_friction(speeds)).max() < 0.15",
    ),
    "5_from_diffrax": (
        "STEPS, DRAWS = 400, 100",
        "assert forecast_error < 0.1 and accuracy > 0.95\n"
        "assert np.allclose(draws.std(0), laplace, rtol=0.15)\n"
        "assert (abs(draws.mean(0) - [1.2, 0.15]) < 4 * laplace).all()",
    ),
}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One for all, to import JAX once. Compilation is the cost, so XLA does its least."""
    manager = KernelManager(kernel_name="python3")
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_backend_optimization_level=0"
    environment = {k: v for k, v in os.environ.items() if k != "MPLBACKEND"} | {"XLA_FLAGS": flags}
    manager.start_kernel(cwd=str(tmp_path_factory.mktemp("notebooks")), env=environment)
    yield manager
    manager.shutdown_kernel()


@pytest.mark.parametrize("size", ["small", pytest.param("full", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.ipynb")))
def test_it_runs(kernel, name, size):
    notebook, (small, check) = nbformat.read(FOLDER / f"{name}.ipynb", 4), CASES[name]
    if size == "small":
        (cell,) = (c for c in notebook.cells if "parameters" in c.metadata.get("tags", ()))
        cell.source = small
    new = nbformat.v4.new_code_cell
    notebook.cells = [new("%reset -f"), *notebook.cells, new(check)]
    client = NotebookClient(notebook, km=kernel, timeout=1800)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    # An object that cannot show itself leaves an error without stopping the run.
    assert not [output for output in outputs if output.output_type == "error"]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_it_is_stored_as_one_whole_run(path):
    """After an edit: jupyter execute --inplace NOTEBOOK"""
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not {"error", "stderr"} & {each.get("name", each.output_type) for each in outputs}
