"""Python values as OTLP's `AnyValue`, in dictionaries that `json.dumps` or a protobuf constructor takes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class FieldNames(NamedTuple):
    integer: str
    text: str
    flag: str
    double: str
    array: str


JSON_NAMES = FieldNames("intValue", "stringValue", "boolValue", "doubleValue", "arrayValue")
PROTOBUF_NAMES = FieldNames("int_value", "string_value", "bool_value", "double_value", "array_value")


class ValueEncoder:
    def __init__(self, names: FieldNames, encode_other: Callable[[Any], Any] | None = None) -> None:
        """What is neither a scalar nor a list goes to `encode_other`, or else becomes text."""
        self._names = names
        self._encode_other = encode_other

    def attributes(self, attributes: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [{"key": key, "value": self.value(value)} for key, value in attributes.items()]

    def value(self, value: Any) -> Any:
        if type(value) is int:
            return {self._names.integer: value}
        if isinstance(value, str):
            return {self._names.text: without_surrogates(value)}
        if isinstance(value, bool):
            return {self._names.flag: value}
        if isinstance(value, float):
            return {self._names.double: value}
        if isinstance(value, (list, tuple)):
            return {self._names.array: {"values": list(map(self.value, value))}}
        return self._encode_other(value) if self._encode_other else self.value(str(value))


def without_surrogates(text: str) -> str:
    """UTF-8 has no lone surrogate, and a caller's id may hold one."""
    return text if text.isascii() else text.encode(errors="replace").decode()
