"""Runs a chat template in Jinja's sandbox, with the names that transformers gives one."""

import json
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from firebrick.runtime.errors import BrickError, InputError, needs_text_extra

with needs_text_extra("A chat template"):
    import jinja2
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
    from jinja2.utils import Namespace

# Marks in a template's output. They are lone surrogates, which no valid text can hold.
TYPED = "\udc00"  # the character before it came from a message
REPLY, END_OF_REPLY = "\udc01", "\udc02"
MARKS = re.compile(f"[{TYPED}{REPLY}{END_OF_REPLY}]")


def render(source: str, variables: Mapping[str, Any]) -> str:
    """The template's output, with marks around what its `generation` tags enclose."""
    try:
        return _compiled(source).render(variables)
    except jinja2.TemplateSyntaxError as error:
        raise BrickError(
            f"The brick's chat template is not valid Jinja: {error} (line {error.lineno})."
        ) from error
    except SecurityError as error:
        raise BrickError(f"The sandbox stopped the brick's chat template: {error}") from error
    except Exception as error:  # a template is a program, and can fail as any can
        raise InputError(f"The chat template refuses these messages: {str(error)!r}") from error


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_marked"), [], [], body, lineno=line)

    def _marked(self, caller: Callable[[], str]) -> str:
        return REPLY + caller() + END_OF_REPLY


class _Namespace(Namespace):
    """Refuses attributes such as `__html__`, which Jinja would call outside the sandbox."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name!r}")
        super().__setitem__(name, value)


@lru_cache(maxsize=16)
def _compiled(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {
        "raise_exception": _raise,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        # Functions in place of the classes, whose methods a template could reach.
        "dict": _dict,
        "namespace": lambda *args, **kwargs: _Namespace(*args, **kwargs),
    }
    return sandbox.from_string(source)


def _dict(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    return dict(*args, **kwargs)


vars(_dict)["fromkeys"] = dict.fromkeys


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(MARKS.sub("", str(message)))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this does not escape HTML. Marks stay marks."""
    text = json.dumps(
        value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if not ensure_ascii:
        return text
    return re.sub(r"[^\0-~\udc00-\udc02]+", lambda found: json.dumps(found[0])[1:-1], text)
