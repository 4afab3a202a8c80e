"""Reads other systems' configurations as the part of a run spec that they determine."""

import os
import re
from collections.abc import Mapping

from rainband.convert import caffe, deeplearning4j, sas
from rainband.convert.conversion import Conversion
from rainband.errors import SpecError
from rainband.spec.documents import parse_document, read_text
from rainband.spec.messages import located

_CAFFE = re.compile(r"^[^\S\n]*(base_lr|max_iter|lr_policy)\s*:", re.MULTILINE)
_UNKNOWN = "this is not a SAS mode or optimizer, a Deeplearning4j training master or a Caffe solver"


def convert(path: str | os.PathLike[str]) -> Conversion:
    """The file's content says which system it is from."""
    with located(path):
        if not (text := read_text(path)).strip():
            raise SpecError(f"the file is empty, so {_UNKNOWN}")
        if os.fspath(path).lower().endswith(".prototxt") or _CAFFE.search(text):
            return caffe.convert(text).validated()
        data = parse_document(text, path)
        for system in (deeplearning4j, sas):
            if isinstance(data, Mapping) and system.recognizes(data):
                conversion: Conversion = system.convert(data)
                return conversion.validated()
        raise SpecError(_UNKNOWN)
