"""Chat templates, parsed as transformers does it. They are never compiled or rendered, so nothing in them runs."""

from functools import lru_cache

from jinja2 import Environment, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from tensorcheck.formats import limits
from tensorcheck.records.documents import Template


class _Generation(Extension):
    """The tag with which a template marks what the assistant says."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


_ENVIRONMENT = Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])


def parse_template(path: str, text: str) -> Template:
    """Parses a template, or says why that fails. Raises LimitError for one that is too long."""
    if len(text) > limits.MAX_TEMPLATE_CHARACTERS:
        raise limits.beyond(limits.MAX_TEMPLATE_CHARACTERS, "characters in a chat template")
    try:
        return Template(path, text, _tree(text))
    except TemplateSyntaxError as error:
        return Template(path, text, fault=f"line {error.lineno:,}: {error.message}")
    except (RecursionError, ValueError, SyntaxError) as error:  # it is nested too deeply, or has an endless number
        return Template(path, text, fault=str(error))


@lru_cache(8)
def _tree(text: str) -> str:
    """Spells a template's syntax tree. It is cached, since the saves of a run share their template."""
    return repr(_ENVIRONMENT.parse(text))
