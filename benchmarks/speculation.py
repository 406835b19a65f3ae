"""A simulation's records, as they would be if each decode step had also verified drafted tokens."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator

from instrumented_engine.records import Departure, Record, Step


def speculating(
    records: Iterable[Record], *, drafts: int = 4, draft_chance: float = 1.0, is_async: bool = False, seed: int = 0
) -> Iterator[Record]:
    """The same steps, so answers grow longer. An asynchronous scheduler learns of rejected drafts a step late."""
    rng = random.Random(seed)
    accepted: Counter[int] = Counter()
    in_doubt: dict[int, int] = {}
    for record in records:
        if isinstance(record, Step):
            new, context, output = list(record.new_tokens), list(record.context_tokens), list(record.output_tokens)
            for n, (key, kind) in enumerate(zip(record.keys, record.kinds, strict=True)):
                rejected = in_doubt.pop(key, 0)
                if kind != "decode":
                    continue
                context[n] += accepted[key] + rejected * is_async
                if rng.random() < draft_chance:
                    kept = min(int(rng.expovariate(0.45)), drafts)
                    new[n], output[n], in_doubt[key] = 1 + drafts, 1 + kept, drafts - kept
                    accepted[key] += kept
            record = record._replace(new_tokens=new, context_tokens=context, output_tokens=output)
        elif isinstance(record, Departure):
            record = record._replace(output=record.output + [0] * accepted.pop(record.key, 0))
        yield record
