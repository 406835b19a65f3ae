"""The request headers that an operator has chosen to record as labels."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from instrumented_engine.errors import EngineError
from instrumented_engine.labels import MAX_LABELS, USER, Labels, checked_labels, require_label_name

_HEADER_NAME = re.compile(r"[a-z0-9!#$%&'*+.^_`|~-]+")
# Endings, so that x-api-key is refused and x-api-key-id or x-auth-request-user is not.
_CREDENTIAL = re.compile(
    r"authori[sz]ation|cookie|passw|secret|credential|signature|jwt|bearer|assertion|[cx]srf|oidc-data"
    r"|(key|token|auth|authentication|cert|session)s?$"
)


@dataclass(frozen=True)
class LabelHeaders:
    header_of_label: tuple[tuple[str, bytes], ...] = ()

    @classmethod
    def parse(cls, pairs: Iterable[str]) -> Self:
        """From HEADER=LABEL."""
        found: dict[str, bytes] = {}
        for pair in pairs:
            header, _, label = (part.strip() for part in pair.partition("="))
            header = header.lower()
            if not label or not _HEADER_NAME.fullmatch(header):
                raise EngineError(f"--label-header takes HEADER=LABEL, such as x-tenant={USER}, not {pair!r}")
            if _CREDENTIAL.search(header):
                raise EngineError(f"--label-header will not record {header}, which may hold a credential")
            require_label_name(label)
            if label in found:
                raise EngineError(f"--label-header gives {label} twice")
            found[label] = header.encode()
        if len(found.keys() | {USER}) > MAX_LABELS:
            raise EngineError(f"--label-header can give {MAX_LABELS - 1} labels besides {USER}")
        return cls(tuple(found.items()))

    def labels(self, headers: list[tuple[bytes, bytes]], user: str | None) -> Labels:
        """A header wins over the body's `user`: a gateway sets the one, and any client the other."""
        labels = {USER: user or ""}
        for label, wanted in self.header_of_label:
            if value := b", ".join(value for name, value in headers if name == wanted and value):
                labels[label] = value.decode(errors="replace")
        return checked_labels(labels)
