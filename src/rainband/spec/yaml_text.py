"""YAML to plain data and back.

PyYAML parses the text, and resolves anchors and merges. What an unquoted value means is for
`scalars.read_unquoted` to say, since YAML's versions disagree about `no`, `010` and `1e-3`.
"""

import yaml
from yaml.reader import ReaderError

from rainband.errors import SpecError
from rainband.spec.limits import TOO_DEEP
from rainband.spec.scalars import read_unquoted
from rainband.spec.yaml_nodes import TEXT, CheckingLoader, refuse


def parse_yaml(text: str, key: str = "") -> object:
    """The data in one YAML document. `key` is where it belongs in a spec, for messages."""
    text = text.replace("\n\ufeff", "\n")  # joined files keep their byte-order marks
    try:
        return _load(text, key)
    except yaml.MarkedYAMLError as error:
        raise SpecError(_explain(error, text)) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SpecError(f"line {line}: not valid YAML: it holds a control character") from None
    except (ValueError, OverflowError):  # from chr(), for an escape such as "\U99999999"
        raise SpecError("not valid YAML: an escape in double quotes names no character") from None
    except RecursionError:  # aliases within aliases
        raise SpecError(TOO_DEEP) from None


def format_yaml(data: object) -> str:
    """YAML that `parse_yaml`, and any other reader, takes for the same data."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _load(text: str, key: str) -> object:
    loader, found = CheckingLoader(text, key), None
    while loader.check_node() and (node := loader.get_node()):
        data = loader.construct_document(node)
        if found is None:
            found = data
        elif data is not None:
            raise refuse(node, key, "a second document starts here; keep one")
    return found


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    advice = ""
    if "'\\t'" in str(error.problem):
        advice = "; use spaces, not tabs"
    elif "\N{NO-BREAK SPACE}" in text:
        advice = "; the text has no-break spaces, which may need to be plain ones"
    elif error.context and error.context_mark:
        advice = f" ({error.context} from line {error.context_mark.line + 1})"
    mark = error.problem_mark
    where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
    return f"{where}not valid YAML: {error.problem}{advice}"


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        stays_text = type(read_unquoted(text)) is str and text.isprintable()
        return self.represent_scalar(TEXT, text, style=None if stays_text else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
