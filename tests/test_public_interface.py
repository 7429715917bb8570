"""What `import firebrick` loads, and that help() is enough to use each public name."""

import inspect
import re

import pytest

import firebrick
from tests.support.cli import python

# Only Firebrick constructs these, so the parameters of their constructors are not public.
MADE_BY_FIREBRICK = firebrick.Model, firebrick.Trainer, firebrick.MemoryPlan, firebrick.TextStream


def documented_objects():
    """Each public function, class, method and property, with its dotted name."""
    for module in firebrick, firebrick.models:
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            members = (key for base in own_bases(value) for key in vars(base))
            for key in dict.fromkeys(key for key in members if not key.startswith("_")):
                member = getattr(value, key)
                if isinstance(member, property) or inspect.isroutine(member):
                    yield f"{module.__name__}.{name}.{key}", member


def own_bases(value):
    bases = value.__mro__ if inspect.isclass(value) else ()
    return [base for base in bases if base.__module__.startswith("firebrick")]


def fields_of(value):
    return [key for base in own_bases(value) for key in inspect.get_annotations(base)]


def names_to_explain(value):
    """Its parameters, and a class's annotated attributes."""
    names = fields_of(value)
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    if callable(value) and not is_error and value not in MADE_BY_FIREBRICK:
        names += inspect.signature(value).parameters
    return [name for name in dict.fromkeys(names) if name != "self" and not name.startswith("_")]


def gaps_in(value):
    text = value.__doc__ or ""
    # A dataclass without a docstring gets its signature as one.
    if not text.strip() or (inspect.isclass(value) and text.startswith(f"{value.__name__}(")):
        return ["a docstring"]
    # An entry of a section such as Args is "name: ...", "*name: ..." or "first, second: ...".
    entries = re.findall(r"^ +((?:\*{0,2}\w+, )*\*{0,2}\w+): \S", text, re.MULTILINE)
    explained = set(re.findall(r"\w+", " ".join(entries)))
    return [name for name in names_to_explain(value) if name not in explained]


def test_every_public_name_has_a_docstring_that_explains_each_parameter():
    objects = dict(documented_objects())
    assert {"firebrick.Model.step_count", "firebrick.Imputer.fit"} <= objects.keys()
    assert {name: gaps for name, value in objects.items() if (gaps := gaps_in(value))} == {}


@pytest.mark.parametrize(
    ("docstring", "gaps"),
    [
        (None, ["a docstring"]),
        ("Scales x by factor.", ["x", "factor"]),
        ("Scales.\n\nArgs:\n    x: Is multiplied by factor.", ["factor"]),
        ("Scales.\n\nArgs:\n    x, factor: Are multiplied.", []),
    ],
)
def test_a_gap_in_a_docstring_is_found(docstring, gaps):
    def scale(x, factor):
        return x * factor

    scale.__doc__ = docstring
    assert gaps_in(scale) == gaps


def test_the_tasks_are_imported_on_first_use_and_without_torch():
    run = python(
        "-c",
        "import sys; sys.modules['torch'] = None; import firebrick;"
        "assert 'Forecaster' in dir(firebrick) and 'firebrick.runtime.tasks' not in sys.modules;"
        "from firebrick import AnomalyDetector, Diffuser, Forecast, Forecaster, Imputer, Series;"
        "from firebrick import Synthesizer, columns_of;"
        "assert columns_of({'age': [1.5, 2.5]}) == {'age': 'number'}",
    )
    assert (run.returncode, run.stderr) == (0, "")
