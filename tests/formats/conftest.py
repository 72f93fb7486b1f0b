import re

import libsbml
import pytest
import yaml


def sbml_text(
    *,
    species=(),
    parameters=(),
    compartments=None,
    reactions=(),
    rules=(),
    starts=(),
    functions=(),
    events=(),
    level=(3, 2),
):
    """A reaction is (id, "2 A -> B", rate, local values); a rule for "x'" is a rate rule."""
    document = libsbml.SBMLDocument(*level)
    model = document.createModel()

    def math(element, text):
        assert element.setMath(libsbml.parseL3Formula(text)) == 0, text
        return element

    def valued(element, name, value):
        element.setId(name)
        element.setConstant(False)
        if value is not None:
            (getattr(element, "setValue", None) or element.setSize)(value)

    for name, text in dict(functions).items():
        math(model.createFunctionDefinition(), text).setId(name)
    for name, size in (compartments or {"cell": 1}).items():
        valued(model.createCompartment(), name, size)
    for name, given in dict(species).items():
        each = model.createSpecies()
        valued(each, name, None)
        given = given if isinstance(given, dict) else {"InitialConcentration": given}
        usual = {"Compartment": "cell", "HasOnlySubstanceUnits": False, "BoundaryCondition": False}
        for key, value in (usual | given).items():
            getattr(each, f"set{key}")(value)
    for name, value in dict(parameters).items():
        valued(model.createParameter(), name, value)
    for name, text in dict(starts if level > (2, 1) else ()).items():
        math(model.createInitialAssignment(), text).setSymbol(name)
    for name, text in dict(rules).items():
        make = {"'": model.createRateRule, "0": model.createAlgebraicRule}.get(name[-1])
        math((make or model.createAssignmentRule)(), text).setVariable(name.rstrip("'"))
    for name, scheme, rate, *local in reactions:
        reaction = model.createReaction()
        reaction.setId(name)
        reaction.setReversible(False)
        reaction.setFast(False)
        sides = (reaction.createReactant, reaction.createProduct)
        for make, side in zip(sides, scheme.split("->"), strict=True):
            for count, which in re.findall(r"(\d*) ?([A-Z]\w*)", side):
                reference = make()
                reference.setSpecies(which)
                reference.setStoichiometry(float(count or 1))
                reference.setConstant(True)
        law = math(reaction.createKineticLaw(), rate)
        for key, value in dict(*local).items():
            each = law.createLocalParameter() if level[0] == 3 else law.createParameter()
            each.setId(key)
            each.setValue(value)
    for when, sets, *options in events:
        event, options = model.createEvent(), dict(*options)
        event.setUseValuesFromTriggerTime(not options.get("late"))
        trigger = math(event.createTrigger(), when)
        trigger.setInitialValue(not options.get("eager"))
        trigger.setPersistent(not options.get("lapses"))
        if "priority" in options:
            math(event.createPriority(), options["priority"])
        if "delay" in options:
            math(event.createDelay(), options["delay"])
        for name, text in sets.items():
            math(event.createEventAssignment(), text).setVariable(name)
    return libsbml.writeSBMLToString(document)


@pytest.fixture
def sbml(tmp_path):
    """Writes model.xml."""

    def write(**parts):
        (tmp_path / "model.xml").write_text(sbml_text(**parts))
        return tmp_path / "model.xml"

    return write


@pytest.fixture
def conversion(sbml):
    """A and B turn into each other, and start at a0 and b0."""
    return lambda **more: sbml(
        species={"A": 9, "B": 9},
        parameters={"k1": 0.8, "k2": 0.6, "a0": 1, "b0": 0},
        starts={"A": "a0", "B": "b0"},
        reactions=[("fwd", "A -> B", "cell*k1*A"), ("rev", "B -> A", "cell*k2*B")],
        **more,
    )


@pytest.fixture
def petab(tmp_path):
    """Writes a problem around model.xml. The cells of each table are separated by |."""

    def write(version, extensions=None, **tables):
        for kind, text in tables.items():
            rows = ("\t".join(map(str.strip, row.split("|"))) for row in text.strip().split("\n"))
            (tmp_path / f"{kind}.tsv").write_text("\n".join(rows) + "\n")
        files = {f"{kind}_files": [f"{kind}.tsv"] for kind in tables if kind != "hybridization"}
        if version == 1:
            spec = {"format_version": 1, "parameter_file": files.pop("parameter_files")[0]}
            spec["problems"] = [files | {"sbml_files": ["model.xml"]}]
        else:
            model = {"location": "model.xml", "language": "sbml"}
            spec = {"format_version": "2.0.0", "model_files": {"m": model}, **files}
            spec |= {"extensions": extensions} if extensions else {}
        (tmp_path / "problem.yaml").write_text(yaml.safe_dump(spec))
        return tmp_path / "problem.yaml"

    return write
